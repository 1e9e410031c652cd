"""What a simulation saw, and the peaks that follow from it."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

from minilm.hardware import Hardware
from minilm.simulate.allocator import Block, CachingAllocator, ExpandableAllocator
from minilm.simulate.report import KINDS, Moment, RankMemory

_MOMENTS = 64  # in the picture of a step


@dataclass(eq=False, slots=True)
class Piece:
    """One allocation. Its kind may be learnt later than its birth."""

    size: int
    stream: int = 0
    kind: str = "temporaries"


@dataclass
class Ledger:
    # A piece's first entry allocates it and its second frees it. A text begins a phase, and `data` a step.
    entries: list[Piece | str] = field(default_factory=list)

    def read(self, rank: int, hardware: Hardware, capacity: float | None, expandable: bool) -> RankMemory:
        """`expandable` is the setting that the real job would have."""
        ours, other = None, None
        if hardware.has_caching_allocator:
            kinds = (ExpandableAllocator, CachingAllocator) if expandable else (CachingAllocator, ExpandableAllocator)
            ours, other = (kind(inf if capacity is None else capacity, hardware.request_padding) for kind in kinds)
        peak, timeline = self._replay(ours)
        total = sum(peak.sizes)
        if other:
            self._replay(other)
        expanding = ours if expandable else other
        return RankMemory(
            rank=rank,
            peak_allocated_bytes=total,
            peak_reserved_bytes=ours.peak_reserved if ours else total,
            peak_reserved_expandable_bytes=expanding.peak_reserved if expanding else total,
            breakdown=dict(zip(KINDS, peak.sizes, strict=True)),
            phase=peak.phase,
            cache_flushes=ours.retries if ours else 0,
            timeline=timeline,
        )

    def _replay(self, allocator: CachingAllocator | None) -> tuple[Moment, list[Moment]]:
        """The peak of all steps, and the highest point in each stretch of the last."""
        live: dict[Piece, Block | Piece] = {}
        sizes: Counter[str] = Counter()
        start = max(index for index, entry in enumerate(self.entries) if entry == "data")
        phase, total = "data", 0
        highest: dict[int, tuple[int, Moment]] = {}  # by stretch; the earlier steps are stretch -1
        for index, entry in enumerate(self.entries):
            if isinstance(entry, str):
                phase, change = entry, 0
            elif (block := live.pop(entry, None)) is None:
                live[entry] = block = allocator.allocate(entry.size, entry.stream) if allocator else entry
                sizes[entry.kind] += (change := block.size)
            else:
                sizes[entry.kind] += (change := -block.size)
                if allocator and isinstance(block, Block):
                    allocator.free(block)
            total += change
            stretch = max(-1, (index - start) * _MOMENTS // (len(self.entries) - start))
            if stretch not in highest or total > highest[stretch][0]:
                highest[stretch] = total, Moment(phase, tuple(sizes[kind] for kind in KINDS))
        _, peak = max(reversed(highest.values()), key=lambda each: each[0])
        return peak, [moment for stretch, (_, moment) in highest.items() if stretch >= 0]
