"""The spelling of `--data_path`, `--split` and `--encoding`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from minilm.errors import InputError, brief
from minilm.paths import user_path


def is_hub(path: str) -> bool:
    return path.startswith("hf:")


def weighted(entries: Sequence[str], flag: str) -> list[tuple[float, list[str]]]:
    """`0.7 a 0.3 b c`, as in Megatron: a weight holds for the paths up to the next. Without any, all are one."""
    if not entries or _weight(entries[0]) is None:
        if stray := next((entry for entry in entries if _weight(entry) is not None), None):
            raise _misplaced(stray, flag)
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


def absolute(entries: Sequence[str], flag: str) -> list[str]:
    """The same sources, from any working directory."""
    groups = weighted(entries, flag)
    return [
        entry
        for weight, paths in groups
        for entry in [repr(weight)] * (len(groups) > 1) + list(map(absolute_path, paths))
    ]


def absolute_path(path: str) -> str:
    if is_hub(path):
        name, colon, rest = path.removeprefix("hf:").partition(":")
        return f"hf:{absolute_path(name)}{colon}{rest}" if Path(name).is_dir() else path
    return os.path.normpath(user_path(path).absolute())


def located(source: str | None) -> str | None:
    """A file or folder from any working directory; a name on the hub as it is."""
    is_path = source and (user_path(source).exists() or source.count("/") > 1 or source.startswith((".", "~")))
    return absolute_path(source) if source and is_path else source


def split_bounds(split: str) -> tuple[float, float]:
    """Where the training and the validation part end, as fractions of all."""
    try:
        training, validation, test = [
            float(share) for share in [*split.split(","), "0", "0"][: max(3, split.count(",") + 1)]
        ]
        total = training + validation + test
        if training > 0 and validation >= 0 and test >= 0 and total < math.inf:
            return training / total, training / total + validation / total
    except ValueError:
        pass
    raise InputError(f"split must be shares for training, validation and test, such as 949,50,1, not {brief(split)}")


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f"unknown encoding {brief(encoding)}; use a name of Python's, such as gb18030 or cp1252"
        ) from None
