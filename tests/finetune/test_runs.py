"""What fine-tuning has from the one loop: resuming, the guard, the profiler and the dry run."""

import math
import os
import shutil
import signal
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest
import torch

from minilm import Config, InputError, Trainer, dry_run
from minilm.tools.replay import replay
from tests.finetune.parts import PLAIN, TOOLS, TRIMS, conversations, pairs, write_records
from tests.helpers import as_flags, assert_same_run, at_steps, column, curve, fit, metrics, snapshot, spawn, succeed
from tests.simulate.test_accuracy import real_peak, slow
from tests.trainer.test_hooks import fit_with_idle_hooks

LORA = {"lora_rank": 2}
KINDS = [("sft", {}), ("sft", LORA | {"quantize": "nf4"}), ("dpo", {}), ("dpo", LORA)]


def killed_at_step_5(config):
    at_steps(Trainer(config), [5], "norm", lambda _: os.kill(os.getpid(), signal.SIGKILL)).fit()


@pytest.mark.parametrize(("stage", "kind"), KINDS, ids=str)
def test_a_killed_run_resumes_bit_for_bit(tuning, stage, kind):
    settings = kind | {"max_steps": None, "epochs": 2, "global_batch_size": 8, "save_interval": 2, "eval_interval": 3}
    whole, halves = fit(tuning(stage, "tied", "whole", **settings)), tuning(stage, "tied", **settings)
    assert spawn(1, killed_at_step_5, halves) == [-signal.SIGKILL] and len(metrics(whole)) > 5
    assert_same_run(fit(Config.from_args(["--config", f"{halves.out_dir}/config.yaml"])), whole)


@pytest.mark.parametrize("kind", [{}, LORA], ids=str)
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:200])])
def test_dpo_computes_a_lost_reference_again(tuning, kind, damage):
    halves = fit(tuning("dpo", stop_step=2, **kind))
    (file,) = Path(halves.out_dir).glob("reference-*.npz")
    damage(file)
    assert_same_run(fit(replace(halves, stop_step=None)), fit(tuning("dpo", name="whole", **kind)))


def test_a_longer_dpo_run_scores_its_new_pairs_with_the_first_model(tuning):
    constant = {"warmup_iters": 0, "min_lr": 2e-3}
    extended = fit(replace(fit(tuning("dpo", max_steps=2, **constant)), max_steps=5))
    whole = fit(tuning("dpo", name="whole", max_steps=5, **constant))
    assert column(extended, "loss") == column(whole, "loss")


def test_the_template_and_its_date_stay_those_of_the_first_day(tuning, tmp_path, monkeypatch):
    file = tmp_path / "own.jinja"
    file.write_text(TRIMS, encoding="utf-8-sig")
    whole, halves = fit(tuning(name="whole", chat_template=file)), fit(tuning(chat_template=file, stop_step=2))

    file.write_text(TOOLS)
    with pytest.raises(InputError, match="chat_template was"):
        fit(replace(halves, stop_step=None))
    file.unlink()
    later = type("later", (date,), {"today": staticmethod(lambda: date(2999, 1, 1))})
    for module in ("minilm.finetune.sft", "minilm.finetune.chat.template"):
        monkeypatch.setattr(f"{module}.date", later)
    assert_same_run(fit(replace(halves, stop_step=None)), whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_rank": 4}, "lora_rank was 2 and is now 4"),
        ({"lora_rank": 0}, "lora_rank was 2 and is now 0"),
        ({"lora_targets": ["q_proj"]}, "lora_targets was"),
        ({"quantize": "nf4"}, "quantize was none"),
        ({"stage": "dpo"}, "stage was sft and is now dpo"),
    ],
)
def test_another_kind_of_run_is_no_resume(tuning, changes, message):
    before = snapshot(fit(tuning(stop_step=1, **LORA)).out_dir)
    config = tuning(**LORA | changes)
    with pytest.raises(InputError, match=message):
        fit(config)
    assert snapshot(config.out_dir) == before


def test_overwriting_leaves_no_reference_behind(tuning):
    fit(tuning("dpo", max_steps=1))
    assert not list(Path(fit(tuning(max_steps=1, overwrite=True)).out_dir).glob("reference*"))


@pytest.mark.parametrize(("stage", "kind"), KINDS, ids=str)
def test_a_bad_step_is_skipped_and_can_be_replayed(tuning, stage, kind):
    config = tuning(stage, "tied", **kind)
    at_steps(Trainer(config), [2], "layers.1.mlp", lambda output: output * torch.nan).fit()
    assert column(config, "skipped") == [False, True, False, False]
    assert "no module gives a non-finite value" in replay(Path(config.out_dir, "incidents/step-00000002"))


@pytest.mark.parametrize(("stage", "kind"), [KINDS[1], KINDS[2]], ids=str)
def test_the_profiler(tuning, minilm, stage, kind):
    status, out, _ = minilm("profile", *as_flags(tuning(stage, profile_interval=2, **kind)))
    assert status == 0 and "backward" in out


