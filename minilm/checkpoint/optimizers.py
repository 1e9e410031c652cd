"""The state of any optimizer, as named tensors and numbers."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from minilm.checkpoint import format
from minilm.checkpoint.state import Parameters, stage_file
from minilm.errors import InputError

_GROUP = "group/"  # begins the name of a number that lies in a parameter's group, not in its state


class _Slot(NamedTuple):
    """A tensor or a number, within nested dictionaries and lists."""

    name: str
    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, Tensor) and self.value.ndim > 0

    def set_number(self, number: float) -> None:
        if isinstance(self.value, Tensor):
            self.value.fill_(number)
        elif number != self.value:  # what never changes may lie in a tuple
            self.holder[self.key] = type(self.value)(number) if float(number).is_integer() else number


def _slots(holder: Any, path: str = "") -> Iterator[_Slot]:
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, dict | list | tuple):
            yield from _slots(value, f"{path}{key}/")
        elif isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel()):
            yield _Slot(f"{path}{key}", holder, key)


class OptimizerState:
    """Make it while the optimizers are fresh: a group's settings are saved only once an optimizer has changed them."""

    def __init__(self, parameters: Parameters, optimizers: Sequence[Optimizer]) -> None:
        self._names, self._optimizers = {parameter: name for name, parameter in parameters.items()}, optimizers
        self._fresh = {name: dict(group) for name, _, _, group in self._parameters()}

    def tensors(self) -> list[Tensor]:
        values = (slot.value for _, _, state, _ in self._parameters() for slot in _slots(state))
        return [value for value in values if isinstance(value, Tensor)]

    def collect(self, wanted: Parameters) -> tuple[dict[str, Tensor], dict[str, dict[str, float]]]:
        """The arrays of the `wanted` parameters; and the numbers, such as step counts, of all."""
        arrays: dict[str, Tensor] = {}
        numbers: dict[str, dict[str, float]] = defaultdict(dict)
        for name, _, state, group in self._parameters():
            for slot in _slots(state):
                if not slot.is_array:
                    numbers[name][slot.name] = float(slot.value)
                elif name in wanted:
                    arrays[f"optimizer.{name}.{slot.name}"] = slot.value
            for key, value in group.items():
                if key != "lr" and isinstance(value, int | float) and value != self._fresh[name].get(key):
                    numbers[name][_GROUP + key] = value
        return arrays, numbers

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        """Collective. It spoils the weights, so read those afterwards."""
        saved, arrays = _saved_slots(folder), {}
        self._make_state({name for name in saved if any(not slot.startswith(_GROUP) for slot in saved[name])})
        for name, _, state, group in self._parameters():
            own = saved[name]
            group |= {slot.removeprefix(_GROUP): own.pop(slot) for slot in list(own) if slot.startswith(_GROUP)}
            slots = list(_slots(state))
            if own.keys() != {slot.name for slot in slots} or any(
                slot.is_array and slot.value.shape != own[slot.name] for slot in slots
            ):
                raise InputError(f"{folder} holds another optimizer's state for {name}; give the same optimizer_fn")
            for slot in slots:
                if slot.is_array:
                    arrays[f"optimizer.{name}.{slot.name}"] = slot.value
                else:
                    slot.set_number(own[slot.name])
        format.read_into(folder, arrays)

    def _make_state(self, names: set[str]) -> None:
        """A fresh optimizer has none to load into, and only it knows the shapes and shards. So it takes a step."""
        for name, parameter, _, _ in self._parameters():
            parameter.grad = torch.zeros_like(parameter) if name in names and parameter.requires_grad else None
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for name, _, _, group in self._parameters():
            group |= {key: value for key, value in self._fresh[name].items() if isinstance(value, int | float)}

    def _parameters(self) -> Iterator[tuple[str, Tensor, dict[str, Any], dict[str, Any]]]:
        """Each with its name, its state and its group."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                yield from ((self._names[p], p, optimizer.state.get(p, {}), group) for p in group["params"])


def _saved_slots(folder: Path) -> dict[str, dict[str, Any]]:
    """By parameter and slot: a number, or the shape of an array."""
    saved: dict[str, dict[str, Any]] = defaultdict(dict)
    for file in takewhile(Path.exists, (folder / stage_file(stage) for stage in count())):
        saved |= json.loads(file.read_bytes())["optimizer"]
    for key, shape in format.shapes(folder).items():
        if key.startswith("optimizer."):
            name, _, slot = key.removeprefix("optimizer.").rpartition(".")
            saved[name][slot] = shape
    return saved
