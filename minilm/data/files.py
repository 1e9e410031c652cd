"""Finding the files that a user's paths name, in a stable order, and noticing when they change."""

import glob
import hashlib
import json
import mimetypes
import os
import re
import shlex
import sysconfig
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from pathlib import Path

from minilm.data.formats import PROSE, RECORDS, VALIDATION_SPLITS, inner_name, partner, usual_splits
from minilm.data.formats.text import ARCHIVE_SUFFIXES
from minilm.data.splits import TEST, TRAIN, VALIDATION, is_an_expanded_glob, splits_of
from minilm.errors import AbsentData, InputError, suggestion
from minilm.files import RUN_FILE, reading, user_path

_ABOUT_THE_DATA = re.compile(
    r"(readme([._-].*)?|licen[cs]e|copying|changelog|(md5|sha\d*|check)sums)\.(md|txt|rst)"
    r"|(dataset_infos?|(.*\.)?tokenizer(_config)?)\.json"
)
_NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
_FINGERPRINT_SPANS, _FINGERPRINT_SPAN_BYTES = 128, 256 << 10

_Stamp = tuple[int, int, int]  # a file's size, time of last change and inode
NOT_DATA = "as empty or of another kind"


@dataclass
class Found:
    files: list[Path] = field(default_factory=list)  # each once; of a token file's pair, the .bin
    unnamed: set[Path] = field(default_factory=set)  # files that were found in a folder, not named by the user
    validation: list[Path] = field(default_factory=list)  # the files of the validation split
    passed_over: dict[Path, str] = field(default_factory=dict)  # what is not read and why, except hidden files


def find_files(paths: Sequence[str], flag: str, prose: Sequence[str] = PROSE, has_splits: bool = True) -> Found:
    """Find the data in files, folders, globs and the prefixes of token files. Run folders within are skipped."""
    found, given = Found(), [user_path(name).absolute() for name in paths]
    search = _Search(found, flag, (*RECORDS, *prose), has_splits)
    files = list(dict.fromkeys(file.absolute() for name in paths for file in search.files_for(user_path(name), name)))
    named = set() if is_an_expanded_glob(given, files) else set(given)
    splits = splits_of([file for file in files if file not in named], given) if has_splits else {}
    wanted = TRAIN if flag == "data_path" else VALIDATION if VALIDATION in splits.values() else TEST

    real_folder, known = cache(os.path.realpath), set()  # resolving each file would look up all its folders again
    for file in files:
        folder, own_name = os.path.split(os.path.realpath(file) if file.is_symlink() else file)
        if splits.get(file, wanted) != wanted:
            found.passed_over[file] = as_split(splits[file])
            found.validation += [file] if splits[file] == VALIDATION and file.stat().st_size else []
        elif (real_folder(folder), own_name) not in known:  # kept by its name: a link's target may lack the extension
            known.add((real_folder(folder), own_name))
            found.files.append(file)
            found.passed_over.pop(file, None)  # another of the paths may have passed over it
    if not found.files:
        raise InputError(
            f"--{flag} {paths[0]} has validation and test data, and no training data; "
            f"to read one of its files all the same, name it, as in --{flag} {shlex.quote(str(files[0]))}"
        )
    return found


def as_split(split: str) -> str:
    return f"as the {split} split"


