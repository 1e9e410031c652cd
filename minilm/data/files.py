"""From the paths that a user gives to a list of files, in a stable order."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from minilm.config.parse import RUN_FILE
from minilm.data.readers import SUFFIXES, UNREAD_SUFFIXES
from minilm.errors import InputError, suggestion

_ABOUT_THE_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos", "tokenizer", "tokenizer_config"}
_NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}


def find_files(paths: Sequence[str], flag: str) -> list[Path]:
    """Files, folders and globs. Each file is listed once, and run folders within are passed over."""
    files: dict[Path, Path] = {}
    for name in paths:
        if name.startswith("hf:"):
            raise InputError(f"--{flag} {name}: hub data sets are not supported; save it as JSONL")
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            siblings = [sibling.name for sibling in path.parent.glob("*")]
            raise InputError(f"--{flag} {name} does not exist" + (suggestion(path.name, siblings) or "; check it"))
        if not path.name.strip("*."):  # `folder/*` names no file in particular, like the folder itself
            matches = [match for match in matches if match == path or _may_hold_data(match)]
        matches = [match for match in matches if not _in_a_run(match, path)]
        found = [file for match in matches for file in _files_under(match)]
        for file in found:
            if not file.is_file():
                raise InputError(f"--{flag}: {file} is a pipe or a broken link; give a regular file")
            if file.suffix.lower() in UNREAD_SUFFIXES:
                raise InputError(f"--{flag}: {file} is neither JSONL nor plain text; convert it, or leave it out")
        if not found:
            raise InputError(f"--{flag} {name} holds no {', '.join(SUFFIXES)} file; name the files themselves")
        if not any(file.stat().st_size for file in found):
            raise InputError(f"--{flag} {name} is empty; give a file with text in it")
        for file in found:  # by its own name, since a link's target may lack the extension
            files.setdefault(file.resolve(), file.absolute())
    return list(files.values())


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    try:
        children = sorted(path.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    for child in children:
        if _may_hold_data(child):
            yield from _files_under(child)


def _in_a_run(match: Path, pattern: Path) -> bool:
    """Whether a wildcard led into a run folder, whose files would change the data by being written."""
    return any((parent / RUN_FILE).exists() for parent in match.parents if parent not in pattern.parents)


def _may_hold_data(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    if path.is_dir():
        loops = path.parent.resolve().is_relative_to(path.resolve())
        return not (loops or (path / RUN_FILE).exists())
    return path.suffix.lower() in SUFFIXES + UNREAD_SUFFIXES and path.stem.lower() not in _ABOUT_THE_DATA


def standard_library() -> list[Path]:
    """The built-in corpus: the source of the running Python, so that nothing is downloaded or shipped."""
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_THE_LIBRARY
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    if not files:
        raise InputError("this Python has no source files for the built-in corpus; give --data_path")
    return sorted(file for file in files if file.is_file() and file.stat().st_size)
