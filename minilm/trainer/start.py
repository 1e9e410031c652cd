"""The weights that a new run starts from, where they are not random."""

from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from minilm.errors import InputError, log
from minilm.model import Decoder
from minilm.paths import user_path
from minilm.run import origin
from minilm.runtime.shards import fill
from minilm.trainer.step import Learner

_EMBEDDING_KEYS = ("weight", "embed_tokens.weight")


def load_given_weights(learner: Learner) -> None:
    """Collective."""
    if source := learner.config.init_from:
        is_stock = learner.hooks.model_fn is None
        with ExitStack() as stack:
            checkpoint = learner.runtime.on_rank(0, lambda: origin.hold_checkpoint(source, stack))
            fresh, *_ = learner.runtime.on_all(
                lambda: origin.load_weights(source, checkpoint, learner.shapes, learner.weights(), is_stock)
            )
        if fresh and is_stock:
            raise InputError(f"--init_from {source}: it has no weights for {fresh[0]}")
        if fresh and learner.runtime.is_main:
            log.warning("%s has nothing for %d tensor(s), such as %s; they start afresh", source, len(fresh), fresh[0])
    if path := learner.config.pretrained_embedding_path:
        learner.runtime.on_all(lambda: _load_embedding(user_path(path), learner))


def _load_embedding(path: Path, learner: Learner) -> None:
    tables = {name: each for name, each in learner.model.named_modules() if isinstance(each, nn.Embedding)}
    names = (f"{name}.weight" for name in tables if tables[name].num_embeddings >= (learner.config.vocab_size or 0))
    name = "embed_tokens.weight" if isinstance(learner.model, Decoder) else next(names, None)
    if name not in learner.shapes:
        raise InputError("--pretrained_embedding_path found no nn.Embedding of the vocabulary in this model")
    try:
        weight = _read_embedding(path)
    except InputError as error:
        raise InputError(f"--pretrained_embedding_path {path} {error}") from None
    if weight.shape != learner.shapes[name]:
        raise InputError(
            f"--pretrained_embedding_path {path} has shape {list(weight.shape)}, "
            f"but the model's vocab_size and dim are {list(learner.shapes[name])}"
        )
    if name in learner.parameters:  # not in a pipeline's later stages
        fill(learner.parameters[name], weight)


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
            content = torch.load(path, map_location="cpu", weights_only=True)  # which runs no code from the file
    except PermissionError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except Exception:  # each way to be damaged has a kind of its own
        raise InputError("is damaged, is neither safetensors nor a .pth, or holds more than tensors") from None
    weight = content.get("weight") if isinstance(content, dict) else None
    if not isinstance(weight, Tensor):
        raise InputError('holds no embedding; save it as {"weight": tensor}')
    if not weight.is_floating_point() or not weight.isfinite().all():
        raise InputError("holds something other than finite floating-point numbers")
    return weight.detach()
