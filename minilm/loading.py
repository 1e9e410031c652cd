import json
import os

import torch

from minilm.checkpoint import format, state
from minilm.config import ModelConfig
from minilm.errors import InputError
from minilm.model import Decoder
from minilm.run import RunFolder
from minilm.runtime.devices import find_device, has_grouped_matmul
from minilm.tokenizer import Tokenizer


def load(run: str | os.PathLike[str], device: str = "cpu") -> tuple[Decoder, Tokenizer]:
    """The model of a run folder's newest sound checkpoint, in float32, and its tokenizer."""
    folder, target = RunFolder(os.fspath(run)), find_device(device)
    tokenizer = folder.tokenizer()
    if not (step := folder.checkpoints.newest_sound()):
        raise InputError(f"{folder.path} has no checkpoint yet; let it train until its first save")
    checkpoint = folder.checkpoints.path(step)
    shape = ModelConfig(**json.loads((checkpoint / state.STATE_FILE).read_bytes())["model"])
    with torch.device("meta"):
        model = Decoder(shape, grouped_experts=has_grouped_matmul(target, torch.float32))
    model.to_empty(device=target)
    format.read_into(checkpoint, state.weight_tensors(dict(model.named_parameters())))
    return model.eval(), tokenizer
