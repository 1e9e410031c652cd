"""Between our model and the config.json and safetensors of `transformers`' stock classes, without that library."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from minilm.config.model import DEEPSEEK, ROPE_DETAILS, ModelConfig, yarn_attention_factor
from minilm.errors import InputError, log
from minilm.run import huggingface_deepseek as deepseek

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj)")


CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen2_moe": "Qwen2Moe", "qwen3_moe": "Qwen3Moe"}
CLASSES |= {"mixtral": "Mixtral", "deepseek_v3": "DeepseekV3"}
# Parts of our tensors' names, and what a family has in their place.
_RENAMED = {
    "qwen2_moe": {".shared_experts.": ".shared_expert."},
    "deepseek_v3": {".router.bias": ".gate.e_score_correction_bias"},
    "mixtral": {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."},
}
_NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
}
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ROPE_NAMES = {  # theirs for each of ROPE_DETAILS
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
# What would change the function, with the values at which it does not.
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
    """Whether a tokenizer.json cuts text up as Qwen2's does."""
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [{}])
    return tokenizer.get("normalizer") == {"type": "NFC"} and steps[0].get("pattern") == {"Regex": QWEN2_WORDS}


def family_of(shape: ModelConfig, qwen2_tokenizer: bool = True) -> str:
    """AutoTokenizer gives any `qwen2` model Qwen2's way to cut up text. With another, it is a Llama with biases."""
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
    if family != "qwen2":  # which always has the bias
        config["qkv_bias" if family == "qwen2_moe" else "attention_bias"] = shape.qkv_bias
    if shape.use_moe:
        config |= {"num_experts": shape.n_experts, "num_experts_per_tok": shape.experts_per_token}
        config |= {"moe_intermediate_size": shape.ffn_dim, "norm_topk_prob": shape.norm_topk_prob}
    if family == "qwen2_moe":
        config["shared_expert_intermediate_size"] = shape.n_shared_experts * shape.ffn_dim
    return config


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that make the same function. A key that is absent has the value that `transformers` gives it."""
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
    if config["model_type"] != "deepseek_v3" or not found.get("mscale_all_dim"):  # no other softmax heeds it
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


def their_name(name: str, family: str = "") -> str:
    for ours, theirs in _RENAMED.get(family, {}).items():
        name = name.replace(ours, theirs)
    return name if name.startswith("lm_head") else f"model.{name.removeprefix('model.')}"


def _with_our_parts(key: str) -> str:
    for ours, theirs in (pair for renamed in _RENAMED.values() for pair in renamed.items()):
        key = key.replace(theirs, ours)
    return their_name(key)


def to_tensors(name: str, weight: Tensor, shape: ModelConfig, config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """What stands for one of our weights, with what their class has beside it and ours has not."""
    for key, tensor in _to_tensors(name, weight, shape, config):
        yield their_name(key, config["model_type"]), tensor


def _to_tensors(name: str, weight: Tensor, shape: ModelConfig, config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    layer, _, part = name.partition(".mlp.")
    stacked = _STACKED.fullmatch(name)
    if stacked:
        yield from ((f"{stacked[1]}.{index}.{stacked[2]}.weight", each.clone()) for index, each in enumerate(weight))
        return
    # Qwen2's shared expert always has a gate. One of zeros halves the output, so the weight is doubled.
    lacks_gate = config["model_type"] == "qwen2_moe" and not (shape.shared_expert_gate and shape.n_shared_experts)
    yield name, 2 * weight if part == "shared_experts.down_proj.weight" and lacks_gate else weight
    if part == "gate.weight" and lacks_gate:
        yield f"{layer}.mlp.shared_expert_gate.weight", weight.new_zeros(1, shape.dim)
    if part == "gate.weight" and config["model_type"] in ("qwen2_moe", "deepseek_v3") and not shape.n_shared_experts:
        for kind, size in {"gate": (0, shape.dim), "up": (0, shape.dim), "down": (shape.dim, 0)}.items():
            yield f"{layer}.mlp.shared_experts.{kind}_proj.weight", weight.new_zeros(size)
    if name.endswith("o_proj.weight") and config.get("attention_bias"):
        yield name.replace(".weight", ".bias"), weight.new_zeros(shape.dim)


def joined_experts(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes them out of `weights`, and gives them as Qwen3-VL has them.

    That is transposed, unless one of a layer's two is square: `transformers` would then leave that one as it is.
    """
    joined: dict[str, Tensor] = {}
    for layer in [name.removesuffix("gate_proj") for name in weights if name.endswith(".experts.gate_proj")]:
        gate, up, down = (weights.pop(f"{layer}{kind}_proj") for kind in ("gate", "up", "down"))
        both = {f"{layer}gate_up_proj": torch.cat([gate, up], dim=1), f"{layer}down_proj": down}
        has_square = any(each.shape[1] == each.shape[2] for each in both.values())
        joined |= {name: each if has_square else each.mT.contiguous() for name, each in both.items()}
    return joined


