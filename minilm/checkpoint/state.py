"""Weights as flat, named tensors. Names do not depend on the layout."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from minilm.checkpoint import format
from minilm.config import ModelConfig
from minilm.config.settings import stored_shape
from minilm.errors import InputError

STATE_FILE = "state.json"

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
