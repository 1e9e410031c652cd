"""What the config.json of `transformers`' DeepSeek-V3 has beyond those of the other classes."""

import math
import re
from typing import Any

from minilm.config.model import ModelConfig, yarn_attention_factor
from minilm.errors import InputError

_ATTENTION = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_EXPERTS = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
_EXPERTS |= {"n_shared_experts": 1, "norm_topk_prob": True}
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "rope_interleave": True}
DEFAULTS: dict[str, Any] = _ATTENTION | _EXPERTS | _FIXED | {"num_key_value_heads": None}


def to_config(shape: ModelConfig, common: dict[str, Any]) -> dict[str, Any]:
    has_gate = shape.use_moe and shape.shared_expert_gate and shape.n_shared_experts
    if not shape.kv_lora_rank or (shape.use_moe and shape.scoring_func != "sigmoid") or has_gate:
        raise InputError(
            "no stock class of transformers has only some of DeepSeek-V3's parts; train with --kv_lora_rank and, "
            "where there are experts, with --scoring_func sigmoid and no --shared_expert_gate"
        )
    config = {key: value for key, value in common.items() if key != "head_dim"}  # there it means the rotary part
    config |= _FIXED | {name: getattr(shape, name) for name in _ATTENTION | _EXPERTS}
    config |= {
        "n_routed_experts": shape.n_experts,
        "num_experts_per_tok": shape.experts_per_token,
        "moe_intermediate_size": shape.ffn_dim,
        "intermediate_size": shape.intermediate_size or shape.ffn_dim,
        "first_k_dense_replace": shape.n_layers - len(shape.moe_layers),
        "topk_group": shape.topk_group or 1,
        "num_nextn_predict_layers": 0,
    }
    factor = shape.rope_factor or 1
    if shape.mscale_all_dim and factor > 1:  # DeepSeek's own code and vLLM read this in place of attention_factor
        whole = (shape.rope_attention_factor or 1) * yarn_attention_factor(factor, shape.mscale_all_dim)
        config["rope_scaling"]["mscale"] = round((whole - 1) / (0.1 * math.log(factor)), 9)
    return config


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    settings = {name: config[name] for name in _ATTENTION}
    settings |= {"head_dim": config["qk_nope_head_dim"], "n_kv_heads": config["num_attention_heads"]}
    if config["first_k_dense_replace"] >= config["num_hidden_layers"]:
        return settings
    groups, has_dense_layers = config["n_group"] or 1, config["first_k_dense_replace"] > 0
    settings |= {name: config[name] for name in _EXPERTS}
    return settings | {
        "use_moe": True,
        "scoring_func": "sigmoid",
        "n_experts": config["n_routed_experts"],
        "experts_per_token": config["num_experts_per_tok"],
        "ffn_dim": config["moe_intermediate_size"],
        "intermediate_size": config["intermediate_size"] if has_dense_layers else None,
        "n_group": groups,
        "topk_group": config["topk_group"] if groups > 1 else None,
        "n_shared_experts": config["n_shared_experts"] or 0,
        "norm_topk_prob": bool(config["norm_topk_prob"]),
    }


def unimplemented(config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys whose values minilm does not implement, with None for a key that is harmless after all.

    The published models name remote code in `auto_map`. That is harmless, since the stock class derives from it.
    """
    found = {
        key: config[key]
        for key, usual in (_FIXED | {"attention_bias": False}).items()
        if config.get(key, usual) != usual
    }
    own_class = str(dict(config.get("auto_map") or {}).get("AutoModelForCausalLM"))
    return found | ({"auto_map": None} if own_class.endswith("modeling_deepseek.DeepseekV3ForCausalLM") else {})


def predicts_further(key: str, config: dict[str, Any]) -> bool:
    """Tell whether a tensor belongs to multi-token prediction, whose layers are numbered after the model's."""
    layer = re.match(r"model\.layers\.(\d+)\.", key)
    extra = config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 1)) or 0
    return bool(
        layer and config["model_type"] == "deepseek_v3" and 0 <= int(layer[1]) - config["num_hidden_layers"] < extra
    )
