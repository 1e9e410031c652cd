import json
from collections.abc import Sequence
from pathlib import Path

from minilm import launcher
from minilm.config import Config
from minilm.config.layout import derived
from minilm.config.presets import PRESETS
from minilm.config.settings import SETTINGS
from minilm.errors import MinilmError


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
    if config := read_config("profile", args):
        _prepare_process(config)
        from minilm.diagnose import diagnose

        if text := diagnose(config, Path("out-profile")):
            print(text)


def read_config(command: str, args: Sequence[str]) -> Config | None:
    """None if only help was asked for."""
    if "--help" in args or "-h" in args:
        print(f"usage: minilm {command} [--FLAG VALUE]...\n")
        for name, default, text in _flag_table():
            print(f"  --{name:19}  {text}" + (default and f" [{default}]"))
        return None
    launcher.end_with_torchrun()
    return Config.from_args(args)


def _prepare_process(config: Config) -> None:
    """These settings are process-wide, so the command makes them and the library does not."""
    if not config.init_from:  # whose shape is not known yet
        derived(config, launcher.world_size())  # refuses a bad layout or batch without waiting for torch
    from minilm.runtime.process import tune_process

    tune_process()


def _flag_table() -> list[tuple[str, str, str]]:
    """Each flag's name, default and meaning."""
    rows = [("preset", "tiny", f"one of {', '.join(PRESETS)}"), ("config", "", "YAML file with these keys")]
    for name, spec in SETTINGS.items():
        choices = spec.metadata["choices"]
        default = "" if spec.default in (None, ()) else str(spec.default).lower()
        rows.append((name, default, (f"{', '.join(choices)}: " if choices else "") + spec.metadata["help"]))
    return rows
