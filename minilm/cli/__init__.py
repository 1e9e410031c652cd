"""The `minilm` command: parse, call, print."""

import errno
import io
import logging
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from minilm.cli import train
from minilm.cli.commands import COMMANDS
from minilm.config.flags import Parser
from minilm.errors import Diverged, InputError, Interrupted, MinilmError, suggestion
from minilm.leaves import STAGES
from minilm.runtime import launcher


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
    known = STAGES | COMMANDS
    if name in ("-h", "--help"):
        print("usage: minilm COMMAND [--help]\n")
        print("\n".join(f"  {name:11}{each.summary}" for name, each in known.items()))
        return
    if name not in known:
        hint = suggestion(name, known) or f"; choose one of {', '.join(known)}"
        raise InputError(f"unknown command {name!r}{hint}")
    try:
        if name in STAGES:
            train.train(name, args)
        else:
            _call(name, args)
            sys.stdout.flush()  # what it prints is its result, whereas a run's is its folder
    except BrokenPipeError:  # as with `| head`
        pass
    except PermissionError as error:
        raise InputError(f"cannot use {error.filename}: {error.strerror}") from None
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise MinilmError(f"cannot write {error.filename or 'the output'}: {error.strerror}") from None


def _call(name: str, args: list[str]) -> None:
    summary, function, add_flags = COMMANDS[name]
    flags = {"args": args}
    if add_flags:
        parser = Parser(name, summary)
        add_flags(parser)
        flags = vars(parser.read(args))
    pkgutil.resolve_name(f"minilm.cli.{function}")(**flags)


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
