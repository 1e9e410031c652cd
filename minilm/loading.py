import json
import os

import torch

from minilm.checkpoint import format, state
from minilm.config import ModelConfig
from minilm.errors import InputError
from minilm.model import Decoder, Kernels
from minilm.run import RunFolder
from minilm.runtime.devices import describe, find_device
from minilm.tokenizer import Tokenizer


def load(run: str | os.PathLike[str], device: str = "cpu") -> tuple[Decoder, Tokenizer]:
    """The model of a run folder's newest sound checkpoint, in float32, and its tokenizer."""
    folder, target = RunFolder(os.fspath(run)), find_device(device)
    tokenizer = folder.tokenizer()
    if not (step := folder.checkpoints.newest_sound()):
        raise InputError(f"{folder.path} has no checkpoint yet; let it train until its first save")
    checkpoint = folder.checkpoints.path(step)
    if not (shape := json.loads((checkpoint / state.STATE_FILE).read_bytes())["model"]):
        raise InputError(f"{folder.path} trained a model of your own; Trainer(config, model_fn=...).model restores it")
    with torch.device("meta"):
        model = Decoder(ModelConfig(**shape), kernels=Kernels.fastest(describe(target), "float32"))
    model.to_empty(device=target)
    format.read_into(checkpoint, state.weight_tensors(dict(model.named_parameters())))
    return model.eval(), tokenizer