@dataclass
class _Search:
    found: Found
    flag: str
    suffixes: Sequence[str]
    has_splits: bool

    def files_for(self, path: Path, name: str) -> list[Path]:
        """Return the files for one of the user's paths."""
        path = path.parent if path.name == "*" and path.parent.is_dir() else path
        whole_folder = not path.name.strip("*.") and not path.exists()  # `*/*.*` names no file in particular
        files = []
        for match in _matches(path, f"--{self.flag} {name}"):
            within = list(self._among([match]) if whole_folder else self._under(match))
            files += within
            self.found.unnamed.update(file.absolute() for file in within if whole_folder or file != match)
        for file in files:
            if not file.is_file():
                raise InputError(f"--{self.flag}: {file} is a pipe or a broken link; give a regular file")
        if not files:
            texts = _texts_among(self.found.passed_over)
            advice = f"give --{self.flag} {_globs_for(texts, [name])}" if texts else "name the files themselves"
            raise InputError(f"--{self.flag} {name} holds no {', '.join(self.suffixes)} file; {advice}")
        files = [_ids_beside(file) if file.suffix.lower() == ".idx" else file for file in files]
        if not any(file.stat().st_size for file in files):
            raise InputError(f"--{self.flag} {name} is empty; give a file with text in it")
        return files

    def _under(self, path: Path) -> Iterator[Path]:
        if not path.is_dir():
            yield path
        elif (path / "dataset_dict.json").exists():
            splits = sorted(child.parent.name for child in path.glob("*/state.json"))
            chosen = splits if len(splits) == 1 else [split for split in usual_splits(self.flag) if split in splits]
            if not chosen:
                raise InputError(f"--{self.flag} {path} has the splits {splits}; name the folder of one")
            for split in splits:
                if split == chosen[0] or (self.has_splits and split in VALIDATION_SPLITS):
                    yield from self._under(path / split)
                else:
                    self.found.passed_over[(path / split).absolute()] = as_split(split)
        elif _saved_to_disk(path):
            yield from _saved_to_disk(path)
        else:
            with reading(path):
                children = sorted(path.iterdir(), key=lambda child: child.name)  # Windows compares paths without case
            yield from self._among(children)

    def _among(self, paths: list[Path]) -> Iterator[Path]:
        for path in paths:
            if path.name.startswith(".") or (path.suffix.lower() == ".bin" and partner(path, ".idx")):
                continue
            is_folder = path.is_dir()
            if _may_hold_data(path, is_folder, self.suffixes):
                yield from self._under(path) if is_folder else [path]
            else:
                self.found.passed_over[path.absolute()] = NOT_DATA


def require_most_text(found: Found, paths: Sequence[str], flag: str) -> None:
    """Refuse folders in which the search would skip more than half of the text."""
    texts = _texts_among(found.passed_over)
    unread = sum(file.stat().st_size for file in texts)
    data = [*found.files, *(file for file, why in found.passed_over.items() if why != NOT_DATA)] if texts else []
    packed = (*ARCHIVE_SUFFIXES, ".parquet")  # which hold about four times their size
    read = sum(file.stat().st_size * (4 if file.suffix.lower() in packed else 1) for file in data)
    if unread > read:
        raise InputError(
            f"--{flag} {paths[0]} would read only {read / (read + unread):.0%} of its text, and pass over files such "
            f"as {texts[0]}. To read those too, give --{flag} {shlex.join(paths)} {_globs_for(texts, paths)}; "
            f"to leave them out, give --{flag} {_globs_for(found.files, paths)}"
        )


def _texts_among(passed_over: Mapping[Path, str]) -> list[Path]:
    def is_text(file: Path) -> bool:
        is_media = re.match("image|audio|video|application/pdf", mimetypes.guess_type(file.name)[0] or "")
        is_about_the_data = _ABOUT_THE_DATA.fullmatch(file.name.lower() + ("" if file.suffix else ".txt"))
        if is_media or is_about_the_data or not file.is_file():
            return False
        with reading(file), file.open("rb") as opened:
            start = opened.read(1024)
        return bool(start) and b"\0" not in start

    return [file for file, why in passed_over.items() if why == NOT_DATA and is_text(file)]


def _globs_for(files: Sequence[Path], paths: Sequence[str]) -> str:
    """Return a quoted glob for each kind of file, within whichever of the `paths` holds it."""
    folders, names = [user_path(path) for path in paths], defaultdict(list)
    for file in files:
        folder = next((each for each in folders if each.absolute() in file.parents), file.parent)
        names[glob.escape(str(folder)), file.suffix].append(file.name)
    globs = [
        f"{folder}/**/" + (f"*{suffix}" if suffix else f"{glob.escape(os.path.commonprefix(own)) or '?'}*")  # noqa: RUF071
        for (folder, suffix), own in names.items()
    ]
    return shlex.join(globs)


