"""The model's shape, and the rules that fill in what the user left open."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from minilm.errors import InputError

if TYPE_CHECKING:
    from minilm.config.settings import Config

DEFAULT_VOCAB_SIZE = 6400
ROPE_DETAILS = ("rope_factor", "rope_original_len", "rope_slow_turns", "rope_fast_turns", "rope_attention_factor")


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
    rope_scaling: str = "none"  # with which the rest are None
    rope_factor: float | None = None
    rope_original_len: int | None = None
    rope_slow_turns: float | None = None
    rope_fast_turns: float | None = None
    rope_attention_factor: float | None = None

    @property
    def mlps_per_token(self) -> int:
        return self.experts_per_token + self.n_shared_experts if self.use_moe else 1

    @property
    def parameters(self) -> int:
        """Those of the matrices, less the routers. The rest are a thousandth."""
        mlps = self.n_experts + self.n_shared_experts if self.use_moe else 1
        per_layer = 2 * (self.n_heads + self.n_kv_heads) * self.head_dim + 3 * mlps * self.ffn_dim
        return self.dim * (self.n_layers * per_layer + self.vocab_size * (1 if self.tie_embeddings else 2))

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


def model_config(config: "Config") -> ModelConfig:
    dim = config.dim
    n_heads = config.n_heads or _default_heads(dim, config.head_dim)
    if not config.head_dim and dim % (2 * n_heads):  # RoPE turns pairs of features, so a head's size must be even
        advice = "make dim even" if dim % 2 else f"use one of {divisors(dim // 2)}"
        raise InputError(f"n_heads {n_heads} does not divide dim {dim} into heads of even size; {advice}")
    filled: dict[str, Any] = {
        "vocab_size": config.vocab_size or DEFAULT_VOCAB_SIZE,
        "n_heads": n_heads,
        "n_kv_heads": config.n_kv_heads or (n_heads if n_heads % 2 else n_heads // 2),
        "head_dim": config.head_dim or dim // n_heads,
        "ffn_dim": config.ffn_dim or 64 * math.ceil(dim * 8 / 3 / 64),
        "norm_topk_prob": config.experts_per_token > 1 if config.norm_topk_prob is None else config.norm_topk_prob,
    }
    given = {each.name: getattr(config, each.name) for each in fields(ModelConfig)}
    return ModelConfig(**given | filled | _rope_details(config))


def _rope_details(config: "Config") -> dict[str, Any]:
    factor, length, kind = config.rope_factor, config.rope_original_len, config.rope_scaling
    if (config.init_from or config.branch_from) and not (length and kind != "none"):  # that is yet to be read
        return {}
    if kind == "none":
        for name in ROPE_DETAILS:
            if getattr(config, name):
                raise InputError(f"--{name} needs --rope_scaling llama3 or yarn")
        return {}
    if not factor and not length:
        raise InputError(f"--rope_scaling {kind} needs --rope_factor, or a model to stretch from --init_from")
    length = length or max(1, round(config.max_seq_len / (factor or 1)))
    if not factor and config.max_seq_len <= length:
        raise InputError(
            f"--rope_scaling {kind} has nothing to stretch, since the context is {length:,} already; "
            "raise --max_seq_len above that, or give --rope_factor"
        )
    factor = factor or config.max_seq_len / length
    slow, fast = config.rope_slow_turns or 1.0, config.rope_fast_turns or (32.0 if kind == "yarn" else 4.0)
    if slow >= fast:
        raise InputError(f"rope_slow_turns {slow:g} must be below rope_fast_turns {fast:g}")
    if kind != "yarn" and config.rope_attention_factor:
        raise InputError("--rope_attention_factor needs --rope_scaling yarn")
    attention = (config.rope_attention_factor or yarn_attention_factor(factor)) if kind == "yarn" else None
    return dict(zip(ROPE_DETAILS, (factor, length, slow, fast, attention), strict=True))


def yarn_attention_factor(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(factor)


def _default_heads(dim: int, head_dim: int | None) -> int:
    if head_dim:
        return max(1, dim // head_dim)
    return next((count for count in divisors(dim // 2) if dim // count <= 64), 1)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
