"""Token ids with no index: nanoGPT's and llm.c's `.bin`, and NumPy's `.npy`."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from minilm.data.items import Item, Tokens
from minilm.errors import InputError, first_line

# llm.c's header is 256 int32: one of these numbers, a version, and how many ids follow.
_LLMC_TYPES, _LLMC_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_LARGEST_VOCABULARY = 1 << 20
_REACH_BYTES = 32 << 10


class ArrayReader:
    tokenised = True

    def __init__(self, path: Path, piece_size: int, end_id: int | None) -> None:
        self.path, self._end_id = path, end_id
        self._dtype, self._begin, count = _layout(path)
        self.size, self._piece_size = count * self._dtype.itemsize, piece_size // 8 * 8

    @property
    def sequences(self) -> int:
        """The number of ids, since `--split` may cut this format between any two."""
        return self.size // self._dtype.itemsize

    def part(self, low: float, high: float) -> "ArrayReader":
        first, last = (round(share * self.sequences) * self._dtype.itemsize for share in (low, high))
        part = copy.copy(self)
        part._begin, part.size = self._begin + first, last - first
        return part

    def read(self, start: int, stop: int) -> Iterator[Item]:
        step = self._piece_size
        for near in range(-(-start // step) * step, stop, step):
            begin, end = self._cut(near), self._cut(near + step)
            if end > begin:
                ids = self._ids(begin, end)
                yield Tokens(ids, end == self.size, end - begin, self.path, "from byte", self._begin + begin, True)

    def _cut(self, near: int) -> int:
        """Return where to cut: after the next end token if one is within reach, so that documents stay whole."""
        if self._end_id is None or not 0 < near < self.size:
            return min(near, self.size)
        ends = np.flatnonzero(self._ids(near, min(near + _REACH_BYTES, self.size)) == self._end_id)
        return near + (int(ends[0]) + 1) * self._dtype.itemsize if len(ends) else near

    def _ids(self, begin: int, end: int) -> np.ndarray:
        return np.fromfile(self.path, self._dtype, (end - begin) // self._dtype.itemsize, offset=self._begin + begin)


def _layout(path: Path) -> tuple[np.dtype, int, int]:
    """Return the dtype of the ids, the offset of the first, and how many there are."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(1 << 16)
    if start.startswith(b"\x93NUMPY"):
        try:
            array = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise InputError(f"{path} is truncated, or is no plain array of numbers ({first_line(error)})") from None
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise InputError(f"{path} holds {array.dtype}; token ids must be integers, saved in C order")
        return array.dtype, array.offset, array.size

    magic, _, count = np.frombuffer(start.ljust(12, b"\0")[:12], "<u4").tolist()
    if magic in _LLMC_TYPES:
        dtype = np.dtype(_LLMC_TYPES[magic])
        if size != _LLMC_HEADER_BYTES + count * dtype.itemsize:
            raise InputError(f"{path} promises {count:,} ids, but has {size:,} bytes; download or copy it again")
        return dtype, _LLMC_HEADER_BYTES, count

    # Narrow ids, read as wide ones, would make numbers beyond any vocabulary.
    for dtype in map(np.dtype, ("<u8", "<u4", "<u2")):
        if size % dtype.itemsize == 0 and np.frombuffer(start, dtype).max() < _LARGEST_VOCABULARY:
            return dtype, 0, size // dtype.itemsize
    raise InputError(f"{path} has an odd number of bytes, so it is truncated or holds no token ids")
