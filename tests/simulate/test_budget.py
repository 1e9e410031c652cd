"""Hours, cost, disk and host memory; and what `plan` and `profile` say meanwhile."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.published_speed import RUNS, error
from minilm import Config, InputError, dry_run
from minilm.config.hardware import TARGETS
from minilm.config.spec import resolve
from minilm.simulate.budget import PUBLISHED_ERRORS, PUBLISHED_RUNS, budget
from minilm.trainer.profiler import Summary
from tests.helpers import as_flags, fit, succeed


def test_the_error_that_is_printed_is_the_one_that_is_found():
    errors = list(map(error, RUNS))
    assert ((round(min(errors), 2), round(max(errors), 2)), len(errors)) == (PUBLISHED_ERRORS, PUBLISHED_RUNS)


def test_hours_and_cost(minilm, make_config):
    flags = as_flags(make_config(max_steps=None, max_tokens="2B", target="l40s", world_size=2, price_per_hour=1.5))
    found = json.loads(minilm("pretrain", *flags, "--dry_run", "--json")[1])
    assert found["hours"] > 0 and (found["device_hours"], found["cost"]) == pytest.approx(
        (2 * found["hours"], 3 * found["hours"])
    )
    with pytest.raises(InputError, match="price_per_hour belongs to a dry run"):
        fit(make_config(price_per_hour=1))


@pytest.mark.parametrize(("settings", "target"), [({}, "h100"), ({"max_steps": 5}, "cpu")])
def test_there_are_no_hours_without_a_length_and_a_known_speed(settings, target):
    assert budget(resolve(Config(**settings)), TARGETS[target], 100).hours is None


@pytest.mark.parametrize(
    ("settings", "disk", "host"),
    [
        ({}, 4 * 960, 960),
        ({"keep_checkpoints": 0}, None, 960),
        ({"keep_checkpoints": 0, "max_steps": 1001}, 6 * 960, 960),
        ({"parallel": "fsdp"}, 4 * 960, 240),
    ],
)
def test_disk_and_host_memory(settings, disk, host):
    found = budget(resolve(Config(**settings), 32), None, 960)
    assert (found.disk_bytes, found.save_host_bytes) == (disk, host)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "changes"), [(1, {}), (2, {"pp": 2}), (2, {"parallel": "fsdp", "optimizer": "adamw"})]
)
def test_a_checkpoints_size_is_a_real_ones(make_config, ranks, changes):
    config = succeed(ranks, fit, make_config(dim=128, **changes))[0]
    real = sum(file.stat().st_size for file in Path(config.out_dir).glob("checkpoints/*/*"))
    assert dry_run(config, world_size=ranks).budget.checkpoint_bytes == pytest.approx(real, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype"),
    [("t4", "float16"), *((name, "bfloat16") for name in ("l40s", "rtx5090", "b200", "ascend910c"))],
)
def test_more_targets(target, dtype):
    report = dry_run(Config(n_layers=1, max_tokens="1B"), target=target)
    assert report.fits and f" {dtype}," in report.setup and "off by" in str(report)


@pytest.mark.slow
def test_a_plan_shows_its_progress_and_the_cost(minilm, caplog):
    flags = "--n_layers 1 --global_batch_size 4 --target h100 --max_tokens 1B --price_per_hour 2 --json"
    found = json.loads(minilm("plan", *flags.split())[1])
    best = found["options"][0]
    assert (
        found["cost"] == best["cost"] == pytest.approx(2 * best["estimated_step_seconds"] * 1e9 / 1024 / 3600, rel=1e-4)
    )
    assert "trying --batch_size 4" in caplog.text and "price" not in best["command"]


@pytest.mark.slow
def test_the_profile_shows_its_progress_and_no_raw_lines(make_config, tmp_path):
    command = [sys.executable, "-m", "minilm", "profile", *as_flags(make_config(profile_interval=2))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "timing" in done.stderr and "tracing" in done.stderr and ".cpp" not in done.stderr + done.stdout


def test_no_mfu_is_above_all_of_the_peak():
    phases = {"data": 0, "forward": 400, "backward": 600, "optimizer": 0, "waiting": 0}
    fast, slow = (str(Summary((1, 2), [phases], [{}], 10, 103, peak, "measured")) for peak in (100, 206))
    assert "103" not in fast and "not known" in fast and "50.0% of" in slow


def test_a_peak_that_the_steps_beat_is_measured_again_and_no_other(make_config, monkeypatch, capsys):
    peaks = [(1e15, "undisturbed"), (1.0, "disturbed")]
    monkeypatch.setattr("minilm.runtime.gauges.peak_flops", lambda *_: peaks.pop())
    fit(make_config(profile=True, profile_interval=4))
    assert capsys.readouterr().out.count("% of 1e+03 TFLOP/s a device, undisturbed") == 3
