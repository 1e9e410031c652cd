"""The commands that train. They import torch only once the flags are valid, and a leaf only if it is needed."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from minilm.config.flags import read_settings
from minilm.config.hardware import Hardware
from minilm.config.help import settings_help
from minilm.config.layout import layout_of
from minilm.config.settings import Config, has_no_batch_flag
from minilm.config.spec import Spec, resolve
from minilm.errors import MinilmError
from minilm.leaves import STAGES
from minilm.runtime import launcher


def train(stage: str, args: Sequence[str]) -> None:
    config = read_config(stage, args)
    if config and config.dry_run:
        _dry_run(config)
    elif config:
        _prepare_process(config)
        from minilm.trainer.hooks import Hooks
        from minilm.trainer.loop import TrainingLoop

        for _ in TrainingLoop(config, Hooks(), choose_micro_batch=_choose_micro_batch).start():
            pass


def _choose_micro_batch(spec: Spec, hardware: Hardware, usable: int) -> int:
    from minilm.simulate.fit import largest_micro_batch

    return largest_micro_batch(spec, hardware, usable)


def _dry_run(config: Config) -> None:
    if launcher.rank() == 0:  # under torchrun, one process answers for all
        from minilm.simulate.dry_run import simulate_run

        report = simulate_run(config, may_fit=True)
        print(json.dumps(report.to_json()) if config.json else report)
        if report.fits is False:
            raise MinilmError(f"the run does not fit on {report.target}")


def profile(args: Sequence[str]) -> None:
    config = read_config("profile", args)
    if config:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would print a line as it starts and stops
        _prepare_process(config)
        from minilm.tools.profile import profile_steps

        text = profile_steps(config, Path("out-profile"), _choose_micro_batch)
        if text:
            print(text)


def read_config(command: str, args: Sequence[str]) -> Config | None:
    """Parse the flags into a `Config`, or print the help and return None if that was asked for."""
    if "--help" in args or "-h" in args:
        print(settings_help(command, everything="all" in args))
        return None
    launcher.end_with_torchrun()
    return Config(**read_settings(args, command if command in STAGES and command != "pretrain" else None))


def _prepare_process(config: Config) -> None:
    # Refuse a bad layout or batch before torch is imported, unless it depends on a saved model or on the device.
    if not (config.init_from or config.branch_from or config.stage != "pretrain"):
        check = layout_of if has_no_batch_flag(config) else resolve
        check(config, launcher.world_size())
    from minilm.runtime.devices import tune_process

    tune_process()
