"""Causal grouped-query attention with rotary positions."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from minilm.batch import Batch, document_starts
from minilm.config.model import ModelConfig
from minilm.model.layers import INPUT_PROJECTION, OUTPUT_PROJECTION, Kernels, Linear, RMSNorm, projections
from minilm.model.rope_scaling import scale

_CHUNKS, _SHORTEST, _LONGEST = 4, 256, 1024  # of `cpu_attention`, and the sequence lengths at which it gains
_LONGEST_KEPT = 512  # of a sequence whose attention weights are worth their memory, on a CPU in bfloat16
FLASH_HEAD_SIZES = range(8, 257, 8)
_VARLEN_SHARES_HEADS = "enable_gqa" in signature(varlen_attn).parameters  # from PyTorch 2.13


class Offsets(NamedTuple):
    """A substitute for a mask: where each document starts, with the sequences end to end, and where the last ends."""

    starts: Tensor


Mask = Tensor | Offsets | None  # None means causal. Custom layers never get `Offsets`.


class Attention(nn.Module):
    """Causal self-attention. For a variant, override `attend`, or `forward` to change the projections too."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q_dim, kv_dim = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
        self.q_proj = Linear(config.dim, q_dim, INPUT_PROJECTION, bias=config.qkv_bias)
        self.k_proj = Linear(config.dim, kv_dim, INPUT_PROJECTION, bias=config.qkv_bias)
        self.v_proj = Linear(config.dim, kv_dim, INPUT_PROJECTION, bias=config.qkv_bias)
        self.o_proj = Linear(q_dim, config.dim, OUTPUT_PROJECTION)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.inner_attention: nn.Module = DotProductAttention()
        self.kernels = Kernels()

    def forward(self, x: Tensor, rotary: Tensor, mask: Any, cache: "KVCache | None") -> Tensor:
        qkv_proj, o_proj = projections([self.q_proj, self.k_proj, self.v_proj], self.o_proj, x.dtype, self.kernels)
        # [batch, time, dim] -> [batch, time, heads, head size]
        q, k, v = (each.unflatten(-1, (-1, self.head_dim)) for each in qkv_proj(x))
        q, k = rotate(self.q_norm(q), rotary), rotate(self.k_norm(k), rotary)
        if isinstance(self.k_norm, nn.Identity):
            v = v.contiguous()  # as a view of a joined product, it would keep all of that for the backward pass
        q, k, v = (rearrange(each, "b t h d -> b h t d") for each in (q, k, v))
        if cache is not None:
            k, v = cache.extend(k, v)
        return o_proj(rearrange(self.attend(q, k, v, mask), "b h t d -> b t (h d)"))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Attend on [batch, heads, time, head size] tensors. `k` and `v` have the KV heads; no `mask` means causal."""
        return self.inner_attention(q, k, v, mask)


class DotProductAttention(nn.Module):
    """Attention by the best available kernel. It is a separate module so that context parallelism can replace it."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = Kernels()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        kernels, time = self.kernels, q.shape[2]
        if isinstance(mask, Offsets) and kernels.chunked_attention:
            return attention_by_document(q, k, v, mask, kernels)
        if isinstance(mask, Offsets):
            return variable_length_attention(q, k, v, mask)
        fused = kernels.fused_attention
        if fused and kernels.chunked_attention and time == k.shape[2] and time <= _LONGEST:
            return cpu_attention(q, k, v, mask)
        if fused and kernels.shared_heads and mask is None:  # FlashAttention takes no mask
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if fused and time == 1 and mask is not None and mask.shape[-3:-2] in [(), (1,)]:  # one mask for all heads
            return _attention_of_one_token(q, k, v, mask)
        k, v = _for_each_query_head(q, k, v)
        if not fused:
            return plain_attention(q, k, v, mask)
        if mask is None:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        with without_cudnn():
            return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def without_cudnn() -> AbstractContextManager[object]:
    """Disable cuDNN's attention, which with a mask gives NaN gradients or wrong values on recent GPUs.

    See pytorch#196678 and pytorch#193893.
    """
    others = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE
    return sdpa_kernel(list(others))