@pytest.mark.parametrize(("stage", "make"), [("sft", conversations), ("dpo", pairs)])
def test_untouched_defaults_on_little_data(bases, tmp_path, minilm, stage, make):
    path, out = write_records(tmp_path / "few.jsonl", make(60)), tmp_path / "run"
    status, said, _ = minilm(stage, "--init_from", bases / "tied", "--data_path", path, "--out_dir", out)
    assert status == 0 and f"for {stage} in ChatML" in said and "of adamw" in said
    last = metrics(Config(out_dir=out))[-1]
    assert last["step"] > 2 and math.isfinite(last["val_loss"])
    assert "nothing to do" in minilm(stage, "--init_from", bases / "tied", "--data_path", path, "--out_dir", out)[1]
    assert minilm("report", out)[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("sft --data_path {sft}", "give --init_from"),
        ("pretrain --lora_rank 2", "give --init_from"),
        ("sft --init_from {base}", "needs conversations"),
        ("pretrain --data_path {sft}", "`minilm sft`"),
        ("pretrain --data_path {dpo}", "`minilm dpo`"),
        ("sft --init_from {base} --data_path {dpo}", "`minilm dpo`"),
        ("dpo --init_from {base} --data_path {sft}", "`minilm sft`"),
        ("sft --init_from {base} --data_path {text}", "`minilm pretrain`"),
        ("sft --init_from {base} --data_path {sft} --max_seq_len 8", "too long for --max_seq_len"),
        ("sft --init_from {base} --data_path {sft} --quantize nf4", "needs --lora_rank"),
        ("sft --init_from {base} --data_path {sft} --lora_rank 2 --lora_targets q_prj", "q_proj"),
        ("sft --init_from {base} --data_path {sft} --dpo_beta 0.5", "belongs to `minilm dpo`"),
        ("sft --init_from {base} --data_path {sft} --chat_template absent.jinja", "absent.jinja"),
        ("sft --init_from {base} --data_path {sft} --chat_template {{%if", "cannot be used"),
        ("sft --init_from {base} --data_path {sft} --no_document_mask", "never see each other"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(minilm, bases, data, corpus, tmp_path, flags, message):
    names = {"sft": data / "sft.jsonl", "dpo": data / "dpo.jsonl", "text": corpus, "base": bases / "chat"}
    status, out, error = minilm(*flags.format(**names).split(), "--out_dir", tmp_path / "run")
    assert (status, out) == (2, "") and message in error.splitlines()[-1] and error.count("\n") <= 2
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_dry_run_fits_qlora_of_llama_2_in_8_gib():
    flags = "--stage sft --preset llama2-7b --lora_rank 16 --quantize nf4 --max_seq_len 1024 --batch_size 1"
    (rank,) = dry_run(Config.from_args(flags.split()), target="rtx4090").ranks
    adapters = 32 * 16 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    assert rank.peak_reserved_bytes < 8 * 2**30
    assert rank.breakdown["optimizer"] == pytest.approx(8 * adapters, rel=0.01)
    assert rank.breakdown["gradients"] <= 4 * adapters


@pytest.mark.parametrize(
    ("stage", "world_size", "changes"),
    [
        ("sft", 1, LORA | {"quantize": "nf4", "dtype": "bfloat16"}),
        slow("sft", 1, {}),
        slow("sft", 2, LORA | {"parallel": "fsdp"}),
        slow("dpo", 1, {}),
        slow("dpo", 2, LORA),
    ],
    ids=str,
)
def test_the_dry_runs_peak_is_a_real_runs(tuning, stage, world_size, changes):
    config = tuning(stage, max_steps=10, num_workers=0, **changes)
    (real,) = succeed(world_size, real_peak, config, {})[0]
    simulated = dry_run(config, world_size=world_size, target="cpu").ranks[0].peak_allocated_bytes
    assert real * 0.995 <= simulated <= real * 1.05  # it takes every token for a target


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_a_hook_that_does_nothing_changes_nothing(tuning, stage):
    assert_same_run(fit_with_idle_hooks(tuning(stage, name="hooked")), fit(tuning(stage)))


def test_a_changed_template_is_noticed_beside_a_users_own_config_json(tuning, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (file := tmp_path / "mine.jinja").write_text(PLAIN)
    config = fit(tuning(chat_template=str(file), stop_step=1))
    file.write_text(PLAIN.replace("brief", "long"))
    with pytest.raises(InputError, match="chat_template was"):
        fit(replace(config, stop_step=2))


def test_tuning_into_a_pretraining_runs_folder_names_the_stage(tuning, finished_run):
    with pytest.raises(InputError, match="stage was pretrain and is now sft"):
        fit(tuning(out_dir=finished_run.out_dir))


def test_a_flag_without_effect_binds_no_later_job(tuning):
    fit(tuning(stop_step=1, image_max_pixels=1000))
    assert_same_run(fit(tuning()), fit(tuning(name="whole")))


def test_a_run_without_a_checkpoint_follows_a_model_that_has_moved(make_config, finished_run):
    config = fit(make_config("further", init_from=finished_run.out_dir, max_steps=2))
    expected = curve(config)
    shutil.rmtree(Path(config.out_dir, "checkpoints"))
    moved = Path(finished_run.out_dir).rename(f"{finished_run.out_dir}-moved")
    assert curve(fit(replace(config, init_from=moved))) == expected
