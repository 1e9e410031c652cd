"""Converting between our weights and the files of `transformers`' stock classes, without that library."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from minilm.config.model import ModelConfig
from minilm.errors import InputError, log
from minilm.files import download, is_hub_name, user_path
from minilm.pretrained import huggingface_deepseek as deepseek
from minilm.runtime import launcher
from minilm.runtime.shards import fill, local_part, own_slices

Shapes = Mapping[str, torch.Size]
INDEX, SINGLE, PICKLE = "model.safetensors.index.json", "model.safetensors", "pytorch_model.bin"
_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj)")
# Parts of our tensors' names, and what a family has in their place.
_RENAMED = {
    "qwen2_moe": {".shared_experts.": ".shared_expert."},
    "deepseek_v3": {".router.bias": ".gate.e_score_correction_bias"},
    "mixtral": {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."},
}


def their_name(name: str, family: str = "") -> str:
    for ours, theirs in _RENAMED.get(family, {}).items():
        name = name.replace(ours, theirs)
    return name if name.startswith("lm_head") else f"model.{name.removeprefix('model.')}"


def to_tensors(name: str, weight: Tensor, shape: ModelConfig, config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield their tensors for one of our weights, under our names, and zeros for any that only their class has."""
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
        width = config.get("shared_expert_intermediate_size", 0)
        for kind, size in {"gate": (width, shape.dim), "up": (width, shape.dim), "down": (shape.dim, width)}.items():
            yield f"{layer}.mlp.shared_experts.{kind}_proj.weight", weight.new_zeros(size)
    if re.search(r"\.[qkv]_proj\.weight$", name) and config.get("qkv_bias") and not shape.qkv_bias:
        yield name.replace(".weight", ".bias"), weight.new_zeros(len(weight))
    if name.endswith("o_proj.weight") and config.get("attention_bias"):
        yield name.replace(".weight", ".bias"), weight.new_zeros(shape.dim)


