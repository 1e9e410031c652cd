"""Tracking when each tensor's storage is allocated and freed, and finding the peaks of memory from that."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from math import inf

import torch
from torch import Tensor

from minilm.config.hardware import Hardware
from minilm.run.state import optimizer_tensors
from minilm.runtime.gauges import Timer
from minilm.runtime.shards import local_part
from minilm.simulate.allocator import CachingAllocator, ExpandableAllocator, MemoryBlock
from minilm.simulate.report import KINDS, Moment, RankMemory
from minilm.trainer.step import TrainState

_MOMENTS = 64  # in the picture of a step


@dataclass(eq=False, slots=True)
class Allocation:
    """One allocation, whose kind may be learnt only after it is made."""

    size: int
    stream: int = 0
    kind: str = "temporaries"


@dataclass
class Ledger:
    # An allocation's first entry allocates it and its second frees it. A string begins a phase, and "data" a step.
    entries: list[Allocation | str] = field(default_factory=list)

    def read(self, rank: int, hardware: Hardware, capacity: float | None, expandable: bool) -> RankMemory:
        """Replay the entries, and return the rank's memory. `expandable` is the real job's `expandable_segments`."""
        ours, other = None, None
        if hardware.has_caching_allocator:
            # Before 2.12 PyTorch prefers the lowest address, and NVIDIA's driver hands them out downwards.
            newest_first = hardware.kind == "cuda" and torch.__version__ < "2.12"
            room, padding = inf if capacity is None else capacity, hardware.request_padding
            both = CachingAllocator(room, padding, newest_first), ExpandableAllocator(room, padding)
            ours, other = reversed(both) if expandable else both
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
        """Return the peak of all steps, and the highest point in each interval of the last step."""
        live: dict[Allocation, MemoryBlock | Allocation] = {}
        sizes: Counter[str] = Counter()
        start = max(index for index, entry in enumerate(self.entries) if entry == "data")
        phase, total = "data", 0
        highest: dict[int, tuple[int, Moment]] = {}  # by interval; the earlier steps are interval -1
        for index, entry in enumerate(self.entries):
            if isinstance(entry, str):
                phase = entry
            elif entry not in live:
                live[entry] = allocator.allocate(entry.size, entry.stream) if allocator else entry
                sizes[entry.kind] += live[entry].size
                total += live[entry].size
            else:
                block = live.pop(entry)
                sizes[entry.kind] -= block.size
                total -= block.size
                if allocator and isinstance(block, MemoryBlock):
                    allocator.free(block)
            interval = max(-1, (index - start) * _MOMENTS // (len(self.entries) - start))
            if interval not in highest or total > highest[interval][0]:
                highest[interval] = total, Moment(phase, tuple(sizes[kind] for kind in KINDS))
        _, peak = max(reversed(highest.values()), key=lambda each: each[0])
        return peak, [moment for interval, (_, moment) in highest.items() if interval >= 0]


class MemoryTracker(Timer):
    """A recorder of allocations. It stands in for the step's timer, from which it learns the phases."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self.hardware, self.ledger, self.phase = hardware, Ledger(), "set-up"
        self._state: TrainState | None = None
        self._live: dict[int, Allocation] = {}  # by the identity of a storage
        self._watchers: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._born_in_phase: set[Allocation] = set()
        self._exchanged: set[Allocation] = set()  # activations too, if they outlast the forward pass
        self._sum: tuple[Allocation | None, int] = None, 0
        self._streams: dict[object, int] = {torch.cpu.current_stream(): 0}
        self._workspaces = {"forward", "backward"} if hardware.matmul_workspace else set()
        self._has_multiplied = False

    def begin(self, state: TrainState) -> None:
        """Forget what came and went during the set-up: on a real device, that is the host's or has been released."""
        self._state = state
        alive = set(self._live.values())
        self.ledger.entries = [entry for entry in self.ledger.entries if entry in alive]
        if self._has_multiplied:  # in DDP's trial pass
            self._take_workspace("forward")
            self._take_workspace("backward")
        self.mark([*state.model.parameters.values(), *state.model.module.buffers()], "parameters")
        self.mark(state.teacher.parameters() if state.teacher else (), "parameters")

    def enter(self, phase: str) -> None:
        if self.phase == "forward":
            for allocation in self._born_in_phase:
                if allocation.kind == "temporaries" or allocation in self._exchanged:
                    allocation.kind = "activations"
        elif self._state:
            self.mark(self._state.model.gradients(), "gradients")
        self.phase, self._born_in_phase, self._exchanged = phase, set(), set()
        self.ledger.entries.append(phase)

    def end_step(self) -> None:
        if self._state:
            self.mark(optimizer_tensors(self._state.optimizers), "optimizer")

    def see(self, storage: torch.UntypedStorage) -> None:
        """Record a storage that is new, or may have a new size."""
        key, size = id(storage), storage.nbytes()
        if key not in self._watchers:
            self._watchers[key] = weakref.ref(storage, partial(self._forget, key))
        old = self._live.get(key)
        if size == (old.size if old else 0):
            return
        if size:
            stream = self._streams.setdefault(torch.cpu.current_stream(), len(self._streams))
            self._live[key] = allocation = Allocation(size, stream, "communication" if stream else "temporaries")
            self._born_in_phase.add(allocation)
            self.ledger.entries.append(allocation)
        else:
            del self._live[key]
        if old:
            self._free(old)

    def see_sum(self, first: torch.UntypedStorage, total: torch.UntypedStorage) -> None:
        """Note a sum of gradients. On real tensors, autograd adds in place if nothing else holds the first."""
        self._sum = self._live.get(id(first)) if first.nbytes() == total.nbytes() else None, id(total)

    def see_scratch(self, sizes: Iterable[int], kind: str = "temporaries") -> None:
        """Record memory that a kernel or a collective allocates and frees by itself."""
        taken = [Allocation(size, kind=kind) for size in sizes]
        self.ledger.entries += [*taken, *reversed(taken)]

    def see_matmul(self) -> None:
        self._has_multiplied = True
        self._take_workspace(self.phase)

    def _take_workspace(self, phase: str) -> None:
        if phase in self._workspaces:  # each runs on a thread of its own
            self._workspaces.remove(phase)
            self.ledger.entries.append(Allocation(self.hardware.matmul_workspace))

    def regroup(self, buckets: Iterable[Tensor], sizes: Iterable[int]) -> None:
        """Count these buckets of gradients as freed, and permanent ones of `sizes` as allocated in their place."""
        for key in {id(bucket.untyped_storage()) for bucket in buckets}:
            self._free(self._live[key])
            self._live[key] = Allocation(self._live[key].size)  # which the ledger never sees
        self.ledger.entries += [Allocation(size, kind="gradients") for size in sizes]

    def mark(self, tensors: Iterable[Tensor], kind: str) -> None:
        with torch.no_grad():
            for tensor in tensors:
                self.mark_storage(local_part(tensor).untyped_storage(), kind)

    def mark_storage(self, storage: torch.UntypedStorage, kind: str) -> None:
        """Set a storage's kind. Only a temporary can become "communication", so a gradient that is sent stays one."""
        allocation = self._live.get(id(storage))
        if allocation is None:
            return
        if kind not in ("communication", "exchanged"):
            allocation.kind = kind
        elif allocation.kind == "temporaries":
            allocation.kind = "communication"
            if kind == "exchanged":
                self._exchanged.add(allocation)

    def _forget(self, key: int, _reference: object) -> None:
        del self._watchers[key]
        allocation, (first, total) = self._live.pop(key, None), self._sum
        if allocation and allocation is first and self._live.get(total) is self.ledger.entries[-1]:
            self._born_in_phase.discard(self._live[total])
            self._live[total] = allocation
            self.ledger.entries.pop()
        elif allocation:
            self._free(allocation)

    def _free(self, allocation: Allocation) -> None:
        self._born_in_phase.discard(allocation)
        self.ledger.entries.append(allocation)
