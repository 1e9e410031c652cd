"""Small layers, and what every layer tells the trainer about its weights.

Each layer computes in its input's dtype and casts its own weights. Only custom layers run under autocast,
whose rules differ by device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minilm.config.hardware import Hardware
from minilm.model.joined import joined_projections


@dataclass(frozen=True)
class Role:
    """What a layer declares about one of its tensors, in a dictionary `self.roles` keyed by the tensor's name."""

    init: Literal["ones", "zeros", "signs", "embedding", "projection"]  # see `initial_value`
    group: Literal["projections", "outputs", "routers", "embeddings", "vectors"]  # decides optimizer, rate and decay
    tp_dim: int | None = None  # the dimension that tensor parallelism divides; None keeps it whole


# A weight is [outputs, inputs]. Tensor parallelism divides the wide side, which lies between two projections.
INPUT_PROJECTION = Role(init="projection", group="projections", tp_dim=0)
OUTPUT_PROJECTION = Role(init="zeros", group="outputs", tp_dim=1)  # so that every block starts as the identity
VOCABULARY = Role(init="embedding", group="embeddings", tp_dim=0)
# Blocks start as the identity, so a tied output layer would predict its own input, the more surely the wider it is.
# Gains of +1 and -1 in turn cancel that, and leave every weight as large as it was.
LAST_GAIN = Role(init="signs", group="vectors")
ROUTER = Role(init="embedding", group="routers")


def declared_roles(model: nn.Module) -> dict[str, Role]:
    """Return each declared `Role` by its tensor's full name. Custom layers declare none; see `custom.py` for those."""
    found = {}
    for path, module in model.named_modules():
        roles = getattr(module, "roles", None)
        for name, role in roles.items() if isinstance(roles, dict) else ():
            if isinstance(role, Role) and isinstance(getattr(module, name, None), Tensor):
                found[f"{path}.{name}".removeprefix(".")] = role
    return found


def _read_counts(counts: Tensor, total: int) -> list[int]:
    return counts.tolist()


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """A choice among ways to compute the same function. The defaults work on any device."""

    fused_attention: bool = True
    shared_heads: bool = False  # fused attention takes fewer KV heads than query heads
    chunked_attention: bool = False
    variable_length: bool = False  # packed documents are attended to by their offsets, and need no mask
    float32_products: bool = False  # a matmul in half precision can add its result to a float32 tensor
    joined_projections: bool = False  # one matmul for Q, K and V, and one for gate and up
    grouped_experts: bool = False
    padded_experts: bool = False  # see `_padded`
    logits_at_once: int = 1 << 21  # the number of logits in one chunk of the loss
    read_counts: Callable[[Tensor, int], list[int]] = _read_counts  # the model's only read from the device
    routing_margin: float = 1  # under ep, a dry run gives a rank this multiple of an even share of the tokens

    @classmethod
    def fastest(cls, hardware: Hardware, dtype: str, fused_attention: bool = True) -> "Kernels":
        return cls(
            fused_attention=fused_attention,
            shared_heads=hardware.attends_to_shared_heads(dtype),
            chunked_attention=hardware.is_host,
            variable_length=fused_attention and hardware.has_flash_attention(dtype),
            float32_products=hardware.has_float32_products,
            joined_projections=hardware.has_float32_products,
            grouped_experts=hardware.has_grouped_matmul(dtype),
            padded_experts=hardware.is_host and dtype == "bfloat16",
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


def projections(
    inputs: Sequence[nn.Module], output: nn.Module, dtype: torch.dtype, kernels: Kernels
) -> tuple[Callable[[Tensor], Sequence[Tensor]], Callable[[Tensor], Tensor]]:
    """Return two functions: one applies each of the `inputs` layers to a tensor, and the other applies `output`."""
    layers: list[Any] = [*inputs, output]
    # Joining weights is a copy. That is free only where they are cast anyway, and the compiler does both at once.
    may_join = kernels.joined_projections and torch.compiler.is_compiling()
    if may_join and all(type(each) is Linear and _is_plain(each) and each.weight.dtype != dtype for each in layers):
        return joined_projections(layers[:-1], layers[-1], dtype)
    return lambda x: [layer(x) for layer in inputs], output


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.roles = {"weight": Role(init="ones", group="vectors")}
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # one call in place of eight, which counts when sampling a token at a time
            return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.eps)
        return _Normalise.apply(x, self.weight, self.eps)


class _Normalise(torch.autograd.Function):
    """RMSNorm that saves only its input and scale. Autograd would keep two more copies, one of them in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale).to(x.dtype) * weight.to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        normed, grad = x.float() * scale, grad.float()
        grad_weight = (grad * normed).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad = grad * weight.float()
        along = (grad * normed).mean(-1, keepdim=True)  # the norm ignores x's scale, so that part goes
        grad_x = grad.addcmul_(normed, along, value=-1).mul_(scale).to(x.dtype)
        return grad_x, None if grad_weight is None else grad_weight.to(weight.dtype), None


def gated(gate: Tensor, up: Tensor, down: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `down(silu(gate) * up)`, saving memory by recomputing `silu(gate) * up` in the backward pass.

    It does not repeat the projection's matmul, since `checkpoint` stops as soon as it has the tensors that are needed.
    """
    if not torch.is_grad_enabled():
        return down(F.silu(gate) * up)
    recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    if torch.compiler.is_compiling():  # the compiler would repeat the matmul wherever backward needs its result
        return down(recomputed(lambda g, u: F.silu(g) * u, gate, up))
    return recomputed(lambda g, u: down(F.silu(g) * u), gate, up)


class SwiGLU(nn.Module):
    def __init__(self, dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.gate_proj = Linear(dim, ffn_dim, INPUT_PROJECTION)
        self.up_proj = Linear(dim, ffn_dim, INPUT_PROJECTION)
        self.down_proj = Linear(ffn_dim, dim, OUTPUT_PROJECTION)
        self.kernels = Kernels()

    def forward(self, x: Tensor) -> Tensor:
        widen, down = projections([self.gate_proj, self.up_proj], self.down_proj, x.dtype, self.kernels)
        gate, up = widen(x)
        if not _is_plain(self.down_proj):  # `gated` would call it a second time, in the backward pass
            return down(F.silu(gate) * up)
        return gated(gate, up, down)


def _is_plain(layer: nn.Module) -> bool:
    """Tell whether a layer is our `Linear`, with no hooks and no replaced `forward`."""
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return isinstance(layer, Linear) and not any(hooks) and "forward" not in vars(layer)


def model_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """Return the parameters, and the buffers that belong in a checkpoint."""
    stored = model.state_dict().keys() if list(model.buffers()) else ()  # `state_dict` would run FSDP's hooks
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in stored}
