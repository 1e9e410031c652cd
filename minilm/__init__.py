"""Pretrain language models from scratch. The names in `__all__` are public; submodules are not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minilm.config.model import ModelConfig
from minilm.config.settings import Config
from minilm.errors import Diverged, InputError, Interrupted, MinilmError

if TYPE_CHECKING:
    from minilm.batch import Batch
    from minilm.model.attention import Attention
    from minilm.model.decoder import Block, Decoder
    from minilm.optim.muon import Muon
    from minilm.pretrained.load import load
    from minilm.run.metrics import StepStats
    from minilm.simulate.dry_run import dry_run
    from minilm.tools.inference import evaluate, generate, score
    from minilm.trainer import Trainer
    from minilm.trainer.dataset import PackedDataset

__all__ = [
    "Attention",
    "Batch",
    "Block",
    "Config",
    "Decoder",
    "Diverged",
    "InputError",
    "Interrupted",
    "MinilmError",
    "ModelConfig",
    "Muon",
    "PackedDataset",
    "StepStats",
    "Trainer",
    "dry_run",
    "evaluate",
    "generate",
    "load",
    "score",
]

# Importing torch takes seconds, which `--help` and a mistyped flag should not have to wait for.
_LAZY = {
    "Attention": "model.attention",
    "Batch": "batch",
    "Block": "model.decoder",
    "Decoder": "model.decoder",
    "Muon": "optim.muon",
    "PackedDataset": "trainer.dataset",
    "StepStats": "run.metrics",
    "Trainer": "trainer",
    "dry_run": "simulate.dry_run",
    "evaluate": "tools.inference",
    "generate": "tools.inference",
    "load": "pretrained.load",
    "score": "tools.inference",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'minilm' has no attribute {name!r}")
    return getattr(import_module(f"minilm.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