def _attention_of_one_token(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Pass the heads that share a KV head as its queries, so that the cache is not copied for each of them."""
    with without_cudnn():
        out = F.scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, q.shape[3]), k, v, attn_mask=mask)
    return out.reshape(*q.shape[:3], -1)


def _for_each_query_head(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [repeat(each, "b h t d -> b (h g) t d", g=q.shape[1] // k.shape[1]) for each in (k, v)]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        mask = causal_mask(q.shape[2], k.shape[2], q.device)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return scores.float().masked_fill(~mask, -torch.inf).softmax(dim=-1).to(v.dtype) @ v


def cpu_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Attend with the queries in a few chunks, since the CPU's kernel scores most future keys only to mask them.

    In bfloat16 that kernel's backward is slower than in float32, and several times slower than compiled matmuls.
    """
    time, dtype = q.shape[2], q.dtype
    by_matmuls = dtype == torch.bfloat16 and torch.compiler.is_compiling() and time <= _LONGEST_KEPT
    if dtype == torch.bfloat16 and not by_matmuls:
        q, k, v = q.float(), k.float(), v.float()
    attend = _attention_by_matmuls if by_matmuls else partial(F.scaled_dot_product_attention, enable_gqa=True)
    if time < _SHORTEST and mask is None and not by_matmuls:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).to(dtype)
    if mask is None:
        mask = causal_mask(time, time, q.device)
    outs, end = [], 0
    for chunk in q.chunk(_CHUNKS if time >= _SHORTEST else 1, dim=2):
        start, end = end, end + chunk.shape[2]
        outs.append(attend(chunk, k[:, :, :end], v[:, :, :end], mask[..., start:end, :end]))
    return torch.cat([out.transpose(1, 2) for out in outs], dim=1).transpose(1, 2).to(dtype)  # saves the caller a copy


