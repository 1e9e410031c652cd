"""Turning what a user wrote, on the command line, in YAML or in Python, into a setting's type."""

import math
import os
from collections.abc import Sequence
from dataclasses import Field, field
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from minilm.errors import InputError, brief

BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_SYNONYMS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a finite number"}


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    choices: str = "",
) -> Any:
    metadata = {"help": help, "least": least, "above": above, "most": most, "choices": choices.split()}
    return field(default=default, metadata=metadata)


def kind_of(spec: Field[Any]) -> Any:
    """bool, int, float, str or Sequence, whether or not the setting may be unset."""
    kind = get_args(spec.type)[0] if isinstance(spec.type, UnionType) else spec.type
    return get_origin(kind) or kind


def coerce(spec: Field[Any], value: Any) -> Any:
    if value is None and NoneType in get_args(spec.type):
        return None
    kind, rules = kind_of(spec), spec.metadata
    try:
        result = _convert(kind, value)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{spec.name} must be {_EXPECTED.get(kind, 'non-empty text')}, not {brief(value)}") from None
    if rules["choices"] and kind is Sequence:
        words = " ".join(result).replace(",", " ").split()
        return [_choice(spec, word) for word in words if word.lower() != "none"]
    if rules["choices"]:
        return _choice(spec, result)
    if rules["least"] is not None and result < rules["least"]:
        raise InputError(f"{spec.name} must be at least {rules['least']}, not {result:g}")
    if rules["above"] is not None and result <= rules["above"]:
        raise InputError(f"{spec.name} must be above {rules['above']}, not {result:g}")
    if rules["most"] is not None and result > rules["most"]:
        raise InputError(f"{spec.name} must be at most {rules['most']:,}, not {result:g}")
    return result


def _choice(spec: Field[Any], text: str) -> str:
    word, choices = text.lower(), spec.metadata["choices"]
    word = str(BOOLEANS[word]).lower() if word in BOOLEANS else _SYNONYMS.get(word, word)
    if word not in choices:
        raise InputError(f"{spec.name} must be one of {', '.join(choices)}, not {brief(text)}")
    return word


def _convert(kind: Any, value: Any) -> Any:
    if kind is Sequence:
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        return [_convert(str, item) for item in items]
    if value is None or value == "" or isinstance(value, list | tuple | dict):
        raise TypeError
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if kind is str:
        return text
    if kind is bool:
        return BOOLEANS[text.lower()]
    number = float(text)  # also for whole numbers, so that 1e6 is one
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return int(text) if kind is int and text.isdigit() else kind(number)
