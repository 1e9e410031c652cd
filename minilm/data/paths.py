"""Parsing `--data_path` and `--val_path`: paths and hub names, with the weights that make a mix of them."""

import math
from collections.abc import Sequence
from pathlib import Path

from minilm.errors import InputError
from minilm.files import absolute_path


def is_hub(path: str) -> bool:
    return path.startswith("hf:")


def weighted(entries: Sequence[str], flag: str) -> list[tuple[float, list[str]]]:
    """Group the paths by the weight before them, as in Megatron's `0.7 a 0.3 b c`. No weights make one group."""
    if not entries or _weight(entries[0]) is None:
        for entry in entries:
            if _weight(entry) is not None:
                raise _misplaced(entry, flag)
        return [(1.0, list(entries))]
    groups: list[tuple[float, list[str]]] = []
    for entry in entries:
        weight = _weight(entry)
        if weight is None or (groups and not groups[-1][1]):
            groups[-1][1].append(entry)
        elif 0 < weight < math.inf:
            groups.append((weight, []))
        else:
            raise InputError(f"--{flag}: the weight {entry} must be above 0; leave its source out instead")
    if not groups[-1][1]:
        raise _misplaced(entries[-1], flag)
    return groups


def _misplaced(entry: str, flag: str) -> InputError:
    return InputError(f"--{flag}: {entry} is no file; a weight goes before each source, as in 0.7 A 0.3 B")


def _weight(entry: str) -> float | None:
    try:
        weight = float(entry)
    except ValueError:
        return None
    return None if Path(entry).exists() else weight  # a folder may be named 2024


def absolute_sources(entries: Sequence[str], flag: str) -> list[str]:
    """Return the entries with absolute paths, so that they name the same sources from any working directory."""
    groups, result = weighted(entries, flag), []
    for weight, paths in groups:
        if len(groups) > 1:
            result.append(repr(weight))
        result += map(_absolute_source, paths)
    return result


def _absolute_source(path: str) -> str:
    if not is_hub(path):
        return absolute_path(path)
    name, colon, rest = path.removeprefix("hf:").partition(":")
    return f"hf:{absolute_path(name)}{colon}{rest}" if Path(name).is_dir() else path