def joined_experts(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Take the routed experts out of `weights`, and return them in Qwen3-VL's layout.

    That layout is transposed, unless one of a layer's two tensors is square: `transformers` would leave that one as is.
    """
    joined: dict[str, Tensor] = {}
    for layer in [name.removesuffix("gate_proj") for name in weights if name.endswith(".experts.gate_proj")]:
        gate, up, down = (weights.pop(f"{layer}{kind}_proj") for kind in ("gate", "up", "down"))
        both = {f"{layer}gate_up_proj": torch.cat([gate, up], dim=1), f"{layer}down_proj": down}
        has_square = any(each.shape[1] == each.shape[2] for each in both.values())
        joined |= {name: each if has_square else each.mT.contiguous() for name, each in both.items()}
    return joined


def model_folder(source: str, *files: str) -> Path:
    """Return the folder of a model. Of one on the hub, download the config.json and any of `files` that it has."""
    return download(source, "config.json", *files) if "/" in source and is_hub_name(source) else user_path(source)


def weight_files(source: str) -> list[Path]:
    folder = model_folder(source, SINGLE, INDEX)
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if (folder / INDEX).exists():
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        folder = model_folder(source, *names)
        return [folder / name for name in names]
    if not (model_folder(source, PICKLE) / PICKLE).exists():
        raise InputError(f"it has no {SINGLE} and no {PICKLE}")
    return [folder / PICKLE]


def open_tensors(files: Sequence[Path]) -> dict[str, Tensor]:
    """Return the tensors in files of safetensors or `torch.save`. They are mapped, so only what is used is read."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        tensors |= load_file(file) if is_safetensors(file) else _open_pickle(file)
    return tensors


def is_safetensors(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(9)[8:] == b"{" or file.suffix == ".safetensors"


def _open_pickle(file: Path) -> dict[str, Tensor]:
    """Return the tensors that `torch.save` wrote, alone or as the "model" beside an optimizer. No code in it runs."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception:  # each kind of damage raises a different exception
        raise InputError(f"{file.name} is damaged, or holds something other than a state_dict") from None
    if not isinstance(content, Mapping):
        raise InputError(f'{file.name} holds something other than a state_dict; name its tensors: {{"weight": tensor}}')
    return _tensors_in(content.get("model")) or _tensors_in(content)


def _tensors_in(content: Any) -> dict[str, Tensor]:
    entries = content.items() if isinstance(content, Mapping) else ()
    return {str(name): each.detach() for name, each in entries if isinstance(each, Tensor)}


def read_weights(
    tensors: Mapping[str, Tensor], config: dict[str, Any], shapes: Shapes, weights: Mapping[str, Tensor]
) -> list[str]:
    """Fill this rank's part of `weights` from a decoder's `tensors`. Return the names in `shapes` that they have."""
    stored = _in_one_layout(tensors, config)
    sources = {name: _sources(name, shape, stored) for name, shape in shapes.items()}
    places = {key: size for own in sources.values() for key, size in own.items()}
    for key, size in places.items():
        if key in stored and stored[key].shape != size:
            raise InputError(f"its {key} has shape {list(stored[key].shape)}, where config.json calls for {list(size)}")
    for key in stored.keys() - places.keys():
        if deepseek.predicts_further(key, config):
            warn_once("this model's layers for multi-token prediction are dropped; its own logits do not use them")
        elif not _changes_nothing(key, stored):
            raise InputError(f"its {key} has no place in the model")

    found = [name for name in shapes if sources[name].keys() <= stored.keys()]
    for name in weights.keys() & found:
        parts, weight = [stored[key] for key in sources[name]], weights[name]
        if parts[0].ndim == weight.ndim:
            fill(weight, parts[0])
        else:
            experts, *within = own_slices(weight)
            for own, expert in zip(local_part(weight), parts[experts], strict=True):
                own.copy_(expert[*within])
    return found


def _in_one_layout(tensors: Mapping[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """Undo what differs between families: the names of some parts, and the joined gate and up of stacked experts."""
    stored = {}
    for key, tensor in tensors.items():
        for ours, theirs in (pair for renamed in _RENAMED.values() for pair in renamed.items()):
            key = key.replace(theirs, ours)
        stored[their_name(key)] = tensor  # a model that was saved without its head lacks the prefix
    for layer in [key.removesuffix("gate_up_proj") for key in stored if key.endswith(".experts.gate_up_proj")]:
        joined = stored.pop(f"{layer}gate_up_proj")
        down, dim = stored[f"{layer}down_proj"], config["hidden_size"]
        if joined.ndim != 3 or down.ndim != 3:
            raise InputError(f"its {layer}gate_up_proj and down_proj must each be a stack of matrices")
        # Qwen3-VL was published with [experts, inputs, outputs]. One of the two may be square, but never both.
        if joined.shape[2] != dim or down.shape[1] != dim:
            joined, stored[f"{layer}down_proj"] = joined.mT, down.mT
        stored[f"{layer}gate_proj"], stored[f"{layer}up_proj"] = joined.chunk(2, dim=1)
    return stored


def _sources(name: str, shape: torch.Size, stored: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    """Return the names and shapes that one of our weights is stored under. Experts may lie one by one."""
    key = their_name(name)
    if key == "model.embed_tokens.weight" and key not in stored:  # a tied pair is stored as either
        return {"lm_head.weight": shape}
    stacked = _STACKED.fullmatch(key)
    if stacked and key not in stored:
        return {f"{stacked[1]}.{index}.{stacked[2]}.weight": shape[1:] for index in range(shape[0])}
    return {key: shape}


def _changes_nothing(key: str, stored: Mapping[str, Tensor]) -> bool:
    if key.endswith(("rotary_emb.inv_freq", "embeddings.position_ids")) or not stored[key].numel():
        return True
    if key == "lm_head.weight":  # the copy of a tied embedding
        return torch.equal(stored[key], stored["model.embed_tokens.weight"])
    return (key.endswith("o_proj.bias") or ".mlp.shared_expert" in key) and not stored[key].any()


@cache
def warn_once(message: str) -> None:
    """Warn about a model's files, which a job opens several times."""
    if launcher.rank() == 0:
        log.warning("%s", message)
