"""From the paths that a user gives to a list of files, in a stable order."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from minilm.data.readers import SUFFIXES
from minilm.errors import InputError, suggestion

_ABOUT_THE_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
_NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}


def find_files(paths: Sequence[str], flag: str, out_dir: Path | None = None) -> list[Path]:
    """Files, folders and globs. Each file is listed once, and folders are searched without `out_dir`."""
    files: dict[Path, None] = {}
    for name in paths:
        if name.startswith("hf:"):
            raise InputError(f"--{flag} {name}: hub data sets are not supported; save it as JSONL")
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            siblings = [sibling.name for sibling in path.parent.glob("*")]
            raise InputError(f"--{flag} {name} does not exist" + (suggestion(path.name, siblings) or "; check it"))
        found = [file for match in matches for file in _files_under(match, out_dir)]
        if odd := [file for file in found if not file.is_file()]:
            raise InputError(f"--{flag}: {odd[0]} is a pipe or a broken link; give a regular file")
        if not found:
            raise InputError(f"--{flag} {name} holds no {', '.join(SUFFIXES)} file; name the files themselves")
        if not any(file.stat().st_size for file in found):
            raise InputError(f"--{flag} {name} is empty; give a file with text in it")
        files |= dict.fromkeys(file.resolve() for file in found)
    return list(files)


def _files_under(path: Path, out_dir: Path | None) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if child.name.startswith(".") or child.resolve() == out_dir:
            continue
        if child.is_dir():
            if not path.resolve().is_relative_to(child.resolve()):  # a link to a parent has no end
                yield from _files_under(child, out_dir)
        elif child.suffix.lower() in SUFFIXES and child.stem.lower() not in _ABOUT_THE_DATA:
            yield child


def standard_library() -> list[Path]:
    """The built-in corpus: the source of the running Python, so that nothing is downloaded or shipped."""
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_THE_LIBRARY
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    if not files:
        raise InputError("this Python has no source files for the built-in corpus; give --data_path")
    return sorted(file for file in files if file.is_file() and file.stat().st_size)
