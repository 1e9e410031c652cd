"""Data that is read forward: several parts side by side, into a buffer that is shuffled and cut into windows."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from functools import cached_property
from itertools import count, islice
from threading import Event
from typing import Any, NamedTuple

from minilm.data import order
from minilm.data.items import Item, Part, Piece, Window
from minilm.data.order import permutation
from minilm.errors import InputError

Key = tuple[int, int]  # a part, and an item within it
_ITEM_OVERHEAD = 64  # bounds the number of tiny items in a buffer


class _Mark(NamedTuple):
    """The place before a buffer. Returning to it reads only the open parts again, and tokenises nothing."""

    buffer: int = 0
    opened: int = 0  # parts of the epoch's order
    open: tuple[Key, ...] = ()  # the next item of each
    size: int = 0  # read before it


class StreamedCorpus:
    """Opening one reads nothing, since only one rank is to read it."""

    def __init__(self, parts: list[Part], sized: bool = True, holds_out: bool = False) -> None:
        self.parts, self._sized, self._holds_out = parts, sized, holds_out
        self.resumes_at_once = all(part.short for part in parts)

    @property
    def size(self) -> int | None:
        """Bytes in its items: exact where one buffer holds them all, else estimated. None if unknown."""
        return self._whole_size - sum(item.size for item in self._held_out.values()) if self._sized else None

    def items(self) -> Iterator[Item]:
        """In file order."""
        for number, part in enumerate(self.parts):
            yield from (item for index, item in enumerate(part.read()) if (number, index) not in self._held_out)

    def windows(self, cursor: Any, seed: int, epochs: int | None, stop: Event | None = None) -> Iterator[Window]:
        """Setting `stop` cancels the reading of a buffer."""
        first_epoch, first_window, *place = cursor or (0, 0)
        start, size = _Mark(*place), self.size
        for epoch in range(first_epoch, epochs) if epochs else count(first_epoch):
            vars(self).pop("_head", None)  # all that follows from it is known by now
            for mark, buffer, is_last in self._buffers(permutation(len(self.parts), seed, epoch).tolist(), start, stop):
                items = self._shuffle(buffer, seed, epoch, mark.buffer)
                if is_last and not items and not mark.size:
                    raise InputError("the data gave no rows when it was read again; it must give the same each time")
                length = sum(item.size for item in items)
                windows = max(1, round(length / order.WINDOW_BYTES))
                for window in range(first_window, windows):
                    read = mark.size + length * (window + 1) / windows
                    share = 1 if not size or (is_last and window == windows - 1) else min(1, read / size)
                    yield Window(items[window::windows], None if epoch else share, [epoch, window, *mark])
                first_window = 0
                del buffer, items  # before the next are read
            start = _Mark()

    def shuffled(self) -> Iterator[Item]:
        """To take a sample from: one buffer's items, the same whatever the run's seed."""
        return iter(self._shuffle(self._head[0]))

    def hold_out(self) -> tuple["StreamedCorpus", "StreamedCorpus"]:
        """Training and validation parts. The latter has a document if the first buffer has."""
        training = StreamedCorpus(self.parts, self._sized, holds_out=True)
        return training, StreamedCorpus([Part(lambda: iter(training._held_out.values()))])

    def _buffers(
        self, parts: list[int], mark: _Mark, stop: Event | None = None
    ) -> Iterator[tuple[_Mark, dict[Key, Item], bool]]:
        readers = deque((part, index, islice(self.parts[part].read(), index, None)) for part, index in mark.open)
        opened, room = mark.opened, 0
        while room <= 0:
            buffer: dict[Key, Item] = {}
            room = order.BUFFER_BYTES
            while room > 0 and (readers or opened < len(parts)):
                if stop and stop.is_set():
                    raise CancelledError
                if len(readers) < order.OPEN_PARTS and opened < len(parts):
                    readers.append((parts[opened], 0, islice(self.parts[parts[opened]].read(), None)))
                    opened += 1
                    continue
                part, index, reader = readers.popleft()
                if (item := next(reader, None)) is not None:
                    buffer[part, index] = item
                    room -= item.size + _ITEM_OVERHEAD
                    readers.append((part, index + 1, reader))
            size = mark.size + sum(item.size for item in buffer.values())
            yield mark, buffer, room > 0
            mark = _Mark(mark.buffer + 1, opened, tuple(reader[:2] for reader in readers), size)

    def _shuffle(self, buffer: dict[Key, Item], *key: int) -> list[Item]:
        held_out = self._held_out
        items = [item for place, item in buffer.items() if place not in held_out]
        return [items[place] for place in permutation(len(items), *key).tolist()]

    @cached_property
    def _head(self) -> tuple[dict[Key, Item], bool]:
        """The first buffer of a fixed order, and whether it is all there is."""
        return next(self._buffers(permutation(len(self.parts)).tolist(), _Mark()))[1:]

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
        if not self._holds_out:
            return {}
        pieces = [(key, item) for key, item in self._head[0].items() if isinstance(item, Piece) and item.size]
        room, taken = min(self._whole_size * order.HELD_OUT_SHARE, order.HELD_OUT_MAX_BYTES), []
        for place in permutation(len(pieces), -1).tolist():
            if room > 0 and pieces[place][1].size <= self._whole_size / 10:
                taken.append(pieces[place])
                room -= pieces[place][1].size
        return dict(sorted(taken) or sorted(pieces, key=lambda pair: pair[1].size)[:1])
