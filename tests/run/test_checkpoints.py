import itertools
import os
import pickle
import resource
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from minilm import InputError, MinilmError, Trainer, load
from minilm.run import checkpoint
from tests.helpers import (
    assert_same_run,
    checkpoints,
    column,
    fit,
    metrics,
    rank,
    snapshot,
    spawn,
    succeed,
    wait_for_the_save,
)


def folder_of(config, step):
    return Path(config.out_dir, "checkpoints", f"step-{step:08d}")


def fit_until_killed(config, victim, countdown):
    """Die at the `countdown`-th call that changes or flushes the disk, in pruning step 2 or saving step 6."""
    calls = itertools.count(1)

    def deadly(function):
        def call(*args, **kwargs):
            if next(calls) == countdown:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    trainer = Trainer(config)
    for stats in trainer.steps():
        if stats.step == 4:
            wait_for_the_save(trainer)
        if stats.step == 4 and rank() == victim:
            for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
                setattr(os, name, deadly(getattr(os, name)))
            checkpoint.save_file = deadly(checkpoint.save_file)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "victim", "stride"), [(1, 0, 1), (2, 0, 7), (2, 1, 3)])
def test_a_kill_at_each_stage_of_a_save_loses_nothing(make_config, world_size, victim, stride):
    settings = {"parallel": "fsdp", "max_steps": 6, "save_interval": 2, "keep_checkpoints": 1, "n_layers": 1}
    undisturbed, newest = make_config("undisturbed", **settings), set()
    succeed(world_size, fit, undisturbed)
    for countdown in itertools.count(1, stride):
        config = make_config(f"killed-{countdown}", **settings)
        if spawn(world_size, fit_until_killed, config, victim, countdown)[victim] != -signal.SIGKILL:
            break
        assert not any(checkpoint.find_damage(folder_of(config, step)) for step in checkpoints(config))
        newest.add(checkpoints(config)[-1])
        fit(config) if world_size == 1 else succeed(world_size, fit, config)
        assert_same_run(config, undisturbed)
    assert 4 in newest and (6 in newest or world_size > 1)  # of two ranks, either may be the one that publishes


def test_everything_is_flushed_before_a_checkpoint_appears_and_before_one_goes(make_config, monkeypatch):
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(os, "rename", lambda old, new: events.append(Path(new).name) or rename(old, new))
    config = fit(make_config(max_steps=3, save_interval=1))
    folder, appears = folder_of(config, 3), events.index("step-00000003")
    since_the_last = events[events.index("step-00000002") : appears]
    for path in (folder, *folder.iterdir(), Path(config.out_dir, "metrics.jsonl")):
        assert path.stat().st_ino in since_the_last, path
    assert folder.parent.stat().st_ino in events[appears : events.index(".removing-step-00000001")]


def flip_a_bit(path, place=0.9):
    content = bytearray(path.read_bytes())
    content[int(len(content) * place)] ^= 2
    path.write_bytes(content)


