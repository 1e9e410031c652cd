"""Undoing what a spreadsheet, pandas or Arrow did to a record, so that it reads as the clean JSONL would."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_LOOKS_LIKE_DATA = re.compile(r"\s*(\[\s*|array\()*(\{\s*)?[\"']|\s*\[[\s\w,.]*\]\s*\Z")
# Matches a string, which is kept, or what NumPy prints and Python cannot read, such as a gap without a comma.
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\barray|,\s*dtype=\w+|(\bnan\b)|(?<=[\]})'"])(\s+)(?=[\[{'"a])"""
)


def plain(value: Any, drops_nulls: bool = False) -> Any:
    """Return the value with Python's built-in types throughout, and with None for NaN."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        pairs = ((key, plain(each, drops_nulls)) for key, each in value.items())
        return {key: each for key, each in pairs if each is not None or not drops_nulls}
    if isinstance(value, list | tuple):
        return [plain(each, drops_nulls) for each in value]
    if isinstance(value, bytes):  # some writers of Parquet do not mark their strings
        with suppress(UnicodeDecodeError):
            return value.decode()
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) <= 1:  # an array with more dimensions is a picture
        value = value.tolist()
        return plain(value, drops_nulls) if isinstance(value, list) else value if value == value else None
    return None if isinstance(value, float) and math.isnan(value) else value


def decoded(value: Any) -> Any:
    """Return the list or object that a string spells in JSON or Python, or else the value unchanged."""
    is_data = isinstance(value, str) and value.lstrip()[:1] in ("[", "{") and _LOOKS_LIKE_DATA.match(value)
    return literal(value) if is_data else value


def literal(value: Any) -> Any:
    """Parse as `decoded` does, for a cell that is known to hold no prose."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return plain(json.loads(value, strict=False))
    with suppress(ValueError, SyntaxError, TypeError, MemoryError):
        found = ast.literal_eval(_NUMPY.sub(_as_python, value.strip()))  # runs no code
        return plain(found) if isinstance(found, list | dict) else value
    return value


def _as_python(found: re.Match[str]) -> str:
    string, nan, gap = found.groups()
    return string or ("None" if nan else ", " if gap else "")


def as_typed(value: Any) -> Any:
    """Return "" for a blank cell, and an int for a whole float: a blank makes pandas turn its column into floats."""
    return "" if value is None else int(value) if isinstance(value, float) and value.is_integer() else value


def has_filler_nulls(turns: list[Any]) -> bool:
    """Tell whether the turns have passed through Arrow, which gives each the keys of all the others, as nulls."""
    objects = [turn for turn in turns if isinstance(turn, Mapping)]
    are_alike = all(turn.keys() == objects[0].keys() for turn in objects)
    return are_alike and any(each is None for turn in objects for each in turn.values())
