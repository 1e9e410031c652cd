"""`--pretrained_embedding_path`: reading the initial embedding from a separate file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from minilm.errors import InputError
from minilm.files import explaining
from minilm.pretrained.huggingface_weights import is_safetensors, open_tensors
from minilm.runtime.shards import fill

_EMBEDDING_KEYS = ("weight", "embed_tokens.weight")


def load_embedding(
    path: Path, name: str | None, shapes: Mapping[str, torch.Size], weights: Mapping[str, Tensor]
) -> None:
    if name is None or name not in shapes:
        raise InputError("--pretrained_embedding_path found no nn.Embedding of the vocabulary in this model")
    with explaining(f"--pretrained_embedding_path {path}"):
        if not path.is_file():
            raise InputError("it is not a file")
        tensors = open_tensors([path])
        may_have_any_name = len(tensors) == 1 and is_safetensors(path)
        keys = [key for key in tensors if may_have_any_name or key.removeprefix("model.") in _EMBEDDING_KEYS]
        if not keys:
            raise InputError('it holds no embedding; save it as {"weight": tensor}')
        weight = tensors[keys[0]]
        if not weight.is_floating_point() or not weight.isfinite().all():
            raise InputError("it holds something other than finite floating-point numbers")
        if weight.shape != shapes[name]:
            raise InputError(
                f"it has shape {[*weight.shape]}, but the model's vocab_size and dim are {[*shapes[name]]}"
            )
    if name in weights:  # not in a pipeline's later stages
        fill(weights[name], weight)
