"""A faster way, on a GPU, to compute the projections of attention or of an MLP. The parameters stay as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def joined_projections(
    inputs: Sequence[nn.Linear], output: nn.Linear, dtype: torch.dtype
) -> tuple[Callable[[Tensor], Sequence[Tensor]], Callable[[Tensor], Tensor]]:
    """Return the two functions of `projections`, with one cast of all the weights and one matmul for all `inputs`."""
    cast = torch.cat([layer.weight.detach().flatten() for layer in [*inputs, output]]).to(dtype)
    boundary = len(cast) - output.weight.numel()

    def project(x: Tensor, layers: Sequence[nn.Linear], weights: Tensor) -> list[Tensor]:
        joined = _Project.apply(x, weights.view(-1, x.shape[-1]), *(layer.weight for layer in layers))
        outputs = zip(joined.split([len(layer.weight) for layer in layers], dim=-1), layers, strict=True)
        return [out if layer.bias is None else out + layer.bias.to(dtype) for out, layer in outputs]

    return lambda x: project(x, inputs, cast[:boundary]), lambda x: project(x, [output], cast[boundary:])[0]


class _Project(torch.autograd.Function):
    """A joined matmul that gives the `originals` float32 gradients. Autograd would round them, and cast them back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, joined: Tensor, *originals: Tensor) -> Tensor:
        ctx.save_for_backward(x, joined)
        ctx.sizes = [len(weight) for weight in originals]
        return F.linear(x, joined)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, joined = ctx.saved_tensors
        grad_joined = torch.mm(grad.flatten(0, -2).T, x.flatten(0, -2), out_dtype=torch.float32)
        return grad @ joined, None, *grad_joined.split(ctx.sizes)
