"""minilm removes and replaces only what it wrote, and a run can be read while it trains."""

import ctypes
import json
import pkgutil
import shutil
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from minilm import Config, InputError, Trainer, load
from minilm.cli import main
from minilm.data.new_tokenizer import train_tokenizer
from minilm.pretrained.export import export
from minilm.run import checkpoint
from minilm.trainer import setup
from tests.helpers import as_flags, checkpoints, curve, documents, fit, snapshot, spawn


def put(folder, name, content="mine"):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    return path


def assert_refused(config, message):
    """Whether or not it is told to overwrite, and without advice to."""
    before = snapshot(config.out_dir)
    for overwrite in (False, True):
        with pytest.raises(InputError, match=message) as refusal:
            fit(replace(config, overwrite=overwrite))
        assert "--overwrite" not in str(refusal.value)
    assert snapshot(config.out_dir) == before


@pytest.mark.parametrize("others", [[], ["config.yaml"], ["config.yaml", "checkpoints/step-00001000/model.pt"]])
@pytest.mark.parametrize(
    "content", ['{"tool": "theirs"}', '{"format": 1}', '{"format": 2}', "[", "", "[" * 9999], ids=len
)
def test_another_programs_run_is_left_alone(make_config, content, others):
    config = make_config()
    put(config.out_dir, "run.json", content)
    for name in others:
        put(config.out_dir, name)
    assert_refused(config, "run.json is damaged, or is another program's")


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {key: value}
            for key in ("format", "settings", "fingerprints", "data", "auto", "steps", "id", "owns_tokenizer")
            for value in (None, [1])
        ),
        {"epoch_tokens": "many"},
        {"steps": 10**400},
        {"branch": 1},
        {"base": {"relative": None, "source": "a", "checksum": "b"}},
        {"settings": {}},
        {"recipe": {"newton_schulz": [[1, 2]]}},
        {"recipe": {"adamw_betas": [5, 5]}},
        {"recipe": {"min_lr_divisor": 0}},
        {"recipe": {"muon_rate": 10**400}},
        {"auto": {"cpu": {"dtype": "int3", "compile": "false"}}},
    ],
    ids=lambda changes: str(changes)[:30],
)
def test_a_run_json_with_wrong_types_gets_one_line(finished_run, capsys, changes):
    file = Path(finished_run.out_dir, "run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert_refused(finished_run, "run.json is damaged")
    for command in ("eval", "generate", "report"):
        assert main([command, finished_run.out_dir]) == 2
        assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, "mine") for name in ("config.yaml", "metrics.jsonl", "usage.json", "incidents")),
        ("checkpoints/step-00001000/model.pt", "mine"),
        ("config.yaml", "max_seq_len: 1024\nmodel_name: theirs\n"),
        ("metrics.jsonl", '{"epoch": 1, "loss": 2.0, "grad_norm": 0.5}\n'),
        ("metrics.jsonl", '{"step": 100, "accuracy": 0.9}'),
    ],
)
def test_somebodys_file_under_one_of_a_runs_names_stays(finished_run, name, content):
    put(finished_run.out_dir, name, content)
    assert_refused(finished_run, "is in the way")


@pytest.mark.parametrize("name", ["config.yaml", "usage.json"])
def test_a_file_that_a_crash_emptied_does_not_stop_a_resume(make_config, name):
    config = fit(make_config(max_steps=2, stop_step=1))
    file = put(config.out_dir, name, "")
    assert checkpoints(fit(replace(config, stop_step=None)))[-1] == 2 and file.read_text()


@pytest.mark.plot
def test_a_tokenizer_and_a_plot_that_were_swapped_in_stay(finished_run, caplog):
    folder = Path(finished_run.out_dir)
    Figure().savefig(folder / "loss.png")
    plot = (folder / "loss.png").read_bytes()
    fit(replace(finished_run, overwrite=True, max_steps=1))
    assert (folder / "loss.png").read_bytes() == plot and "loss.png is in the way" in caplog.text
    put(folder, "tokenizer.json", train_tokenizer(documents(9), 260).definition)
    assert_refused(finished_run, "tokenizer.json is in the way")


@pytest.mark.plot
def test_a_plot_that_the_user_drew_on_stays(make_config):
    config = fit(make_config(max_steps=2))
    file = Path(config.out_dir) / "loss.png"
    with Image.open(file) as picture:
        ImageDraw.Draw(picture).text((100, 100), "the spike")
        picture.save(file)
    drawn_on = file.read_bytes()
    fit(replace(config, overwrite=True))
    assert file.read_bytes() == drawn_on


