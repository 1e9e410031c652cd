"""The model's shape, and the rules that fill in what the user left open."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from minilm.config import deepseek
from minilm.errors import InputError

if TYPE_CHECKING:
    from minilm.config.settings import Config

DEFAULT_VOCAB_SIZE = 6400
_MOST_PARAMETERS = 1e18  # beyond that, PyTorch could not count a tensor's bytes
ROPE_DETAILS = (
    *("rope_factor", "rope_original_len", "rope_slow_turns", "rope_fast_turns", "rope_attention_factor"),
    "mscale_all_dim",
)
# What DeepSeek-V3 adds to the plain decoder.
DEEPSEEK = (
    *("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "mscale_all_dim"),
    *("scoring_func", "n_group", "topk_group", "routed_scaling_factor", "first_k_dense_replace", "intermediate_size"),
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's architecture, with every size filled in. It is fixed for a run."""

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
    rope_scaling: str = "none"  # with "none", the next six are None
    rope_factor: float | None = None
    rope_original_len: int | None = None
    rope_slow_turns: float | None = None
    rope_fast_turns: float | None = None
    rope_attention_factor: float | None = None
    mscale_all_dim: float | None = None
    kv_lora_rank: int | None = None  # without it, the next four are None
    q_lora_rank: int | None = None
    qk_nope_head_dim: int | None = None  # the same as `head_dim`
    qk_rope_head_dim: int | None = None
    v_head_dim: int | None = None
    scoring_func: str = "softmax"
    n_group: int = 1
    topk_group: int | None = None
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: int = 0
    intermediate_size: int | None = None
    model_type: str = "auto"  # matters only to an export
    _vision: str | None = None  # the vision config, if the model takes pictures; see minilm/vision/config.py

    def of_layer(self, index: int) -> "ModelConfig":
        """Return the config of layer `index`. The first layers of a mixture of experts may be dense."""
        is_dense = index < self.first_k_dense_replace
        return replace(self, use_moe=False, ffn_dim=self.intermediate_size or self.ffn_dim) if is_dense else self

    @property
    def moe_layers(self) -> range:
        return range(self.first_k_dense_replace, self.n_layers if self.use_moe else 0)

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim or self.head_dim

    @property
    def query_dim(self) -> int:
        return self.head_dim + (self.qk_rope_head_dim or 0)

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def attention_dim(self) -> int:
        """The head size that the attention kernel gets, after padding."""
        return max(self.query_dim, self.value_dim)

    @property
    def attention_parameters(self) -> int:
        """The number of parameters in one layer's attention matrices."""
        queries, values = self.n_heads * self.query_dim, self.n_heads * self.value_dim
        if not self.kv_lora_rank:
            return self.dim * (queries + values + 2 * self.n_kv_heads * self.head_dim)
        to_queries = self.q_lora_rank * (self.dim + queries) if self.q_lora_rank else self.dim * queries
        from_latent = self.kv_lora_rank * (self.n_heads * self.head_dim + values)
        return to_queries + self.dim * (self.kv_lora_rank + self.rotary_dim + values) + from_latent

    def mlp_width(self, routed: int) -> int:
        """Return the MLPs' width summed over all layers, counting `routed` routed experts in each MoE layer."""
        sparse, dense_dim = len(self.moe_layers), self.intermediate_size or self.ffn_dim
        return sparse * (routed + self.n_shared_experts) * self.ffn_dim + (self.n_layers - sparse) * dense_dim

    @property
    def parameters(self) -> int:
        """The number of parameters, without routers, norms and biases, which are about a thousandth."""
        in_blocks = self.n_layers * self.attention_parameters + 3 * self.dim * self.mlp_width(self.n_experts)
        return in_blocks + self.dim * self.vocab_size * (1 if self.tie_embeddings else 2)

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of forward and backward for a token, counting only active experts and causal attention."""
        scores = self.n_heads * (self.query_dim + self.value_dim) // 2 * self.max_seq_len
        mlps = 3 * self.mlp_width(self.experts_per_token) + len(self.moe_layers) * self.n_experts  # with the routers
        return 6 * (self.n_layers * (self.attention_parameters + scores) + self.dim * (mlps + self.vocab_size))

    def __post_init__(self) -> None:
        if self.parameters > _MOST_PARAMETERS:
            raise InputError(
                f"this model has {self.parameters:.1e} parameters, and the limit is {_MOST_PARAMETERS:.0e}"
            )
        if self.rotary_dim % 2:
            name = "qk_rope_head_dim" if self.kv_lora_rank else "head_dim"
            raise InputError(f"{name} {self.rotary_dim} is odd, and RoPE turns pairs of features; make it even")
        if self.n_heads % self.n_kv_heads:
            raise InputError(
                f"n_kv_heads {self.n_kv_heads} does not divide n_heads {self.n_heads}; "
                f"use one of {divisors(self.n_heads)}"
            )
        if self.use_moe and self.experts_per_token > self.n_experts:
            raise InputError(f"experts_per_token {self.experts_per_token} exceeds n_experts {self.n_experts}; lower it")


def model_config(config: "Config") -> ModelConfig:
    dim = config.dim
    head_dim = config.qk_nope_head_dim or config.head_dim
    n_heads = config.n_heads or _default_heads(dim, head_dim)
    if not head_dim and dim % (2 * n_heads):  # RoPE turns pairs of features, so a head's size must be even
        advice = "make dim even" if dim % 2 else f"use one of {divisors(dim // 2)}"
        raise InputError(f"n_heads {n_heads} does not divide dim {dim} into heads of even size; {advice}")
    filled: dict[str, Any] = {
        "vocab_size": config.vocab_size or DEFAULT_VOCAB_SIZE,
        "n_heads": n_heads,
        "n_kv_heads": config.n_kv_heads or (n_heads if n_heads % 2 else n_heads // 2),
        "head_dim": head_dim or dim // n_heads,
        "ffn_dim": config.ffn_dim or 64 * math.ceil(dim * 8 / 3 / 64),
        "norm_topk_prob": config.experts_per_token > 1 if config.norm_topk_prob is None else config.norm_topk_prob,
    }
    given = {each.name: getattr(config, each.name) for each in fields(ModelConfig)}
    filled |= deepseek.details(config, n_heads, filled["head_dim"], filled["ffn_dim"])
    return ModelConfig(**given | filled | _rope_details(config))


def _rope_details(config: "Config") -> dict[str, Any]:
    factor, length, kind = config.rope_factor, config.rope_original_len, config.rope_scaling
    if (config.init_from or config.branch_from) and not (length and kind != "none"):  # the source model is not read yet
        return {}
    if kind == "none":
        for name in ROPE_DETAILS:
            if getattr(config, name):
                raise InputError(f"--{name} needs --rope_scaling llama3 or yarn")
        return {}
    if not factor and not length:
        raise InputError(f"--rope_scaling {kind} needs --rope_factor, or a model to extend from --init_from")
    length = length or max(1, round(config.max_seq_len / (factor or 1)))
    if not factor and config.max_seq_len <= length:
        raise InputError(
            f"--rope_scaling {kind} has nothing to extend, since the context is {length:,} already; "
            "raise --max_seq_len above that, or give --rope_factor"
        )
    factor = factor or config.max_seq_len / length
    slow, fast = config.rope_slow_turns or 1.0, config.rope_fast_turns or (32.0 if kind == "yarn" else 4.0)
    if slow >= fast:
        raise InputError(f"rope_slow_turns {slow:g} must be below rope_fast_turns {fast:g}")
    for name in ("rope_attention_factor", "mscale_all_dim"):
        if kind != "yarn" and getattr(config, name):
            raise InputError(f"--{name} needs --rope_scaling yarn")
    usual = yarn_attention_factor(factor) / yarn_attention_factor(factor, config.mscale_all_dim or 0)
    attention = (config.rope_attention_factor or usual) if kind == "yarn" else None
    return dict(zip(ROPE_DETAILS, (factor, length, slow, fast, attention, config.mscale_all_dim), strict=True))


def rescaled_rope(config: "Config", before: Mapping[str, Any], context: int) -> dict[str, Any]:
    """Return the RoPE settings of a trained model that no longer hold when `config` asks for a scaling.

    `before` has that model's settings, and `context` is the length that the scaling then extends.
    """
    if config.rope_scaling != before.get("rope_scaling", "none"):
        return dict.fromkeys(ROPE_DETAILS) | {"rope_original_len": None if config.rope_scaling == "none" else context}
    is_longer = config.max_seq_len > context or config.rope_factor
    return {"rope_factor": None, "rope_attention_factor": None} if is_longer else {}


def usual_length(context: int) -> int:
    """Return the default length to evaluate or fine-tune at. A model's whole context may need too much memory."""
    return min(context, 2048)


def yarn_attention_factor(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(factor)


def _default_heads(dim: int, head_dim: int | None) -> int:
    if head_dim:
        return max(1, dim // head_dim)
    return next((count for count in divisors(dim // 2) if dim // count <= 64), 1)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
