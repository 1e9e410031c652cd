"""Budgets, schedules, and a run that is extended."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from minilm import Config, InputError, PackedDataset, Trainer
from minilm.config.defaults import with_device_batch
from minilm.config.hardware import TARGETS
from minilm.config.spec import resolve
from minilm.optim.optimizer import learning_rate
from tests.helpers import assert_same_run, column, fit, optimizers_of


def rates(**settings):
    spec = resolve(Config(**{"max_steps": 10, "learning_rate": 1, "min_lr": 0, "warmup_iters": 2} | settings))
    return [learning_rate(spec, step) for step in range(1, 11)]


@pytest.mark.parametrize(
    ("written", "tokens"), [("2e9", 2 * 10**9), ("2B", 2 * 10**9), ("300M", 3 * 10**8), ("5.12k", 5120), (1.1e3, 1100)]
)
def test_a_budget_as_people_write_it(written, tokens):
    assert Config(max_tokens=written).max_tokens == tokens


@pytest.mark.parametrize(
    "setting",
    [{"max_tokens": each} for each in ("2X", "0", "-1k", "1.5")]
    + [{"adam_betas": each} for each in (0.9, (0.9, 1), "a b", (0.9, 0.9, 0.9))]
    + [{"decay_iters": -1}],
    ids=str,
)
def test_bad_values_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Config(**setting)


def test_a_budget_is_so_many_steps(make_config, reference_run, capsys):
    config = fit(make_config(max_steps=None, max_tokens=12 * 128 - 127))  # the step that reaches it is whole
    assert_same_run(config, reference_run)
    assert len(list(PackedDataset(config))) == 12
    fit(config)
    assert "has reached --max_tokens 1409" in capsys.readouterr().out
    longer = fit(Config.from_args(["--config", f"{config.out_dir}/config.yaml", "--max_tokens", "2.048k"]))
    assert column(longer, "tokens")[-1] == 2048


def test_a_small_budget_lowers_a_gpus_default_batch():
    config, h100 = Config.from_args(["--preset", "gpt2-124m", "--max_tokens", "10M"]), TARGETS["h100"].hardware
    assert with_device_batch(config, h100).global_batch_size == 8


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lr_schedule": "constant"}, [0.5] + [1] * 9),
        ({"decay_iters": 4}, [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]),
        ({"decay_iters": 0.2}, [0.5] + [1] * 7 + [0.5, 0]),
        ({"decay_iters": 0}, [0.5] + [1] * 9),
        ({"lr_schedule": "linear", "decay_iters": 6}, [0.5, 1, 0.75, 0.5, 0.25, 0, 0, 0, 0, 0]),
        ({"lr_schedule": "cosine", "decay_iters": 0.5}, [0.5, 1, 0.75, 0.25, 0, 0, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_schedules(settings, expected):
    assert rates(**settings) == pytest.approx(expected)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("written", [["0.8", "0.9"], ["0.8,0.9"]])
def test_adams_betas(make_config, optimizer, written):
    betas = Config.from_args(["--adam_betas", *written]).adam_betas
    trainer = Trainer(make_config(optimizer=optimizer, adam_betas=betas))
    (adamw,) = (each for each in optimizers_of(trainer) if isinstance(each, torch.optim.AdamW))
    assert {group["betas"] for group in adamw.param_groups} == {(0.8, 0.9)}


def test_a_finished_run_that_is_extended_warms_up_again(make_config):
    whole = fit(replace(fit(make_config("whole", learning_rate=0.01)), max_steps=60))
    curve = column(whole, "lr")
    assert curve[11] == pytest.approx(1e-4) and curve[-1] == pytest.approx(1e-4)
    assert all(0 < after - before < 0.0011 for before, after in pairwise(curve[11:21]))
    assert curve[22:] == column(fit(make_config("long", learning_rate=0.01, max_steps=60)), "lr")[22:]

    halves = replace(fit(make_config(learning_rate=0.01)), max_steps=60)
    fit(replace(halves, stop_step=15))
    assert_same_run(fit(halves), whole)


def test_a_run_that_has_not_decayed_needs_no_second_warm_up(make_config):
    config = fit(replace(fit(make_config(lr_schedule="constant", learning_rate=0.01)), max_steps=20))
    assert set(column(config, "lr")) == {0.01}
