"""A run keeps what it needs of another model, whatever becomes of that one."""

# ruff: noqa: F811 (fixtures that are imported)

import errno
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from minilm import Config, InputError, Trainer, load
from tests.finetune.conftest import bases, data, tuning  # noqa: F401
from tests.finetune.parts import their_model
from tests.helpers import assert_same_run, assert_same_weights, checkpoints, curve, fit, snapshot, spawn, succeed

LORA = {"lora_rank": 2, "learning_rate": 0.02}
TOKENS = torch.arange(20)[None]


def extend(run):
    assert 12 not in checkpoints(fit(replace(run, max_steps=16, save_interval=1, keep_checkpoints=1)))


FATES = {
    "extended": extend,
    "overwritten": lambda run: fit(replace(run, overwrite=True, seed=1, tokenizer=None, vocab_size=280)),
    "moved": lambda run: Path(run.out_dir).rename(f"{run.out_dir}-moved"),
    "deleted": lambda run: shutil.rmtree(run.out_dir),
}


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize(("stage", "kind"), [("sft", LORA), ("dpo", {})], ids=["lora", "dpo"])
def test_a_tuned_run_outlives_its_base(finished_run, tuning, minilm, tmp_path, stage, kind, fate):
    whole, halves = (tuning(stage, name=name, init_from=finished_run.out_dir, **kind) for name in ("whole", "halves"))
    expected = load(fit(whole).out_dir)[0](TOKENS)
    figures = minilm("eval", whole.out_dir, "--data_path", whole.data_path[0], "--json")[1]
    fit(replace(halves, stop_step=2))

    FATES[fate](finished_run)
    assert_same_run(fit(halves), whole)
    assert minilm("eval", halves.out_dir, "--data_path", whole.data_path[0], "--json")[:2] == (0, figures)
    assert minilm("export", halves.out_dir, tmp_path / "hf")[0] == 0
    torch.testing.assert_close(their_model(tmp_path / "hf")[0](TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_a_model_of_transformers_may_be_saved_again_or_deleted(tuning, bases, minilm, tmp_path):
    base = shutil.copytree(bases / "chat", tmp_path / "base")
    whole, halves = (tuning(name=name, init_from=base, **LORA) for name in ("whole", "halves"))
    fit(whole)
    fit(replace(halves, stop_step=1))
    model, tokenizer = their_model(base)
    model.model.norm.weight.data[0] += 1
    tokenizer.chat_template = "{{ messages }}"
    for each in (model, tokenizer):
        each.save_pretrained(base)
    fit(replace(halves, stop_step=2))
    shutil.rmtree(base)
    assert_same_run(fit(halves), whole)
    assert minilm("export", halves.out_dir, tmp_path / "adapter", "--adapter")[0] == 0


def test_all_ranks_find_the_kept_base(finished_run, tuning):
    whole, halves = (tuning(name=name, init_from=finished_run.out_dir, parallel="fsdp", **LORA) for name in "ab")
    succeed(2, fit, whole)
    succeed(2, fit, replace(halves, stop_step=2))
    shutil.rmtree(finished_run.out_dir)
    succeed(2, fit, halves)
    assert_same_run(halves, whole)


def test_the_last_of_a_chain_needs_none_before_it(finished_run, tuning, tmp_path):
    first = fit(tuning(name="sft", init_from=finished_run.out_dir, **LORA))
    second = fit(tuning("dpo", name="dpo", init_from=first.out_dir, save_interval=2, **LORA))
    branch = Config(branch_from=f"{second.out_dir}/checkpoints/step-00000002", out_dir=tmp_path / "branch")
    for each in (finished_run, first):
        shutil.rmtree(each.out_dir)
    fit(replace(branch, stop_step=3))
    expected = load(second.out_dir)[0](TOKENS)
    shutil.rmtree(second.out_dir)
    elsewhere = shutil.move(fit(branch).out_dir, tmp_path / "elsewhere")
    assert torch.equal(load(elsewhere)[0](TOKENS), expected)


@pytest.mark.parametrize("can_link", [True, False])
def test_kept_weights_take_no_room_where_they_can_be_linked(finished_run, tuning, monkeypatch, can_link):
    def on_another_disk(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    if not can_link:
        monkeypatch.setattr(os, "link", on_another_disk)
    tuned = fit(tuning(name="tuned", init_from=finished_run.out_dir, max_steps=1, **LORA))
    (original,) = Path(finished_run.out_dir).glob("checkpoints/*12/*.safetensors")
    (kept,) = Path(tuned.out_dir).glob("base-*/**/*.safetensors")
    assert kept.samefile(original) == can_link and kept.read_bytes() == original.read_bytes()


def test_the_kept_base_goes_with_its_run_and_is_no_run_of_its_own(finished_run, tuning, minilm):
    tuned = fit(tuning(name="tuned", init_from=finished_run.out_dir, max_steps=1, **LORA))
    (kept,), before = Path(tuned.out_dir).glob("base-*"), snapshot(tuned.out_dir)
    with pytest.raises(InputError, match="the run's own folder"):
        fit(replace(tuned, init_from=kept, overwrite=True))
    assert snapshot(tuned.out_dir) == before
    status, out, _ = minilm("report", tuned.out_dir)
    assert status == 0 and kept.name not in out
    fit(replace(tuned, overwrite=True, lora_rank=0))
    assert not kept.exists() and load(finished_run.out_dir)


def spoil(file):
    """In place, as `cp` and safetensors 0.7 write."""
    with file.open("r+b") as opened:
        opened.seek(-1, os.SEEK_END)
        opened.write(b"\1")


def test_a_file_that_another_program_rewrites_in_place_was_copied(tuning, bases, tmp_path):
    base = shutil.copytree(bases / "chat", tmp_path / "base")
    run = fit(tuning(init_from=base, max_steps=1, **LORA)).out_dir
    expected = load(run)[0](TOKENS)
    spoil(base / "model.safetensors")
    assert torch.equal(load(run)[0](TOKENS), expected)


def test_kept_weights_that_have_changed_are_never_used(tuning, bases, minilm, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))  # so that they are linked
    base = shutil.copytree(bases / "chat", tmp_path / "base")
    config = fit(tuning(init_from=base, stop_step=2, **LORA))
    spoil(base / "model.safetensors")

    before = snapshot(config.out_dir)
    with pytest.raises(InputError, match="its weights have changed"):
        fit(replace(config, stop_step=None))
    for args in (["chat", "--prompt", "a"], ["export", tmp_path / "out"], ["export", tmp_path / "out", "--adapter"]):
        status, _, error = minilm(args[0], config.out_dir, *args[1:])
        assert status == 2 and "its weights have changed" in error and error.count("\n") == 1
    assert snapshot(config.out_dir) == before and not (tmp_path / "out").exists()

    sound = shutil.copytree(bases / "chat", tmp_path / "sound")
    fit(replace(config, init_from=sound, stop_step=None))  # as the message advises
    shutil.rmtree(sound)
    assert_same_run(config, fit(tuning(name="whole", **LORA)))


@pytest.mark.parametrize("fate", ["extended", "deleted"])
def test_the_same_command_resumes_it_after_the_project_has_moved(make_config, tuning, tmp_path, monkeypatch, fate):
    base = fit(make_config("here/base"))
    whole = fit(tuning(name="whole", init_from=base.out_dir, **LORA))
    halves = replace(whole, init_from="base", out_dir="tuned")
    monkeypatch.chdir(tmp_path / "here")
    fit(replace(halves, stop_step=2))
    FATES[fate](base)
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / "there"))
    assert_same_run(fit(halves), whole)


def killed_after_a_step(config):
    for _ in Trainer(config).steps():
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_branch_that_was_killed_before_it_saved_outlives_its_parent(make_config, tmp_path):
    parent, whole = fit(make_config("parent", stop_step=6)), fit(make_config("whole"))
    branch = Config(branch_from=parent.out_dir, out_dir=tmp_path / "branch", save_interval=3)
    assert spawn(1, killed_after_a_step, branch) == [-signal.SIGKILL]
    assert not checkpoints(branch)
    shutil.rmtree(parent.out_dir)
    assert curve(fit(branch)) == curve(whole)[6:]
    assert_same_weights(branch, whole)
    assert not list(Path(branch.out_dir).glob("parent-*"))
