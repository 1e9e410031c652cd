import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minilm.checkpoint import format, state
from minilm.config import Config
from minilm.errors import InputError
from minilm.model import Decoder, Kernels, use_kernels
from minilm.run import RunFolder
from minilm.runtime.devices import describe, find_device
from minilm.tokenizer import Tokenizer


def load(
    run: str | os.PathLike[str], device: str = "cpu", *, model_fn: Callable[[Config], nn.Module] | None = None
) -> tuple[Any, Tokenizer]:
    """The model of a run folder's newest sound checkpoint, and its tokenizer.

    It is a `Decoder` in float32; or, for a run that was given a `model_fn`, what that function builds.
    """
    folder, target = RunFolder(os.fspath(run)), find_device(device)
    tokenizer = folder.tokenizer()
    with folder.newest_checkpoint() as checkpoint:
        return _read_model(folder, checkpoint, target, model_fn), tokenizer


def _read_model(
    folder: RunFolder, checkpoint: Path, target: torch.device, model_fn: Callable[[Config], nn.Module] | None
) -> nn.Module:
    if model_fn is not None:
        model = model_fn(folder.config()).to(target)
    elif shape := state.model_shape(checkpoint):
        with torch.device("meta"):
            model = Decoder(shape)
        model.to_empty(device=target)
    else:
        raise InputError(f"{folder.path} trained a model of your own; minilm.load(run, model_fn=...) restores it")
    use_kernels(model, Kernels.fastest(describe(target), "float32"))
    weights = state.model_weights(model)
    state.check_fit(checkpoint, {name: weight.shape for name, weight in weights.items()})
    format.read_into(checkpoint, state.weight_tensors(weights))
    return model.eval()
