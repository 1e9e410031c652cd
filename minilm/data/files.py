"""From the paths that a user gives to a list of files in a stable order, and whether those files stay as they are."""

import glob
import hashlib
import json
import os
import re
import sysconfig
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from pathlib import Path

from minilm.data.formats import SUFFIXES, USUAL_SPLITS, inner_name, partner
from minilm.data.formats.text import ARCHIVE_SUFFIXES
from minilm.errors import InputError, suggestion
from minilm.files import RUN_FILE, reading, user_path

_ABOUT_THE_DATA = re.compile(
    r"(readme([._-].*)?|licen[cs]e|copying|changelog|(md5|sha\d*|check)sums)\.(md|txt)|(dataset_infos?|(.*\.)?tokenizer(_config)?)\.json"
)
_NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
_FINGERPRINT_SPANS, _FINGERPRINT_SPAN_BYTES = 128, 256 << 10

_Stamp = tuple[int, int, int]  # a file's size, time of last change and inode


@dataclass
class Found:
    files: list[Path] = field(default_factory=list)  # each once; of a token file's pair, the .bin
    unnamed: set[Path] = field(default_factory=set)  # those that only a folder led to
    passed_over: list[Path] = field(default_factory=list)  # what else the folders hold, but for hidden files


def find_files(paths: Sequence[str], flag: str) -> Found:
    """Files, folders, globs and the prefixes of token files. Run folders within are passed over."""
    found, known = Found(), set()
    real_folder = cache(os.path.realpath)  # resolving each file by itself would look up all its folders again
    for name in paths:
        path = user_path(name)
        path = path.parent if path.name == "*" and path.parent.is_dir() else path
        whole_folder = not path.name.strip("*.") and not path.exists()  # `*/*.*` names no file in particular
        files = []
        for match in _matches(path, f"--{flag} {name}"):
            within = list(_files_among([match], found, flag) if whole_folder else _files_under(match, found, flag))
            files += within
            found.unnamed.update(file.absolute() for file in within if whole_folder or file != match)
        for file in files:
            if not file.is_file():
                raise InputError(f"--{flag}: {file} is a pipe or a broken link; give a regular file")
        if not files:
            raise InputError(f"--{flag} {name} holds no {', '.join(SUFFIXES)} file; name the files themselves")
        files = [_ids_beside(file) if file.suffix.lower() == ".idx" else file for file in files]
        if not any(file.stat().st_size for file in files):
            raise InputError(f"--{flag} {name} is empty; give a file with text in it")
        for file in files:
            folder, own_name = os.path.split(os.path.realpath(file) if file.is_symlink() else file)
            if (real_folder(folder), own_name) not in known:  # kept by its name: a link's target may lack the extension
                known.add((real_folder(folder), own_name))
                found.files.append(file.absolute())
    return found


def _matches(path: Path, given: str) -> list[Path]:
    for suffix in ("", ".bin", ".idx", ".BIN", ".IDX"):  # token files may be named by their prefix
        if Path(f"{path}{suffix}").exists():
            return [Path(f"{path}{suffix}")]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=lambda match: match.parts)  # noqa: PTH207
    if not matches:
        siblings = [sibling.name for sibling in path.parent.glob("*")]
        raise InputError(f"{given} does not exist" + (suggestion(path.name, siblings) or "; check it"))
    return [match for match in matches if not (_in_a_run(match, path) or _is_a_cache(match))]


def _ids_beside(index: Path) -> Path:
    ids = partner(index, ".bin")
    if ids is None:
        raise InputError(f"{index} has no {index.stem}.bin beside it; the ids are in that file")
    return ids


def _files_under(path: Path, found: Found, flag: str) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (path / "dataset_dict.json").exists():
        splits = sorted(child.parent.name for child in path.glob("*/state.json"))
        chosen = splits if len(splits) == 1 else [split for split in USUAL_SPLITS[flag] if split in splits]
        if not chosen:
            raise InputError(f"--{flag} {path} has the splits {splits}; name the folder of one")
        found.passed_over += [path / split for split in splits if split != chosen[0]]
        yield from _files_under(path / chosen[0], found, flag)
    elif _saved_to_disk(path):
        yield from _saved_to_disk(path)
    else:
        with reading(path):
            children = sorted(path.iterdir(), key=lambda child: child.name)  # Windows compares paths without case
        yield from _files_among(children, found, flag)


def _files_among(paths: list[Path], found: Found, flag: str) -> Iterator[Path]:
    for path in paths:
        if path.name.startswith(".") or (path.suffix.lower() == ".bin" and partner(path, ".idx")):
            continue
        is_folder = path.is_dir()
        if _may_hold_data(path, is_folder):
            yield from _files_under(path, found, flag) if is_folder else [path]
        else:
            found.passed_over.append(path)


