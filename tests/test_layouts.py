"""Every axis and their combinations, against one process."""

import pytest

from minilm import Trainer
from tests.helpers import metrics, randomise, succeed, whole

# Nothing divides evenly that need not: three layers, and 301 entries.
DENSE = {"n_layers": 3, "vocab_size": 301, "qkv_bias": True}
MOE = DENSE | {"use_moe": True, "n_shared_experts": 1, "tie_embeddings": False, "document_mask": True}
RUN = {"global_batch_size": 8, "batch_size": 1, "max_steps": 10, "eval_interval": 5, "eval_tokens": 300}
FSDP = {"parallel": "fsdp"}


def first_gradients(config):
    trainer = Trainer(config)
    randomise(trainer.model)
    for stats in trainer.steps():
        if stats.step == 1:
            gradients = {name: whole(parameter.grad) for name, parameter in trainer.model.named_parameters()}
    return gradients


def assert_same_curve(ours, theirs, rel=1e-3):
    for line, expected in zip(metrics(ours), metrics(theirs), strict=True):
        for name in expected.keys() - {"step_time_ms", "tokens_per_s"}:
            assert line[name] == pytest.approx(expected[name], rel=rel), (name, line["step"])


def case(world_size, kind, layout, slow=False):
    name = "-".join(
        [str(world_size), "moe" if "use_moe" in kind else "dense", *(f"{k}={v}" for k, v in layout.items())]
    )
    return pytest.param(world_size, kind, layout, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("world_size", "kind", "layout"),
    [
        case(2, DENSE, {"parallel": "zero2", "batch_size": 2}),
        case(2, DENSE, {"tp": 2, "batch_size": 4}),
        case(2, MOE, {"cp": 2, "batch_size": 4}),
        case(2, MOE, {"ep": 2, "batch_size": 2}),
        case(2, DENSE, {"pp": 2, "batch_size": 8}),
        case(4, DENSE, FSDP | {"shard_size": 2}),
        case(4, DENSE, FSDP | {"tp": 2, "batch_size": 4}),
        case(4, DENSE, FSDP | {"cp": 2, "batch_size": 4}),
        case(4, MOE, FSDP | {"ep": 2, "batch_size": 2}),
        case(4, DENSE, {"tp": 2, "pp": 2, "batch_size": 4}),
        case(8, DENSE, FSDP | {"tp": 2, "pp": 2, "batch_size": 2}, slow=True),
        case(2, MOE, {"tp": 2, "batch_size": 8, "recompute": "selective"}, slow=True),
        case(4, DENSE, {"cp": 4, "batch_size": 8, "recompute": "full"}, slow=True),  # more ranks than KV heads
        case(3, DENSE | {"n_layers": 4}, {"pp": 3, "batch_size": 2, "optimizer": "adamw"}, slow=True),
        case(4, MOE, {"tp": 2, "batch_size": 4, "optimizer": "adamw"}, slow=True),
        case(4, MOE, {"tp": 2, "cp": 2, "batch_size": 8, "recompute": "selective"}, slow=True),
        case(4, MOE, {"ep": 2, "batch_size": 2, "recompute": "selective"}, slow=True),
        case(4, MOE, {"ep": 2, "pp": 2, "batch_size": 2, "recompute": "full"}, slow=True),
        case(4, MOE, {"ep": 2, "cp": 2, "shard_size": 2, "batch_size": 2, "recompute": "full"}, slow=True),
        case(4, MOE, {"parallel": "zero2", "pp": 2, "recompute": "selective"}, slow=True),
        case(4, DENSE, {"cp": 2, "pp": 2, "batch_size": 4}, slow=True),
        case(6, MOE | {"max_steps": 4}, FSDP | {"tp": 2, "global_batch_size": 6, "batch_size": 2}, slow=True),
        case(8, DENSE | {"max_steps": 4}, {"shard_size": 2, "pp": 2}, slow=True),
        case(
            8, DENSE | {"max_steps": 4}, {"parallel": "zero2", "shard_size": 2, "tp": 2, "recompute": "full"}, slow=True
        ),
    ],
)
def test_a_layout_gives_one_process_its_gradients_and_curve(make_config, world_size, kind, layout):
    other = make_config("other", **RUN | kind | layout)
    same = {"global_batch_size": other.global_batch_size, "batch_size": 2, "optimizer": other.optimizer}
    plain = make_config("plain", **RUN | kind | same)
    expected, by_rank = first_gradients(plain), succeed(world_size, first_gradients, other)
    assert set().union(*by_rank) == set(expected)
    for gradients in by_rank:
        for name, gradient in gradients.items():
            assert (gradient - expected[name]).abs().max() <= 1e-5 * expected[name].abs().max(), name
    assert_same_curve(other, plain)
