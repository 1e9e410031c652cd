"""The settings that DeepSeek-V3 adds: their defaults, and checks that they fit together."""

from typing import Any

from minilm.errors import InputError


def details(config: Any, n_heads: int, head_dim: int, ffn_dim: int) -> dict[str, Any]:
    """Return the fields of `ModelConfig` that DeepSeek-V3 adds or changes. The defaults have its proportions."""
    is_complete = config.n_heads or not (config.init_from or config.branch_from)  # or the source model is not read yet
    if is_complete:
        _refuse_strays(config)
        _refuse_misfits(config)
    found: dict[str, Any] = {}
    if config.kv_lora_rank:  # every head gets its own keys, and the latents are normalised in place of QK-norm
        found |= {"n_kv_heads": n_heads, "qk_norm": False, "qk_nope_head_dim": head_dim}
        found["qk_rope_head_dim"] = config.qk_rope_head_dim or 2 * max(1, head_dim // 4)
        found["v_head_dim"] = config.v_head_dim or head_dim
    if config.first_k_dense_replace:  # by default a dense layer costs as much as a layer of experts
        visited = config.experts_per_token + config.n_shared_experts
        found["intermediate_size"] = config.intermediate_size or visited * ffn_dim
    if config.n_group > 1:
        found["topk_group"] = config.topk_group or config.n_group
    return found


def _refuse_strays(config: Any) -> None:
    needs = [
        (
            "q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim mscale_all_dim",
            "kv_lora_rank",
            config.kv_lora_rank,
        ),
        ("scoring_func first_k_dense_replace", "use_moe", config.use_moe),
        ("n_group topk_group routed_scaling_factor", "scoring_func sigmoid", config.scoring_func == "sigmoid"),
        ("intermediate_size", "first_k_dense_replace; every other MLP has --ffn_dim", config.first_k_dense_replace),
    ]
    for names, needed, is_there in needs:
        for name in names.split():
            if not is_there and getattr(config, name) != getattr(type(config), name):
                raise InputError(f"--{name} needs --{needed}")


def _refuse_misfits(config: Any) -> None:
    experts, groups, top = config.n_experts, config.n_group, config.topk_group or config.n_group
    if config.kv_lora_rank and config.qkv_bias:
        raise InputError("latent attention has no biases; omit --qkv_bias, or give --no_qkv_bias")
    if config.first_k_dense_replace >= config.n_layers:
        raise InputError(
            f"first_k_dense_replace {config.first_k_dense_replace} leaves none of the {config.n_layers} layer(s) "
            "to the experts; lower it"
        )
    if groups > 1 and (experts % groups or experts < 2 * groups):
        raise InputError(
            f"n_group {groups} does not divide n_experts {experts} into groups of two or more; "
            f"use one of {[count for count in range(1, experts) if experts % count == 0] or [1]}"
        )
    if top > groups:
        raise InputError(f"topk_group {top} exceeds n_group {groups}; lower it")
    if top < groups and config.experts_per_token > top * experts // groups:
        raise InputError(
            f"experts_per_token {config.experts_per_token} exceeds the {top * experts // groups} experts in "
            f"topk_group {top} group(s); lower it, or raise topk_group"
        )
