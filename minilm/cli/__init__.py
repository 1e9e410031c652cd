"""The `minilm` command: parse, call, print. Commands import torch only once their arguments are valid."""

import argparse
import errno
import io
import logging
import math
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

from minilm.errors import Diverged, InputError, Interrupted, MinilmError, printable, suggestion
from minilm.leaves import STAGES
from minilm.runtime import launcher

# The commands beside those of `STAGES`. Each is a function of its arguments, in the file named here.
# Its docstring is its line in `minilm --help`.
COMMANDS = {
    "plan": "plan:plan",
    "tokenizer": "data:tokenizer",
    "inspect": "data:inspect",
    "prepare": "data:prepare",
    "eval": "evaluate:evaluate",
    "generate": "models:generate",
    "chat": "models:chat",
    "export": "models:export",
    "replay": "models:replay",
    "profile": "train:profile",
    "report": "runs:report",
    "baseline": "runs:baseline",
    "compare": "runs:compare",
}


def find_command(name: str) -> Callable[[Sequence[str]], None]:
    if name in STAGES:
        return partial(pkgutil.resolve_name("minilm.cli.train:train"), name)
    return pkgutil.resolve_name(f"minilm.cli.{COMMANDS[name]}")


def main(argv: Sequence[str] | None = None) -> int:
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    sys.stdout = sys.stdout or io.StringIO()  # it is None if the shell has closed it
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may not have every character
    logging.basicConfig(format="%(message)s")
    try:
        _run(name, args)
    except MinilmError as error:
        _report(error)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        _flush_or_discard(sys.stdout)
        _flush_or_discard(sys.stderr)
    return 0


def _run(name: str, args: list[str]) -> None:
    if name in ("-h", "--help"):
        print("usage: minilm COMMAND [--help]\n")
        summaries = {name: stage.summary for name, stage in STAGES.items()}
        summaries |= {name: str(find_command(name).__doc__) for name in COMMANDS}
        print("\n".join(f"  {name:11}{summary}" for name, summary in summaries.items()))
        return
    if name not in (known := [*STAGES, *COMMANDS]):
        hint = suggestion(name, known) or f"; choose one of {', '.join(known)}"
        raise InputError(f"unknown command {name!r}{hint}")
    try:
        find_command(name)(args)
        # A run's result is its folder, and the other commands' is what they print.
        if name not in STAGES:
            sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`
        pass
    except PermissionError as error:
        raise InputError(f"cannot use {error.filename}: {error.strerror}") from None
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise MinilmError(f"cannot write {error.filename or 'the output'}: {error.strerror}") from None


def _flush_or_discard(stream: TextIO | None) -> None:
    if stream is None:
        return
    try:
        stream.flush()
    except OSError:  # Python would fail again at exit, and replace the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _report(error: MinilmError) -> None:
    if launcher.under_torchrun() and launcher.local_rank():
        # Most failures reach every rank. Let the first one report it and exit, upon which torchrun ends
        # this one. A rank that is still here after that has a failure of its own.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(error.exit_status))
        time.sleep(1 if isinstance(error, Interrupted) else 10)
        if isinstance(error, Interrupted):  # torchrun itself may be gone
            return
    elif launcher.rank() and isinstance(error, Interrupted | Diverged):  # these reach every rank
        return
    with suppress(OSError):  # the terminal may be gone
        print(f"minilm: {error}", file=sys.stderr)


def say(line: str) -> None:
    print(printable(line))


def say_table(rows: Sequence[Sequence[str]], notes: Sequence[str]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in [*("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), *notes]:
        say(line)


def between(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    convert.__name__ = kind.__name__  # argparse's message for a ValueError names it
    return convert
