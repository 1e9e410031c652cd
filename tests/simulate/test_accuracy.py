"""The dry run's figures against real runs, as torch.profiler sees them."""

import json
from pathlib import Path

import pytest
import torch

from bench import layouts
from minilm import Trainer
from minilm.config.hardware import Hardware
from minilm.config.spec import resolve
from minilm.model.custom import cross_entropy
from minilm.simulate.estimates import least_bytes
from minilm.simulate.request import Request
from minilm.simulate.worker import simulate
from tests.helpers import DEEPSEEK, fit, succeed

SHAPE = {"dim": 64, "ffn_dim": 192, "max_seq_len": 64, "vocab_size": 512, "max_steps": 10, "num_workers": 0}
MOE = {"use_moe": True, "n_shared_experts": 1}
WIDE = {"dim": 128, "ffn_dim": 384, "max_seq_len": 16, "batch_size": 1}  # so that the peak is not the activations'


def real_peak(config, hooks):
    peak, steps = layouts.real_peak(config, hooks)
    steps.close()
    return [peak]


def simulated(config, world_size=1, rank=0, hardware=Hardware("cpu"), **hooks):  # noqa: B008
    """As `dry_run` does it, but in a process that has torch imported already."""
    hooks = tuple(hooks.get(name) for name in ("model_fn", "optimizer_fn", "loss_fn"))
    place = {"rank": rank, "hardware": hardware, "capacity": None, "expandable": False}
    return succeed(1, simulate, Request(spec=resolve(config, world_size), hooks=hooks, **place))[0].memory


def assert_simulated_as_real(config, world_size=1, **hooks):
    for rank, (real,) in enumerate(succeed(world_size, real_peak, config, hooks)):
        memory = simulated(config, world_size, rank, **hooks)
        print(f"error {memory.peak_allocated_bytes / real - 1:+.3%} of {real:,} in the {memory.phase} phase")
        assert memory.peak_allocated_bytes == pytest.approx(real, rel=0.005)
        if not hooks and not rank:
            assert least_bytes(resolve(config, world_size)) < real


def transformers_model(config):
    import transformers

    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=config.vocab_size, **shape))


class Mixer(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(config.vocab_size, 96), torch.nn.Linear(96, config.vocab_size)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(96, 96) for _ in range(3))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x.cumsum(1)).tanh()
        return self.head(x)


def unfused_adamw(model, _config):
    return torch.optim.AdamW(model.parameters(), 1e-3, foreach=True)


def with_z_loss(logits, batch):
    return cross_entropy(logits, batch) + 1e-4 * logits.logsumexp(-1).square().sum()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("world_size", "changes"),
    [
        (1, {}),
        (1, MOE | {"optimizer": "adamw", "dtype": "bfloat16", "accumulation_steps": 3}),
        (2, {"parallel": "fsdp", "recompute": "full", "dtype": "bfloat16", "accumulation_steps": 2}),
        slow(1, {"dtype": "float16", "recompute": "selective", "tie_embeddings": False}),
        slow(1, {"use_flash_attn": False, "document_mask": True, "optimizer": "adamw"}),
        slow(1, {"max_seq_len": 256, "batch_size": 2, "document_mask": True, "accumulation_steps": 4}),
        slow(1, MOE | {"recompute": "full"}),
        slow(1, MOE | {"recompute": "selective", "ffn_dim": 190}),
        slow(1, WIDE),
        slow(1, WIDE | {"optimizer": "adamw", "vocab_size": 4096}),
        slow(1, WIDE | MOE | {"dtype": "bfloat16"}),
        slow(2, {"accumulation_steps": 3}),
        slow(2, MOE | {"dtype": "bfloat16", "optimizer": "adamw"}),
        slow(2, WIDE),
        slow(2, {"parallel": "fsdp"}),
        slow(2, MOE | {"parallel": "fsdp", "optimizer": "adamw", "recompute": "selective", "n_experts": 3}),
        slow(2, WIDE | {"parallel": "fsdp"}),
        slow(2, WIDE | {"parallel": "fsdp", "optimizer": "adamw", "vocab_size": 4096}),
        (2, {"pp": 2, "n_layers": 3, "accumulation_steps": 6, "batch_size": 2}),
        slow(2, {"parallel": "zero2", "accumulation_steps": 3, "dtype": "bfloat16"}),
        slow(4, {"shard_size": 2, "accumulation_steps": 3}),
        slow(2, {"tp": 2}),
        slow(4, {"tp": 2, "parallel": "fsdp", "dtype": "bfloat16"}),
        slow(4, MOE | {"ep": 2, "n_experts": 2, "parallel": "fsdp"}),
        slow(4, {"pp": 2, "parallel": "zero2", "accumulation_steps": 4}),
        slow(2, {"cp": 2, "recompute": "full"}),
        slow(2, MOE | {"ep": 2, "n_experts": 2}),  # each token visits both, so routing is even
        slow(3, {"pp": 3, "n_layers": 3, "accumulation_steps": 6, "tie_embeddings": False, "optimizer": "adamw"}),
        slow(4, {"pp": 2, "tp": 2, "accumulation_steps": 2, "recompute": "selective"}),
        slow(1, DEEPSEEK),
        slow(2, {"cp": 2, "cp_method": "ring"}),
        slow(2, MOE | {"ep": 2, "tp": 2, "n_experts": 2}),
        slow(2, {"pp": 2, "pp_schedule": "interleaved", "n_layers": 4, "accumulation_steps": 8}),
        slow(2, {"pp": 2, "pp_schedule": "dualpipev", "n_layers": 4, "accumulation_steps": 8}),
    ],
    ids=str,
)
def test_the_peak_is_a_real_runs(make_config, world_size, changes):
    assert_simulated_as_real(make_config(**SHAPE | changes), world_size)


