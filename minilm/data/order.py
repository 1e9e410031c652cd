"""The order of the documents. It knows nothing of tokens: a corpus gives shuffled windows of about 4 MiB.

A stored run resumes exactly only as long as every number and rule here stays as it is.
"""

import copy
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cache, cached_property, lru_cache
from itertools import accumulate, count, islice
from typing import Any, NamedTuple

import numpy as np

from minilm.data.files import byte_ranges
from minilm.data.items import Item, Part, RangeReader, Skipped
from minilm.errors import InputError
from minilm.files import reading

BLOCK_BYTES, MAX_BLOCKS = 32 << 10, 1 << 22
WINDOW_BYTES = 4 << 20
BUFFER_BYTES, OPEN_PARTS = 32 << 20, 8  # for data that cannot seek
SAMPLE_BYTES = 1 << 20
HELD_OUT_SHARE, HELD_OUT_MAX_BYTES = 0.01, 2 << 20
MAX_PASS_BYTES = 4 << 30  # the most that is read through before a run starts


def permutation(count: int, *key: int) -> np.ndarray:
    # RandomState, because NumPy promises that its numbers never change; Generator's may.
    return np.random.RandomState(list(hashlib.sha256(repr(key).encode()).digest())).permutation(count)


def piece_size(data_size: int, seq_len: int) -> int:
    """Return the bytes per piece of a long document. Small data is cut finer, to have parts to shuffle and hold out."""
    return max(256, min(data_size // 64, max(BLOCK_BYTES, 16 * seq_len)))


class Window(NamedTuple):
    """The items that are shuffled and tokenised together."""

    items: list[Item]
    progress: float | None  # the fraction of the data that has been read with it; None after the first epoch
    cursor: Any = None  # JSON that locates the window, where its number alone does not


class BlockCorpus:
    """Files that can seek, laid end to end and cut into blocks of bytes, which can be shuffled knowing only the sizes.

    Any window follows from its number, so ranks can share the work and a resume starts at once.
    """

    def __init__(self, readers: Sequence[RangeReader], piece_size: int) -> None:
        self.readers = readers
        self.offsets = [0, *accumulate(reader.size for reader in readers)]
        size = self.offsets[-1]
        self.block_size = max(256, min(size // 1024, BLOCK_BYTES), size // MAX_BLOCKS)
        self.blocks = np.arange(-(-size // self.block_size))
        self._window_bytes = max(WINDOW_BYTES, 64 * max(self.block_size, piece_size))

    @property
    def size(self) -> int:
        """The number of bytes in this corpus's blocks."""
        return min(len(self.blocks) * self.block_size, self.offsets[-1])

    @property
    def windows_per_epoch(self) -> int:
        return max(1, round(self.size / self._window_bytes))

    def items(self) -> Iterator[Item]:
        """Yield the items in the order of the files."""
        return self._read(self.blocks)

    def windows(self, first: int, stride: int, seed: int, epochs: int | None) -> Iterator[Window]:
        """Yield windows of shuffled documents from blocks all over the corpus. Their numbers run on across epochs."""
        per_epoch = self.windows_per_epoch
        for number in range(first, epochs * per_epoch, stride) if epochs else count(first, stride):
            epoch, index = divmod(number, per_epoch)
            chosen = _epoch_order(len(self.blocks), seed, epoch)[index::per_epoch]
            items = list(self._read(np.sort(self.blocks[chosen])))
            shuffled = [items[place] for place in permutation(len(items), seed, epoch, index)]
            yield Window(shuffled, None if epoch else (index + 1) / per_epoch)

    def shuffled(self) -> Iterator[Item]:
        """Yield items from all over the corpus for a sample, in the same order whatever the run's seed."""
        return self._read(self.blocks[permutation(len(self.blocks))])

    def hold_out(self, share: float = HELD_OUT_SHARE) -> tuple["BlockCorpus", "BlockCorpus"]:
        """Return training and validation parts, whatever the seed. The latter has a document if the corpus has one."""
        wanted = min(self.size * share, HELD_OUT_MAX_BYTES)
        taken, too_large, found = [], [], 0
        for block in self.blocks[permutation(len(self.blocks))]:
            size = sum(item.size for item in self._read([block]) if not isinstance(item, Skipped))
            if size > self.size / 10:
                too_large.append((size, block))
            elif size:
                taken.append(block)
                found += size
                if found >= wanted:
                    break
        training, validation = copy.copy(self), copy.copy(self)
        validation.blocks = np.sort(taken or [block for _, block in sorted(too_large)[:1]]).astype(np.int64)
        training.blocks = np.setdiff1d(self.blocks, validation.blocks, assume_unique=True)
        return training, validation

    def _read(self, blocks: Iterable[int]) -> Iterator[Item]:
        for block in blocks:
            for index, start, stop in byte_ranges(self.offsets, int(block) * self.block_size, self.block_size):
                with reading(self.readers[index].path):
                    yield from self.readers[index].read(start, stop)


@lru_cache(maxsize=16)  # a mix has one in use for each source
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(count, seed, epoch).astype(np.int32)


Key = tuple[int, int]  # a part, and an item within it
_ITEM_OVERHEAD = 64  # bounds the number of tiny items in a buffer


class _Cursor(NamedTuple):
    """The position before a buffer. Returning to it reads only the open parts again, and tokenises nothing."""

    buffer: int = 0
    opened: int = 0  # how many of the epoch's parts have been opened
    open: tuple[Key, ...] = ()  # the next item of each open part
    size: int = 0  # bytes read before the buffer


class StreamedCorpus:
    """Data that cannot seek. Several parts are read side by side into a buffer, which is shuffled into windows.

    Opening one reads nothing, since only one rank is to read it.
    """

    def __init__(self, parts: list[Part], sized: bool = True) -> None:
        self._parts, self._sized, self._held_out_share = lambda: parts, sized, 0.0

    @property
    def parts(self) -> list[Part]:
        return self._parts()

    def cut_anew(self, cut: Callable[["StreamedCorpus"], list[Part]]) -> "StreamedCorpus":
        """Return the same data in the parts that `cut` makes, which is called when they are first needed."""
        whole = StreamedCorpus(self.parts)
        other = StreamedCorpus([])
        other._parts = cache(lambda: cut(whole))
        return other

    @property
    def size(self) -> int | None:
        """The bytes in the items: exact if one buffer holds them all, else estimated, or None if unknown."""
        return self._whole_size - sum(item.size for item in self._held_out.values()) if self._sized else None

    @property
    def fits_a_buffer(self) -> bool:
        return self._head[1]

    @property
    def is_shuffled_locally(self) -> bool:
        """Whether its parts are so few and long that the documents come nearly in their stored order."""
        if self.fits_a_buffer or len(self.parts) > OPEN_PARTS:
            return False
        return not self._sized or self._whole_size / len(self.parts) > BUFFER_BYTES

    def items(self) -> Iterator[Item]:
        """Yield the items in the order of the files."""
        for number, part in enumerate(self.parts):
            yield from (item for index, item in enumerate(part.read()) if (number, index) not in self._held_out)

    def windows(
        self, cursor: Any, seed: int, epochs: int | None, stop: threading.Event | None = None
    ) -> Iterator[Window]:
        """Yield the shuffled windows from `cursor` on. Setting `stop` cancels the reading of a buffer."""
        first_epoch, first_window, *rest = cursor or (0, 0)
        start, size = _Cursor(*rest), self.size
        for epoch in range(first_epoch, epochs) if epochs else count(first_epoch):
            vars(self).pop("_head", None)  # all that follows from it is known by now
            for place, buffer, is_last in self._buffers(
                permutation(len(self.parts), seed, epoch).tolist(), start, stop
            ):
                items = self._shuffle(buffer, seed, epoch, place.buffer)
                if is_last and not items and not place.size:
                    raise InputError("the data gave no rows when it was read again; it must give the same each time")
                length = sum(item.size for item in items)
                windows = max(1, round(length / WINDOW_BYTES))
                for window in range(first_window, windows):
                    read = place.size + length * (window + 1) / windows
                    progress = 1 if not size or (is_last and window == windows - 1) else min(1, read / size)
                    yield Window(items[window::windows], None if epoch else progress, [epoch, window, *place])
                first_window = 0
                del buffer, items  # before the next are read
            start = _Cursor()

    def shuffled(self) -> Iterator[Item]:
        """Yield one buffer's items for a sample, in the same order whatever the run's seed."""
        return iter(self._shuffle(self._head[0]))

    def hold_out(self, share: float = HELD_OUT_SHARE) -> tuple["StreamedCorpus", "StreamedCorpus"]:
        """Return training and validation parts. The latter has a document if the first buffer has one."""
        training = copy.copy(self)  # with the first buffer, if that has been read
        training._held_out_share = share
        vars(training).pop("_held_out", None)
        return training, StreamedCorpus([Part(lambda: iter(training._held_out.values()))])

    def _buffers(
        self, parts: list[int], place: _Cursor, stop: threading.Event | None = None
    ) -> Iterator[tuple[_Cursor, dict[Key, Item], bool]]:
        readers = deque((part, index, islice(self.parts[part].read(), index, None)) for part, index in place.open)
        opened, room = place.opened, 0
        while room <= 0:
            buffer: dict[Key, Item] = {}
            room = BUFFER_BYTES
            while room > 0 and (readers or opened < len(parts)):
                if stop and stop.is_set():
                    raise CancelledError
                if len(readers) < OPEN_PARTS and opened < len(parts):
                    readers.append((parts[opened], 0, islice(self.parts[parts[opened]].read(), None)))
                    opened += 1
                    continue
                part, index, reader = readers.popleft()
                item = next(reader, None)
                if item is not None:
                    buffer[part, index] = item
                    room -= item.size + _ITEM_OVERHEAD
                    readers.append((part, index + 1, reader))
            size = place.size + sum(item.size for item in buffer.values())
            yield place, buffer, room > 0
            place = _Cursor(place.buffer + 1, opened, tuple(reader[:2] for reader in readers), size)

    def _shuffle(self, buffer: dict[Key, Item], *key: int) -> list[Item]:
        held_out = self._held_out
        items = [item for place, item in buffer.items() if place not in held_out]
        return [items[place] for place in permutation(len(items), *key).tolist()]

    @cached_property
    def _head(self) -> tuple[dict[Key, Item], bool]:
        """The first buffer in a fixed order of the parts, and whether it holds all the data."""
        return next(self._buffers(permutation(len(self.parts)).tolist(), _Cursor()))[1:]

    @cached_property
    def _whole_size(self) -> int:
        head, is_all = self._head
        size = sum(item.size for item in head.values())
        if is_all or not self._sized:
            return size
        packed = sorted((part for part in self.parts if part.expansion), key=lambda part: -part.size)
        ratios = [part.expansion() for part in packed[:2] if part.expansion]
        ratio = sum(ratios) / max(len(ratios), 1)
        return round(
            sum(part.size * (ratio if part.expansion else 1) + part.rows * size / len(head) for part in self.parts)
        )

    @cached_property
    def _held_out(self) -> dict[Key, Item]:
        if not self._held_out_share:
            return {}
        pieces = [(key, item) for key, item in self._head[0].items() if not isinstance(item, Skipped) and item.size]
        room, taken = min(self._whole_size * self._held_out_share, HELD_OUT_MAX_BYTES), []
        for place in permutation(len(pieces), -1).tolist():
            if room > 0 and pieces[place][1].size <= self._whole_size / 10:
                taken.append(pieces[place])
                room -= pieces[place][1].size
        return dict(sorted(taken) or sorted(pieces, key=lambda pair: pair[1].size)[:1])
