"""Fine-tuning on several processes, against one."""

from dataclasses import replace

import pytest
import torch

from minilm import InputError, Trainer, load
from tests.finetune.parts import assert_close, conversations, gradients_at, pairs, write_records
from tests.helpers import fit, metrics, succeed

LORA, FSDP = {"lora_rank": 3}, {"parallel": "fsdp"}
QLORA = LORA | {"quantize": "nf4"}
RING = {"cp": 2, "cp_method": "ring"}


def case(stage, base, kind, world_size, layout, slow=True):
    name = "-".join([stage, base, str(world_size), *(f"{k}={v}" for k, v in (kind | layout).items())])
    return pytest.param(stage, base, kind, world_size, layout, id=name, marks=[pytest.mark.slow] * slow)


def assert_same_metrics(ours, theirs):
    for line, expected in zip(metrics(ours), metrics(theirs), strict=True):
        # At a margin of 0 the accuracy is rounding's.
        for name in expected.keys() - {"step_time_ms", "tokens_per_s", "reward_accuracy"}:
            assert line[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-5), (name, line["step"])


@pytest.mark.parametrize(
    ("stage", "base", "kind", "world_size", "layout"),
    [
        case("sft", "chat", {}, 2, {}),
        case("sft", "chat", {}, 2, FSDP),
        case("sft", "tied", {}, 2, {"tp": 2, "batch_size": 2}, slow=False),
        case("sft", "chat", {}, 2, {"cp": 2, "batch_size": 2}, slow=False),
        case("sft", "tied", {}, 2, {"pp": 2}),
        case("sft", "moe", {}, 2, {"ep": 2}),
        case("sft", "tied", LORA, 2, {}, slow=False),
        case("sft", "untied", LORA, 2, FSDP),
        case("sft", "tied", LORA, 2, {"parallel": "zero2", "recompute": "selective"}),
        case("sft", "tied", LORA, 2, {"pp": 2}, slow=False),
        case("sft", "untied", LORA, 3, {"pp": 3}),
        case("sft", "untied", LORA, 4, FSDP | {"cp": 2}),
        case("sft", "moe", LORA, 2, {"ep": 2}),
        case("sft", "tied", QLORA, 2, {}),
        case("sft", "moe", QLORA, 2, FSDP, slow=False),
        case("sft", "chat", QLORA, 4, FSDP | {"pp": 2}),
        case("dpo", "chat", {}, 2, {}),
        case("dpo", "chat", {}, 2, FSDP, slow=False),
        case("dpo", "tied", {}, 4, {"tp": 2, "cp": 2}),
        case("dpo", "chat", {}, 2, {"cp": 2}),
        case("dpo", "tied", {}, 2, {"pp": 2}),
        case("dpo", "moe", {"aux_loss_weight": 0.1}, 2, {"ep": 2}),
        case("dpo", "chat", LORA, 2, {"pp": 2}),
        case("sft", "chat", LORA, 2, RING | {"batch_size": 2}),
        case("dpo", "deepseek", {}, 2, RING),
        case("sft", "deepseek", {}, 2, {"tp": 2, "ep": 2}),
        case("sft", "deepseek", LORA, 2, {"pp": 2, "pp_schedule": "dualpipev"}),
        case("dpo", "deepseek", {}, 2, {"pp": 2, "pp_schedule": "dualpipev"}),
        case("dpo", "deepseek", QLORA, 2, {"pp": 2, "pp_schedule": "interleaved"}),
        case("dpo", "tied", QLORA, 2, FSDP),
    ],
)
def test_a_layout_gives_one_process_its_gradients(tuning, stage, base, kind, world_size, layout):
    """Of the second step: in the first, LoRA's A has none and DPO's margins are 0."""
    settings = kind | {"max_steps": 3, "warmup_iters": 0, "learning_rate": 5e-4}
    plain, other = tuning(stage, base, "plain", **settings), tuning(stage, base, "other", **settings | layout)
    expected, by_rank = gradients_at(2, plain), succeed(world_size, gradients_at, 2, other)
    assert set().union(*by_rank) == set(expected)
    for gradients in filter(None, by_rank):
        assert_close(gradients, expected, 1e-4)
    assert_same_metrics(other, plain)


@pytest.mark.parametrize(("stage", "make"), [("sft", conversations), ("dpo", pairs)])
def test_a_rank_that_gets_only_padding(tuning, tmp_path, stage, make):
    settings = {"data_path": write_records(tmp_path / "two.jsonl", make(2)), "max_steps": None, "epochs": 1}
    other = succeed(2, fit, tuning(stage, name="other", **settings | FSDP))[0]
    assert_same_metrics(other, fit(tuning(stage, **settings)))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_adapters_resume_under_another_layout(tuning, stage):
    plain, other = fit(tuning(stage, "tied", "plain", **QLORA)), tuning(stage, "tied", **QLORA)
    for step, (world_size, layout) in enumerate([(2, FSDP), (2, {"pp": 2}), (1, {}), (2, {})], 1):
        succeed(world_size, fit, replace(other, stop_step=step, **layout))
    assert_same_metrics(other, plain)
    torch.testing.assert_close(*(load(each.out_dir)[0].state_dict() for each in (other, plain)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [(LORA | {"tp": 2}, "--lora_rank together with --tp"), (QLORA | {"ep": 2}, "--quantize together with --ep")],
)
def test_the_others_are_refused_by_name(tuning, monkeypatch, changes, message):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=message):
        Trainer(tuning(base="moe", **changes))