def _matches(path: Path, given: str) -> list[Path]:
    for suffix in ("", ".bin", ".idx", ".BIN", ".IDX"):  # token files may be named by their prefix
        if Path(f"{path}{suffix}").exists():
            return [Path(f"{path}{suffix}")]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=lambda match: match.parts)  # noqa: PTH207
    if not matches:
        siblings = [sibling.name for sibling in path.parent.glob("*")]
        raise AbsentData(f"{given} does not exist" + (suggestion(path.name, siblings) or "; check it"))
    return [match for match in matches if not (_in_a_run(match, path) or _is_a_cache(match))]


def _ids_beside(index: Path) -> Path:
    ids = partner(index, ".bin")
    if ids is None:
        raise InputError(f"{index} has no {index.stem}.bin beside it; the ids are in that file")
    return ids


def _saved_to_disk(folder: Path) -> list[Path]:
    """Return the files that a `save_to_disk` folder lists. Caches of `map` beside them hold the same rows again."""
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
    """Tell whether a wildcard led into a run folder, whose files would change the data as they are written."""
    return any((parent / RUN_FILE).exists() for parent in match.parents if parent not in pattern.parents)


def _may_hold_data(path: Path, is_folder: bool, suffixes: Sequence[str]) -> bool:
    if is_folder:
        loops = path.parent.resolve().is_relative_to(path.resolve())
        return not (loops or (path / RUN_FILE).exists())
    name = inner_name(path)
    is_data = name.suffix in suffixes or (path.suffix.lower() in ARCHIVE_SUFFIXES and name.suffix != ".tar")
    return is_data and not _ABOUT_THE_DATA.fullmatch(name.name)


def standard_library() -> list[Path]:
    """Return the built-in corpus, which is the running Python's source, so that nothing is downloaded or shipped."""
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_THE_LIBRARY
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    if not files:
        raise InputError("this Python has no source files for the built-in corpus; give --data_path")
    return sorted(file for file in files if file.is_file() and file.stat().st_size)


def byte_ranges(offsets: list[int], start: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Yield the index, start and stop for each file that a span touches, with the files end to end at `offsets`."""
    for index in range(bisect_right(offsets, start) - 1, len(offsets) - 1):
        begin, end = offsets[index : index + 2]
        if begin >= start + size:
            return
        if end > begin:
            yield index, max(start - begin, 0), min(start + size, end) - begin


class FileWatch:
    """A check that opened files stay unchanged. A run would otherwise end early, or train on other text."""

    def __init__(self, files: Sequence[Path] = ()) -> None:
        indexes = (partner(file, ".idx") for file in files if file.suffix.lower() == ".bin")
        self._files = [*files, *filter(None, indexes)]
        self._stamps = self._stamp()
        # Where the fingerprint covers every byte, a file that was only touched can be told from one that was edited.
        is_small = sum(size for size, _, _ in self._stamps) <= _FINGERPRINT_SPANS * _FINGERPRINT_SPAN_BYTES
        self._content = fingerprint(self._files) if is_small else None

    def check(self) -> None:
        now = self._stamp()
        if now != self._stamps and not (self._content and fingerprint(self._files) == self._content):
            self._refuse_change(self._stamps, now)
        self._stamps = now

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise if a file changes before or during the block. That error replaces any that the reader raised."""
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
    return InputError(
        f"{file} changed while it was in use; restore it, then run the same command, without any --overwrite"
    )


def fingerprint(files: list[Path]) -> str:
    """Identify files wherever they are stored, by their sizes and a hash of about 32 MiB spread over the content."""
    files = list(filter(os.path.isfile, files))  # a record may name a picture that is missing
    offsets = [0, *accumulate(file.stat().st_size for file in files)]
    digest = hashlib.sha256(repr(offsets).encode())
    for span in range(0, offsets[-1], max(_FINGERPRINT_SPAN_BYTES, offsets[-1] // _FINGERPRINT_SPANS)):
        for index, start, stop in byte_ranges(offsets, span, _FINGERPRINT_SPAN_BYTES):
            with reading(files[index]), files[index].open("rb") as file:
                file.seek(start)
                digest.update(file.read(stop - start))
    return f"{len(files)} file(s) of {offsets[-1]:,} bytes, content {digest.hexdigest()[:16]}"
