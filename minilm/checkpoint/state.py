"""Weights and optimizer state as flat, named tensors. Names do not depend on the layout."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from minilm.checkpoint import format

STATE_FILE = "state.json"

Parameters = Mapping[str, Tensor]


def weight_tensors(parameters: Parameters) -> dict[str, Tensor]:
    return {f"model.{name}": parameter.detach() for name, parameter in parameters.items()}


def optimizer_state(
    parameters: Parameters, optimizers: Sequence[Optimizer]
) -> tuple[dict[str, Tensor], dict[str, dict[str, float]]]:
    """The tensors shaped like their parameters, and apart from them the numbers, such as step counts."""
    states = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}
    tensors: dict[str, Tensor] = {}
    numbers: dict[str, dict[str, float]] = defaultdict(dict)
    for name, parameter in parameters.items():
        for slot, value in states.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.ndim:
                tensors[f"optimizer.{name}.{slot}"] = value
            else:
                numbers[name][slot] = float(value)
    return tensors, numbers


def stage_file(stage: int) -> str:
    """Holds the numbers of the optimizers of a pipeline's stage, which the first rank does not know."""
    return f"stage-{stage}.json" if stage else STATE_FILE


def restore(folder: Path, parameters: Parameters, optimizers: Sequence[Optimizer]) -> None:
    numbers: dict[str, Any] = {}
    for file in takewhile(Path.exists, (folder / stage_file(stage) for stage in count())):
        numbers |= json.loads(file.read_bytes())["optimizer"]
    # A fresh optimizer has no state to load into, so make it from what the checkpoint lists.
    tensors = weight_tensors(parameters)
    states = {parameter: dict(numbers.get(name, {})) for name, parameter in parameters.items()}
    for key in format.shapes(folder):
        name, _, slot = key.removeprefix("optimizer.").rpartition(".")
        if key.startswith("optimizer.") and name in parameters:
            tensors[key] = states[parameters[name]][slot] = torch.empty_like(parameters[name])
    format.read_into(folder, tensors)
    for optimizer in optimizers:
        own = (states[parameter] for group in optimizer.param_groups for parameter in group["params"])
        state = {index: slots for index, slots in enumerate(own) if slots}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})  # today's rates, not the saved ones
