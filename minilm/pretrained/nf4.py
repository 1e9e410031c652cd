"""Frozen weights in four bits: NormalFloat4, from QLoRA (Dettmers et al., 2023), in bitsandbytes' layout of bytes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minilm.model.moe import Experts

_BLOCK = 64  # values that share a scale
# Quantiles of the normal distribution, scaled to end at -1 and 1.
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def is_projection(layer: str) -> bool:
    """Tell by its name whether a layer is one of the blocks' projections, whose matrices are quantised."""
    return layer.endswith(("_proj", "_proj_with_mqa"))


class Quantized(nn.Module):
    """A frozen weight of this `shape`, held in NF4. Calling the module returns the dequantised weight."""

    byte_values: Tensor

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape, blocks = shape, math.ceil(shape.numel() / _BLOCK)
        # FSDP shards only parameters, and in PyTorch 2.11 only floats. So eight codes lie in a float's bits.
        self.codes = nn.Parameter(torch.empty(blocks, _BLOCK // 8), requires_grad=False)
        self.scales = nn.Parameter(torch.empty(blocks, 1), requires_grad=False)
        self.register_buffer("byte_values", torch.empty(256, 2), persistent=False)

    def forward(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.codes, self.scales, self.byte_values, self.shape).to(dtype)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a weight's packed codes, each block's scale, and the two levels that each byte stands for."""
    levels = torch.tensor(_LEVELS, device=weight.device)
    blocks = F.pad(weight.float().flatten(), (0, -weight.numel() % _BLOCK)).view(-1, _BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    nearest = torch.bucketize(blocks / scales.clamp(min=1e-38), (levels[1:] + levels[:-1]) / 2, out_int32=True).byte()
    codes = nearest[:, ::2] * 16 + nearest[:, 1::2]
    return codes.view(torch.float32), scales, torch.cartesian_prod(levels, levels)


def dequantize(codes: Tensor, scales: Tensor, byte_values: Tensor, shape: torch.Size) -> Tensor:
    values = F.embedding(codes.view(torch.uint8).int(), byte_values).view(-1, _BLOCK).mul_(scales)
    return values.flatten()[: shape.numel()].view(shape)


def linear(x: Tensor, weight: Quantized) -> Tensor:
    return _Linear.apply(x, weight.codes, weight.scales, weight.byte_values, weight.shape)


class _Linear(torch.autograd.Function):
    """A matmul that unpacks its weight again for the backward pass. Autograd would keep every weight at full size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *packed: Any) -> Tensor:
        ctx.packed = packed
        return F.linear(x, dequantize(*packed).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        return grad @ dequantize(*ctx.packed).to(grad.dtype), None, None, None, None


class QuantizedExperts(Experts):
    def __init__(self, experts: Experts) -> None:
        nn.Module.__init__(self)
        self.kernels = experts.kernels
        for name, weight in experts.named_parameters():
            self.add_module(name, Quantized(weight.shape))

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        def run(x: Tensor, counts: Tensor) -> Tensor:
            return self.run(x, counts, *(weight(x.dtype) for weight in self.children()))

        return checkpoint(run, x, counts, use_reentrant=False, preserve_rng_state=False)
