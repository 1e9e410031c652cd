import ctypes
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from minilm import launcher
from minilm.config import Config
from minilm.config.presets import PRESETS
from minilm.config.settings import SETTINGS, batch_sizes


def pretrain(args: Sequence[str]) -> None:
    """Train a model, or resume the run in --out_dir"""
    if config := _read("pretrain", args):
        from minilm.trainer import Trainer

        Trainer(config).fit()


def profile(args: Sequence[str]) -> None:
    """Time and trace a few steps with pretrain's flags, and say what bounds them"""
    if config := _read("profile", args):
        from minilm.diagnose import diagnose

        if text := diagnose(config, Path("out-profile")):
            print(text)


def _read(command: str, args: Sequence[str]) -> Config | None:
    """None if only help was asked for."""
    if "--help" in args or "-h" in args:
        print(f"usage: minilm {command} [--FLAG VALUE]...\n")
        print(
            "\n".join(f"  --{name:20}{text}" + (default and f" [{default}]") for name, default, text in _flag_table())
        )
        return None
    launcher.end_with_torchrun()
    config = Config.from_args(args)
    batch_sizes(config, launcher.world_size())  # refuses a bad batch without waiting for torch
    _keep_freed_memory()
    return config


def _flag_table() -> list[tuple[str, str, str]]:
    """Each flag's name, default and meaning."""
    rows = [("preset", "tiny", f"one of {', '.join(PRESETS)}"), ("config", "", "YAML file with these keys")]
    for name, spec in SETTINGS.items():
        choices = spec.metadata["choices"]
        default = "" if spec.default in (None, ()) else str(spec.default).lower()
        rows.append((name, default, (f"{', '.join(choices)}: " if choices else "") + spec.metadata["help"]))
    return rows


def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the system, and faults it in again in the next step.

    This is process-wide, so the command does it and the library does not.
    """
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
