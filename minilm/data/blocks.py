"""Files that can seek, laid end to end and cut into blocks of bytes, which can be shuffled knowing only the sizes."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, count

import numpy as np

from minilm.data import order
from minilm.data.files import ranges
from minilm.data.items import Item, RangeReader, Skipped, Window
from minilm.data.order import permutation
from minilm.storage import reading


class BlockCorpus:
    """Any window follows from its number, so ranks can share the work and a resume starts at once."""

    resumes_at_once = True

    def __init__(self, readers: Sequence[RangeReader], piece_size: int) -> None:
        self.readers = readers
        self.offsets = [0, *accumulate(reader.size for reader in readers)]
        size = self.offsets[-1]
        self.block_size = max(256, min(size // 1024, order.BLOCK_BYTES), size // order.MAX_BLOCKS)
        self.blocks = np.arange(-(-size // self.block_size))
        self._window_bytes = max(order.WINDOW_BYTES, 64 * max(self.block_size, piece_size))

    @property
    def size(self) -> int:
        """Bytes in this corpus's blocks."""
        return min(len(self.blocks) * self.block_size, self.offsets[-1])

    @property
    def windows_per_epoch(self) -> int:
        return max(1, round(self.size / self._window_bytes))

    def items(self) -> Iterator[Item]:
        """In file order."""
        return self._read(self.blocks)

    def windows(self, first: int, stride: int, seed: int, epochs: int | None) -> Iterator[Window]:
        """Blocks from all over the corpus, their documents shuffled. Numbers run on through the epochs."""
        per_epoch = self.windows_per_epoch
        for number in range(first, epochs * per_epoch, stride) if epochs else count(first, stride):
            epoch, index = divmod(number, per_epoch)
            chosen = _epoch_order(len(self.blocks), seed, epoch)[index::per_epoch]
            items = list(self._read(np.sort(self.blocks[chosen])))
            shuffled = [items[place] for place in permutation(len(items), seed, epoch, index)]
            yield Window(shuffled, None if epoch else (index + 1) / per_epoch)

    def shuffled(self) -> Iterator[Item]:
        """To take a sample from: items from all over the corpus, the same whatever the run's seed."""
        return self._read(self.blocks[permutation(len(self.blocks))])

    def hold_out(self) -> tuple["BlockCorpus", "BlockCorpus"]:
        """Training and validation parts. The latter has a document if the whole has, whatever the run's seed."""
        wanted = min(self.size * order.HELD_OUT_SHARE, order.HELD_OUT_MAX_BYTES)
        taken, too_large, found = [], [], 0
        for block in self.blocks[permutation(len(self.blocks))]:
            size = sum(item.size for item in self._read([block]) if not isinstance(item, Skipped))
            if size > self.size / 10:
                too_large.append((size, block))
            elif size:
                taken.append(block)
                if (found := found + size) >= wanted:
                    break
        training, validation = copy.copy(self), copy.copy(self)
        validation.blocks = np.sort(taken or [block for _, block in sorted(too_large)[:1]]).astype(np.int64)
        training.blocks = np.setdiff1d(self.blocks, validation.blocks, assume_unique=True)
        return training, validation

    def _read(self, blocks: Iterable[int]) -> Iterator[Item]:
        for block in blocks:
            for index, start, stop in ranges(self.offsets, int(block) * self.block_size, self.block_size):
                with reading(self.readers[index].path):
                    yield from self.readers[index].read(start, stop)


@lru_cache(maxsize=16)  # a mix has one in use for each source
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(count, seed, epoch).astype(np.int32)
