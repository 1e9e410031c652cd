"""Megatron's token files: `.bin` holds the ids, and `.idx` says where each sequence and document lies."""

import copy
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from minilm.data.items import Item, Tokens, refuse_lfs_pointer
from minilm.errors import InputError
from minilm.files import reading

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of an id, sequences, documents plus one
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 1 << 22  # sequences whose index is handled at once
_MAX_LENGTH = 2**31 - 1


class TokenReader:
    """A reader of a token file. It searches the mapped index with `bisect`, as NumPy would copy unaligned arrays."""

    tokenised = True

    def __init__(self, path: Path, index: Path, piece_size: int) -> None:
        self.path, self._index, self._piece_size = path, index, piece_size
        with reading(index):
            self._dtype = self._map_index()
        with reading(path):
            self.size = path.stat().st_size
            self._check(self._dtype.itemsize)
        self.sequences, self._begin = len(self._lengths), 0

    def part(self, low: float, high: float) -> "TokenReader":
        """Return a reader of the sequences between two fractions of the file, rounded as Megatron rounds them."""
        first, last = round(low * self.sequences), round(high * self.sequences)
        part = copy.copy(self)
        part._begin, end = (int(self._offsets[at]) if at < self.sequences else self.size for at in (first, last))
        part.size, part.sequences = end - part._begin, last - first
        return part

    def read(self, start: int, stop: int) -> Iterator[Item]:
        start, stop, width = start + self._begin, stop + self._begin, self._dtype.itemsize
        first, last = bisect_right(self._offsets, start) - 1, bisect_left(self._offsets, stop)
        ends = set(self._documents[bisect_left(self._documents, first) : bisect_right(self._documents, last)].tolist())
        step = self._piece_size // width * width
        places = zip(self._offsets[first:last].tolist(), self._lengths[first:last].tolist(), strict=True)
        # Read and not mapped, since a mapped file that is cut short kills the process. A piece is under two steps.
        base = start // width * width
        limit = min(stop + 2 * step, int(self._offsets[last]) if last < len(self._offsets) else stop + 2 * step)
        ids = np.fromfile(self.path, self._dtype, (limit - base) // width + 1, offset=base)
        for sequence, (offset, length) in enumerate(places, first):
            size, at = length * width, (offset - base) // width
            if 0 < size < 2 * step:  # in one piece, as most are; there may be half a million in a window
                if offset >= start:
                    yield Tokens(ids[at : at + length], sequence + 1 in ends, size, self.path, "sequence", sequence)
                continue
            count = size // step
            for piece in range(max(0, -((offset - start) // step)), min(count, -((offset - stop) // step))):
                begin, is_last = offset + piece * step, piece == count - 1
                end = offset + size if is_last else begin + step
                own = ids[(begin - base) // width : (end - base) // width].copy()
                yield Tokens(own, is_last and sequence + 1 in ends, end - begin, self.path, "sequence", sequence)

    def _map_index(self) -> np.dtype:
        with self._index.open("rb") as file:
            header = file.read(_HEADER.size)
        refuse_lfs_pointer(self._index, header)
        if not header.startswith(_MAGIC) or len(header) < _HEADER.size:
            raise InputError(f"{self._index} is not a Megatron index; write one with `minilm prepare`")
        _, version, code, sequences, documents = _HEADER.unpack(header)
        if version != 1 or code not in _TYPES:
            raise InputError(
                f"{self._index} has version {version} and type {code}; only version 1 with integers is read"
            )
        raw = np.asarray(np.memmap(self._index, np.uint8, "r"))[_HEADER.size :]
        if len(raw) < 12 * sequences + 8 * documents:
            raise InputError(
                f"{self._index} is truncated: it promises {sequences:,} sequences; copy or prepare it again"
            )
        self._lengths = raw[: 4 * sequences].view("<i4")
        self._offsets = raw[4 * sequences : 12 * sequences].view("<i8")
        self._documents = raw[12 * sequences :][: 8 * documents].view("<i8")
        return np.dtype(_TYPES[code])

    def _check(self, width: int) -> None:
        def disagreement(how: str) -> InputError:
            return InputError(f"{self._index} disagrees with {self.path.name}: {how}; copy or prepare both again")

        end = 0
        for first in range(0, len(self._lengths), _CHUNK):
            sizes = self._lengths[first : first + _CHUNK].astype(np.int64) * width
            ends = end + sizes.cumsum()
            wrong = (self._offsets[first : first + _CHUNK] != ends - sizes) | (sizes < 0)
            if wrong.any():
                raise disagreement(f"sequence {first + wrong.argmax()} does not follow the one before it")
            end = int(ends[-1])
        if end != self.size:
            raise disagreement(f"it describes {end:,} bytes, and there are {self.size:,}")
        if self._documents[-1:].tolist() != [len(self._lengths)]:
            raise disagreement("its documents do not end with its last sequence")


class TokenWriter:
    """A writer of token files. Each document is one sequence, unless it has more tokens than a sequence can hold."""

    def __init__(self, ids: BinaryIO, vocab_size: int) -> None:
        self._file, self._code = ids, 8 if vocab_size < 65_500 else 4
        self._lengths, self._documents, self._open = array("i"), array("q", [0]), 0
        self.documents = self.tokens = 0

    def add(self, ids: np.ndarray, lengths: list[int], ends_document: list[bool]) -> None:
        self._file.write(ids.astype(_TYPES[self._code]).tobytes())
        self.documents, self.tokens = self.documents + sum(ends_document), self.tokens + len(ids)
        for length, ends in zip(lengths, ends_document, strict=True):
            if self._open + length > _MAX_LENGTH:
                self._end_sequence()
            self._open += length
            if ends:
                self._end_sequence()
                self._documents.append(len(self._lengths))

    def write_index(self, file: BinaryIO) -> None:
        lengths, width, end = np.asarray(self._lengths, "<i4"), np.dtype(_TYPES[self._code]).itemsize, 0
        file.write(_HEADER.pack(_MAGIC, 1, self._code, len(lengths), len(self._documents)))
        file.write(lengths.data)
        for first in range(0, len(lengths), _CHUNK):
            sizes = lengths[first : first + _CHUNK].astype(np.int64) * width
            file.write((end + sizes.cumsum() - sizes).astype("<i8").data)
            end += int(sizes.sum())
        file.write(np.asarray(self._documents, "<i8").data)

    def _end_sequence(self) -> None:
        self._lengths.append(self._open)
        self._open = 0