def test_a_checkpoint_with_somebodys_file_is_neither_pruned_nor_overwritten(make_config):
    config = fit(make_config(stop_step=2, save_interval=2, keep_checkpoints=1))
    names = ["checkpoints/step-00000002/notes.txt", "incidents/step-00000001/a", "checkpoints/.writing-my-step-1/a"]
    theirs = [put(config.out_dir, name) for name in [*names, "checkpoints/damaged-step-00000001/a"]]
    assert checkpoints(fit(replace(config, stop_step=None))) == [2, 10, 12]
    with pytest.raises(InputError, match=r"notes\.txt is in the way"):
        fit(replace(config, overwrite=True))
    theirs.pop(0).unlink()
    assert checkpoints(fit(replace(config, overwrite=True, stop_step=1))) == [1]
    assert all(path.read_text() == "mine" for path in theirs)


def without_privileges(*commands):
    """Root too must then obey a file's mode."""
    version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0
    return [main(command) for command in commands]


@pytest.mark.skipif(sys.platform != "linux", reason="it drops Linux's capabilities")
@pytest.mark.parametrize("closed", ["..", ".", "run.json", "checkpoints", "checkpoints/step-00000012/manifest.json"])
def test_another_users_run_is_bad_input_and_no_damage(finished_run, closed):
    run = finished_run.out_dir
    commands = [["generate", run], ["export", run, f"{run}-hf"], ["pretrain", *as_flags(finished_run)]]
    before, path = snapshot(run), Path(run, closed).resolve()
    path.chmod(0)
    try:
        assert spawn(1, without_privileges, *commands) == [[2, 2, 2]]
    finally:
        path.chmod(0o755)
    assert snapshot(run) == before


READERS = {
    "load": load,
    "eval": lambda run: main(["eval", run]) == 0,
    "generate": lambda run: main(["generate", run, "--max_new_tokens", "1"]) == 0,
    "export": lambda run: export(Path(run), Path(f"{run}-hf")),
    "init_from": lambda run: Trainer(
        Config.from_args(["--config", f"{run}/config.yaml", "--init_from", run, "--out_dir", f"{run}-next"])
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("moment", ["minilm.run.manager.locked", "minilm.run.checkpoint.read_into"])
def test_a_run_is_read_while_it_saves_and_prunes(make_config, monkeypatch, caplog, reader, moment):
    """Training runs ahead once the reader has listed the checkpoints, or has checked the one that it chose."""
    config = make_config(save_interval=1, keep_checkpoints=1)
    steps, original, waiting = Trainer(config).steps(), pkgutil.resolve_name(moment), [True]
    next(stats for stats in steps if stats.step == 3)

    def overtaken(*args, **named):
        if threading.current_thread() is threading.main_thread() and waiting and waiting.pop():
            with torch.enable_grad():
                list(steps)
        return original(*args, **named)

    monkeypatch.setattr(moment, overtaken)
    assert READERS[reader](config.out_dir)
    assert checkpoints(config)[-2:] == [11, 12] and not caplog.text
    assert not any(checkpoint.find_damage(folder) for folder in Path(config.out_dir, "checkpoints").iterdir())


def test_a_checkpoint_that_is_pruned_without_a_lock_is_not_called_damaged(make_config, monkeypatch, caplog):
    config, find_damage = fit(make_config(stop_step=1)), checkpoint.find_damage
    first = Path(config.out_dir, "checkpoints/step-00000001")

    def overtaken(folder):
        if folder == first:
            shutil.move(first, first.with_name("step-00000002"))
        return find_damage(folder)

    monkeypatch.setattr(checkpoint, "find_damage", overtaken)
    assert load(config.out_dir) and not caplog.text


@pytest.mark.parametrize("moment", ["layered", "_open_inputs", "_record"])
def test_a_run_that_appears_while_a_job_is_set_up_is_left_alone(make_config, reference_run, monkeypatch, moment):
    config, original = make_config(seed=1), getattr(setup, moment)

    def meanwhile(*args, **named):
        shutil.copytree(reference_run.out_dir, config.out_dir)
        return original(*args, **named)

    monkeypatch.setattr(setup, moment, meanwhile)
    with pytest.raises(InputError, match="another job has used"):
        fit(config)
    assert curve(config) == curve(reference_run)
