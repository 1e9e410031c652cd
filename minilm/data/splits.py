"""Telling training, validation and test data apart by the names of files and folders, as the Hugging Face hub does."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from minilm.data.formats import CODE, PROSE, SUFFIXES, inner_name
from minilm.errors import InputError

_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


class _Name(NamedTuple):
    """The name of a file or folder that has a split's word in it."""

    word: str
    rest: tuple[str, ...]  # its other words, less those that number a shard


def splits_of(paths: Sequence[Path]) -> dict[Path, str]:
    """The split of each path that is in one. Empty unless there is something to tell apart."""
    root = len(Path(os.path.commonpath([path.absolute() for path in paths])).parts) if paths else 0
    names = {path: name for path in paths if (name := _name(path.absolute().parts[root:]))}
    training = {name.rest for name in names.values() if _SPLIT_OF[name.word] == "train"}

    def is_a_split(path: Path, name: _Name) -> bool:
        # A file of prose may be named after its subject, as test_tube.txt and dev/notes.md are.
        if inner_name(path).suffix in PROSE:
            return name.rest in training | {()} if training else not name.rest and name.word.startswith("val")
        return bool(training) or not name.rest

    found = {path: _SPLIT_OF[name.word] for path, name in names.items() if is_a_split(path, name)}
    return found if len({found.get(path) for path in paths}) > 1 else {}


def _name(parts: tuple[str, ...]) -> _Name | None:
    """The outermost of a path's names that is nothing but a split's, or else the outermost that mentions one."""
    if not parts or inner_name(Path(parts[-1])).suffix in CODE:
        return None
    last, names = inner_name(Path(parts[-1])), []
    for part in (*parts[:-1], last.stem if last.suffix in (*SUFFIXES, ".bin", ".npy") else last.name):
        words = re.findall(r"[^\W\d_]+", re.sub(r"-\d+-of-\d+.*", "", part.lower()))
        known = [word for word in words if word in _SPLIT_OF]
        if len(known) == 1:
            names.append(_Name(known[0], tuple(word for word in words if word not in known)))
    return min(names, key=lambda name: bool(name.rest), default=None)


def splits_in_a_glob(paths: Sequence[Path]) -> dict[Path, str]:
    """As `splits_of`, if a shell seems to have made the paths from a glob: it sorts, and a person puts train first."""
    is_sorted = list(paths) == sorted(paths) and len({len(path.parts) for path in paths}) == 1
    splits = splits_of(paths) if is_sorted else {}
    if "train" not in splits.values():
        return {}
    beside = {
        each for folder, kind in {(path.parent, path.suffix) for path in paths} for each in folder.glob(f"*{kind}")
    }
    is_picked = splits_of(sorted({*beside, *paths})).keys() - set(paths)
    return splits if "test" in splits.values() or not is_picked else {}


def unwanted(paths: Sequence[Path], splits: dict[Path, str], flag: str) -> dict[Path, str]:
    """Those of the paths that `flag` does not read, each with its split."""
    if not splits:
        return {}
    if flag == "val_path":
        wanted = next((split for split in ("validation", "test") if split in splits.values()), None)
        return {path: splits.get(path, "train") for path in paths if splits.get(path) != wanted}
    others = {path: split for path, split in splits.items() if split != "train"}
    if len(others) == len(paths):
        raise InputError(
            f"{paths[0]} and the files beside it are named as validation and test data, and none as training data; "
            f"to read one all the same, give it to --{flag} by itself"
        )
    return others
