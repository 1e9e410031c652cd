"""Parsing `--data_path` and `--val_path`: paths and hub names, with the weights that make a mix of them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from minilm.errors import InputError
from minilm.files import absolute_path


def is_hub(path: str) -> bool:
    return path.startswith("hf:")


def weighted(entries: Sequence[str], flag: str) -> list[tuple[float, list[str]]]:
    """Group the paths by the weight before them, as in Megatron's `0.7 a 0.3 b c`. No weights make one group."""
    weights = {place: weight for place, weight in enumerate(map(_weight, entries)) if weight is not None}
    groups = []
    for start, stop in pairwise([*weights, len(entries)]):
        has_no_source = stop == start + 1
        if has_no_source or _weight(entries[0]) is None:
            stray = entries[stop] if has_no_source and stop < len(entries) else entries[start]
            raise InputError(f"--{flag}: {stray} is no file; a weight goes before each source, as in 0.7 A 0.3 B")
        if not 0 < weights[start] < math.inf:
            raise InputError(f"--{flag}: the weight {entries[start]} must be above 0; leave its source out instead")
        groups.append((weights[start], list(entries[start + 1 : stop])))
    return groups or [(1.0, list(entries))]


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
