"""The flags of every command but `pretrain`."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from minilm.config.settings import SETTINGS
from minilm.errors import InputError, printable, suggestion


class Parser(argparse.ArgumentParser):
    """Takes flags with `_` or `-`, and fails with one message instead of the usage."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(f"minilm {name}", description=description, allow_abbrev=False)
        self.flags: list[str] = []

    def flag(self, name: str, help: str = "", **options: Any) -> None:
        self.flags.append(name)
        help = (help or SETTINGS[name].metadata["help"]) + (" [%(default)s]" if options.get("default") else "")
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), help=help, **options)

    def data_flags(self, help: str = "") -> None:
        self.flag("data_path", help, nargs="+", default=[])
        self.flag("text_field")
        self.flag("encoding")
        self.flag("max_bad_records", default=SETTINGS["max_bad_records"].default)

    def read(self, args: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_args(args)
        if unknown:
            self.error(f"unknown argument {unknown[0]}" + suggestion(unknown[0].lstrip("-"), self.flags, "--"))
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def say(line: str) -> None:
    print(printable(line))


def between(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    convert.__name__ = kind.__name__  # argparse's message for a ValueError names it
    return convert
