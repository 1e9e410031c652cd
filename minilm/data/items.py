"""What readers give, and the two shapes that a reader can have."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from minilm.errors import InputError
from minilm.storage import reading

MAX_RECORD_BYTES = 32 << 20  # a record must be read whole
TOO_LONG = f"longer than {MAX_RECORD_BYTES >> 20} MiB (a text file may be)"


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool
    size: int  # bytes of its source, once that is unpacked


class Tokens(NamedTuple):
    """A piece that is tokenised already, with its end token if it has one."""

    ids: np.ndarray
    ends_document: bool
    size: int
    source: Path
    sequence: int


class Skipped(NamedTuple):
    reason: str
    source: Path | str
    unit: str  # of `place`: line, row, or byte where the reader began in the middle of the file
    place: int
    size: int
    large: bool = False  # whether it may be much of the data, and so counts by its size as well

    def describe(self, patience: float = 1 << 30) -> str:
        """A byte becomes a line, unless that means reading more than `patience` bytes."""
        if self.unit != "byte" or self.place > patience:
            return f"{self.source}, {self.unit} {self.place}: {self.reason}"
        with reading(self.source), Path(self.source).open("rb") as file:
            chunks = (file.read(min(1 << 20, self.place - at)) for at in range(0, self.place, 1 << 20))
            line = 1 + sum(chunk.count(b"\n") for chunk in chunks)
        return f"{self.source}, line {line}: {self.reason}"


Item = Piece | Tokens | Skipped


class RangeReader(Protocol):
    """Gives what *starts* in a range of its `size` bytes, so adjacent ranges give everything once."""

    path: Path
    size: int

    def read(self, start: int, stop: int) -> Iterator[Item]: ...


class Part(NamedTuple):
    """What can only be read from its start: a compressed file, a row group, a shard."""

    read: Callable[[], Iterator[Item]]
    size: int = 0  # in bytes as stored, or else
    rows: float = 0
    expansion: Callable[[], float] | None = None  # measures bytes read per byte stored
    short: bool = True  # whether reading up to any place in it takes but a moment


class Window(NamedTuple):
    """The items that are shuffled and tokenised together."""

    items: list[Item]
    share: float | None  # of the data that has been read with it; None after the first epoch
    cursor: Any = None  # JSON that leads back to it, where its number alone does not


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    chunk, room = [], size
    for item in items:
        chunk.append(item)
        if (room := room - item.size) <= 0:
            yield chunk
            chunk, room = [], size
    if chunk:
        yield chunk


def refuse_a_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
