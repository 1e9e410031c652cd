"""Converting between our weights and the files of `transformers`' stock classes, without that library."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from minilm.config.model import ModelConfig
from minilm.errors import InputError, log
from minilm.pretrained import huggingface_deepseek as deepseek
from minilm.runtime import launcher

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


def _with_our_parts(key: str) -> str:
    for ours, theirs in (pair for renamed in _RENAMED.values() for pair in renamed.items()):
        key = key.replace(theirs, ours)
    return their_name(key)


def to_tensors(name: str, weight: Tensor, shape: ModelConfig, config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield their tensors for one of our weights, and zeros for related ones that their class has and ours lacks."""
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


def file_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


def read_pickle(file: Path) -> dict[str, Tensor]:
    """Return the tensors that `torch.save` wrote, alone or as the "model" beside an optimizer. No code in it runs."""
    file.open("rb").close()  # so that a missing or forbidden file is reported as such
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        return {name: tensor.detach() for name, tensor in content.get("model", content).items()}
    except Exception:  # each kind of damage raises a different exception
        raise InputError(f"{file.name} is damaged, or holds something other than a state_dict") from None


def open_tensors(files: Sequence[Path]) -> dict[str, Any]:
    """Return each tensor in the files as an object with a shape, which reads the slices that are asked of it."""
    if files[0].suffix != ".safetensors":
        return {name: Loaded(tensor) for name, tensor in read_pickle(files[0]).items()}
    opened: list[Any] = [safe_open(file, "pt") for file in files]
    return {key: each.get_slice(key) for each in opened for key in each.keys()}  # noqa: SIM118


@dataclass
class Loaded:
    """A tensor with the interface of one in a safetensors file."""

    tensor: Tensor

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __getitem__(self, part: Any) -> Tensor:
        return self.tensor[part]


@dataclass
class _Transposed:
    """A transposed view of a stack of matrices in a file."""

    stored: Any

    def get_shape(self) -> list[int]:
        count, rows, columns = self.stored.get_shape()
        return [count, columns, rows]

    def __getitem__(self, part: Any) -> Tensor:
        return self.stored[part[0], part[2], part[1]].mT


class Weights:
    """A folder's tensors under our names. Only the slices that are asked for are read."""

    def __init__(self, tensors: Mapping[str, Any], vision: Any, config: dict[str, Any]) -> None:
        """Take those of `open_tensors`. `vision` is a `VisionConfig` or None, and `config` the decoder's config."""
        # A model that was saved without its head lacks the prefix.
        rename = (lambda key: _with_our_parts(vision.our_name(key))) if vision else _with_our_parts
        self._slices = {rename(key): tensor for key, tensor in tensors.items()}
        self._config = config
        for key in [key for key in self._slices if key.endswith(".experts.gate_up_proj")]:
            # Qwen3-VL was published with [experts, inputs, outputs]. One of the two may be square, but never both.
            down = key.replace("gate_up", "down")
            dim, joined = config["hidden_size"], self._slices[key].get_shape()
            if down in self._slices and (joined[2] != dim or self._slices[down].get_shape()[1] != dim):
                self._slices |= {each: _Transposed(self._slices[each]) for each in (key, down)}

    def check(self, shapes: Mapping[str, torch.Size]) -> list[str]:
        """Refuse a stored tensor that has no place among `shapes`, and return the names that the folder can fill."""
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
        """Return a weight's stored names and shapes. Experts lie one by one, or stacked with gate and up joined."""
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
        return (key.endswith("o_proj.bias") or ".mlp.shared_expert" in key) and not self._slices[key][:].any()


@cache
def _say_what_is_dropped() -> None:
    if launcher.rank() == 0:
        log.warning("this model's layers for multi-token prediction are dropped; its own logits do not use them")
