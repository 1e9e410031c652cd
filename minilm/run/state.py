"""What a checkpoint holds of the model and of any optimizer: named tensors and numbers, the same under any layout."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from minilm.errors import InputError, log
from minilm.run import checkpoint

_COMMON = ("group/", "shared/")  # the name prefixes of numbers that several parameters share


STATE_FILE = "state.json"

Parameters = Mapping[str, Tensor]


def stage_file(stage: int) -> str:
    """Name the file for a pipeline stage's optimizer scalars. Each stage has one, since rank 0 knows only its own."""
    return f"stage-{stage}.json" if stage else STATE_FILE


def has_custom_model(folder: Path) -> bool:
    """Tell whether the checkpoint's model came from a `model_fn`."""
    return not json.loads((folder / STATE_FILE).read_bytes())["model"]


def weight_tensors(parameters: Parameters) -> dict[str, Tensor]:
    return {f"model.{name}": parameter.detach() for name, parameter in parameters.items()}


def weight_shapes(folder: Path) -> dict[str, torch.Size]:
    return {
        key.removeprefix("model."): size for key, size in checkpoint.shapes(folder).items() if key.startswith("model.")
    }


def check_fit(folder: Path, shapes: Mapping[str, torch.Size]) -> None:
    saved = weight_shapes(folder)
    for name in saved | dict(shapes):
        if saved.get(name) != shapes.get(name):
            raise InputError(
                f"{folder} holds another model: {name} differs. Give the model_fn that it was trained with"
            )


class _Slot(NamedTuple):
    """A tensor or a number, within nested dictionaries and lists."""

    name: str
    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor)

    @property
    def is_array(self) -> bool:
        return self.is_tensor and self.value.ndim > 0

    def set_number(self, number: float) -> None:
        if isinstance(self.value, Tensor):
            self.value.fill_(number)
        elif number != self.value:  # a constant may lie in a tuple, which cannot be assigned to
            self.holder[self.key] = type(self.value)(number) if float(number).is_integer() else number


def _slots(holder: Any, path: str = "") -> Iterator[_Slot]:
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        # A parameter's state is listed separately, and the schedule sets the rate.
        if isinstance(key, Tensor) or f"{path}{key}" in ("group/params", "group/lr"):
            continue
        if isinstance(value, dict | list | tuple):
            yield from _slots(value, f"{path}{key}/")
        elif isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel()):
            yield _Slot(f"{path}{key}", holder, key)


def optimizer_tensors(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    return [slot.value for slot in _slots(states) if slot.is_tensor]


class OptimizerState:
    """Saves and restores optimizers. Create it before their first step: it saves only group settings changed since."""

    def __init__(self, parameters: Parameters, optimizers: Sequence[Optimizer]) -> None:
        self._names, self._optimizers = {parameter: name for name, parameter in parameters.items()}, optimizers
        self._fresh = {
            (name, slot.name): slot.value
            for name, _, _, common in self._parameters()
            for slot in common
            if not slot.is_tensor
        }

    def arrays(self, wanted: Parameters) -> dict[str, Tensor]:
        slots = ((name, slot) for name, _, own, _ in self._parameters() for slot in own)
        return {f"optimizer.{name}.{slot.name}": slot.value for name, slot in slots if slot.is_array and name in wanted}

    def numbers(self) -> dict[str, dict[str, float]]:
        """Return the optimizers' scalars, such as step counts, by parameter and slot."""
        numbers: dict[str, dict[str, float]] = defaultdict(dict)
        for name, _, own, common in self._parameters():
            for slot in own:
                if not slot.is_array:
                    numbers[name][slot.name] = float(slot.value)
            for slot in common:
                if slot.is_array:
                    _warn_unsaved(slot.name)
                elif slot.is_tensor or slot.value != self._fresh.get((name, slot.name)):
                    numbers[name][slot.name] = float(slot.value)
        return numbers

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        """Load the optimizers' state. This alters the weights, so read those afterwards. Every rank must call this."""
        saved = _saved_slots(folder)
        arrays: dict[str, Tensor] = {}
        self._make_state({name for name in saved if any(not slot.startswith(_COMMON) for slot in saved[name])})
        for name, _, own, common in self._parameters():
            stored = {slot: value for slot, value in saved[name].items() if not slot.startswith(_COMMON)}
            if stored.keys() != {slot.name for slot in own} or any(
                slot.is_array and slot.value.shape != stored[slot.name] for slot in own
            ):
                raise InputError(
                    f"{folder} holds another optimizer's state for {name}, or state that grows after the first step"
                )
            arrays |= {f"optimizer.{name}.{slot.name}": slot.value for slot in own if slot.is_array}
            for slot in own + common:
                number = saved[name].get(slot.name, self._fresh.get((name, slot.name)))
                if not slot.is_array and number is not None:
                    slot.set_number(number)
        checkpoint.read_into(folder, arrays)

    def _make_state(self, names: set[str]) -> None:
        """Create state to load into by stepping on zero gradients, since only an optimizer knows its state's shapes."""
        for _, parameter, _, _ in self._parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
            for parameter in [p for p in optimizer.state if isinstance(p, Tensor) and self._names[p] not in names]:
                del optimizer.state[parameter]  # it has had no gradient so far

    def _parameters(self) -> Iterator[tuple[str, Tensor, list[_Slot], list[_Slot]]]:
        """Yield each parameter's name, the parameter, its state, and the state that its group and optimizer share."""
        for optimizer in self._optimizers:
            shared = list(_slots(optimizer.state, "shared/"))
            for group in optimizer.param_groups:
                common = shared + list(_slots(group, "group/"))
                for p in group["params"]:
                    yield self._names[p], p, list(_slots(optimizer.state.get(p, {}))), common


@cache
def _warn_unsaved(name: str) -> None:
    log.warning("checkpoints lack the optimizer's %s, so a resume will differ; keep it in a parameter's state", name)


def _saved_slots(folder: Path) -> dict[str, dict[str, Any]]:
    """Read each saved number, and each saved array's shape, by parameter and slot."""
    saved: dict[str, dict[str, Any]] = defaultdict(dict)
    for file in takewhile(Path.exists, (folder / stage_file(stage) for stage in count())):
        saved |= json.loads(file.read_bytes())["optimizer"]
    for key, shape in checkpoint.shapes(folder).items():
        if key.startswith("optimizer."):
            name, _, slot = key.removeprefix("optimizer.").rpartition(".")
            saved[name][slot] = shape
    return saved
