"""What a run says and stores about itself is true."""

import io
import re
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from minilm import Config, Decoder, InputError, StepStats, Trainer, dry_run
from minilm.config.counterparts import COUNTERPARTS, counterpart
from minilm.config.settings import SETTINGS
from minilm.config.spec import resolve
from minilm.trainer.terminal import ProgressBar
from tests.helpers import as_flags, assert_same_run, column, curve, fit
from tests.trainer.test_evaluation import windowed


def sgd(model, _config):
    return torch.optim.SGD([{"params": model.norm.parameters(), "lr": 9}, {"params": model.layers.parameters()}], 0.25)


def at_a_tenth(model, config):
    return torch.optim.AdamW(model.parameters(), config.learning_rate / 10)


def test_the_records_name_a_researchers_optimizer_and_its_rate(make_config, capsys):
    config = make_config()
    Trainer(config, optimizer_fn=sgd).fit()
    said, text = capsys.readouterr().out, Path(config.out_dir, "config.yaml").read_text()
    assert "of SGD from optimizer_fn, wsd from 0.25 to 0.0025" in said and "muon" not in said + text
    stored = yaml.safe_load(text)
    assert (stored["optimizer"], stored["learning_rate"], stored["min_lr"]) == ("SGD", 0.25, 0.0025)
    assert (max(column(config, "lr")), min(column(config, "lr"))) == pytest.approx((0.25, 0.0025))


@pytest.mark.parametrize("optimizer_fn", [sgd, at_a_tenth])
def test_such_a_config_still_resumes_the_run(make_config, optimizer_fn):
    whole, halves = make_config("whole"), make_config(stop_step=5)
    for config in (whole, halves):
        Trainer(config, optimizer_fn=optimizer_fn).fit()
    Trainer(Config.from_args(["--config", f"{halves.out_dir}/config.yaml"]), optimizer_fn=optimizer_fn).fit()
    assert_same_run(halves, whole)


def test_a_model_of_other_classes_goes_on_only_as_a_branch(make_config, tmp_path):
    Trainer(make_config(stop_step=2), model_fn=windowed).fit()
    Trainer(config := make_config(stop_step=4), model_fn=lambda config: windowed(config)).fit()
    with pytest.raises(InputError, match=r"model_fn gave Decoder with 2 Windowed.* now gives Decoder\..* branch_from"):
        Trainer(make_config(), model_fn=Decoder).fit()
    assert Trainer(Config(branch_from=config.out_dir, out_dir=tmp_path / "branch"), model_fn=Decoder).fit().step == 12


def test_another_width_over_a_runs_config_gets_a_warning(reference_run, caplog):
    flags = ["--config", f"{reference_run.out_dir}/config.yaml"]
    Config.from_args([*flags, "--dim", "32", "--n_layers", "3"])
    assert not caplog.text
    Config.from_args([*flags, "--dim", "64", "--n_heads", "8"])
    assert "but ffn_dim 48, n_kv_heads 2, learning_rate" in caplog.text


def test_a_new_rate_on_a_finished_run_is_said_to_be_unused(finished_run, minilm):
    assert "learning_rate" not in minilm("pretrain", *as_flags(finished_run))[1]
    said = minilm("pretrain", *as_flags(replace(finished_run, learning_rate=0.5)))[1]
    assert "nothing to do" in said and "not 0.5" in said and "--branch_from" in said


class TokensOnly(Decoder):
    def forward(self, tokens):
        return super().forward(tokens), None


class WithAnExtra(Decoder):
    def forward(self, *args, **named):
        return super().forward(*args, **named), None


class Logits(Decoder):
    def forward(self, tokens, targets=None, positions=None):
        return super().forward(tokens, positions=positions), None


class PassesOn(Decoder):
    def forward(self, tokens, targets=None, positions=None, cache=None):
        return super().forward(tokens, targets, positions, cache)


@pytest.mark.parametrize("model_fn", [TokensOnly, WithAnExtra, Logits, PassesOn])
def test_a_decoder_may_give_a_tuple(make_config, reference_run, model_fn):
    config = make_config()
    Trainer(config, model_fn=model_fn).fit()
    assert curve(config)[-1] == pytest.approx(curve(reference_run)[-1], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_the_origin", [False, True])
def test_a_dry_run_does_not_look_at_out_dir(finished_run, make_config, is_the_origin):
    origin = finished_run if is_the_origin else fit(make_config("wider", dim=64))
    report = dry_run(Config(init_from=origin.out_dir, out_dir=finished_run.out_dir))
    assert report.parameters == sum(each.numel() for each in Trainer(origin).model.parameters())


def test_unknown_flags_get_their_counterparts_all_at_once(minilm, tmp_path):
    flags = "--train-iters 5 --save_weight w --lr=1 --bf16 --per_device_train_batch_size 2 --zero_stage 3 --n_layer 2"
    status, _, error = minilm("pretrain", *flags.split())
    assert status == 2 and error.count("\n") == 1 and "warmup_iters" not in error and "aux_loss" not in error
    for ours in ("max_steps", "out_dir", "learning_rate", "dtype bfloat16", "batch_size", "parallel fsdp", "n_layers"):
        assert f"--{ours}" in error
    (tmp_path / "theirs.yaml").write_text("seq-length: 8\nnum_train_epochs: 1\n")
    with pytest.raises(InputError, match=r"use --max_seq_len.*use --epochs"):
        Config.from_args(["--config", tmp_path / "theirs.yaml"])


def test_every_counterpart_is_a_flag_of_ours():
    names = [flag[2:].replace("-", "_") for rows in COUNTERPARTS.values() for row in rows for flag in row.split()]
    assert not set(names) & set(SETTINGS)
    ours = {flag.removeprefix("no_") for name in names for flag in re.findall(r"--(\w+)", counterpart(name))}
    assert len(ours) > 40 and ours <= set(SETTINGS)


@pytest.mark.parametrize("command", ["pretrain", "sft", "dpo", "plan", "profile"])
def test_help_is_about_a_screen_unless_all_is_asked_for(minilm, command):
    usual, everything = minilm(command, "--help")[1], minilm(command, "--help", "all")[1]
    assert len(usual.splitlines()) <= 40 and "\nModel\n" in usual and "--help all" in usual
    assert re.findall(r"^  --(\w+)", everything, re.MULTILINE) == ["preset", "config", *SETTINGS]


def test_progress_has_the_rate_and_the_norm_and_no_wild_estimate():
    bar = ProgressBar(resolve(Config(max_steps=65, log_interval=1)), 0)
    with redirect_stdout(io.StringIO()) as text:
        for step, ms in enumerate([100_000, 30_000, 1000, 1000, 1000], 1):
            bar.show(StepStats(step, 2.0, 0.75, 0.003, step, ms, 1, False))
    lines = text.getvalue().splitlines()
    assert all("lr 0.003  grad_norm 0.75" in line for line in lines)
    assert [re.findall(r"(\S+) left", line) for line in lines] == [[], [], ["01:02"], ["01:01"], ["01:00"]]
