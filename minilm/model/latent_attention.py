"""Multi-head latent attention, as in DeepSeek-V3 and with its parameter names.

Every head's keys and values are made from one narrow vector for each token, the latent, so only that is cached.
Positions cannot pass through it. They come from a few more features of each query, and one key that all heads share.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from minilm.config.model import ModelConfig, yarn_attention_factor
from minilm.model.attention import DotProductAttention, KVCache, Mask, rotate
from minilm.model.layers import INPUT_PROJECTION, OUTPUT_PROJECTION, Linear, RMSNorm, Role

_NARROWING = Role(init="projection", group="projections")  # all heads read its output, so every rank has it whole


class LatentAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        rank, plain, rotary, value = config.kv_lora_rank, config.head_dim, config.rotary_dim, config.value_dim
        assert rank
        self.rank, self.plain_dim, self.rotary_dim, self.value_dim = rank, plain, rotary, value
        self.kernel_dim, self.has_latent_query = config.attention_dim, bool(config.q_lora_rank)

        # The two inner norms keep their own epsilon, whatever `norm_eps` is, as they do in `transformers`.
        q_dim = config.n_heads * (plain + rotary)
        if config.q_lora_rank:
            self.q_a_proj = Linear(config.dim, config.q_lora_rank, _NARROWING)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank)
            self.q_b_proj = Linear(config.q_lora_rank, q_dim, INPUT_PROJECTION)
        else:
            self.q_proj = Linear(config.dim, q_dim, INPUT_PROJECTION)
        self.kv_a_proj_with_mqa = Linear(config.dim, rank + rotary, _NARROWING)
        self.kv_a_layernorm = RMSNorm(rank)
        self.kv_b_proj = Linear(rank, config.n_heads * (plain + value), INPUT_PROJECTION)
        self.o_proj = Linear(config.n_heads * value, config.dim, OUTPUT_PROJECTION)
        self.inner_attention: nn.Module = DotProductAttention()

        # The kernel divides by the root of the padded size. YaRN sharpens the softmax too.
        sharpening = yarn_attention_factor(config.rope_factor or 1, config.mscale_all_dim or 0) ** 2
        self.query_scale = sharpening * (self.kernel_dim / (plain + rotary)) ** 0.5

    def forward(self, x: Tensor, rotary: Tensor, mask: Mask, cache: KVCache | None) -> Tensor:
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.has_latent_query else self.q_proj(x)
        q = q.unflatten(-1, (-1, self.plain_dim + self.rotary_dim))  # [batch, time, heads, size]
        q_plain, q_rotary = q.split([self.plain_dim, self.rotary_dim], dim=-1)
        q = torch.cat([q_plain, _rotate_neighbours(q_rotary, rotary)], dim=-1)
        if self.query_scale != 1:
            q = q * self.query_scale

        latent, k_rotary = self.kv_a_proj_with_mqa(x)[:, :, None].split([self.rank, self.rotary_dim], dim=-1)
        latent, k_rotary = self.kv_a_layernorm(latent), _rotate_neighbours(k_rotary, rotary)  # [batch, time, 1, size]
        if cache is not None:
            cached = cache.extend(latent.transpose(1, 2), k_rotary.transpose(1, 2))
            latent, k_rotary = (each.transpose(1, 2) for each in cached)
        kv = self.kv_b_proj(latent[:, :, 0]).unflatten(-1, (-1, self.plain_dim + self.value_dim))
        k_plain, v = kv.split([self.plain_dim, self.value_dim], dim=-1)
        k = torch.cat([k_plain, k_rotary.expand(-1, -1, k_plain.shape[2], -1)], dim=-1)

        out = self.inner_attention(*(self._padded(each).transpose(1, 2) for each in (q, k, v)), mask)
        return self.o_proj(rearrange(out[..., : self.value_dim], "b h t d -> b t (h d)"))

    def _padded(self, x: Tensor) -> Tensor:
        """Pad the head size with zeros, since the fused kernels need queries, keys and values of one size."""
        missing = self.kernel_dim - x.shape[-1]
        return F.pad(x, (0, missing)) if missing else x


def _rotate_neighbours(x: Tensor, rotary: Tensor) -> Tensor:
    """Apply RoPE to adjacent features, moving them to the halves that `rotate` pairs. Dot products ignore the order."""
    return rotate(rearrange(x, "... (pair half) -> ... (half pair)", half=2), rotary)
