"""Cross-entropy over the output layer, without ever holding all the logits."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from minilm.batch import IGNORE, Batch, CountedBatch
from minilm.model.layers import Kernels
from minilm.model.target_loss import loss_of_targets

_ROWS = 256  # a chunk's rows are a multiple of this
_HEADROOM = 64  # keeps a sum over a chunk within float16; no loss scale applies this early


def score(hidden: Tensor, head: Tensor, correct: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's loss, [rows, 1], and its gradient with respect to the logits, [rows, vocabulary]."""
    logits = hidden @ head.T
    probabilities = logits.softmax(dim=-1, dtype=torch.float32)
    # Go through the likeliest token's probability, because the correct one's may have rounded to 0.
    behind = logits.amax(dim=-1, keepdim=True).float() - logits.gather(1, correct).float()
    losses = behind - probabilities.amax(dim=-1, keepdim=True).log()
    gradient, rows = probabilities.to(hidden.dtype), torch.arange(len(correct), device=correct.device)[:, None]
    gradient[rows, correct] = (-losses).expm1().to(hidden.dtype)
    return losses, gradient


class ChunkedCrossEntropy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kernels = Kernels()
        self.score = score  # for tensor parallelism to replace
        # Encloses what would otherwise be done in the backward pass, for a profiler to tell apart.
        self.gradient_scope: Callable[[], AbstractContextManager[None]] = nullcontext

    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch, *by_token: Tensor) -> Any:
        """Return the summed loss of `hidden @ weight.T` against the batch's targets.

        A subclass may pass more tensors that have a row for each token, and gets their chunks in `forward_chunk`.
        """
        if isinstance(batch, CountedBatch) and (batch.answers or batch.pairs is not None):
            return loss_of_targets(self, hidden, weight, batch, by_token)
        rows = [each.flatten(0, -2) for each in by_token]
        return self.total(hidden.flatten(0, -2), weight, batch.targets.reshape(-1, 1), rows)

    def total(self, hidden: Tensor, weight: Tensor, targets: Tensor, by_token: Sequence[Tensor] = ()) -> Tensor:
        return _LossAndGradient.apply(hidden, weight, targets, by_token, torch.is_grad_enabled(), self)

    def forward_chunk(self, hidden: Tensor, head: Tensor, targets: Tensor, total: Tensor, *by_token: Tensor) -> Tensor:
        """Add a chunk's loss to `total`, and return the gradient of its logits."""
        losses, grad_logits = self.score(hidden, head, targets.clamp(min=0))
        total += losses.where(targets != IGNORE, 0).sum()
        return grad_logits

    def backward_chunk(
        self, grad_logits: Tensor, hidden: Tensor, head: Tensor, grad_head: Tensor | None, grad_hidden: Tensor
    ) -> None:
        """Add a chunk's part to `grad_head`, which is None for a frozen head, and then fill `grad_hidden`."""
        if grad_head is None:
            pass
        elif hidden.dtype == torch.float32:
            torch.addmm(grad_head, grad_logits.T, hidden, out=grad_head)
        elif self.kernels.float32_products:
            torch.addmm(grad_head, grad_logits.T, hidden, out_dtype=torch.float32, out=grad_head)
        else:
            grad_head.add_((grad_logits.T @ (hidden / _HEADROOM)).float(), alpha=_HEADROOM)
        torch.mm(grad_logits, head, out=grad_hidden)

    def rows(self, vocab_size: int, dim: int) -> int:
        """Return the rows per chunk. With far fewer than `dim`, adding up gradients costs more than making them."""
        return _ROWS * max(1, max(dim, self.kernels.logits_at_once // vocab_size) // _ROWS)


class _LossAndGradient(torch.autograd.Function):
    """A loss that takes each chunk's gradient in the forward pass, so that no logits are stored or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, by_token: Any, training: bool, loss: Any
    ) -> Tensor:
        head, hidden = weight.detach().to(hidden.dtype), hidden.detach()
        total = hidden.new_zeros((), dtype=torch.float32)
        if training:
            # A row without a target must not reach the head's gradient. Each chunk's gradient then replaces its rows.
            is_ignored = targets == IGNORE
            counted = grad_hidden = hidden.masked_fill(is_ignored, 0)
            grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
            ctx.save_for_backward(grad_hidden, grad_weight)

        size = loss.rows(*weight.shape)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            grad_logits = loss.forward_chunk(
                hidden[rows], head, targets[rows], total, *(each[rows] for each in by_token)
            )
            if training:
                with loss.gradient_scope():
                    loss.backward_chunk(grad_logits, counted[rows], head, grad_weight, grad_hidden[rows])
            del grad_logits  # before the next chunk's are made
        if training:
            grad_hidden.masked_fill_(is_ignored, 0)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None, None]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad_hidden * grad, None if grad_weight is None else grad_weight * grad, None, None, None, None