def file_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


@dataclass
class _Transposed:
    """A stack of matrices in a file."""

    stored: Any

    def get_shape(self) -> list[int]:
        count, rows, columns = self.stored.get_shape()
        return [count, columns, rows]

    def __getitem__(self, part: Any) -> Tensor:
        return self.stored[part[0], part[2], part[1]].mT


class Weights:
    """A folder's tensors under our names. Only the slices that are asked for are read."""

    def __init__(self, folder: Path, sight: Any, config: dict[str, Any]) -> None:
        """A model that sees has a `Sight`, and `config` is its decoder's."""
        files: list[Any] = [safe_open(folder / name, "pt") for name in file_names(folder)]
        # A model that was saved without its head lacks the prefix.
        rename = (lambda key: _with_our_parts(sight.our_name(key))) if sight else _with_our_parts
        self._slices = {rename(key): f.get_slice(key) for f in files for key in f.keys()}  # noqa: SIM118
        self._config = config
        for key in [key for key in self._slices if key.endswith(".experts.gate_up_proj")]:
            # Qwen3-VL's were published as [experts, inputs, outputs]. One of the two may be square, but never both.
            down = key.replace("gate_up", "down")
            dim, joined = config["hidden_size"], self._slices[key].get_shape()
            if down in self._slices and (joined[2] != dim or self._slices[down].get_shape()[1] != dim):
                self._slices |= {each: _Transposed(self._slices[each]) for each in (key, down)}

    def check(self, shapes: Mapping[str, torch.Size]) -> list[str]:
        """Refuses a tensor that has no place among `shapes`, and gives the names of those that it can fill."""
        places = {}
        for name, shape in shapes.items():
            places[name] = {key: size for key, size in self._sources(name, shape).items() if key in self._slices}
            for key, size in places[name].items():
                found = self._slices[key].get_shape()
                if found != size:
                    raise InputError(f"its {key} has shape {found}, where config.json calls for {size}")
        for key in self._slices.keys() - {key for sources in places.values() for key in sources}:
            if not self._changes_nothing(key):
                raise InputError(f"its {key} has no place in the model")
        return [name for name, shape in shapes.items() if places[name] == self._sources(name, shape)]

    def read(self, name: str, shape: torch.Size, part: tuple[slice, ...]) -> Tensor:
        keys = list(self._sources(name, shape))
        if keys[0].endswith(".gate_up_proj"):
            shift = shape[1] if name.endswith("up_proj") else 0
            part = (part[0], slice(part[1].start + shift, part[1].stop + shift), part[2])
        elif len(shape) == 3 and keys[0].endswith(".weight"):
            return torch.stack([self._slices[key][part[1:]] for key in keys[part[0]]])
        return self._slices[keys[0]][part]

    def _sources(self, name: str, shape: torch.Size) -> dict[str, list[int]]:
        """Their names and shapes. Experts are stored one by one, or stacked with `gate` and `up` in one tensor."""
        name = their_name(name)
        if name == "model.embed_tokens.weight" and name not in self._slices:  # a tied pair is stored as either
            return {"lm_head.weight": list(shape)}
        stacked = _STACKED.fullmatch(name)
        if not stacked or name in self._slices:
            return {name: list(shape)}
        joined = f"{stacked[1]}.gate_up_proj"
        if joined in self._slices:
            return {joined: [shape[0], 2 * shape[1], shape[2]]}
        return {f"{stacked[1]}.{index}.{stacked[2]}.weight": list(shape[1:]) for index in range(shape[0])}

    def _changes_nothing(self, key: str) -> bool:
        if key.endswith(("rotary_emb.inv_freq", "embeddings.position_ids")) or 0 in self._slices[key].get_shape():
            return True
        if deepseek.predicts_further(key, self._config):
            _say_what_is_dropped()
            return True
        if key == "lm_head.weight":  # the copy of a tied embedding
            return torch.equal(self._slices[key][:], self._slices["model.embed_tokens.weight"][:])
        return key.endswith(("o_proj.bias", "shared_expert_gate.weight")) and not self._slices[key][:].any()


@cache
def _say_what_is_dropped() -> None:
    if os.environ.get("RANK", "0") == "0":
        log.warning("this model's layers for multi-token prediction are dropped; its own logits do not use them")
