import json
import math
from pathlib import Path

import pytest

from minilm import Config
from minilm.cli import main
from tests.helpers import column, fit

MEMORY = [{"rank": rank, "allocated memory": 100.0, "max allocated memory": 200.0} for rank in range(2)]
REFERENCE = {"lm loss": [5.0] * 8, "grad norm": [2.0] * 8, "time info": [900.0] + [100.0] * 7, "memo info": MEMORY}


def changed(key, step, value):
    return {key: [*REFERENCE[key][: step - 1], value, *REFERENCE[key][step:]]}


@pytest.fixture
def compare(tmp_path, capsys):
    def run(a, b, *flags):
        for name, side in (("a", a), ("b", b)):
            (tmp_path / name).write_text(side if isinstance(side, str) else json.dumps(REFERENCE | side))
        return main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), *flags]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("b", "status", "message"),
    [
        ({}, 0, "all equal"),
        (changed("lm loss", 3, 5.1), 0, "+2.00% at step 3"),
        (changed("lm loss", 3, 5.11), 1, "departs at step 3"),
        (changed("lm loss", 8, 4.89), 1, "departs at step 8"),
        ({"lm loss": [5, 5.2, 9, 5, 5, 5, 5, 5]}, 1, "departs at step 2"),
        (changed("grad norm", 1, 2.19), 0, "+9.50%"),
        (changed("grad norm", 1, 1.79), 1, "regression in grad norm"),
        *[(changed(key, 2, value), 1, "step 2") for key in list(REFERENCE)[:3] for value in (None, math.nan, math.inf)],
        *[({key: REFERENCE[key][:-1]}, 1, "A has") for key in REFERENCE],
        ({"lm loss": [5.0] * 9}, 1, "departs at step 9"),
        ({"lm loss": []}, 1, "departs at step 1"),
        (changed("time info", 5, 9000), 0, "+0.0%"),
        (changed("time info", 6, 114), 0, "+4.7%"),
        (changed("time info", 6, 116), 1, "regression in time info"),
        ({"time info": [1] * 8, "memo info": [each | {"allocated memory": 1} for each in MEMORY]}, 0, "-99.0%"),
        (changed("memo info", 2, MEMORY[1] | {"max allocated memory": 219}), 0, "+9.5%"),
        (changed("memo info", 2, MEMORY[1] | {"allocated memory": 111}), 1, "rank 1, allocated memory"),
        (changed("memo info", 2, MEMORY[1] | {"allocated memory": None}), 1, "rank 1, allocated memory"),
        ({"time info": [], "memo info": []}, 0, "B has none"),
        (changed("lm loss", 1, 6) | {"lm loss margin": 0.5}, 1, "departs"),  # only the reference sets margins
    ],
)
def test_the_rules(compare, b, status, message):
    result, out = compare({}, b)
    assert result == status and message in out


def test_margins_come_from_flags_then_the_reference(compare):
    b = changed("lm loss", 1, 5.2)
    assert compare({"lm loss margin": 0.05}, b)[0] == 0
    assert compare({"lm loss margin": 0.05}, b, "--loss-margin", "0.01")[0] == 1
    assert compare({}, changed("grad norm", 1, 2.0001), "--grad_norm_margin", "0")[0] == 1
    assert compare({}, b, "--skip", "loss")[0] == 0
    assert compare({}, b, "--loss_margin", "2")[0] == 2
    assert compare({"memo info": []}, {}, "--memory_margin", "0.1")[0] == 1


def test_a_nan_fails_even_where_the_reference_is_silent(compare):
    assert compare({"grad norm": []}, changed("grad norm", 2, None))[0] == 1


@pytest.mark.parametrize(
    "same", [changed("lm loss", 1, math.nan), changed("grad norm", 1, math.inf), {key: [] for key in REFERENCE}]
)
def test_equal_sides_do_not_pass_with_a_nan_or_with_nothing(compare, same):
    assert compare(same, same)[0] == 1


def test_zeros_and_old_spellings_of_numbers(compare):
    assert compare('{"lm loss": [1.122216E+01, 0]}', '\ufeff{"lm loss": ["11.22216", 0.0]}')[0] == 0
    assert compare('{"lm loss": [0]}', '{"lm loss": [1e-9]}')[0] == 1


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"lm loss": [1, 2',
        "[1]",
        '{"name": "x"}',
        '{"lm loss": "12"}',
        '{"lm loss": [[1]]}',
        '{"memo info": [1]}',
        '{"lm loss": [1], "lm loss margin": "2%"}',
        '{"lm loss": [1], "first step": 0}',
        '{"lm loss": [1], "first step": "7"}',
    ],
)
def test_a_torn_or_foreign_baseline_gets_one_message(compare, text):
    status, out = compare({}, text)
    assert status == 2 and len(out.splitlines()) == 1


