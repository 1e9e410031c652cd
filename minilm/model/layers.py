"""Small layers. Each computes in its input's dtype and casts its own weights: there is no autocast."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return _Normalise.apply(x, self.weight, self.eps)


class _Normalise(torch.autograd.Function):
    """Keeps only its input. Autograd would keep two more copies, one of them in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale).to(x.dtype) * weight.to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        normed, grad = x.float() * scale, grad.float()
        grad_weight = (grad * normed).flatten(0, -2).sum(0)
        grad = grad * weight.float()
        along = (grad * normed).mean(-1, keepdim=True)  # growing x along itself changes nothing
        return grad.addcmul_(normed, along, value=-1).mul_(scale).to(x.dtype), grad_weight.to(weight.dtype), None


def gated(gate: Tensor, up: Tensor, project: Callable[[Tensor], Tensor]) -> Tensor:
    """`project(silu(gate) * up)`, keeping two of its four wide tensors for the backward pass.

    The product is made again there, and the projection is not: recomputation stops once its input is known.
    """
    return checkpoint(lambda g, u: project(F.silu(g) * u), gate, up, use_reentrant=False, preserve_rng_state=False)


class SwiGLU(nn.Module):
    def __init__(self, dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.gate_proj = Linear(dim, ffn_dim, bias=False)
        self.up_proj = Linear(dim, ffn_dim, bias=False)
        self.down_proj = Linear(ffn_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj(x), self.up_proj(x), self.down_proj
        hooks = down._forward_pre_hooks, down._forward_hooks, down._backward_pre_hooks, down._backward_hooks
        if type(down) is not Linear or any(hooks):  # somebody else's code, which must run only once
            return down(F.silu(gate) * up)
        return gated(gate, up, down)
