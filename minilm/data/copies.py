"""Finding the files of a source that repeat another: its copy, its archive, or its documents in another format."""

import hashlib
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path

from minilm.data import order
from minilm.data.files import fingerprint
from minilm.data.formats import PROSE, SUFFIXES, as_parts, inner_name, open_file
from minilm.data.formats.text import ARCHIVE_SUFFIXES
from minilm.data.items import Item, Parsed, Piece, Reading, Tokens
from minilm.data.tokenizer import any_of
from minilm.errors import InputError
from minilm.files import reading

_START_BYTES = 64 << 10
_Test = Callable[[Path], Hashable]
_EXTENSIONS = f"(?:{any_of([*SUFFIXES, *ARCHIVE_SUFFIXES])})*"
_STEM_AND_EXTENSIONS = re.compile(rf"(.*?)(?:[ _-]+(?:copy|backup)| \(\d+\))*({_EXTENSIONS})\Z")


def find_copies(files: Sequence[Path], how: Reading, within_folders: bool) -> set[Path]:
    """Return all but one of each set of equal files. Cheap tests go first, so that few files are read to their end."""
    sizes = {file: file.stat().st_size for file in files}
    # The one that stays is the first: a plain file before its archive, and a name before that name's "copy".
    ranked = sorted(filter(sizes.get, files), key=lambda file: (_is_packed(file), len(file.name)))

    def place(file: Path) -> Path | None:
        return file.parent if within_folders else None

    copies = _repeated(ranked, [sizes.get, place, _first_bytes, lambda file: fingerprint([file])])

    # Files of one name in several formats can only be compared by their documents.
    names = {file: _STEM_AND_EXTENSIONS.findall(file.name.lower())[0] for file in ranked if file not in copies}
    formats = Counter(stem for stem, _ in set(names.values()))
    suspects = [file for file, (stem, _) in names.items() if formats[stem] > 1]
    reach = order.MAX_PASS_BYTES if sum(sizes.values()) <= order.MAX_PASS_BYTES else 16 * _START_BYTES
    documents = [partial(_first_documents, how, size) for size in (_START_BYTES, reach)]
    return copies | _repeated(suspects, [lambda file: names[file][0], place, *documents])


def _repeated(files: list[Path], tests: Sequence[_Test]) -> set[Path]:
    """Return the files that match an earlier one in every test."""
    groups = [files]
    for test in tests:
        alike = defaultdict(list)
        for number, group in enumerate(groups):
            for file in group:
                alike[number, test(file)].append(file)
        groups = [group for group in alike.values() if len(group) > 1]
    return {file for first, *others in groups for file in others if not _are_numbered_texts(first, file)}


def _are_numbered_texts(first: Path, second: Path) -> bool:
    """Tell whether two files are numbered texts, like page1.txt and page2.txt, which both count even if equal."""
    are_alike = re.sub(r"\d+", "0", first.name) == re.sub(r"\d+", "0", second.name)
    return are_alike and first.name != second.name and inner_name(first).suffix in PROSE


def _is_packed(file: Path) -> bool:
    return file.suffix.lower() in ARCHIVE_SUFFIXES


def _first_bytes(file: Path) -> int:
    with reading(file), file.open("rb") as opened:
        return zlib.crc32(opened.read(4096))


def _first_documents(how: Reading, size: int, file: Path) -> Hashable:
    digest = hashlib.sha256()
    try:
        for item in (item for part in as_parts(open_file(file, how)) for item in part.read()):
            data = _content(item)[:size]
            digest.update(data)
            size -= len(data)
            if not size:
                break
    except InputError:  # whether that matters is decided when the source is opened
        return file
    return digest.digest()


def _content(item: Item) -> bytes:
    if isinstance(item, Tokens):
        return item.ids.astype("<i4").tobytes()
    return (item.text if isinstance(item, Piece) else repr(item.value) if isinstance(item, Parsed) else "").encode()
