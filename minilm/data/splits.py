"""Telling training, validation and test data apart by the names of files and folders, as the Hugging Face hub does."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from minilm.data.formats import CODE, PROSE, RECORDS, SUFFIXES, VALIDATION_SPLITS, inner_name

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_WORDS = {
    TRAIN: "train|training",
    TEST: "test|testing|devtest|eval|evaluation",
    VALIDATION: "|".join(VALIDATION_SPLITS),
}
_FILLER = "(?:set|data|dataset|split)?"
_ANY_WORD = re.compile("|".join(_WORDS.values()), re.IGNORECASE)


class _Name(NamedTuple):
    split: str | None
    rest: tuple[str, ...]  # its other words


def _parse(name: str) -> _Name:
    inner = inner_name(Path(name))
    stem = inner.stem if inner.suffix in (*SUFFIXES, ".bin", ".npy") else inner.name
    words = re.findall(r"[^\W\d_]+", re.sub(r"-\d+-of-\d+.*|\d+[kmb](?![a-z])", " ", stem))
    splits = [split for split, known in _WORDS.items() if any(re.fullmatch(f"({known}){_FILLER}", w) for w in words)]
    rest = (word for word in words if not re.fullmatch(f"({_ANY_WORD.pattern})?{_FILLER}", word))
    return _Name(splits[0] if splits else None, tuple(rest))


def splits_of(files: Sequence[Path], typed: Collection[Path] = ()) -> dict[Path, str]:
    """Return each file's split, or nothing if all are in one. `typed` are the folders that the user has named."""
    root = Path(*os.path.commonprefix([file.parts for file in files]))  # noqa: RUF071 (commonpath refuses two drives)
    start = len(str(root))
    if not any(_ANY_WORD.search(str(file), start) for file in files):
        return {}
    # Each file's path below the root: the file itself, and the folders that lead to it.
    ways = {file: [file, *file.parents][: len(file.parts) - len(root.parts)] for file in files}
    names = {path: _parse(path.name) for path in set().union(*ways.values())}
    beside: dict[Path, set[_Name]] = defaultdict(set)
    for path, name in names.items():
        beside[path.parent].add(name)
    counts = {folder: Counter(name.split for name in own) for folder, own in beside.items()}
    chosen = {above for path in typed for above in (path, *path.parents)}

    def split_of(file: Path) -> str:
        found = {
            names[path].split
            for path in ways[file]
            if names[path].split and (path not in chosen or len(beside[path.parent]) > 1)
            if _is_a_split(names[path], beside[path.parent], counts[path.parent], inner_name(file).suffix)
        }
        return next((split for split in (TEST, VALIDATION) if split in found), TRAIN)

    splits = {file: split_of(file) for file in files}
    return splits if len(set(splits.values())) > 1 else {}


def _is_a_split(name: _Name, beside: set[_Name], counts: Counter[str | None], suffix: str) -> bool:
    """Tell whether a name really means a split. A text may be named after its subject, as test_tube.txt is."""
    has_training = TRAIN in counts
    has_a_twin = not name.rest or bool({(TRAIN, name.rest), (None, name.rest)} & beside)
    if suffix in (*RECORDS, ".bin", ".npy"):
        return has_training or has_a_twin
    share = (len(beside) - counts[None]) / len(beside)
    if suffix in (*PROSE, ".ipynb") and suffix not in (".txt", ".text"):  # a manual has pages on training and testing
        return has_training and has_a_twin and share == 1
    return suffix not in CODE and has_a_twin and share >= 0.2


def is_an_expanded_glob(paths: Sequence[Path], files: Sequence[Path]) -> bool:
    """Tell whether a shell expanded a glob into the `paths`: it sorts them, and so puts test before train."""
    letters = [re.sub("[^a-z]", "", str(path).lower()) for path in paths]  # by which shells sort in any language
    is_sorted = paths[1:] and letters == sorted(letters) and len({len(path.parts) for path in paths}) == 1
    splits = splits_of(files).values() if is_sorted else []
    return any(before != TRAIN and after == TRAIN for before, after in pairwise(splits))