DAMAGE = {
    "flipped": flip_a_bit,
    "flipped early": lambda path: flip_a_bit(path, 0.05),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("name", ["shard-00000.safetensors", "state.json", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_passed_over(make_config, caplog, name, damage):
    config = fit(make_config(save_interval=4, stop_step=8))
    DAMAGE[damage](folder_of(config, 8) / name)
    assert [stats.step for stats in Trainer(replace(config, stop_step=None)).steps()] == list(range(5, 13))
    assert f"step-00000008 is damaged: {name}" in caplog.text
    assert Path(config.out_dir, "checkpoints/damaged-step-00000008").exists()
    assert_same_run(config, fit(make_config("undisturbed")))


def test_all_ranks_pass_over_one_ranks_damaged_shard(make_config):
    config = make_config(save_interval=4, parallel="fsdp")
    succeed(2, fit, config)
    expected = column(config, "loss")
    flip_a_bit(folder_of(config, 12) / "shard-00001.safetensors")
    succeed(2, fit, config)
    assert column(config, "loss") == expected and not checkpoint.find_damage(folder_of(config, 12))


def test_without_a_sound_checkpoint_nothing_starts_over(make_config):
    config = fit(make_config(save_interval=4, stop_step=8))
    for step in (4, 8):
        flip_a_bit(folder_of(config, step) / "state.json")
    before = snapshot(config.out_dir)
    for attempt in (lambda: fit(replace(config, stop_step=None)), lambda: load(config.out_dir)):
        with pytest.raises(InputError, match=r"no checkpoint is sound.*00000008.*00000004"):
            attempt()
    assert snapshot(config.out_dir) == before


def test_a_newer_format_is_refused_and_not_called_damaged(make_config, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 2)
        config = fit(make_config(stop_step=2))
    with pytest.raises(InputError, match=r"format 2.*upgrade"):
        Trainer(config)


def fit_on_a_full_disk(config, victim):
    trainer = Trainer(config)
    for stats in trainer.steps():
        if stats.step == 7:
            wait_for_the_save(trainer)
        if stats.step == 7 and rank() == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize(("world_size", "parallel", "victim"), [(1, "ddp", 0), (2, "ddp", 0), (2, "fsdp", 1)])
def test_a_full_disk_is_one_message_and_leaves_earlier_checkpoints(make_config, world_size, parallel, victim):
    config = make_config(save_interval=4, keep_checkpoints=1, parallel=parallel)
    for error in spawn(world_size, fit_on_a_full_disk, replace(config, max_steps=40), victim):
        assert type(error) is MinilmError and "cannot write" in str(error) and "step-00000008" in str(error)
    assert checkpoints(config) == [4] and not checkpoint.find_damage(folder_of(config, 4))
    succeed(world_size, fit, config)
    assert column(config, "step") == list(range(1, 13))
    assert not list(Path(config.out_dir, "checkpoints").glob(".*"))


def test_training_goes_on_while_a_copy_is_written(make_config, monkeypatch):
    release, save_file = threading.Event(), checkpoint.save_file
    monkeypatch.setattr(checkpoint, "save_file", lambda *args: release.wait(60) and save_file(*args))
    config = make_config(save_interval=5, keep_checkpoints=0)
    trainer = Trainer(config)
    for stats in trainer.steps():
        if stats.step == 5:
            saved = {f"model.{name}": value.clone() for name, value in trainer.model.state_dict().items()}
        if stats.step == 9:
            assert not checkpoints(config)
            release.set()
    stored = {name: torch.empty_like(value) for name, value in saved.items()}
    checkpoint.read_into(folder_of(config, 5), stored)
    torch.testing.assert_close(stored, saved, rtol=0, atol=0)


@pytest.mark.parametrize("step", [4, 12])
def test_a_failing_evaluation_costs_no_save_and_is_made_up_for(make_config, monkeypatch, step):
    config = make_config(eval_interval=step, save_interval=step)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("minilm.trainer.evaluation.evaluate", lambda *_: 1 / 0)
        fit(config)
    assert checkpoints(config) == [step] and len(metrics(config)) == step
    assert_same_run(fit(config), fit(make_config("undisturbed", eval_interval=step)))


@pytest.mark.parametrize(("keep", "expected"), [(0, [3, 6, 9, 12]), (1, [9, 12]), (3, [6, 9, 12])])
def test_pruning_keeps_the_newest_and_the_newest_proven(make_config, keep, expected):
    assert checkpoints(fit(make_config(save_interval=3, keep_checkpoints=keep))) == expected


def test_nothing_is_unpickled(make_config, monkeypatch):
    config = fit(make_config(stop_step=3))
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    load(fit(replace(config, stop_step=None)).out_dir)
    assert {path.suffix for path in folder_of(config, 12).iterdir()} == {".json", ".safetensors"}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_pytorch_reads_the_shards(make_config):
    config = make_config(parallel="fsdp", max_steps=2)
    succeed(2, fit, config)
    expected = {f"model.{name}": value for name, value in load(config.out_dir)[0].state_dict().items()}
    stored = {name: torch.empty_like(value) for name, value in expected.items()}
    dcp.load(stored, storage_reader=dcp.HuggingFaceStorageReader(str(folder_of(config, 2))))
    torch.testing.assert_close(stored, expected, rtol=0, atol=0)
