"""The scratch memory that CUDA's kernels allocate and free at once. No tensor shows it, but the cache keeps it.

The sizes follow PyTorch's source, and `make gpu-stub` holds them to the real allocator.
"""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from minilm.config.hardware import Hardware

aten = torch.ops.aten


def scratch_bytes(operation: Any, args: Any, result: Any, hardware: Hardware) -> list[int]:
    if not hardware.generation:
        return []
    # The CPU's attention stands in for the GPU's.
    if operation is aten._scaled_dot_product_flash_attention_for_cpu.default:
        return _attention_forward(args[0], args[1], hardware)
    if operation is aten._scaled_dot_product_flash_attention_for_cpu_backward.default or operation.__name__.startswith(
        "_varlen_attn_backward"
    ):
        return _attention_backward(q=args[1], k=args[2])
    if operation is aten.embedding_dense_backward.default and args[1].numel() > 3072:  # fewer tokens need no sorting
        tokens, (entries, dim) = args[1].numel(), result.shape
        return [4 * dim * (min(tokens, entries) + tokens // 10)]
    if operation is aten.sum.dim_IntList:
        return _reduction(args[0], args[1], result.numel(), hardware)
    if operation is aten.linalg_vector_norm.default and len(args) > 2:
        return _reduction(args[0], args[2], result.numel(), hardware)
    return []


def _attention_forward(q: Tensor, k: Tensor, hardware: Hardware) -> list[int]:
    """Return the sizes of FlashAttention's partial results. It splits the keys if the queries do not fill the card."""
    batch, heads, time, size = q.shape
    rows, blocks, slots = batch * heads * time, batch * heads * ceil(time / 64), 2 * hardware.multiprocessors
    if not hardware.has_flash_attention(str(q.dtype).removeprefix("torch.")) or not 0 < blocks < 0.8 * slots:
        return []
    key_blocks = ceil(k.shape[2] / (256 if size <= 64 else 128 if size <= 128 else 64))
    counts = {ceil(key_blocks / each) for each in range(1, key_blocks + 1)}
    busy = {count: blocks * count / ceil(blocks * count / slots) for count in counts if count <= min(128, slots)}
    splits = min(count for count in busy if busy[count] >= 0.85 * max(busy.values()))
    grain = 32 if size <= 128 else 64
    return [4 * splits * rows, 4 * splits * rows * ceil(size / grain) * grain] if splits > 1 else []


def _attention_backward(q: Tensor, k: Tensor) -> list[int]:
    """Return the sizes of the queries' float32 gradient and, under GQA, of key and value gradients per query head."""
    if q.dtype == torch.float32:
        return []
    return [4 * q.numel(), *([q.nbytes] * 2 if q.shape[1] > k.shape[1] else [])]


def _reduction(x: Tensor, axes: list[int] | None, outputs: int, hardware: Hardware) -> list[int]:
    """Return the size of a reduction's partial sums, where long columns are divided among blocks of 32 x 4 threads."""
    if not axes or not outputs or any(x.stride(axis) == 1 for axis in axes):
        return []
    width = min(32, 1 << max(0, (outputs // 4).bit_length() - 1))
    per_thread = ceil(x.numel() / outputs / (128 // width))
    blocks, wanted_blocks = ceil(outputs / 4 / width), hardware.multiprocessors * hardware.threads_each // 128
    if per_thread < 256 or blocks > wanted_blocks:
        return []
    parts = max(min(ceil(wanted_blocks / blocks), ceil(per_thread / 16)), ceil(per_thread / 256))
    return [4 * outputs * parts * width * 4]
