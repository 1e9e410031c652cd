"""`--branch_from`."""

import gzip
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from minilm import Config, InputError, Trainer, dry_run, load
from minilm.model.custom import cross_entropy
from minilm.run.folder import RunFolder
from tests.finetune.conftest import bases, data, tuning  # noqa: F401 (fixtures)
from tests.finetune.parts import conversations, write_records
from tests.helpers import (
    assert_same_run,
    assert_same_weights,
    checkpoints,
    column,
    curve,
    documents,
    fit,
    snapshot,
    succeed,
    write_jsonl,
)

KEEP = {"save_interval": 3, "keep_checkpoints": 0}


def at(config, step):
    return f"{config.out_dir}/checkpoints/step-{step:08d}"


def branch_of(parent, step=6, name="branch", **changes):
    return Config(branch_from=at(parent, step), out_dir=Path(parent.out_dir).with_name(name), **changes)


def rows_seen(config):
    rows = []

    def recording(logits, batch):
        rows.extend(batch.targets.tolist())
        return cross_entropy(logits, batch)

    Trainer(config, loss_fn=recording).fit()
    return rows


@pytest.fixture
def other(tmp_path):
    return write_jsonl(tmp_path / "other.jsonl", ["Z" * (5 + each % 50) for each in range(300)])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_moe": True, "dtype": "float16", "optimizer": "adamw", "adam_betas": (0.8, 0.9), "document_mask": True},
        {"max_steps": None, "epochs": 2, "batch_size": 64},
        {"max_steps": None, "max_tokens": 1500, "tokenizer": None, "vocab_size": 400},
    ],
    ids=str,
)
def test_unchanged_it_is_its_parent(make_config, changes):
    parent = fit(make_config(**KEEP | changes))
    before = snapshot(parent.out_dir)
    branch = fit(branch_of(parent))
    assert curve(branch) == curve(parent)[6:] and checkpoints(branch) == checkpoints(parent)[2:]
    assert_same_weights(branch, parent)
    assert snapshot(parent.out_dir) == before
    assert curve(fit(branch_of(branch, 9, "twig"))) == curve(parent)[9:]


@pytest.mark.parametrize(
    ("stage", "kind"), [("sft", {"lora_rank": 2}), ("dpo", {}), ("dpo", {"lora_rank": 2})], ids=str
)
def test_so_is_a_branch_of_fine_tuning(tuning, stage, kind):  # noqa: F811
    parent = fit(tuning(stage, "tied", max_steps=6, **KEEP | kind))
    branch = fit(branch_of(parent, 3))
    assert curve(branch) == curve(parent)[3:]
    assert_same_weights(branch, parent)
    assert not any(column(fit(branch_of(parent, 3, "larger", global_batch_size=9)), "skipped"))
    with pytest.raises(InputError, match="max_seq_len was 192"):
        fit(branch_of(parent, 3, "longer", max_seq_len=256))


def test_a_cooldown_is_the_run_that_had_it_from_the_start(make_config):
    plain = {"learning_rate": 0.01, "warmup_iters": 2}
    parent = fit(make_config(lr_schedule="constant", **KEEP | plain))
    cooldown = {"lr_schedule": "wsd", "decay_iters": 4, "max_steps": 10}
    branch, whole = fit(branch_of(parent, **cooldown)), fit(make_config("whole", **plain | cooldown))
    assert curve(branch) == curve(whole)[6:]
    assert_same_weights(branch, whole)


def test_it_resumes_by_its_command_or_its_config_without_the_parent(make_config, corpus, other):
    parent = fit(make_config(**KEEP))
    changes = {"data_path": [1, corpus, 1, other], "max_seq_len": 48, "batch_size": 6, "max_tokens": 3000}
    whole, halves = fit(branch_of(parent, name="whole", **changes)), branch_of(parent, **changes)
    fit(replace(halves, stop_step=8))
    shutil.rmtree(parent.out_dir)
    fit(replace(halves, stop_step=10))
    assert_same_run(fit(Config.from_args(["--config", f"{halves.out_dir}/config.yaml"])), whole)
    assert column(whole, "tokens") == list(range(6 * 128 + 288, 3000 + 288, 288))


def test_one_that_never_saved_starts_again_from_the_same_step(make_config):
    parent = fit(make_config(stop_step=6, **KEEP))
    branch = fit(Config(branch_from=parent.out_dir, out_dir=f"{parent.out_dir}-branch", stop_step=8))
    shutil.rmtree(Path(branch.out_dir, "checkpoints"))
    fit(replace(parent, stop_step=None))
    assert curve(fit(replace(branch, stop_step=None))) == curve(parent)[6:]


