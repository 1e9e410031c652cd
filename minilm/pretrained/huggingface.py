"""Converting between our settings and the config.json of `transformers`' stock classes, without that library."""

from typing import Any

from minilm.config.model import DEEPSEEK, ROPE_DETAILS, ModelConfig, yarn_attention_factor
from minilm.errors import InputError
from minilm.pretrained import huggingface_deepseek as deepseek

CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen2_moe": "Qwen2Moe", "qwen3_moe": "Qwen3Moe"}
CLASSES |= {"mixtral": "Mixtral", "deepseek_v3": "DeepseekV3"}
_NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
}
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ROPE_NAMES = {  # their names for ROPE_DETAILS, in its order
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "original_max_position_embeddings",
        "beta_slow",
        "beta_fast",
        "attention_factor",
        "mscale_all_dim",
    ),
}
_MIXTRAL = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}  # where its defaults differ
# Keys whose features minilm lacks, each with the values at which it has no effect.
_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "router_jitter_noise": (0,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "auto_map": (),
}


def is_qwen2s(tokenizer: dict[str, Any]) -> bool:
    """Tell whether a tokenizer.json splits text as Qwen2's does."""
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [{}])
    return tokenizer.get("normalizer") == {"type": "NFC"} and steps[0].get("pattern") == {"Regex": QWEN2_WORDS}


def family_of(shape: ModelConfig, qwen2_tokenizer: bool = True) -> str:
    """Return the `model_type` that `transformers` has for this shape.

    AutoTokenizer splits text as Qwen2 does for any `qwen2` model, so with another tokenizer it is a Llama with biases.
    """
    if any(getattr(shape, name) != getattr(ModelConfig, name) for name in DEEPSEEK):
        return "deepseek_v3"
    has_extras = shape.qk_norm or shape.qkv_bias or shape.n_shared_experts or not shape.norm_topk_prob
    if shape.model_type == "mixtral" and shape.use_moe and not has_extras:
        return "mixtral"
    dense = "qwen3" if shape.qk_norm else "qwen2" if shape.use_moe or (shape.qkv_bias and qwen2_tokenizer) else "llama"
    return f"{dense}_moe" if shape.use_moe else dense


