"""Failures that the user can act on. The command line prints them without a traceback."""

import difflib
import logging
import re
import reprlib
import signal
from collections.abc import Iterable


def printable(text: str) -> str:
    """Spell out control characters, with which a file's name could steer the terminal or forge a line of a log."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda match: ascii(match[0])[1:-1], text)


def is_valid_text(text: str) -> bool:
    """Tell whether a string is free of the stand-ins that Python makes of bytes which it could not decode."""
    return text.encode(errors="replace").decode() == text


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log = logging.getLogger("minilm")
log.addFilter(_make_printable)


class MinilmError(Exception):
    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(MinilmError, ValueError):
    """A setting, a data file or a run folder cannot be used as given."""

    exit_status = 2


class AbsentData(InputError):
    """The data is not on this machine, which a dry run allows."""


class BadPicture(InputError):
    """A picture cannot be used. Skipped records are counted by this message, so it must name no file."""


class Diverged(MinilmError):
    """Steps keep giving non-finite values."""

    exit_status = 3


class Interrupted(MinilmError):
    """A signal stopped training, after a save."""

    def __init__(self, signum: int, step: int, command: str = "the same command") -> None:
        super().__init__(signum, step, command)
        self.exit_status = 128 + signum

    def __str__(self) -> str:
        signum, step, command = self.args
        return f"stopped by {signal.Signals(signum).name} and saved step {step}; run {command} to resume"


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Return a "did you mean" to append to a message about a misspelt `name`, or "" if nothing is near."""
    near = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {prefix}{near[0]}?" if near else ""


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, to quote in one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def brief(value: object) -> str:
    """Return a short `repr` of a user's value for a message, however long or deeply nested the value is."""
    short = reprlib.Repr()
    short.maxlevel, short.maxstring = 1, 80
    return short.repr(value)
