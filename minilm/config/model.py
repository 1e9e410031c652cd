import math
from dataclasses import dataclass

from minilm.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The function that a model computes, with nothing left to derive. It is fixed for a run."""

    vocab_size: int
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_dim: int
    max_seq_len: int
    rope_theta: float
    norm_eps: float
    tie_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    document_mask: bool
    use_moe: bool
    n_experts: int
    experts_per_token: int
    n_shared_experts: int
    norm_topk_prob: bool
    shared_expert_gate: bool

    @property
    def mlps_per_token(self) -> int:
        return self.experts_per_token + self.n_shared_experts if self.use_moe else 1

    @property
    def flops_per_token(self) -> int:
        """Of forward and backward, counting only the experts visited and the causal half of attention."""
        attention = self.n_layers * self.n_heads * self.head_dim * self.max_seq_len
        per_layer = 2 * (self.n_heads + self.n_kv_heads) * self.head_dim
        per_layer += 3 * self.mlps_per_token * self.ffn_dim
        per_layer += self.n_experts * self.use_moe  # the router
        return 6 * (self.dim * (self.n_layers * per_layer + self.vocab_size) + attention)

    def __post_init__(self) -> None:
        if self.head_dim % 2:
            raise InputError(f"head_dim {self.head_dim} is odd, and RoPE turns pairs of features; make it even")
        if self.n_heads % self.n_kv_heads:
            raise InputError(
                f"n_kv_heads {self.n_kv_heads} does not divide n_heads {self.n_heads}; "
                f"use one of {divisors(self.n_heads)}"
            )
        if self.use_moe and self.experts_per_token > self.n_experts:
            raise InputError(f"experts_per_token {self.experts_per_token} exceeds n_experts {self.n_experts}; lower it")


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def head_counts(dim: int) -> list[int]:
    """RoPE turns pairs of features, so a head's size must be even."""
    return divisors(dim // 2)
