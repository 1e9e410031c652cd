"""A researcher's own settings, and their own model."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from minilm import Config, Decoder, InputError, ModelConfig, Trainer, load
from minilm.config.extra import QuotingDumper
from minilm.config.model import model_config
from tests.helpers import fit

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TEXTS = st.sampled_from(["1e-3", "None", "no", "010", "true", ".5", "[1]", '"a"', ""]) | st.text(max_size=5)


class Scaled(Decoder):
    def __init__(self, shape: ModelConfig, scale):
        super().__init__(shape)
        self.scale = scale


def scaled(config):
    return Scaled(model_config(config), config.extra["scale"])


def test_flags_and_files_give_values_of_the_types_that_they_spell(tmp_path):
    words = [
        "rate=1e-3",
        "n=4",
        "half=.5",
        "on=False",
        "off=TRUE",
        "pos=none",
        "id=007",
        "at=[1,2]",
        "sum=a=b",
        "x=nan",
    ]
    values = {"rate": 1e-3, "n": 4, "half": 0.5, "on": False, "off": True, "pos": "none", "id": "007", "at": [1, 2]}
    values |= {"sum": "a=b", "x": "nan"}
    assert repr(Config.from_args(["--extra", *words[:3], "--extra", *words[3:]]).extra) == repr(
        Config(extra=values).extra
    )
    (tmp_path / "a.yaml").write_text("extra:\n" + "".join(f"  {word.replace('=', ': ', 1)}\n" for word in words))
    assert Config.from_args(["--config", tmp_path / "a.yaml", "--extra=n=5"]).extra == values | {"n": 5}


@given(st.recursive(SCALARS | TEXTS, lambda inner: st.lists(inner, max_size=2), max_leaves=4))
def test_a_runs_config_yaml_gives_every_value_back(tmp_path_factory, value):
    file = tmp_path_factory.getbasetemp() / "extra.yaml"
    file.write_text(yaml.dump({"extra": {"a": value}}, Dumper=QuotingDumper), encoding="utf-8")
    assert repr(Config.from_args(["--config", file]).extra) == repr({"a": value})


@pytest.mark.parametrize("extra", [["a"], "a b=1", {1: 2}, {"a": Path()}, {"a": float("nan")}, {"a": "\ud800"}, 3])
def test_what_cannot_be_stored_is_refused(extra):
    with pytest.raises(InputError, match="extra"):
        Config(extra=extra)


def test_they_are_stored_reach_model_fn_and_must_match_on_a_resume(make_config):
    config = make_config(extra={"scale": 2, "at": (1, 2), "tag": "1e-3"}, max_steps=4, save_interval=2)
    Trainer(replace(config, stop_step=2), model_fn=scaled).fit()
    stored = {"at": [1, 2], "scale": 2, "tag": "1e-3"}
    assert json.loads(Path(config.out_dir, "run.json").read_bytes())["settings"]["extra"] == stored
    assert load(config.out_dir, model_fn=scaled)[0].scale == 2
    for other in (stored | {"scale": 3}, stored | {"new": 1}, {"scale": 2}):
        with pytest.raises(InputError, match="extra was"):
            Trainer(replace(config, extra=other), model_fn=scaled)
    assert Trainer(Config.from_args(["--config", Path(config.out_dir, "config.yaml")]), model_fn=scaled).fit().step == 4

    changed = {"branch_from": config.out_dir, "max_steps": 6, "extra": {"scale": 3}}
    branch = Config(**changed, out_dir=Path(config.out_dir).with_name("branch"))
    Trainer(replace(branch, stop_step=5), model_fn=scaled).fit()
    trainer = Trainer(branch, model_fn=scaled)
    assert (trainer.model.scale, trainer.config.extra, trainer.fit().step) == (3, stored | {"scale": 3}, 6)


def test_a_trainers_config_is_resolved_and_a_copy(make_config):
    trainer = Trainer(make_config(learning_rate=None, ffn_dim=None, dtype="auto", extra={"a": [1]}))
    config = trainer.config
    assert (config.vocab_size, config.ffn_dim) == (300, trainer.model.config.ffn_dim) and config.dtype != "auto"
    assert max(stats.lr for stats in trainer.steps()) == pytest.approx(config.learning_rate)
    config.extra["a"].append(2)
    assert trainer.config.extra == {"a": [1]}


def test_load_refuses_other_classes_that_would_take_the_weights(make_config):
    custom, plain = make_config(extra={"scale": 2}, max_steps=1), fit(make_config("plain", max_steps=1))
    Trainer(custom, model_fn=scaled).fit()
    with pytest.raises(InputError, match="trained Scaled, and model_fn gives Decoder"):
        load(custom.out_dir, model_fn=lambda config: Decoder(model_config(config)))
    with pytest.raises(InputError, match="trained Decoder, and model_fn gives Scaled"):
        load(plain.out_dir, model_fn=lambda config: Scaled(model_config(config), 1))
    load(plain.out_dir, model_fn=lambda config: Decoder(model_config(config)))
