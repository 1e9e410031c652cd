"""`--pretrained_embedding_path`: reading the initial embedding from a separate file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from minilm.errors import InputError
from minilm.runtime.shards import fill

_EMBEDDING_KEYS = ("weight", "embed_tokens.weight")


def load_embedding(
    path: Path, name: str | None, shapes: Mapping[str, torch.Size], weights: Mapping[str, Tensor]
) -> None:
    if name is None or name not in shapes:
        raise InputError("--pretrained_embedding_path found no nn.Embedding of the vocabulary in this model")
    try:
        weight = _read_embedding(path)
        if weight.shape != shapes[name]:
            raise InputError(
                f"has shape {list(weight.shape)}, but the model's vocab_size and dim are {list(shapes[name])}"
            )
    except InputError as error:
        raise InputError(f"--pretrained_embedding_path {path} {error}") from None
    if name in weights:  # not in a pipeline's later stages
        fill(weights[name], weight)


def _read_embedding(path: Path) -> Tensor:
    if not path.is_file():
        raise InputError("is not a file")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            with safe_open(path, "pt") as tensors:
                keys = tensors.keys()
                fitting = [key for key in keys if len(keys) == 1 or key.removeprefix("model.") in _EMBEDDING_KEYS]
                content = {"weight": tensors.get_tensor(fitting[0])} if fitting else {}
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)  # runs no code from the file
    except PermissionError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except Exception:  # each kind of damage raises a different exception
        raise InputError("is damaged, is neither safetensors nor a .pth, or holds more than tensors") from None
    weight = content.get("weight") if isinstance(content, dict) else None
    if not isinstance(weight, Tensor):
        raise InputError('holds no embedding; save it as {"weight": tensor}')
    if not weight.is_floating_point() or not weight.isfinite().all():
        raise InputError("holds something other than finite floating-point numbers")
    return weight.detach()
