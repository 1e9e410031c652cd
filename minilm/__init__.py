"""Pretrain language models from scratch. The names in `__all__` are public; submodules are not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minilm.config import Config
from minilm.errors import Diverged, InputError, Interrupted, MinilmError

if TYPE_CHECKING:
    from minilm.loading import load
    from minilm.simulate.dry_run import dry_run
    from minilm.trainer import Trainer

__all__ = ["Config", "Diverged", "InputError", "Interrupted", "MinilmError", "Trainer", "dry_run", "load"]

# Importing torch takes seconds, which `--help` and a mistyped flag should not have to wait for.
_LAZY = {"Trainer": "minilm.trainer", "dry_run": "minilm.simulate.dry_run", "load": "minilm.loading"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'minilm' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