@pytest.mark.parametrize(
    ("world_size", "changes", "hooks"),
    [
        (1, {"batch_size": 1, "max_seq_len": 8}, {"model_fn": Mixer, "optimizer_fn": unfused_adamw}),
        slow(1, {}, {"loss_fn": with_z_loss}),
        slow(2, {"dtype": "bfloat16"}, {"model_fn": Mixer}),
        slow(2, {"parallel": "fsdp", "recompute": "full"}, {"model_fn": transformers_model}),
    ],
)
def test_so_is_that_of_a_researchers_own_parts(make_config, world_size, changes, hooks):
    assert_simulated_as_real(make_config(**SHAPE | changes), world_size, **hooks)


def test_a_real_run_logs_the_same_peak(make_config, capsys):
    config = fit(make_config(**SHAPE))
    (logged,) = json.loads(Path(config.out_dir, "usage.json").read_text())["memory"]
    assert logged["step_peak_allocated_bytes"] == pytest.approx(simulated(config).peak_allocated_bytes, rel=0.005)
    assert f"a step peaks at {logged['step_peak_allocated_bytes'] / 2**20:.2f} MiB allocated" in capsys.readouterr().out


def test_the_breakdown_counts_what_can_be_counted_by_hand(make_config):
    config = make_config(**SHAPE, optimizer="adamw", accumulation_steps=2)
    weights, memory = 4 * sum(p.numel() for p in Trainer(config).model.parameters()), simulated(config)
    kinds = memory.breakdown
    assert (kinds["parameters"], kinds["gradients"], kinds["communication"]) == (weights, weights, 0)
    assert kinds["optimizer"] == pytest.approx(2 * weights, abs=200)  # and the step counts
    assert 1 < kinds["temporaries"] / (2 * 256 * 512 * 4) < 1.2  # mostly the logits and their softmax
    assert sum(kinds.values()) == memory.peak_allocated_bytes and memory.phase == "forward"


@pytest.mark.parametrize("hardware", [Hardware("cuda", True, 9), Hardware("npu", True)], ids=["cuda", "npu"])
def test_an_accelerators_kernels_and_streams_are_simulated(make_config, hardware):
    config = make_config(**SHAPE | MOE, dtype="bfloat16", parallel="fsdp")
    memory = simulated(config, 4, hardware=hardware)
    assert memory.breakdown["temporaries"] > 2 * hardware.matmul_workspace and memory.breakdown["communication"] > 0
    # Even this small model needs a segment of 2 MiB for each of three streams.
    assert memory.peak_reserved_bytes >= max(memory.peak_allocated_bytes + 2**21, 3 * 2**21)
