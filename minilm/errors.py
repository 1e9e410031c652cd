"""Failures that the user can act on. The command line prints them without a traceback."""

import difflib
import signal
from collections.abc import Iterable


class MinilmError(Exception):
    exit_status = 1


class InputError(MinilmError, ValueError):
    """A setting, a data file or a run folder cannot be used as given."""

    exit_status = 2


class Diverged(MinilmError):
    """Steps keep giving non-finite values."""

    exit_status = 3


class Interrupted(MinilmError):
    """A signal stopped training, after a save."""

    def __init__(self, signum: int, step: int) -> None:
        super().__init__(signum, step)
        self.exit_status = 128 + signum

    def __str__(self) -> str:
        signum, step = self.args
        return f"stopped by {signal.Signals(signum).name} and saved step {step}; run the same command to resume"


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """The tail of a message about a misspelt `name`; empty when nothing is near."""
    near = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {prefix}{near[0]}?" if near else ""


def first_line(error: BaseException) -> str:
    """Another library's failure, short enough to stand in one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
