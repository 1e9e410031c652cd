"""MiniMind's models: the `.pth` files that its trainers save, and its folders of `model_type: minimind`.

The shape is read from the tensors, so none of MiniMind's code runs. MiniMind-3 is told from MiniMind2 by its QK-norm.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minilm.errors import InputError
from minilm.pretrained.huggingface_weights import warn_once

# The settings that no tensor tells, by the keys of MiniMind's config.json.
_UNTOLD = {
    "n_heads": "num_attention_heads",
    "experts_per_token": "num_experts_per_tok",
    "norm_topk_prob": "norm_topk_prob",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
_YARN = {"rope_scaling": "yarn", "rope_factor": 16.0, "rope_original_len": 2048, "rope_attention_factor": 1.0}


def config_beside(pth: Path) -> dict[str, Any]:
    """Return the config of a `.pth`. A config.json beside it may state what its tensors cannot."""
    file = pth.with_name("config.json")
    config = json.loads(file.read_bytes()) if file.is_file() else {}
    is_its_own = config.get("model_type", "minimind") == "minimind"
    return (config if is_its_own else {}) | {"model_type": "minimind"}


def with_stock_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the prefixes that DDP and compilation add, and join MiniMind2's shared experts into one wide MLP."""
    parts = defaultdict(list)
    for name, tensor in tensors.items():
        name = re.sub(r"^(module\.|_orig_mod\.)+", "", name)
        parts[re.sub(r"(?<=\.shared_experts)\.\d+", "", name)].append((name, tensor))
    joined = {}
    for name, named in parts.items():
        first, *others = (tensor for _, tensor in sorted(named, key=lambda pair: pair[0]))
        joined[name] = torch.cat([first, *others], dim=int(".down_proj" in name)) if others else first
    return joined


def settle(
    source: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return our settings, with the `given` ones for any that the files cannot tell. Say what is assumed."""
    stated = {theirs: given[ours] for ours, theirs in _UNTOLD.items() if ours in given}
    settings, assumed = settings_of(tensors, {**stated, **config})
    if assumed:
        shown = json.dumps({_UNTOLD[name]: value for name, value in assumed.items()})
        warn_once(
            f"{source} cannot tell these settings, so MiniMind's defaults are assumed: {shown}. "
            "If you trained it otherwise, put your values in a config.json beside it"
        )
    return settings


def settings_of(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return our settings, and those of them that had to be assumed since `config` does not state them."""

    def rows(part: str) -> int:
        return len(tensors.get(f"model.layers.0.{part}.weight", ()))

    embedding = tensors.get("model.embed_tokens.weight", tensors.get("lm_head.weight"))
    if "tok_embeddings.weight" in tensors:
        raise InputError("it has the layout that MiniMind had until April 2025, which minilm does not read")
    if embedding is None or not rows("self_attn.q_proj"):
        raise InputError("it is no whole model of MiniMind's; if it is a LoRA's weights, merge them there first")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"it has hidden_act {config['hidden_act']}, which minilm does not implement")

    qk_norm, n_experts = rows("self_attn.q_norm") > 0, rows("mlp.gate")
    usual: dict[str, Any] = {} if qk_norm else {"n_heads": 8}
    usual |= {"experts_per_token": 1 if qk_norm else 2, "norm_topk_prob": True} if n_experts else {}
    usual |= {"rope_theta": 1e6, "norm_eps": 1e-6 if qk_norm else 1e-5}
    assumed = {name: value for name, value in usual.items() if config.get(_UNTOLD[name]) is None}
    settings = {name: config[_UNTOLD[name]] for name in usual.keys() - assumed.keys()} | assumed

    head_dim = rows("self_attn.q_norm") or rows("self_attn.q_proj") // settings["n_heads"]
    ffn_dim = rows("mlp.experts.0.up_proj" if n_experts else "mlp.up_proj")
    settings |= {
        "vocab_size": embedding.shape[0],
        "dim": embedding.shape[1],
        "n_layers": len({name.split(".")[2] for name in tensors if name.startswith("model.layers.")}),
        "n_heads": rows("self_attn.q_proj") // head_dim,
        "n_kv_heads": rows("self_attn.k_proj") // head_dim,
        "head_dim": head_dim,
        "ffn_dim": ffn_dim,
        "tie_embeddings": torch.equal(embedding, tensors.get("lm_head.weight", embedding)),
        "qk_norm": qk_norm,
        "qkv_bias": False,
        "use_moe": n_experts > 0,
    }
    if n_experts:
        settings |= {"n_experts": n_experts, "n_shared_experts": rows("mlp.shared_experts.up_proj") // ffn_dim}
        if settings["experts_per_token"] == 1 and not qk_norm:  # MiniMind2 leaves a lone expert's weight as it is
            settings["norm_topk_prob"] = False
    return settings | (_YARN if config.get("inference_rope_scaling") else {"rope_scaling": "none"}), assumed
