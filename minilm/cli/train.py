"""The commands that train."""

import json
from collections.abc import Sequence
from pathlib import Path

from minilm.config.flags import settings_parser
from minilm.config.settings import Config
from minilm.config.spec import resolve
from minilm.errors import MinilmError
from minilm.runtime import launcher


def pretrain(args: Sequence[str]) -> None:
    """Train a model, or resume the run in --out_dir"""
    config = read_config("pretrain", args)
    if config and config.dry_run:
        _dry_run(config)
    elif config:
        _prepare_process(config)
        from minilm.trainer import Trainer

        Trainer(config).fit()


def _dry_run(config: Config) -> None:
    if launcher.rank() == 0:  # under torchrun, one process answers for all
        from minilm.simulate.dry_run import dry_run

        report = dry_run(config)
        print(json.dumps(report.to_json()) if config.json else report)
        if report.fits is False:
            raise MinilmError(f"the run does not fit on {report.target}")


def profile(args: Sequence[str]) -> None:
    """Time and trace a few steps with pretrain's flags, and say what bounds them"""
    config = read_config("profile", args)
    if config:
        _prepare_process(config)
        from minilm.tools.profile import profile_steps

        text = profile_steps(config, Path("out-profile"))
        if text:
            print(text)


def read_config(command: str, args: Sequence[str]) -> Config | None:
    """None if only help was asked for."""
    if "--help" in args or "-h" in args:
        print(settings_parser(command).format_help(), end="")
        return None
    launcher.end_with_torchrun()
    return Config.from_args(args)


def _prepare_process(config: Config) -> None:
    if not config.init_from:  # whose shape is not known yet
        resolve(config, launcher.world_size())  # refuses a bad layout or batch without waiting for torch
    from minilm.runtime.devices import tune_process

    tune_process()
