"""A run keeps what was chosen for it, whatever a later release would choose."""

import shutil
from dataclasses import FrozenInstanceError, fields, replace

import pytest

from minilm import Config
from minilm.config.settings import SETTINGS
from minilm.config.spec import NEW_RUNS, Recipe, resolve
from minilm.run.migrate import RELEASE_1_DEFAULTS
from tests.helpers import assert_same_run, column, documents, fit, write_jsonl
from tests.release_1.test_runs import HERE, RUNS, assert_curve


def scaled(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return 16
    return tuple(map(scaled, value)) if isinstance(value, tuple) else value * 0.1


def later_release(monkeypatch):
    """Every constant of the recipe is another, and so are some defaults and the rule for the heads."""
    monkeypatch.setattr(
        "minilm.config.spec.NEW_RUNS", Recipe(**{name: scaled(value) for name, value in vars(NEW_RUNS).items()})
    )
    monkeypatch.setattr("minilm.config.model._default_heads", lambda *_: 2)
    for name, default in {"weight_decay": 0.7, "batch_size": 2, "lr_schedule": "linear", "n_experts": 2}.items():
        monkeypatch.setattr(SETTINGS[name], "default", default)
        monkeypatch.setitem(Config.__init__.__kwdefaults__, name, default)


def test_a_spec_is_frozen_and_its_config_resolves_to_itself():
    config = Config(dim=512, accumulation_steps=3, max_steps=7)
    spec = resolve(config, 2)
    config.seed = spec.as_config().seed = 5
    assert spec.as_config().seed == 0 and (spec.global_batch_size, spec.learning_rate, spec.steps) == (96, 0.0071, 7)
    assert replace(resolve(spec.as_config(), 2), config=None) == replace(spec, config=None)
    with pytest.raises(FrozenInstanceError):
        spec.steps = 1


@pytest.mark.parametrize("name", [each.name for each in fields(Recipe)])
def test_each_constant_of_the_recipe_is_in_use(make_config, reference_run, tmp_path, monkeypatch, name):
    """Or a run would store one value and train with another."""
    changes = {"optimizer": "adamw"} if name in ("adamw_rate", "adamw_betas") else {}
    changes |= {"init_from": reference_run.out_dir} if name == "init_from_divisor" else {}
    changes |= {"max_steps": 5000, "stop_step": 4} if name == "length_exponent" else {"max_steps": 4}
    if name in ("decay_per_epoch", "shortest_memory"):
        changes |= {"data_path": write_jsonl(tmp_path / "little.jsonl", documents(20)), "max_steps": 12}
    before = fit(make_config("before", **changes))
    monkeypatch.setattr("minilm.config.spec.NEW_RUNS", replace(NEW_RUNS, **{name: scaled(getattr(NEW_RUNS, name))}))
    after = fit(make_config("after", **changes))
    if name == "warms_up_again":
        before, after = (fit(replace(each, max_steps=12)) for each in (before, after))
    assert column(after, "grad_norm") + column(after, "lr") != column(before, "grad_norm") + column(before, "lr")


def test_a_run_keeps_its_recipe_and_defaults_and_a_new_run_gets_new_ones(make_config, monkeypatch):
    shape = {"n_heads": None, "n_kv_heads": None}
    whole = fit(make_config("whole", **shape))
    fit(make_config(stop_step=3, **shape))
    later_release(monkeypatch)
    fit(make_config(stop_step=6, **shape))
    assert_same_run(fit(make_config(**shape)), whole)
    assert column(fit(make_config("new", **shape)), "lr")[0] < column(whole, "lr")[0]


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 0.01),
        ({"dim": 512}, 0.005),
        ({"batch_size": 1}, 0.0071),
        ({"batch_size": 4096}, 0.014),
        ({"max_steps": 8000}, 0.005),
        ({"max_steps": 8000, "batch_size": 64, "optimizer": "adamw"}, 0.003),
    ],
)
def test_the_default_rate_follows_the_width_the_batch_and_the_length(settings, rate):
    assert resolve(Config(**{"max_steps": 500} | settings)).learning_rate == rate


def test_an_extended_run_keeps_its_peak_rate(make_config):
    config = fit(make_config(max_steps=4))
    extended = fit(replace(config, max_steps=8000, stop_step=6, warmup_iters=0))
    assert column(extended, "lr")[-1] == max(column(config, "lr")) == 0.0071


def test_a_value_that_was_given_is_not_taken_for_a_later_default(make_config, monkeypatch):
    whole = fit(make_config("whole", weight_decay=0.7))
    fit(make_config(stop_step=3, weight_decay=0.7))
    later_release(monkeypatch)
    assert_same_run(fit(make_config(weight_decay=0.7)), whole)


@pytest.mark.parametrize("name", ["trained-tokenizer", "read-forward", "continued"])
def test_release_1s_runs_get_release_1s_values(tmp_path, monkeypatch, name):
    assert RELEASE_1_DEFAULTS.keys() <= SETTINGS.keys()
    later_release(monkeypatch)
    assert_curve(shutil.copytree(HERE / "runs", tmp_path / "runs"), name, RUNS[name]["flags"].split())