@pytest.mark.parametrize("has_validation", [False, True])
def test_a_source_that_stays_goes_on_and_a_new_one_gets_only_its_share(
    make_config, corpus, other, tmp_path, has_validation
):
    parent = make_config(**KEEP)
    parents, validation = rows_seen(parent), write_jsonl(tmp_path / "val.jsonl", documents(5, seed=3))
    rows = rows_seen(branch_of(parent, data_path=[1, other, 3, corpus], val_path=[validation] * has_validation))
    (z,) = load(parent.out_dir)[1].encode("Z")
    assert [sum(z in row for row in rows[start : start + 4]) for start in range(0, 24, 4)] == [1] * 6
    assert [row for row in rows if z not in row] == parents[24:42]

    alone = rows_seen(
        branch_of(
            fit(branch_of(parent, name="mix", data_path=[1, other, 3, corpus])), 9, data_path=corpus, name="alone"
        )
    )
    assert alone == parents[33:45]


def test_a_larger_batch_reads_on(make_config):
    parent = make_config(**KEEP)
    assert rows_seen(parent)[24:] == rows_seen(branch_of(parent, global_batch_size=8, max_steps=9))


@pytest.mark.parametrize("packed", [False, True])
def test_under_other_contexts_every_token_still_comes_once(make_config, tmp_path, packed):
    path = write_jsonl(tmp_path / "few.jsonl", documents(60))
    if packed:
        (path := tmp_path / "few.jsonl.gz").write_bytes(gzip.compress((tmp_path / "few.jsonl").read_bytes()))
    parent = make_config(data_path=path, max_steps=None, epochs=1, batch_size=1, **KEEP)
    first = rows_seen(parent)
    longer = branch_of(parent, max_seq_len=80, rope_scaling="yarn")
    second, third = rows_seen(longer), rows_seen(branch_of(longer, 9, "shorter", max_seq_len=8))
    everything, parts = (
        Counter(token for row in rows for token in row) for rows in (first, first[:6] + second[:3] + third)
    )
    assert (everything - parts).total() < 8 and (parts - everything).total() < 32  # what fills no row is left
    assert len(second[0]) == 80 and column(longer, "lr")[-1] < column(longer, "lr")[0] / 10
    assert load(longer.out_dir)[0].config.rope_factor == 2.5


def test_a_second_stage_from_a_finished_run_warms_up(finished_run, other):
    branch = fit(
        Config(branch_from=finished_run.out_dir, out_dir=f"{finished_run.out_dir}-2", data_path=other, epochs=1)
    )
    rates, peak = column(branch, "lr"), max(column(finished_run, "lr"))
    assert column(branch, "step")[0] == 13 and rates[0] < peak / 4 and max(rates) > peak * 0.9 and rates[-1] < peak / 10


def test_it_is_its_parent_across_an_extension(make_config):
    parent = fit(replace(fit(make_config(**KEEP)), max_steps=24))
    branch = fit(branch_of(parent, 9))
    assert column(branch, "lr") == column(parent, "lr")[9:]
    assert_same_weights(branch, parent)


@pytest.mark.parametrize("change", [{"global_batch_size": 16}, {"max_seq_len": 128}], ids=str)
def test_with_larger_steps_the_schedule_goes_on_by_tokens(make_config, change):
    parent = fit(make_config(max_steps=None, max_tokens=40 * 128, **KEEP))
    assert column(fit(branch_of(parent, 12, **change)), "lr") == pytest.approx(column(parent, "lr")[15::4])
    longer = column(fit(branch_of(parent, 36, "longer", max_tokens=100 * 128, **change)), "lr")
    assert longer[0] < longer[1] < longer[2]


def assert_ends_as_planned(config):
    planned, last = RunFolder(config.out_dir).record().steps, column(config, "step")[-1]
    assert abs(planned - last) <= 1


def test_epochs_count_what_every_ancestor_has_read(make_config, tmp_path):
    a, b = (write_jsonl(tmp_path / f"{seed}.jsonl", documents(60, seed)) for seed in range(2))
    parent = fit(make_config(data_path=a, max_steps=None, batch_size=2, **KEEP))
    for name, change in [("mix", {"data_path": [1, a, 1, b]}), ("long", {"max_seq_len": 64})]:
        assert_ends_as_planned(branch := fit(branch_of(parent, 6, name, **change)))
        assert_ends_as_planned(fit(branch_of(branch, 12, f"{name}-2", data_path=[4, a, 1, b])))


