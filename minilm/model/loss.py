"""Cross-entropy over the output layer, without ever holding all the logits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from minilm.batch import IGNORE

_MIN_CHUNK_ROWS = 256
_HEADROOM = 64  # keeps a sum over a chunk within float16; no loss scale applies this early


class ChunkedCrossEntropy(nn.Module):
    # Encloses what would otherwise be done in the backward pass, for a profiler to tell apart.
    gradient_scope: Callable[[], AbstractContextManager[None]] = nullcontext

    def forward(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of `hidden @ weight.T` against `targets`."""
        training = torch.is_grad_enabled()
        return _Function.apply(hidden.flatten(0, -2), weight, targets.flatten(), training, self.gradient_scope)


class _Function(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so that none is stored or recomputed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, training: bool, scope: Any) -> Tensor:
        head = weight.to(hidden.dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        if training:
            grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
            ctx.save_for_backward(grad_hidden, grad_weight)

        size = max(_MIN_CHUNK_ROWS, hidden.shape[1])  # a chunk's logits are about as large as the weight
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            counted = (targets[rows, None] != IGNORE).float()
            right = targets[rows, None].clamp(min=0)
            log_probabilities = (hidden[rows] @ head.T).log_softmax(dim=-1, dtype=torch.float32)
            total -= (log_probabilities.gather(1, right) * counted).sum()
            if not training:
                continue
            with scope():
                grad_logits = log_probabilities.exp_().scatter_add_(1, right, -counted).to(hidden.dtype)
                grad_hidden[rows] = (grad_logits @ head) * counted
                inputs = (hidden[rows] * (counted / _HEADROOM)).to(hidden.dtype)
                grad_weight.add_(grad_logits.T @ inputs, alpha=_HEADROOM)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad_hidden * grad, grad_weight * grad, None, None, None