def to_config(shape: ModelConfig, qwen2_tokenizer: bool = True) -> dict[str, Any]:
    family = family_of(shape, qwen2_tokenizer)
    if family == "qwen3_moe" and shape.n_shared_experts:
        raise InputError(
            "no stock class of transformers has both n_shared_experts and qk_norm; "
            "train with --n_shared_experts 0 or with --no_qk_norm"
        )
    if family == "llama" and shape.dim % shape.n_heads:
        raise InputError(f"transformers' Llama takes no n_heads {shape.n_heads} that does not divide dim {shape.dim}")
    config = {
        "model_type": family,
        "architectures": [f"{CLASSES[family]}ForCausalLM"],
        **{theirs: getattr(shape, ours) for ours, theirs in _NAMES.items()},
        "num_key_value_heads": shape.n_kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.ffn_dim,
        "hidden_act": "silu",
        "max_position_embeddings": shape.max_seq_len,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,  # the spelling that every version reads
        "tie_word_embeddings": shape.tie_embeddings,
    }
    if shape.rope_scaling != "none":
        names = zip(_ROPE_NAMES[shape.rope_scaling], ROPE_DETAILS, strict=False)
        details = {key: getattr(shape, ours) for key, ours in names if getattr(shape, ours)}
        config["rope_scaling"] = {"rope_type": shape.rope_scaling} | details
    if family == "deepseek_v3":
        return deepseek.to_config(shape, config)
    if family == "mixtral":
        return config | {"num_local_experts": shape.n_experts, "num_experts_per_tok": shape.experts_per_token}
    if not family.startswith("qwen2"):  # Qwen2 always has the bias
        config["attention_bias"] = shape.qkv_bias
    if shape.use_moe:
        config |= {"num_experts": shape.n_experts, "num_experts_per_tok": shape.experts_per_token}
        config |= {"moe_intermediate_size": shape.ffn_dim, "norm_topk_prob": shape.norm_topk_prob}
    if family == "qwen2_moe":
        # vLLM always expects the bias, and refuses the empty tensors that `transformers` wants for no shared expert.
        # So a model that lacks either gets one of zeros.
        shared = shape.n_shared_experts * shape.ffn_dim or min(8, shape.ffn_dim)
        config |= {"qkv_bias": True, "shared_expert_intermediate_size": shared}
    return config


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return our settings for a config.json. A key that is absent has the value that `transformers` gives it."""
    family = config.get("model_type", "")
    if family not in CLASSES:
        raise InputError(f"its model_type is {family!r}, and minilm has only {', '.join(CLASSES)}")
    config = {"mixtral": _MIXTRAL, "deepseek_v3": deepseek.DEFAULTS}.get(family, {}) | config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    _refuse_unimplemented(config, rope)
    is_moe, is_qwen3 = family.endswith("_moe"), family.startswith("qwen3")
    settings = {ours: config[theirs] for ours, theirs in _NAMES.items()}
    kv_heads = config.get("num_key_value_heads", {"llama": None, "qwen2_moe": 16, "qwen3_moe": 4}.get(family, 32))
    settings |= {
        "n_kv_heads": kv_heads or settings["n_heads"],
        "head_dim": config.get("head_dim") or (128 if family == "qwen3" else settings["dim"] // settings["n_heads"]),
        "ffn_dim": config["moe_intermediate_size" if is_moe else "intermediate_size"],
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_theta": rope.get("rope_theta") or config.get("rope_theta", 1e4),
        "tie_embeddings": config.get("tie_word_embeddings", False),
        "qk_norm": is_qwen3,
        "qkv_bias": config.get("qkv_bias", True) if family == "qwen2_moe" else config.get("attention_bias", False),
        "use_moe": is_moe,
    }
    settings["qkv_bias"] |= family == "qwen2"
    settings |= _rope_scaling(config, rope)
    if family == "deepseek_v3":
        return settings | deepseek.from_config(config)
    if family == "mixtral":
        experts = {"n_experts": config["num_local_experts"], "experts_per_token": config["num_experts_per_tok"]}
        settings |= experts | {"use_moe": True, "norm_topk_prob": True, "n_shared_experts": 0, "model_type": family}
    if is_moe:
        shared = 0 if is_qwen3 else config["shared_expert_intermediate_size"]
        shared = 0 if shared < settings["ffn_dim"] else shared  # one so narrow must be of zeros, as in our exports
        if shared % settings["ffn_dim"]:
            raise InputError("its shared_expert_intermediate_size is no multiple of its moe_intermediate_size")
        settings |= {
            "n_experts": config.get("num_local_experts") or config["num_experts"],
            "experts_per_token": config["num_experts_per_tok"],
            "norm_topk_prob": config.get("norm_topk_prob", False),
            "n_shared_experts": shared // settings["ffn_dim"],
            "shared_expert_gate": shared > 0,
        }
    return settings


def _rope_type(rope: dict[str, Any]) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def _rope_scaling(config: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    kind = _rope_type(rope)
    if kind == "default":
        return {"rope_scaling": "none"}
    found = {ours: rope.get(key) for key, ours in zip(_ROPE_NAMES[kind], ROPE_DETAILS, strict=False)}
    context = config.get("max_position_embeddings", 2048)
    length = config.get("original_max_position_embeddings") or found["rope_original_len"] or context
    factor = found["rope_factor"] or context / length
    if kind == "yarn" and not found["rope_attention_factor"] and rope.get("mscale_all_dim"):
        weights = (rope["mscale"], rope["mscale_all_dim"]) if rope.get("mscale") else (1, 0)
        above, below = (yarn_attention_factor(factor, weight) for weight in weights)
        found["rope_attention_factor"] = above / below
    if config["model_type"] != "deepseek_v3" or not found.get("mscale_all_dim"):  # only DeepSeek uses it
        found.pop("mscale_all_dim", None)
    return found | {"rope_scaling": kind, "rope_factor": factor, "rope_original_len": length}


def _refuse_unimplemented(config: dict[str, Any], rope: dict[str, Any]) -> None:
    found = {key: config.get(key) for key, harmless in _UNIMPLEMENTED.items() if config.get(key) not in harmless}
    is_usual = rope.get("partial_rotary_factor", 1) == 1 and rope.get("truncate", True)
    if _rope_type(rope) not in ("default", *_ROPE_NAMES) or not is_usual:
        found["rope_scaling"] = rope
    if "use_sliding_window" not in config and config["model_type"] in ("llama", "mixtral"):
        found["sliding_window"] = config.get("sliding_window")
    if config["model_type"] == "deepseek_v3":
        found |= deepseek.unimplemented(config)
    found["layer_types"] = sorted(set(config.get("layer_types") or ()) - {"full_attention"}) or None
    features = [f"{key} {value}" for key, value in found.items() if value is not None]
    if features:
        raise InputError(f"it has {' and '.join(features)}, which minilm does not implement")
