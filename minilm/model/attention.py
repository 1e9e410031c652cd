"""Causal grouped-query attention with rotary positions."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from minilm.config.model import ModelConfig
from minilm.model.layers import INPUT_PROJECTION, OUTPUT_PROJECTION, Kernels, Linear, RMSNorm

_CHUNKS, _SHORTEST, _LONGEST = 4, 256, 1024  # of `chunked_attention`, and the sequence lengths at which it gains


class Attention(nn.Module):
    """For a variant, override `attend`, or `forward` to change the projections too."""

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

    def forward(self, x: Tensor, rotary: Tensor, mask: Tensor | None, cache: "KVCache | None") -> Tensor:
        # [batch, time, dim] -> [batch, time, heads, head size]
        q, k, v = (p(x).unflatten(-1, (-1, self.head_dim)) for p in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotate(self.q_norm(q), rotary), rotate(self.k_norm(k), rotary)
        q, k, v = (rearrange(each, "b t h d -> b h t d") for each in (q, k, v))
        if cache is not None:
            k, v = cache.extend(k, v)
        return self.o_proj(rearrange(self.attend(q, k, v, mask), "b h t d -> b t (h d)"))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """All are [batch, heads, time, head size], `k` and `v` with the KV heads. No `mask` means plainly causal."""
        return self.inner_attention(q, k, v, mask)


class DotProductAttention(nn.Module):
    """Chooses the kernel. It is a module of its own so that context parallelism can take its place."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = Kernels()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        kernels, time = self.kernels, q.shape[2]
        fused = kernels.fused_attention
        if fused and kernels.chunked_attention and time == k.shape[2] and _SHORTEST <= time <= _LONGEST:
            return chunked_attention(q, k, v, mask)
        if fused and kernels.shared_heads and mask is None:  # FlashAttention takes no mask
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        k, v = (repeat(each, "b h t d -> b (h g) t d", g=q.shape[1] // k.shape[1]) for each in (k, v))
        if fused:
            return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
        return plain_attention(q, k, v, mask)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        mask = causal_mask(q.shape[2], k.shape[2], q.device)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return scores.float().masked_fill(~mask, -torch.inf).softmax(dim=-1).to(v.dtype) @ v


def chunked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Faster on a CPU, whose kernel would score most future keys only to mask them. Queries go in a few chunks."""
    if mask is None:
        mask = causal_mask(q.shape[2], k.shape[2], q.device)
    outs, end = [], 0
    for chunk in q.chunk(_CHUNKS, dim=2):
        start, end = end, end + chunk.shape[2]
        visible = mask[..., start:end, :end]
        outs.append(F.scaled_dot_product_attention(chunk, k[:, :, :end], v[:, :, :end], visible, enable_gqa=True))
    return torch.cat([out.transpose(1, 2) for out in outs], dim=1).transpose(1, 2)  # saves the caller a copy


@dataclass
class KVCache:
    """One layer's keys and values so far, each [batch, kv heads, time, head size]."""

    keys: Tensor | None = None
    values: Tensor | None = None

    @property
    def length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys], dim=2), torch.cat([self.values, values], dim=2)
        self.keys, self.values = keys, values
        return keys, values


def rotary_angles(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    """[batch, time] -> the cosines and signed sines, [2, batch, time, 1, head_dim]."""
    frequencies = theta ** -(torch.arange(0, head_dim, 2, device=positions.device).float() / head_dim)
    angles = positions[..., None, None] * frequencies
    angles = torch.cat([-angles, angles], dim=-1)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=-1), rotary
    return torch.addcmul(x * cos, torch.cat([second, first], dim=-1), sin)


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """True where a query may look. The queries are the last of the keys' positions."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def document_mask(positions: Tensor) -> Tensor:
    """[batch, time] -> [batch, 1, time, time]. With fewer dimensions SDPA drops to its slow kernel."""
    document = (positions == 0).cumsum(dim=-1)
    same = document[:, None, :, None] == document[:, None, None, :]
    return same & causal_mask(positions.shape[1], positions.shape[1], positions.device)
