"""`ChunkedCrossEntropy` for batches in which few tokens are targets. Only those go through the output layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minilm.batch import IGNORE, CountedBatch


def loss_of_targets(
    loss: Any, hidden: Tensor, weight: Tensor, batch: CountedBatch, by_token: Sequence[Tensor]
) -> Tensor:
    """Return the loss summed over the targets or, for preference pairs, each token's loss as [sequences, time]."""
    targets = batch.targets.reshape(-1, 1)
    # The host knows the number of targets, so nothing waits for the device. Rounding leaves few shapes to compile.
    unit = loss.rows(*weight.shape) // 4
    count = unit * math.ceil(max(1, sum(batch.answers)) / unit) if batch.answers else len(targets)
    places = (targets[:, 0] == IGNORE).float().argsort(stable=True)[:count]
    hidden, targets = hidden.flatten(0, -2).index_select(0, places), targets.index_select(0, places)
    if batch.pairs is None:
        return loss.total(hidden, weight, targets, [each.flatten(0, -2)[places] for each in by_token])
    losses = _TokenLosses.apply(hidden, weight, targets, loss)
    return losses.new_zeros(batch.targets.numel()).index_copy(0, places, losses[:, 0]).view(batch.targets.shape)


class _TokenLosses(torch.autograd.Function):
    """Per-token losses. A token's weight in DPO's gradient depends on its whole pair, so backward recomputes logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, loss: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.loss, head, size = loss, weight.to(hidden.dtype), loss.rows(*weight.shape)
        chunks = zip(hidden.split(size), targets.clamp(min=0).split(size), strict=True)
        return torch.cat([loss.score(rows, head, correct)[0] for rows, correct in chunks]).where(targets != IGNORE, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (hidden, weight, targets), loss = (each.detach() for each in ctx.saved_tensors), ctx.loss
        head, size, grad_hidden = weight.to(hidden.dtype), loss.rows(*weight.shape), torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad = grad.where(targets != IGNORE, 0)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            grad_logits = loss.score(hidden[rows], head, targets[rows].clamp(min=0))[1].mul_(grad[rows])
            loss.backward_chunk(grad_logits, hidden[rows], head, grad_weight, grad_hidden[rows])
            del grad_logits  # before the next chunk's are made
        return grad_hidden, grad_weight, None, None