def _saved_to_disk(folder: Path) -> list[Path]:
    """The files of a `save_to_disk` folder. Beside them may lie caches of `map`, with the same rows again."""
    try:
        files = [
            folder / entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]
        ]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    for file in files:
        if not file.exists():
            raise InputError(f"{file} is missing, though state.json lists it; copy or save the data set again")
    return files


def _is_a_cache(file: Path) -> bool:
    return file.match("cache-*.arrow") and bool(_saved_to_disk(file.parent))


def _in_a_run(match: Path, pattern: Path) -> bool:
    """Whether a wildcard led into a run folder, whose files would change the data by being written."""
    return any((parent / RUN_FILE).exists() for parent in match.parents if parent not in pattern.parents)


def _may_hold_data(path: Path, is_folder: bool) -> bool:
    if is_folder:
        loops = path.parent.resolve().is_relative_to(path.resolve())
        return not (loops or (path / RUN_FILE).exists())
    name = inner_name(path)
    is_data = name.suffix in SUFFIXES or (path.suffix.lower() in ARCHIVE_SUFFIXES and name.suffix != ".tar")
    return is_data and not _ABOUT_THE_DATA.fullmatch(name.name)


def standard_library() -> list[Path]:
    """The built-in corpus: the source of the running Python, so that nothing is downloaded or shipped."""
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_THE_LIBRARY
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    if not files:
        raise InputError("this Python has no source files for the built-in corpus; give --data_path")
    return sorted(file for file in files if file.is_file() and file.stat().st_size)


def byte_ranges(offsets: list[int], start: int, size: int) -> Iterator[tuple[int, int, int]]:
    """A span of files laid end to end at `offsets`, as the index of each that it touches and a range within."""
    for index in range(bisect_right(offsets, start) - 1, len(offsets) - 1):
        begin, end = offsets[index : index + 2]
        if begin >= start + size:
            return
        if end > begin:
            yield index, max(start - begin, 0), min(start + size, end) - begin


class FileWatch:
    """Notices files that change after they were opened. A run would otherwise end early, or train on other text."""

    def __init__(self, files: Sequence[Path] = ()) -> None:
        indexes = (partner(file, ".idx") for file in files if file.suffix.lower() == ".bin")
        self._files = [*files, *filter(None, indexes)]
        self._stamps = self._stamp()
        # Where the fingerprint covers every byte, a file that was only touched can be told from one that was edited.
        is_small = sum(size for size, _, _ in self._stamps) <= _FINGERPRINT_SPANS * _FINGERPRINT_SPAN_BYTES
        self._content = fingerprint(self._files) if is_small else None

    def check(self) -> None:
        now = self._stamp()
        if now == self._stamps:
            return
        same_sizes = [stamp[0] for stamp in now] == [stamp[0] for stamp in self._stamps]
        if not (same_sizes and self._content and fingerprint(self._files) == self._content):
            self._refuse_change(self._stamps, now)
        self._stamps = now

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around reading. A change also explains whatever the reader has raised."""
        self.check()
        before = self._stamps
        try:
            yield
        finally:
            self._refuse_change(before, self._stamp())

    def _refuse_change(self, before: list[_Stamp], now: list[_Stamp]) -> None:
        for file, old, new in zip(self._files, before, now, strict=True):
            if old != new:
                raise changed_in_use(file)

    def _stamp(self) -> list[_Stamp]:
        stamps = []
        for file in self._files:
            try:
                status = file.stat()
                stamps.append((status.st_size, status.st_mtime_ns, status.st_ino))
            except (OSError, ValueError):  # the latter for a name that no file can have
                stamps.append((-1, 0, 0))
        return stamps


def changed_in_use(file: object) -> InputError:
    return InputError(f"{file} changed while it was in use; restore it, then run the same command again")


def fingerprint(files: list[Path]) -> str:
    """Tells files apart wherever they lie: by sizes, and by up to 32 MiB spread over the content."""
    files = list(filter(os.path.isfile, files))  # a record may name a picture that is missing
    offsets = [0, *accumulate(file.stat().st_size for file in files)]
    digest = hashlib.sha256(repr(offsets).encode())
    for span in range(0, offsets[-1], max(_FINGERPRINT_SPAN_BYTES, offsets[-1] // _FINGERPRINT_SPANS)):
        for index, start, stop in byte_ranges(offsets, span, _FINGERPRINT_SPAN_BYTES):
            with reading(files[index]), files[index].open("rb") as file:
                file.seek(start)
                digest.update(file.read(stop - start))
    return f"{len(files)} file(s) of {offsets[-1]:,} bytes, content {digest.hexdigest()[:16]}"