def _attention_by_matmuls(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attend by plain matmuls, multiplying the query heads that share a KV head as one matrix."""
    (batch, heads, queries, size), kv_heads = q.shape, k.shape[1]
    scores = (q.reshape(batch, kv_heads, -1, size) @ k.mT).view(batch, heads, queries, -1)
    # The compiler does these sums in float32 anyway. With a cast it would keep the weights in both types.
    weights = (scores * size**-0.5).masked_fill(~mask, -torch.inf).softmax(dim=-1)
    return (weights.view(batch, kv_heads, -1, k.shape[2]) @ v).view(q.shape)


@torch.compiler.disable  # each batch has other lengths
def attention_by_document(q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, kernels: Kernels) -> Tensor:
    """Attend within each document in turn. A CPU has no kernel for offsets, but the extra calls cost it little."""
    lengths, dtype = kernels.read_counts(offsets.starts.diff(), len(q) * q.shape[2]), q.dtype
    documents = (rearrange(each.float(), "b h t d -> 1 (b t) h d").split(lengths, dim=1) for each in (q, k, v))
    heads_first = ([each.transpose(1, 2) for each in qkv] for qkv in zip(*documents, strict=True))
    outs = [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in heads_first]
    out = torch.cat([each.transpose(1, 2) for each in outs], dim=1).to(dtype)
    return rearrange(out, "1 (b t) h d -> b h t d", b=len(q))


def variable_length_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Offsets) -> Tensor:
    """Run FlashAttention within each document. It takes no mask, and spends nothing on what one would hide."""
    batch, _, time, _ = q.shape
    options: dict[str, Any] = {"enable_gqa": True} if _VARLEN_SHARES_HEADS else {}
    if not _VARLEN_SHARES_HEADS:
        k, v = _for_each_query_head(q, k, v)
    q, k, v = (rearrange(each, "b h t d -> (b t) h d") for each in (q, k, v))
    causal = (-1, 0)  # as a window: any distance back, and none ahead
    out = varlen_attn(q, k, v, offsets.starts, offsets.starts, time, time, window_size=causal, **options)
    return rearrange(cast(Tensor, out), "(b t) h d -> b h t d", b=batch)


@dataclass
class KVCache:
    """One layer's keys and values so far, each [batch, kv heads, time, head size], with room for `capacity` tokens."""

    capacity: int = 0
    starts: Tensor | None = None  # [batch]: where each row begins, if some have padding before them
    length: int = 0
    _held: tuple[Tensor, ...] = ()

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append new keys and values, which may differ in head size, and return all of them so far."""
        seen, self.length = self.length, self.length + keys.shape[2]
        if not self._held or self.length > self._held[0].shape[2]:
            room = max(self.capacity, self.length + seen) - seen
            before = [each[:, :, :seen] for each in self._held or (keys, values)]
            self._held = tuple(F.pad(each, (0, 0, 0, room)) for each in before)
        all_keys, all_values = (each[:, :, : self.length] for each in self._held)
        all_keys[:, :, seen:], all_values[:, :, seen:] = keys, values
        return all_keys, all_values

    def shrink(self, rows: int, sources: Tensor, targets: Tensor) -> None:
        """Copy the rows at `sources` over those at `targets`, and keep only the first `rows`."""
        for each in self._held:
            each[targets] = each[sources]
        self._held = tuple(each[:rows] for each in self._held)
        if self.starts is not None:  # not in place, since the layers share it
            self.starts = self.starts.index_copy(0, targets, self.starts[sources])[:rows]

    def mask(self, queries: int, device: torch.device) -> Tensor | None:
        """Return the mask for the next `queries` tokens. RoPE is relative, so padding needs no shifted positions."""
        if self.starts is None:
            return causal_mask(queries, self.length + queries, device) if self.length else None
        is_token = torch.arange(self.length + queries, device=device) >= self.starts[:, None]
        same = is_token[:, None, -queries:, None] == is_token[:, None, None, :]  # padding sees only padding
        return same & causal_mask(queries, self.length + queries, device)


class Rotary(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the cosines and signed sines, [2, batch, time, 1, rotary_dim], for positions of [batch, time]."""
        config = self.config
        pairs = torch.arange(0, config.rotary_dim, 2, device=positions.device).float()
        frequencies = config.rope_theta ** -(pairs / config.rotary_dim)
        if config.rope_scaling != "none":
            frequencies = scale(frequencies, config)
        angles = positions[..., None, None] * frequencies
        angles = torch.cat([-angles, angles], dim=-1)
        rotary = torch.stack([angles.cos(), angles.sin()])
        return (rotary * config.rope_attention_factor if config.rope_attention_factor else rotary).to(dtype)


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=-1), rotary
    return torch.addcmul(x * cos, torch.cat([second, first], dim=-1), sin)


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """Return a mask that is True where a query may look. The queries are the last of the keys' positions."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


class DocumentMask(nn.Module):
    """A module that tells attention where a batch's documents lie, in the form that its kernel takes."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.kernels, self.suits_flash = Kernels(), config.attention_dim in FLASH_HEAD_SIZES

    def forward(self, batch: Batch) -> Mask:
        assert batch.positions is not None
        if self.kernels.variable_length and self.suits_flash:
            return document_offsets(batch.positions, sum(map(len, batch.document_lengths())))
        return document_mask(batch.positions)


def document_mask(positions: Tensor) -> Tensor:
    """Return the causal mask within documents, [batch, 1, time, time]. With fewer dimensions SDPA is slow."""
    document = (positions == 0).cumsum(dim=-1)
    same = document[:, None, :, None] == document[:, None, None, :]
    return same & causal_mask(positions.shape[1], positions.shape[1], positions.device)


def document_offsets(positions: Tensor, documents: int | None = None) -> Offsets:
    """Return where the documents start. Given the number of `documents`, this does not wait for the device."""
    is_start = document_starts(positions).flatten()
    count = int(is_start.sum()) if documents is None else documents
    starts = torch.nonzero_static(is_start, size=count + 1, fill_value=len(is_start)).flatten().int()
    torch._dynamo.maybe_mark_dynamic(starts, 0)  # or each new count would be compiled anew
    return Offsets(starts)
