"""The weight decay that data gets once it repeats."""

import json
import math
import random
import string
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from minilm import Trainer
from tests.helpers import assert_same_run, column, documents, fit, metrics, write_jsonl


@pytest.fixture
def little(tmp_path):
    return write_jsonl(tmp_path / "little.jsonl", documents(30))


def epoch_tokens(config):
    return json.loads((Path(config.out_dir) / "run.json").read_bytes())["epoch_tokens"]


@pytest.mark.slow
def test_many_epochs_end_near_their_best(make_config, tmp_path):
    """The words are drawn at random, so all that can be learnt beyond their frequencies is the training text itself."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=4)) for _ in range(200)]
    texts = [" ".join(draw.choices(words, [1 / rank for rank in range(1, 201)], k=40)) for _ in range(350)]
    settings = {
        "data_path": write_jsonl(tmp_path / "train.jsonl", texts[:250]),
        "val_path": write_jsonl(tmp_path / "held-out.jsonl", texts[250:]),
        **{"tokenizer": None, "vocab_size": 700, "dim": 64, "batch_size": 32},
        **{"max_steps": None, "epochs": 16, "eval_interval": 20},
    }
    default, without = (
        [line["val_loss"] for line in metrics(fit(make_config(name, **settings | changes))) if "val_loss" in line]
        for name, changes in (("default", {}), ("without", {"repeat_decay": 0}))
    )
    assert without[-1] > 1.1 * min(without)
    assert default[-1] < min(1.01 * min(default), min(without))


@pytest.mark.parametrize(("optimizer", "ratio"), [("muon", 1), ("adamw", 1 / 2.2)])
def test_a_row_without_a_gradient_shrinks_as_the_manual_says(make_config, little, optimizer, ratio):
    settings = {"tie_embeddings": False, "vocab_size": 1000, "learning_rate": 0.02, "optimizer": optimizer}
    config = make_config(data_path=little, max_steps=60, repeat_decay=0.1, **settings)
    trainer = Trainer(config)
    unused = trainer.model.embed_tokens.weight[-1]
    expected, shares = unused.detach().clone(), []
    for stats in trainer.steps():
        size = epoch_tokens(config)
        shares.append(min(0.1 * 1.3 * math.sqrt(max(0, stats.tokens / size - 1)) / size, 1 / 10_000))
        expected *= 1 - ratio * 128 * shares[-1] * stats.lr / 0.02
        torch.testing.assert_close(unused.detach(), expected, rtol=1e-5, atol=0)
    assert shares[0] == 0 and any(0 < each < 1 / 10_000 for each in shares) and shares[-1] == 1 / 10_000


def test_the_first_epoch_is_as_without_it_and_a_resume_changes_nothing(make_config, little):
    whole = fit(make_config("whole", data_path=little, max_steps=40))
    without = fit(make_config("without", data_path=little, max_steps=40, repeat_decay=0))
    first = epoch_tokens(whole) // 128 + 1
    assert column(whole, "loss")[:first] == column(without, "loss")[:first]
    assert column(whole, "loss")[first] != column(without, "loss")[first]
    stopped = fit(make_config(data_path=little, max_steps=40, stop_step=30))
    assert_same_run(fit(replace(stopped, stop_step=None)), whole)


def test_a_branch_on_the_same_data_goes_on_as_its_parent(make_config, little):
    whole = fit(make_config("whole", data_path=little, max_steps=40))
    parent = fit(make_config("parent", data_path=little, max_steps=40, stop_step=20))
    branch = fit(make_config(data_path=little, max_steps=40, branch_from=parent.out_dir))
    assert column(branch, "loss")[-20:] == column(whole, "loss")[-20:]


@pytest.mark.parametrize("start", ["init_from", "branch_from"])
def test_what_was_learnt_from_other_data_is_not_decayed_away(make_config, little, start):
    settings = {"data_path": little, "max_steps": 60, start: fit(make_config("earlier")).out_dir}
    assert_same_run(fit(make_config(**settings)), fit(make_config("without", **settings, repeat_decay=0)))


def test_a_small_source_that_repeats_within_a_large_mix_brings_no_decay(make_config, corpus, tmp_path):
    small = write_jsonl(tmp_path / "small.jsonl", documents(5, seed=1))
    settings = {"data_path": ["0.5", corpus, "0.5", small], "max_steps": 30}
    config = fit(make_config(**settings))
    assert epoch_tokens(config) < 10 * 128
    assert_same_run(config, fit(make_config("without", **settings, repeat_decay=0)))