def test_mindspeeds_own_baseline(real_text, compare):
    text = (real_text.parent / "fixtures/mindspeed-baseline.json").read_text()
    status, out = compare(text, text)
    assert status == 0 and "skipped" not in out
    assert "departs at step 4" in compare(text, text.replace("11.52417", "11.8"))[1]


def test_a_changed_learning_rate_fails_and_the_same_run_passes(make_config, tmp_path):
    first, again, faster = (
        fit(make_config(name, learning_rate=rate)).out_dir for name, rate in (("a", 0.01), ("b", 0.01), ("c", 0.015))
    )
    file = tmp_path / "baseline.json"
    file.write_text('{"lm loss": [1], "lm loss margin": 0.01}')
    assert main(["baseline", first, str(file)]) == 0
    recorded = json.loads(file.read_text())
    assert (recorded["lm loss"], recorded["lm loss margin"]) == (column(make_config("a"), "loss"), 0.01)
    assert main(["compare", str(file), first]) == 0
    assert main(["compare", again, str(file), "--skip", "time"]) == 0
    assert main(["compare", first, faster, "--skip", "time"]) == 1

    lines = Path(again, "metrics.jsonl").read_text().splitlines(keepends=True)
    Path(again, "metrics.jsonl").write_text("".join(lines[:4] + lines[5:]))
    assert main(["compare", first, again, "--skip", "time"]) == 1


def from_step(first, last=8):
    return {"first step": first} | {key: REFERENCE[key][first - 1 : last] for key in list(REFERENCE)[:3]}


@pytest.mark.parametrize(
    ("a", "b", "status", "message"),
    [
        (from_step(3), from_step(3), 0, "steps 3 to 8, all equal"),
        (from_step(3), from_step(5), 0, "steps 5 to 8, all equal"),
        (from_step(3), changed("lm loss", 2, 9), 0, "steps 3 to 8, all equal"),
        (from_step(3), changed("lm loss", 3, 9), 1, "departs at step 3"),
        (from_step(3), changed("time info", 8, 200), 1, "regression in time info"),
        (from_step(3), changed("lm loss", 2, None), 1, "not finite: step 2 of "),
        (from_step(3), from_step(3, 7), 1, "departs at step 8"),
        (from_step(1, 4), from_step(5), 1, "departs at step 5"),
    ],
)
def test_two_sides_are_compared_from_where_both_have_begun(compare, a, b, status, message):
    result, out = compare(a, b)
    assert result == status and message in out
    assert message in compare(b, a)[1] or "time" in message


def test_a_branch_is_compared_and_recorded(minilm, make_config, tmp_path):
    straight = fit(make_config(save_interval=4, keep_checkpoints=0)).out_dir
    same, faster = (
        fit(Config(branch_from=f"{straight}/checkpoints/step-00000004", out_dir=tmp_path / name, **changes)).out_dir
        for name, changes in [("same", {}), ("faster", {"learning_rate": 0.1})]
    )
    file = tmp_path / "baseline.json"
    assert minilm("baseline", same, file)[1].endswith("with 8 steps\n")
    for a, b in [(same, same), (straight, same), (same, straight), (file, same), (file, straight)]:
        status, out, _ = minilm("compare", a, b, "--skip", "time")
        assert status == 0 and "steps 5 to 12, all equal" in out
    assert minilm("compare", file, faster, "--skip", "time")[0] == 1

    minilm("baseline", straight, file)
    assert "steps 1 to 12, all equal" in minilm("compare", file, straight)[1]
    log = Path(same, "metrics.jsonl")
    log.write_text(log.read_text().partition("\n")[2])
    status, out, _ = minilm("compare", file, same, "--skip", "time")
    assert status == 1 and "missing or not finite: step 5 of B" in out


def test_an_accelerators_memory_is_recorded_in_mib(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "minilm.runtime.gauges.memory", lambda _: {"allocated_bytes": 1 << 20, "peak_allocated_bytes": 3 << 20}
    )
    main(["baseline", fit(make_config(max_steps=1)).out_dir, str(tmp_path / "a.json")])
    assert json.loads((tmp_path / "a.json").read_text())["memo info"] == [
        {"rank": 0, "allocated memory": 1, "max allocated memory": 3}
    ]
