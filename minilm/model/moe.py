"""A mixture of experts that drops no token."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from minilm.config.model import ModelConfig
from minilm.model.biased_router import BiasedRouter
from minilm.model.layers import INPUT_PROJECTION, OUTPUT_PROJECTION, ROUTER, Kernels, Linear, SwiGLU, gated

_PADDING_SHARE = 32  # `_padded` adds at most one row for so many


class Routing(NamedTuple):
    """A layer's routing statistics. They are per sequence, so the balancing loss is the same however a batch is cut."""

    counts: Tensor  # [batch, experts]: how many tokens each got
    probabilities: Tensor  # [batch, experts]: the router's mean probability

    def imbalance(self) -> Tensor:
        """Return each sequence's balancing loss, [batch], which is 1 where the experts are used evenly."""
        fractions = self.counts / self.counts.sum(dim=-1, keepdim=True)
        return self.counts.shape[-1] * (fractions * self.probabilities).sum(dim=-1)


class SoftmaxRouter(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k, self.normalise = config.experts_per_token, config.norm_topk_prob

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the chosen experts' weights and indices, [batch, time, top k], and all experts' probabilities."""
        probabilities = logits.softmax(dim=-1)
        weights, chosen = probabilities.topk(self.top_k, dim=-1)
        if self.normalise:  # off by default for top-1: a weight that is always 1 gives the router no gradient
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return weights, chosen, probabilities


class MoE(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k = config.experts_per_token
        self.gate = Linear(config.dim, config.n_experts, ROUTER)
        self.router: nn.Module = SoftmaxRouter(config)
        if config.scoring_func == "sigmoid":
            self.router = BiasedRouter(config)
        self.experts = Experts(config)
        shared_dim = config.n_shared_experts * config.ffn_dim
        self.shared_experts = SwiGLU(config.dim, shared_dim) if shared_dim else None
        self.shared_expert_gate = Linear(config.dim, 1, ROUTER) if shared_dim and config.shared_expert_gate else None

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        weights, chosen, probabilities = self.router(self.gate(x.float()))
        chosen = rearrange(chosen, "b t k -> b (t k)")
        batch, time, n_experts = probabilities.shape
        counts = chosen.new_zeros(batch, n_experts).scatter_add_(1, chosen, torch.ones_like(chosen))

        order, inverse = sort_by_expert(chosen.flatten())
        routed = Permute.apply(repeat(x, "b t d -> (b t k) d", k=self.top_k), order, inverse)
        routed = Permute.apply(self.experts(routed, counts.sum(dim=0)), inverse, order)
        routed = rearrange(routed, "(b t k) d -> b t k d", b=batch, t=time)
        out = (routed * weights[..., None].to(x.dtype)).sum(dim=2)
        if self.shared_experts is not None:
            shared, gate = self.shared_experts(x), self.shared_expert_gate
            out = out + (shared if gate is None else shared * gate(x).sigmoid())
        return out, Routing(counts, probabilities.mean(dim=1))


def sort_by_expert(experts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the permutation that sorts tokens by their `experts`, and its inverse."""
    order = experts.float().argsort(stable=True)  # 64-bit keys take twice the passes, and on Ascend a slow processor
    return order, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class Permute(torch.autograd.Function):
    """`x[order]` for a permutation. Autograd cannot know that each row is taken once, and would add into zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class Experts(nn.Module):
    """All experts' weights, stacked: a module for each would mix up their gradients under FSDP."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        count, dim, ffn_dim = config.n_experts, config.dim, config.ffn_dim
        self.gate_proj = _stacked_weights(count, dim, ffn_dim)
        self.up_proj = _stacked_weights(count, dim, ffn_dim)
        self.down_proj = _stacked_weights(count, ffn_dim, dim)
        wide_outputs, wide_inputs = replace(INPUT_PROJECTION, tp_dim=1), replace(OUTPUT_PROJECTION, tp_dim=2)
        self.roles = {"gate_proj": wide_outputs, "up_proj": wide_outputs, "down_proj": wide_inputs}
        self.kernels = Kernels()

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """Run the experts on `x`, [tokens, dim] sorted by expert. Expert e takes the next `counts[e]` rows."""
        return self.run(x, counts, self.gate_proj, self.up_proj, self.down_proj)

    def run(self, x: Tensor, counts: Tensor, *weights: Tensor) -> Tensor:
        gate, up, down = (weight.to(x.dtype).mT for weight in weights)
        # A grouped matmul's rows must be multiples of 16 bytes.
        if not self.kernels.grouped_experts or any(size % 8 for size in gate.shape[1:]):
            return self._one_by_one(x, counts, gate, up, down)
        if self.kernels.padded_experts and len(x) >= 2 * _PADDING_SHARE * len(counts):
            return _padded(x, counts, gate, up, down)
        # The compiler can trace grouped matmuls in bfloat16 only.
        return (_grouped if x.dtype == torch.bfloat16 else _grouped_uncompiled)(x, counts, gate, up, down)

    @torch.compiler.disable
    def _one_by_one(self, x: Tensor, counts: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        """Loop over the experts. This reads the counts once, where the loop in `grouped_mm` would in each call."""
        experts = zip(x.split(self.kernels.read_counts(counts, len(x))), gate, up, down, strict=True)
        return torch.cat([gated(rows @ g, rows @ u, partial(torch.mm, mat2=d)) for rows, g, u, d in experts])


def _stacked_weights(count: int, inputs: int, outputs: int) -> nn.Parameter:
    """Return `count` matrices initialised as in `nn.Linear`. A `Decoder` or the trainer resets them by their `Role`."""
    return nn.Parameter(torch.empty(count, outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))


def _grouped(x: Tensor, counts: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    ends = counts.cumsum(0).int()
    gates, ups = F.grouped_mm(x, gate, offs=ends), F.grouped_mm(x, up, offs=ends)
    return gated(gates, ups, lambda hidden: F.grouped_mm(hidden, down, offs=ends))


def _padded(x: Tensor, counts: Tensor, *weights: Tensor) -> Tensor:
    """Round each expert's number of rows up. In bfloat16 a CPU builds a kernel for each new shape, which is slow."""
    unit = 2 ** ((len(x) // (_PADDING_SHARE * len(counts))).bit_length() - 1)
    size, gaps = (len(x) // unit + len(counts)) * unit, -counts % unit
    rows = torch.arange(len(x), device=x.device)
    places = rows + (gaps * (rows[:, None] >= counts.cumsum(0))).sum(dim=1)  # after the gaps of all earlier experts
    sources = rows.new_zeros(size).scatter(0, places, rows)  # a gap repeats the first row
    is_real = places[sources] == torch.arange(size, device=x.device)
    counts = (counts + gaps)[:-1]
    counts = torch.cat([counts, size - counts.sum(dim=0, keepdim=True)])  # the last expert takes what is left
    out = _grouped(Permute.apply(x, sources, places), counts, *weights)
    return Permute.apply(out * is_real[:, None], places, sources)  # so that the gaps get no gradient


_grouped_uncompiled = torch.compiler.disable(_grouped)
