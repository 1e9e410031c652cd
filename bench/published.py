"""Dry runs of two published GPU runs, through the hooks, beside the memory that they reported.

The models here keep the tensors that theirs kept for the backward pass, which is all that a dry run sees.
"""

import os
from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from minilm import Config, dry_run
from minilm.batch import Batch
from minilm.config.hardware import GIB
from minilm.config.model import model_config

linear = partial(nn.Linear, bias=False)


class Norm(nn.Module):
    """Left to autograd, which keeps the input in float32 and the normalised values."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.gain * (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, config: Config, heads_first: bool) -> None:
        super().__init__()
        self.shape = shape = model_config(config)
        dim, kv_dim, self.heads_first = shape.dim, shape.n_kv_heads * shape.head_dim, heads_first
        self.norms = nn.ModuleList([Norm(dim), Norm(dim)])
        self.q, self.k, self.v, self.out = linear(dim, dim), linear(dim, kv_dim), linear(dim, kv_dim), linear(dim, dim)
        self.gate, self.up, self.down = (
            linear(dim, shape.ffn_dim),
            linear(dim, shape.ffn_dim),
            linear(shape.ffn_dim, dim),
        )

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attend(self.norms[0](x), turns)
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def attend(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (each(x).unflatten(-1, (-1, self.shape.head_dim)) for each in (self.q, self.k, self.v))
        pairs = (torch.view_as_complex(each.float().unflatten(-1, (-1, 2))) for each in (q, k))
        q, k = [torch.view_as_real(each * turns).flatten(-2).to(x.dtype) for each in pairs]
        k, v = (repeat(each, "b t h d -> b t (h g) d", g=q.shape[2] // each.shape[2]) for each in (k, v))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        if self.heads_first:  # and so is the kernel's output, which then has to be copied
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return self.out(rearrange(F.scaled_dot_product_attention(q, k, v, is_causal=True), "b h t d -> b t (h d)"))


class SelectiveLayer(Layer):
    """torchtitan's rule: keep attention's output, and the first, third and fifth matmul's and so on."""

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        seen: Counter[bool] = Counter()

        def policy(context: Any, operation: Any, *args: Any, **named: Any) -> CheckpointPolicy:
            is_matmul = operation is torch.ops.aten.mm.default
            seen[context.is_recompute] += is_matmul
            keep = seen[context.is_recompute] % 2 if is_matmul else "flash_attention" in str(operation)
            return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(super().forward, x, turns, use_reentrant=False, context_fn=contexts)


class Llama(nn.Module):
    def __init__(self, config: Config, layer: type[Layer], heads_first: bool) -> None:
        super().__init__()
        shape = model_config(config)
        self.embedding = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleList(layer(config, heads_first) for _ in range(shape.n_layers))
        self.norm, self.head = Norm(shape.dim), linear(shape.dim, shape.vocab_size)
        self.turns = torch.ones(shape.max_seq_len, 1, shape.head_dim // 2, dtype=torch.complex64)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, self.turns)
        return self.head(self.norm(x))


def whole_logits(logits: Tensor, batch: Batch) -> Tensor:
    """Both take the loss in float32: torchtitan by itself, and litgpt because Fabric casts a model's output."""
    return F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="sum")


def litgpt() -> int:
    report = dry_run(
        Config.from_args(
            ["--preset", "tinyllama-1b", "--batch_size", "4", "--global_batch_size", "512", "--dtype", "bfloat16"]
        ),
        target="a100-40",
        model_fn=lambda config: Llama(config, Layer, heads_first=True),
        optimizer_fn=lambda model, _: torch.optim.AdamW(model.bfloat16().parameters(), fused=True),  # its weights too
        loss_fn=whole_logits,
    )
    return report.ranks[0].peak_allocated_bytes


def torchtitan() -> int:
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    report = dry_run(
        Config.from_args(["--preset", "llama3-8b", "--batch_size", "1", "--parallel", "fsdp", "--dtype", "bfloat16"]),
        world_size=8,
        target="h200",
        model_fn=lambda config: Llama(config, SelectiveLayer, heads_first=False),
        optimizer_fn=lambda model, _: torch.optim.AdamW(model.parameters()),
        loss_fn=whole_logits,
    )
    return report.ranks[0].peak_reserved_bytes


def main() -> None:
    for name, published, simulated in (
        ("litgpt, TinyLlama 1.1B, allocated GB", 29.84, litgpt() / 1e9),
        ("torchtitan, Llama 3 8B, reserved GiB", 49.59, torchtitan() / GIB),
    ):
        print(f"{name}: published {published}, simulated {simulated:.2f}, {simulated / published - 1:+.1%}")


if __name__ == "__main__":
    main()
