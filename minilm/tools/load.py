"""`minilm.load`: a run's newest model, whole and on one device."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from minilm.config.settings import Config
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.model.decoder import Decoder
from minilm.model.layers import Kernels, model_weights, use_kernels
from minilm.run import checkpoint
from minilm.run.folder import RunFolder
from minilm.run.state import check_fit, saved_model_config, weight_tensors
from minilm.runtime.devices import describe, find_device


def load(
    run: str | os.PathLike[str], device: str = "cpu", *, model_fn: Callable[[Config], nn.Module] | None = None
) -> tuple[Any, Tokenizer]:
    """The model of a run folder's newest sound checkpoint, and its tokenizer.

    It is a `Decoder` in float32; or, for a run that was given a `model_fn`, what that function builds.
    """
    folder, target = RunFolder(os.fspath(run)), find_device(device)
    tokenizer = folder.tokenizer()
    with folder.newest_checkpoint() as path:
        shape = saved_model_config(path)
        if model_fn is not None:
            model = model_fn(folder.config()).to(target)
        elif shape:
            with torch.device("meta"):
                model = Decoder(shape)
            model.to_empty(device=target)
        else:
            raise InputError(f"{folder.path} trained a model of your own; minilm.load(run, model_fn=...) restores it")
        weights = model_weights(model)
        check_fit(path, {name: weight.shape for name, weight in weights.items()})
        checkpoint.read_into(path, weight_tensors(weights))
    use_kernels(model, Kernels.fastest(describe(target), "float32"))
    return model.eval(), tokenizer
