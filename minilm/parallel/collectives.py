"""Communication that gradients flow back through. A sequence runs along the second dimension."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minilm.model.moe import Routing
from minilm.runtime.shards import all_gather, all_to_all, reduce_scatter


def _gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = x.new_empty(group.size() * len(x), *x.shape[1:])
    all_gather(parts, x.contiguous(), group=group)
    return parts.unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)


def _scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = x.unflatten(1, (group.size(), -1)).transpose(0, 1).flatten(0, 1).contiguous()
    own = x.new_empty(len(x), *parts.shape[1:])
    reduce_scatter(own, parts, group=group)
    return own


class GatherSequence(torch.autograd.Function):
    """An all-gather, from each rank's slice of the sequence to all of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _gather(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _scatter(grad, ctx.group), None


class ScatterSum(torch.autograd.Function):
    """A reduce-scatter, from each rank's term of a sum to its slice of the total."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _scatter(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gather(grad, ctx.group), None


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: dist.ProcessGroup, sent: list[int] | None, received: list[int] | None
    ) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return all_to_all(x, group, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, ctx.group, ctx.received, ctx.sent), None, None, None


def of_whole_sequences(routing: Routing, group: dist.ProcessGroup) -> Routing:
    """Turn a slice's routing into this rank's term of the whole sequences' routing, which the balancing loss needs."""
    counts = routing.counts.clone()
    dist.all_reduce(counts, group=group)
    return Routing(counts, routing.probabilities / group.size())
