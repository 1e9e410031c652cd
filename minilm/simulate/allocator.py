"""A model of PyTorch's caching allocator for CUDA, which Ascend's follows. It needs no torch."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter

from minilm.config.hardware import MIB

_GRAIN = 512
_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
_MEDIUM, _MEDIUM_SEGMENT = 10 * MIB, 20 * MIB
_LARGE_GRAIN = 2 * MIB

Pool = tuple[int, bool]  # a stream, and whether the requests are small
_PREFERENCE = attrgetter("size", "address")  # the allocator takes the smallest block that fits, and then the lowest


@dataclass(eq=False, slots=True)
class MemoryBlock:
    size: int
    address: int
    pool: Pool
    used: bool = False
    before: "MemoryBlock | None" = field(default=None, repr=False)  # its neighbours in the segment
    after: "MemoryBlock | None" = field(default=None, repr=False)


def _round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


class CachingAllocator:
    """A simulated caching allocator. It goes on past `capacity`, so that `peak_reserved` shows the shortfall.

    Of two equal free blocks it takes the one in the older segment, or with `newest_first` the one in the newer.
    """

    def __init__(self, capacity: float = inf, padding: int = 0, newest_first: bool = False) -> None:
        self.capacity, self.padding, self.newest_first = capacity, padding, newest_first
        self.allocated = self.reserved = self.peak_reserved = 0
        self.retries = 0  # how often the cache had to be given back
        self._free: dict[Pool, list[MemoryBlock]] = defaultdict(list)
        self._span = 0  # of all segments so far

    def allocate(self, requested: int, stream: int = 0) -> MemoryBlock:
        size = _round_up(requested + self.padding, _GRAIN)
        pool = (stream, size <= _SMALL)
        block = self._best_fit(size, pool) or self._grow(size, pool)
        return self.take(block, size)

    def take(self, block: MemoryBlock, size: int) -> MemoryBlock:
        """Use the start of a free block, or all of it if the rest is not worth keeping."""
        self._unlist(block)
        if self._worth_splitting(block.size - size, block.pool):
            rest = MemoryBlock(block.size - size, block.address + size, block.pool, before=block, after=block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(self._free[block.pool], rest, key=_PREFERENCE)
        block.used = True
        self.allocated += block.size
        return block

    def free(self, block: MemoryBlock) -> None:
        self.allocated -= block.size
        block.used = False
        before, after = block.before, block.after
        if before and not before.used:
            self._unlist(before)
            block.address, block.size, block.before = before.address, before.size + block.size, before.before
        if after and not after.used:
            self._unlist(after)
            block.size, block.after = block.size + after.size, after.after
        if block.before:
            block.before.after = block
        if block.after:
            block.after.before = block
        insort(self._free[block.pool], block, key=_PREFERENCE)

    def add_segment(self, size: int, address: int, pool: Pool) -> MemoryBlock:
        self._reserve(size)
        block = MemoryBlock(size, address, pool)
        insort(self._free[pool], block, key=_PREFERENCE)
        return block

    def _best_fit(self, size: int, pool: Pool) -> MemoryBlock | None:
        blocks = self._free[pool]
        index = bisect_left(blocks, (size, -inf), key=_PREFERENCE)
        return blocks[index] if index < len(blocks) else None

    def _worth_splitting(self, rest: int, pool: Pool) -> bool:
        return rest >= _GRAIN if pool[1] else rest > _SMALL

    def _grow(self, size: int, pool: Pool) -> MemoryBlock:
        size = _SMALL_SEGMENT if pool[1] else _MEDIUM_SEGMENT if size < _MEDIUM else _round_up(size, _LARGE_GRAIN)
        if self.reserved + size > self.capacity:
            self.retries += 1
            for blocks in self._free.values():
                self.reserved -= sum(block.size for block in blocks if not block.before and not block.after)
                blocks[:] = [block for block in blocks if block.before or block.after]
        self._span += size
        return self.add_segment(size, -self._span if self.newest_first else self._span - size, pool)

    def _reserve(self, size: int) -> None:
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _unlist(self, block: MemoryBlock) -> None:
        blocks = self._free[block.pool]
        del blocks[bisect_left(blocks, _PREFERENCE(block), key=_PREFERENCE)]


class ExpandableAllocator(CachingAllocator):
    """The allocator under `expandable_segments:True`: each pool is one segment, which grows at its end by pages."""

    def __init__(self, capacity: float = inf, padding: int = 0) -> None:
        super().__init__(capacity, padding)
        self._last: dict[Pool, MemoryBlock] = {}  # an empty block at each segment's end, never free
        self._extent = 0

    def allocate(self, requested: int, stream: int = 0) -> MemoryBlock:
        block = super().allocate(requested, stream)
        if self._extent > self.capacity and self.allocated + self._slack_bound() > self.peak_reserved:
            # A full device unmaps free pages anywhere, so only those that hold something count.
            self.peak_reserved = max(self.peak_reserved, self._extent - self._in_free_pages())
        return block

    def _best_fit(self, size: int, pool: Pool) -> MemoryBlock | None:
        """Return the smallest free block that fits. The one at the segment's end can grow, so it is the last choice."""
        blocks, last = self._free[pool], self._last.get(pool)
        index = bisect_left(blocks, (size, -1), key=_PREFERENCE)
        fitting = blocks[index : index + 2]
        return min(fitting, key=lambda block: block.after is last, default=None)

    def _worth_splitting(self, rest: int, pool: Pool) -> bool:
        return rest >= _GRAIN

    def _grow(self, size: int, pool: Pool) -> MemoryBlock:
        last = self._last.setdefault(pool, MemoryBlock(0, 0, pool, used=True))
        spare = last.before.size if last.before and not last.before.used else 0
        added = MemoryBlock(_round_up(size - spare, _page(pool)), last.address, pool, True, last.before, last)
        last.address += added.size
        self._extent += added.size
        self.retries += self._extent > self.capacity
        self.allocated += added.size
        self.free(added)
        self._reserve(int(min(self._extent, self.capacity)) - self.reserved)
        return added

    def _slack_bound(self) -> int:
        return sum(2 * _page(pool) * len(blocks) for pool, blocks in self._free.items())

    def _in_free_pages(self) -> int:
        spans = ((block.address, block.size, _page(pool)) for pool, blocks in self._free.items() for block in blocks)
        return sum(max(0, (start + size) // page * page - _round_up(start, page)) for start, size, page in spans)


def _page(pool: Pool) -> int:
    return _SMALL_SEGMENT if pool[1] else _MEDIUM_SEGMENT