def test_so_they_do_in_fine_tuning(tuning, data):  # noqa: F811
    parent = fit(tuning(max_steps=None, global_batch_size=2, **KEEP))
    mix = [1, data / "sft.jsonl", 1, write_records(Path(parent.out_dir).with_name("b.jsonl"), conversations(200, 4))]
    assert_ends_as_planned(fit(branch_of(parent, 9, data_path=mix)))
    with pytest.raises(InputError, match="used up 1 epoch"):
        fit(Config(branch_from=parent.out_dir, data_path=mix, out_dir=f"{parent.out_dir}-2"))


def test_another_schedule_does_not_inherit_decay_iters(make_config):
    rates = column(fit(branch_of(fit(make_config(decay_iters=4, **KEEP)), lr_schedule="cosine")), "lr")
    assert rates == sorted(set(rates), reverse=True)


def test_data_from_python_must_be_given_again(make_config):
    parent, rows = make_config(data_path=(), **KEEP), documents(100)
    Trainer(parent, data=rows).fit()
    with pytest.raises(InputError, match="given its data from Python"):
        fit(branch_of(parent))
    Trainer(branch := branch_of(parent), data=rows).fit()
    assert curve(branch) == curve(parent)[6:]


def test_it_takes_another_layout(make_config):
    parent = fit(make_config(**KEEP))
    branch = succeed(2, fit, branch_of(parent, parallel="fsdp"))[0]
    assert column(branch, "loss") == pytest.approx(column(parent, "loss")[6:], rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 64, "max_steps": 20}, "dim was 32 and is now 64.*--init_from"),
        ({"seed": 1, "max_steps": 20}, "seed was 0"),
        ({"optimizer": "adamw", "max_steps": 20}, "optimizer was muon"),
        ({}, "at step 12 and 1,536 tokens already"),
        ({"max_tokens": 1000}, "counts on from there"),
        ({"init_from": "a/b"}, "omit --init_from"),
        ({"branch_from": "absent"}, "--branch_from absent: it is not a run"),
    ],
    ids=str,
)
def test_what_cannot_be_is_named_and_writes_nothing(reference_run, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        fit(Config(**{"branch_from": reference_run.out_dir, "out_dir": tmp_path / "branch"} | changes))
    assert not (tmp_path / "branch").exists()


def test_no_other_run_is_taken_for_the_branch(make_config):
    parent, plain = fit(make_config(**KEEP)), fit(make_config("plain"))
    with pytest.raises(InputError, match="no branch"):
        fit(branch_of(parent, name="plain"))
    with pytest.raises(InputError, match="the run's own folder"):
        fit(branch_of(parent, name="run", overwrite=True))
    branch = fit(branch_of(parent, stop_step=7))
    for source in (at(parent, 3), plain.out_dir):
        with pytest.raises(InputError, match=r"it is a branch from .*step-00000006"):
            fit(replace(branch, branch_from=source))


@pytest.mark.parametrize("change", ["data_path", "max_seq_len", "batch_size", "dim"])
def test_a_resume_names_the_flag_where_it_would_help(finished_run, other, change):
    with pytest.raises(InputError) as refusal:
        fit(replace(finished_run, **{change: other if change == "data_path" else 64}))
    assert ("--branch_from" in str(refusal.value)) == (change != "dim")


@pytest.mark.slow
def test_a_dry_run_counts_from_the_branch(reference_run):
    config = Config(branch_from=reference_run.out_dir)
    short, long = (dry_run(replace(config, max_steps=steps), target="h100") for steps in (22, 32))
    assert long.budget.hours == pytest.approx(2 * short.budget.hours)
    with pytest.raises(InputError, match="at step 12 and 1,536 tokens already"):
        dry_run(replace(config, max_steps=5))


@pytest.mark.parametrize("command", [["plan"], ["pretrain", "--dry_run"]])
def test_no_estimate_is_made_for_a_branch_with_no_steps_left(reference_run, minilm, command):
    status, _, error = minilm(*command, "--branch_from", reference_run.out_dir, "--max_steps", 2, "--target", "t4")
    assert status == 2 and "at step 12 and 1,536 tokens already" in error
