"""Small layers, and what every layer tells the trainer about its weights.

Each layer computes in its input's dtype and casts its own weights. Only a researcher's layers run under autocast,
whose rules differ by device.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minilm.config.hardware import Hardware
from minilm.config.spec import Recipe


@dataclass(frozen=True)
class Role:
    """What a layer declares about one of its tensors, in a dictionary `self.roles` keyed by the tensor's name."""

    init: Literal["ones", "zeros", "embedding", "projection"]  # the last two are random; see `initial_value`
    group: Literal["projections", "routers", "embeddings", "vectors"]  # decides the optimizer, rate and decay
    tp_dim: int | None = None  # the dimension that tensor parallelism divides; None keeps it whole


# A weight is [outputs, inputs]. Tensor parallelism divides the wide side, which lies between two projections.
INPUT_PROJECTION = Role(init="projection", group="projections", tp_dim=0)
OUTPUT_PROJECTION = Role(init="zeros", group="projections", tp_dim=1)  # so that every block starts as the identity
VOCABULARY = Role(init="embedding", group="embeddings", tp_dim=0)
ROUTER = Role(init="embedding", group="routers")


def declared_roles(model: nn.Module) -> dict[str, Role]:
    """By the tensor's full name. A researcher's own layers declare nothing; `foreign.py` has the rules for those."""
    found = {}
    for path, module in model.named_modules():
        roles = getattr(module, "roles", None)
        for name, role in roles.items() if isinstance(roles, dict) else ():
            if isinstance(role, Role) and isinstance(getattr(module, name, None), Tensor):
                found[f"{path}.{name}".removeprefix(".")] = role
    return found


def initial_value(name: str, shape: torch.Size, init: str, seed: int, recipe: Recipe) -> Tensor:
    """A whole tensor, drawn from a seed and its name, so that it is the same however the model is sharded."""
    if init in ("ones", "zeros"):
        return torch.ones(shape) if init == "ones" else torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    std = recipe.projection_std * shape[-1] ** -0.5 if init == "projection" else recipe.embedding_std
    return std * torch.randn(shape, generator=generator)


def _read_counts(counts: Tensor, total: int) -> list[int]:
    return counts.tolist()


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """Ways to compute the same function. The defaults work on any device."""

    fused_attention: bool = True
    shared_heads: bool = False  # fused attention takes fewer KV heads than query heads
    chunked_attention: bool = False
    grouped_experts: bool = False
    logits_at_once: int = 1 << 21  # in a chunk of the loss
    read_counts: Callable[[Tensor, int], list[int]] = _read_counts  # the model's only read from the device

    @classmethod
    def fastest(cls, hardware: Hardware, dtype: str, fused_attention: bool = True) -> "Kernels":
        return cls(
            fused_attention=fused_attention,
            shared_heads=hardware.attends_to_shared_heads(dtype),
            chunked_attention=hardware.is_host,
            grouped_experts=hardware.has_grouped_matmul(dtype),
            # A CPU wants a chunk that stays in its cache, an accelerator one that is worth a launch.
            logits_at_once=1 << 21 if hardware.is_host else 1 << 26,
        )


def use_kernels(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        if isinstance(getattr(module, "kernels", None), Kernels):
            module.kernels = kernels  # type: ignore[assignment]


class Embedding(nn.Embedding):
    def __init__(self, vocab_size: int, dim: int) -> None:
        super().__init__(vocab_size, dim)
        self.roles = {"weight": VOCABULARY}


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, role: Role, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.roles = {
            "weight": role,
            "bias": Role(init="zeros", group="vectors", tp_dim=0 if role.tp_dim == 0 else None),
        }

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.roles = {"weight": Role(init="ones", group="vectors")}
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
        along = (grad * normed).mean(-1, keepdim=True)  # the norm ignores x's scale, so that part goes
        return grad.addcmul_(normed, along, value=-1).mul_(scale).to(x.dtype), grad_weight.to(weight.dtype), None


def gated(gate: Tensor, up: Tensor, project: Callable[[Tensor], Tensor]) -> Tensor:
    """`project(silu(gate) * up)`, in less memory: the backward pass computes `silu(gate) * up` again.

    It does not repeat the projection's matmul, since `checkpoint` stops as soon as it has the tensors that are needed.
    """
    return checkpoint(lambda g, u: project(F.silu(g) * u), gate, up, use_reentrant=False, preserve_rng_state=False)


class SwiGLU(nn.Module):
    def __init__(self, dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.gate_proj = Linear(dim, ffn_dim, INPUT_PROJECTION)
        self.up_proj = Linear(dim, ffn_dim, INPUT_PROJECTION)
        self.down_proj = Linear(ffn_dim, dim, OUTPUT_PROJECTION)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if _runs_foreign_code(self.down_proj):  # `gated` would start it a second time, in the backward pass
            return self.down_proj(F.silu(gate) * up)
        return gated(gate, up, self.down_proj)


def _runs_foreign_code(layer: nn.Module) -> bool:
    """Whether a researcher has replaced it, or put a hook on it."""
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return not isinstance(layer, Linear) or any(hooks)


def model_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that belong in a checkpoint."""
    stored = model.state_dict().keys() if list(model.buffers()) else ()  # `state_dict` would run FSDP's hooks
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in stored}
