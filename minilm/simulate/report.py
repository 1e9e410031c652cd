"""A dry run's report, as data and as text."""

from dataclasses import asdict, dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from minilm.config.hardware import show_bytes
from minilm.simulate.budget import Budget

# The kinds of memory, each with the character that draws it, from the bottom of the chart up.
KINDS = {
    "parameters": "#",
    "optimizer": "%",
    "gradients": "=",
    "communication": "o",
    "activations": ":",
    "temporaries": ".",
}
_HEIGHT = 12


class Moment(NamedTuple):
    phase: str
    sizes: tuple[int, ...]  # allocated bytes, by kind


@dataclass(frozen=True, kw_only=True)
class RankMemory:
    rank: int
    stage: int = 0  # its place in the pipeline
    layers: tuple[int, ...] = (0, 0)  # the first and the last of each stage that it holds
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_reserved_expandable_bytes: int  # with expandable_segments:True
    breakdown: dict[str, int]  # of the peak allocated
    phase: str  # in which the peak falls
    cache_flushes: int  # each stalls the device
    timeline: list[Moment]  # over one step


@dataclass(frozen=True, kw_only=True)
class Report:
    parameters: int
    vocab_size: int
    world_size: int
    target: str
    usable_bytes: int | None  # of a device, once the driver's part is taken off
    ranks: list[RankMemory]  # each stands also for the ranks up to the next
    batch_size: int
    global_batch_size: int
    setup: str
    notes: list[str]
    budget: Budget
    routing_margin: float | None = None  # under ep, the multiple of an even share of tokens that `ranks` allow for

    @property
    def _needed_bytes(self) -> int:
        return max(rank.peak_reserved_bytes for rank in self.ranks)

    @property
    def headroom_bytes(self) -> int | None:
        """The memory that the fullest rank has to spare, which is negative if the run does not fit."""
        return None if self.usable_bytes is None else self.usable_bytes - self._needed_bytes

    @property
    def fits(self) -> bool | None:
        return None if self.headroom_bytes is None else self.headroom_bytes >= 0

    @property
    def verdict(self) -> str:
        margin = ""
        if self.routing_margin:
            margin = f", allowing for uneven routing that sends a rank {self.routing_margin:.3g} times an even share"
        if self.usable_bytes is None or self.headroom_bytes is None:
            return f"needs {show_bytes(self._needed_bytes)} of a device{margin}; give --target to learn whether it fits"
        usable = f"the {show_bytes(self.usable_bytes)} usable on {self.target}{margin}"
        if self.fits:
            flushes = any(rank.cache_flushes for rank in self.ranks)
            flushing = ", but only by flushing the allocator's cache" if flushes else ""
            return f"fits{flushing}: {show_bytes(self.headroom_bytes)} to spare of {usable}"
        verdict = f"does not fit: {show_bytes(-self.headroom_bytes)} more than {usable}"
        if all(rank.peak_reserved_expandable_bytes <= self.usable_bytes for rank in self.ranks):
            return f"{verdict}; it would with PYTORCH_ALLOC_CONF=expandable_segments:True"
        return f"{verdict}; `minilm plan` with the same flags looks for settings that do"

    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = asdict(self) | {"fits": self.fits, "headroom_bytes": self.headroom_bytes}
        content |= content.pop("budget")
        for rank in content["ranks"]:
            rank["timeline"] = [{"phase": phase, "allocated_bytes": sum(sizes)} for phase, sizes in rank["timeline"]]
        return content

    def __str__(self) -> str:
        ends = [rank.rank for rank in self.ranks[1:]] + [self.world_size]
        model = f"{self.parameters:,} parameters, with a vocabulary of {self.vocab_size:,}"
        blocks = [
            "\n".join([self.verdict, *self.budget.lines()]),
            "\n".join(self.notes),
            f"dry run of {model}, on {self.world_size} x {self.target}\n{self.setup}",
        ]
        blocks += [
            _describe(rank, end - 1, self.ranks[-1].stage > 0) for rank, end in zip(self.ranks, ends, strict=True)
        ]
        blocks.append(_picture(max(self.ranks, key=lambda rank: rank.peak_allocated_bytes)))
        return "\n\n".join(filter(None, blocks))


def _describe(rank: RankMemory, last: int, has_stages: bool) -> str:
    def row(label: str, size: int, comment: str = "") -> str:
        return f"  {label:26}{show_bytes(size):>14}  {comment}".rstrip()

    layers = " and ".join(f"{a} to {b}" for a, b in zip(rank.layers[::2], rank.layers[1::2], strict=True))
    stage = f"stage {rank.stage}, layers {layers}: " if has_stages else ""
    lines = [stage + (f"rank {rank.rank}" if last == rank.rank else f"ranks {rank.rank} to {last}")]
    lines.append(row("peak allocated", rank.peak_allocated_bytes, f"in the {rank.phase} phase"))
    lines += [row(f"  {KINDS[kind]} {kind}", size) for kind, size in rank.breakdown.items()]
    lines.append(row("peak reserved", rank.peak_reserved_bytes))
    lines.append(row("  with expandable_segments", rank.peak_reserved_expandable_bytes))
    return "\n".join(lines)


def _picture(rank: RankMemory) -> str:
    top, marks = max(sum(moment.sizes) for moment in rank.timeline), list(KINDS.values())
    lines = [f"allocated over one step on rank {rank.rank}, in the order of allocation"]
    for row in range(_HEIGHT, 0, -1):
        level, cells = (row - 0.5) * top / _HEIGHT, ""
        for moment in rank.timeline:
            reached = (mark for mark, size in zip(marks, accumulate(moment.sizes), strict=True) if size >= level)
            cells += next(reached, " ")
        label = show_bytes(row * top / _HEIGHT) if row % (_HEIGHT // 2) == 0 else ""
        lines.append(f"{label:>14} |{cells}".rstrip())
    spans = [(phase, len(list(moments))) for phase, moments in groupby(moment.phase for moment in rank.timeline)]
    axis = "".join(f"|{phase}"[:width].ljust(width) for phase, width in spans[:-1])
    return "\n".join([*lines, f"{'':16}{axis}|{spans[-1][0]}"])
