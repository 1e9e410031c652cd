"""The losses and their gradients, against `transformers` on one example at a time."""

import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from minilm import Trainer
from minilm.pretrained.export import export
from minilm.pretrained.huggingface_weights import their_name
from tests.finetune.parts import (
    assert_close,
    conversations,
    gradients_at,
    pairs,
    their_loss,
    their_model,
    turns,
    write_records,
)
from tests.helpers import column, fit, metrics

ALL_AT_ONCE = {"global_batch_size": 12, "grad_clip": 0, "max_steps": None}


def their_gradients(model, ours):
    return {name: model.get_parameter(their_name(name)).grad for name in ours}


@pytest.mark.parametrize(
    "changes", [{}, {"batch_size": 12}, {"batch_size": 3, "use_flash_attn": False, "recompute": "full"}], ids=str
)
def test_sft_is_the_mean_over_the_answers_tokens(tuning, bases, tmp_path, changes):
    records = conversations(14)
    path = write_records(tmp_path / "few.jsonl", records)
    config = tuning(data_path=path, **ALL_AT_ONCE | changes)
    ours = gradients_at(1, config)

    model, tokenizer = their_model(bases / "chat")
    losses, counts = zip(*(their_loss(model, tokenizer, each["messages"]) for each in records), strict=True)
    loss = sum(losses) / sum(counts)
    loss.backward()
    assert column(config, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_close(ours, their_gradients(model, ours), 1e-4)


def their_dpo(model, reference, tokenizer, records, beta):
    def preference(which, record):
        chosen, rejected = (turns(record["prompt"], record[side]) for side in ("chosen", "rejected"))
        return their_loss(which, tokenizer, rejected)[0] - their_loss(which, tokenizer, chosen)[0]

    margins = torch.stack([beta * (preference(model, each) - preference(reference, each)) for each in records])
    return -F.logsigmoid(margins).mean(), margins


def test_dpo_is_the_sigmoid_loss_against_the_first_model(tuning, bases, data, tmp_path, minilm):
    """In the first step the margins are all 0, so the second is the one that tells."""
    records = pairs(10)
    settings = {"data_path": write_records(tmp_path / "few.jsonl", records), "dpo_beta": 0.3, "grad_clip": 0}
    settings |= {"max_seq_len": 640, "global_batch_size": 2}  # which is an epoch
    config = fit(tuning("dpo", stop_step=1, learning_rate=3e-4, **settings))
    export(config.out_dir, tmp_path / "after-one")
    measured = json.loads(minilm("eval", config.out_dir, "--json")[1])
    ours = gradients_at(2, replace(config, stop_step=None))

    (model, tokenizer), (reference, _) = their_model(tmp_path / "after-one"), their_model(bases / "chat")
    loss, margins = their_dpo(model, reference, tokenizer, records, 0.3)
    loss.backward()
    first, second, *_ = metrics(config)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6) and first["reward_margin"] == pytest.approx(
        0, abs=1e-5
    )
    assert second["loss"] == pytest.approx(loss.item(), rel=1e-4) and second["loss"] < 0.6
    assert second["reward_margin"] == pytest.approx(margins.mean().item(), rel=1e-4)
    assert second["reward_accuracy"] == pytest.approx((margins > 0).float().mean().item())
    assert_close(ours, their_gradients(model, ours), 1e-4)

    loss, margins = their_dpo(model, reference, tokenizer, pairs(9, seed=1), 0.3)
    assert measured["pairs"] == 9 and measured["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert measured["reward_accuracy"] == pytest.approx((margins > 0).float().mean().item())


@pytest.mark.parametrize(
    ("base", "changes"),
    [("tied", {}), ("tied", {"lora_rank": 2}), ("moe", {"lora_rank": 2, "quantize": "nf4"})],
    ids=str,
)
def test_dpo_starts_at_ln_2_and_learns_the_preference(tuning, minilm, base, changes):
    config = fit(tuning("dpo", base, max_steps=12, learning_rate=0.01, **changes))
    first, *_, last = metrics(config)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert last["val_loss"] < 0.65 and last["val_reward_accuracy"] > 0.7
    assert json.loads(minilm("eval", config.out_dir, "--json")[1])["loss"] == pytest.approx(last["val_loss"], rel=1e-4)


def test_validation_is_of_the_answers_too(tuning, data, tmp_path, minilm):
    config = fit(tuning(lora_rank=2))
    export(config.out_dir, tmp_path / "merged")
    model, tokenizer = their_model(tmp_path / "merged")
    losses, counts = zip(*(their_loss(model, tokenizer, each["messages"]) for each in conversations(9, 1)), strict=True)
    expected = pytest.approx(sum(losses).item() / sum(counts), rel=1e-5)
    assert metrics(config)[-1]["val_loss"] == expected
    for args in ([config.out_dir], [tmp_path / "merged", "--data_path", data / "sft.val.jsonl"]):
        measured = json.loads(minilm("eval", *args, "--json")[1])
        assert (measured["loss"], measured["tokens"]) == (expected, sum(counts))


@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float16", "lora_rank": 2},
        {"dtype": "bfloat16", "lora_rank": 2, "quantize": "nf4"},
        {"lora_rank": 2, "recompute": "selective", "profile": True},
        pytest.param({"compile": "true", "lora_rank": 2, "quantize": "nf4"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_ways_to_compute_give_the_same(tuning, stage, changes):
    same = {name: changes[name] for name in changes.keys() & {"lora_rank", "quantize"}}
    other, plain = fit(tuning(stage, "tied", "other", **changes)), fit(tuning(stage, "tied", **same))
    rel = 0.05 if "dtype" in changes else 1e-4
    assert not any(column(other, "skipped"))
    assert column(other, "loss") == pytest.approx(column(plain, "loss"), rel=rel)
    assert column(other, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=2 * rel)


def test_a_loss_of_ones_own_sees_only_the_answers(tuning):
    def loss_fn(logits, batch):
        return F.cross_entropy(logits.flatten(0, -2), batch.targets.flatten(), reduction="sum")

    own = tuning(name="own", batch_size=4)
    Trainer(own, loss_fn=loss_fn).fit()
    assert column(own, "loss") == pytest.approx(column(fit(tuning()), "loss"), rel=1e-5)
