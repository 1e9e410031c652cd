"""Weights and optimizer state as flat, named tensors. Names do not depend on the layout."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from minilm.checkpoint import format
from minilm.config import ModelConfig
from minilm.config.settings import stored_shape
from minilm.errors import InputError

STATE_FILE = "state.json"
_GROUP = "group/"  # begins a slot that lies in a parameter's group, not in its state

Parameters = Mapping[str, Tensor]


def stage_file(stage: int) -> str:
    """Holds the numbers of the optimizers of a pipeline's stage, which the first rank does not know."""
    return f"stage-{stage}.json" if stage else STATE_FILE


def model_shape(folder: Path) -> ModelConfig | None:
    """None for a model from `model_fn`."""
    shape = json.loads((folder / STATE_FILE).read_bytes())["model"]
    return stored_shape(shape) if shape else None


def weight_tensors(parameters: Parameters) -> dict[str, Tensor]:
    return {f"model.{name}": parameter.detach() for name, parameter in parameters.items()}


def weight_shapes(folder: Path) -> dict[str, torch.Size]:
    return {key.removeprefix("model."): size for key, size in format.shapes(folder).items() if key.startswith("model.")}


def model_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that belong in a checkpoint."""
    stored = model.state_dict().keys() if any(True for _ in model.buffers()) else ()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def check_fit(folder: Path, shapes: Mapping[str, torch.Size]) -> None:
    saved = weight_shapes(folder)
    if odd := next((name for name in saved | dict(shapes) if saved.get(name) != shapes.get(name)), None):
        raise InputError(f"{folder} holds another model: {odd} differs. Give the model_fn that it was trained with")


def slots(holder: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each tensor or number in nested dictionaries and lists: its path, what holds it, and its key there."""
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, dict | list | tuple):
            yield from slots(value, f"{path}{key}/")
        elif isinstance(value, Tensor | int | float):
            yield f"{path}{key}", holder, key


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


class OptimizerState:
    """Make it while the optimizers are fresh: a group's settings are saved only once an optimizer has changed them."""

    def __init__(self, parameters: Parameters, optimizers: Sequence[Optimizer]) -> None:
        self._names, self._optimizers = {parameter: name for name, parameter in parameters.items()}, optimizers
        self._fresh = {id(group): dict(group) for each in optimizers for group in each.param_groups}

    def collect(self, wanted: Parameters) -> tuple[dict[str, Tensor], dict[str, dict[str, float]]]:
        """The tensors of the `wanted` parameters; and the numbers, such as step counts, of all."""
        tensors: dict[str, Tensor] = {}
        numbers: dict[str, dict[str, float]] = defaultdict(dict)
        for name, parameter, optimizer, group in self._parameters():
            for slot, holder, key in slots(optimizer.state.get(parameter, {})):
                if not _is_array(holder[key]):
                    numbers[name][slot] = float(holder[key])
                elif name in wanted:
                    tensors[f"optimizer.{name}.{slot}"] = holder[key]
            for key, value in group.items():
                if key != "lr" and isinstance(value, int | float) and value != self._fresh[id(group)].get(key):
                    numbers[name][_GROUP + key] = value
        return tensors, numbers

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        """Collective. It spoils the weights, so read those afterwards."""
        numbers: dict[str, Any] = {}
        for file in takewhile(Path.exists, (folder / stage_file(stage) for stage in count())):
            numbers |= json.loads(file.read_bytes())["optimizer"]
        arrays: dict[str, dict[str, torch.Size]] = defaultdict(dict)
        for key, size in format.shapes(folder).items():
            if key.startswith("optimizer."):
                name, _, slot = key.removeprefix("optimizer.").rpartition(".")
                arrays[name][slot] = size
        self._make_state(arrays.keys() | numbers.keys())

        tensors = {}
        for name, parameter, optimizer, group in self._parameters():
            saved = dict(numbers.get(name, {}))
            group |= {slot.removeprefix(_GROUP): saved.pop(slot) for slot in list(saved) if slot.startswith(_GROUP)}
            found = list(slots(optimizer.state.get(parameter, {})))
            made = {
                slot: holder[key].shape for slot, holder, key in found if _is_array(holder[key]) and holder[key].numel()
            }
            if made != arrays[name] or saved.keys() != {
                slot for slot, holder, key in found if not _is_array(holder[key])
            }:
                raise InputError(f"{folder} holds another optimizer's state for {name}; give the same optimizer_fn")
            for slot, holder, key in found:
                if slot in made:
                    tensors[f"optimizer.{name}.{slot}"] = holder[key]
                elif slot in saved and isinstance(holder[key], Tensor):
                    holder[key].fill_(saved[slot])
                elif slot in saved and holder[key] != saved[slot]:
                    is_whole = isinstance(holder[key], int) and float(saved[slot]).is_integer()
                    holder[key] = type(holder[key])(saved[slot]) if is_whole else saved[slot]
        format.read_into(folder, tensors)

    def _make_state(self, names: set[str]) -> None:
        """A fresh optimizer has none to load into, and only it knows the shapes and shards. So it takes a step."""
        for name, parameter, _, _ in self._parameters():
            parameter.grad = torch.zeros_like(parameter) if name in names and parameter.requires_grad else None
        for optimizer in self._optimizers if names else ():
            optimizer.step()
            optimizer.zero_grad()

    def _parameters(self) -> Iterator[tuple[str, Tensor, Optimizer, dict[str, Any]]]:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                yield from ((self._names[each], each, optimizer, group) for each in group["params"])
