"""`minilm.load`: a saved model, whole and on one device."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from minilm.config.settings import Config
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.model.custom import GenerationConfig, describe_classes, in_full_precision
from minilm.model.decoder import Decoder
from minilm.model.layers import Kernels, model_weights, use_kernels
from minilm.pretrained.model import Pretrained, open_model
from minilm.runtime.devices import describe, find_device


def load(
    run: str | os.PathLike[str],
    device: str = "cpu",
    *,
    model_fn: Callable[[Config], nn.Module] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
) -> tuple[Any, Tokenizer]:
    """Load a model and its tokenizer from a run, a checkpoint, a `transformers` folder or hub name, or a `.pth`.

    The model is a `Decoder` in float32. For a run that was given a `model_fn`, it is what that function builds.
    `tokenizer` names the one of a model that has none.
    """
    return load_saved(open_model(os.fspath(run), os.fspath(tokenizer) if tokenizer else None), device, model_fn)


def load_saved(
    saved: Pretrained, device: str, model_fn: Callable[[Config], nn.Module] | None = None
) -> tuple[Any, Tokenizer]:
    target, tokenizer = find_device(device), saved.require_tokenizer()
    with saved.held() as held:
        shape = saved.shape(held)
        if model_fn is not None:
            model = model_fn(saved.run.config() if saved.run else Config(**saved.settings)).to(target)
            in_full_precision(model)
            if saved.run:  # a run of release 1 has not recorded its custom classes
                _require_classes(model, saved.record.hooks.get("model_fn", shape and "Decoder"), saved)
        elif shape:
            with torch.device("meta"):
                model = Decoder(shape)
            model.to_empty(device=target)
        else:
            raise InputError(f"{saved.folder} trained a custom model; minilm.load(run, model_fn=...) restores it")
        weights = model_weights(model)
        saved.read_all(held, {name: weight.shape for name, weight in weights.items()}, weights)
    use_kernels(model, Kernels.fastest(describe(target), "float32"))
    generation = GenerationConfig(
        saved.inherited["context"], saved.inherited.get("document_mask", False), saved.stops()
    )
    generation.attach_to(model)
    return model.eval(), tokenizer


def _require_classes(model: nn.Module, trained: str | None, saved: Pretrained) -> None:
    """Refuse other classes than the run's, which may take the same weights and compute something else."""
    if trained and describe_classes(model) != trained:
        raise InputError(
            f"{saved.folder} trained {trained}, and model_fn gives {describe_classes(model)}; give the model_fn that "
            "it was trained with. To try its weights in another model, start a run with it as init_from"
        )
