"""Between our parameters and the tensors of a model.safetensors."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from minilm.config import ModelConfig
from minilm.errors import InputError

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj)")


def their_name(name: str) -> str:
    name = name.removeprefix("model.").replace(".shared_experts.", ".shared_expert.")
    return name if name.startswith("lm_head") else f"model.{name}"


def to_tensors(name: str, weight: Tensor, shape: ModelConfig, config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """What stands for one of our parameters, with what their class has beside it and ours has not."""
    name = their_name(name)
    layer, _, part = name.partition(".mlp.")
    if stacked := _STACKED.fullmatch(name):
        yield from ((f"{stacked[1]}.{index}.{stacked[2]}.weight", each.clone()) for index, each in enumerate(weight))
        return
    has_gate = shape.shared_expert_gate and shape.n_shared_experts
    # Their shared expert always has a gate. One of zeros halves the output, so the weight is doubled.
    yield name, 2 * weight if part == "shared_expert.down_proj.weight" and not has_gate else weight
    if part == "gate.weight" and not shape.qk_norm and not has_gate:
        yield f"{layer}.mlp.shared_expert_gate.weight", weight.new_zeros(1, shape.dim)
        empty = {"gate": (0, shape.dim), "up": (0, shape.dim), "down": (shape.dim, 0)}
        for kind, size in empty.items() if not shape.n_shared_experts else ():
            yield f"{layer}.mlp.shared_expert.{kind}_proj.weight", weight.new_zeros(size)
    if name.endswith("o_proj.weight") and config.get("attention_bias"):
        yield name.replace(".weight", ".bias"), weight.new_zeros(shape.dim)


def file_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


class Weights:
    """A folder's tensors under our names. Only the slices that are asked for are read."""

    def __init__(self, folder: Path) -> None:
        files: list[Any] = [safe_open(folder / name, "pt") for name in file_names(folder)]
        # A model that was saved without its head lacks the prefix.
        self._slices = {their_name(key): f.get_slice(key) for f in files for key in f.keys()}  # noqa: SIM118

    def check(self, shapes: Mapping[str, torch.Size]) -> list[str]:
        """Refuses a tensor that has no place among `shapes`, and gives the names of those that it can fill."""
        places = {}
        for name, shape in shapes.items():
            places[name] = {key: size for key, size in self._sources(name, shape).items() if key in self._slices}
            for key, size in places[name].items():
                if (found := self._slices[key].get_shape()) != size:
                    raise InputError(f"its {key} has shape {found}, where config.json calls for {size}")
        for key in self._slices.keys() - {key for sources in places.values() for key in sources}:
            if not self._changes_nothing(key):
                raise InputError(f"its {key} has no place in the model")
        return [name for name, shape in shapes.items() if places[name] == self._sources(name, shape)]

    def read(self, name: str, shape: torch.Size, part: tuple[slice, ...]) -> Tensor:
        keys = list(self._sources(name, shape))
        if keys[0].endswith(".gate_up_proj"):
            shift = shape[1] * name.endswith("up_proj")
            part = (part[0], slice(part[1].start + shift, part[1].stop + shift), part[2])
        elif len(shape) == 3 and keys[0].endswith(".weight"):
            return torch.stack([self._slices[key][part[1:]] for key in keys[part[0]]])
        return self._slices[keys[0]][part]

    def _sources(self, name: str, shape: torch.Size) -> dict[str, list[int]]:
        """Their names and shapes. Experts are stored one by one, or stacked with `gate` and `up` in one tensor."""
        name = their_name(name)
        if name == "model.embed_tokens.weight" and name not in self._slices:  # a tied pair is stored as either
            return {"lm_head.weight": list(shape)}
        if not (stacked := _STACKED.fullmatch(name)) or name in self._slices:
            return {name: list(shape)}
        if (joined := f"{stacked[1]}.gate_up_proj") in self._slices:
            return {joined: [shape[0], 2 * shape[1], shape[2]]}
        return {f"{stacked[1]}.{index}.{stacked[2]}.weight": list(shape[1:]) for index in range(shape[0])}

    def _changes_nothing(self, key: str) -> bool:
        if key.endswith("rotary_emb.inv_freq") or 0 in self._slices[key].get_shape():
            return True
        if key == "lm_head.weight":  # the copy of a tied embedding
            return torch.equal(self._slices[key][:], self._slices["model.embed_tokens.weight"][:])
        return key.endswith(("o_proj.bias", "shared_expert_gate.weight")) and not self._slices[key][:].any()
