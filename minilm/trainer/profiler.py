"""The mean time of each phase over several steps, as a table."""

from collections import Counter
from dataclasses import dataclass

import torch

from minilm.config.spec import Spec
from minilm.run.metrics import StepStats
from minilm.runtime import gauges
from minilm.runtime.gauges import PHASES
from minilm.runtime.group import Runtime

_SUSPECT_MFU = 0.9


@dataclass
class Summary:
    steps: tuple[int, int]  # the first and the last
    ranks: list[dict[str, float]]  # mean ms in each phase, and `waiting`
    memory: list[dict[str, int]]
    tokens: int  # in a step, over all ranks
    flops: float  # in a step, over all ranks
    peak: float  # one device's peak FLOP/s
    peak_source: str

    @property
    def step_ms(self) -> float:
        return sum(self.ranks[0][phase] for phase in PHASES)

    @property
    def tokens_per_s(self) -> float:
        return 1000 * self.tokens / self.step_ms

    @property
    def mfu(self) -> float:
        return 1000 * self.flops / self.step_ms / (self.peak * len(self.ranks))

    @property
    def slowest(self) -> int:
        """The rank that the others wait for. All ranks take equally long, so it is the one that waits least."""
        return min(range(len(self.ranks)), key=lambda rank: self.ranks[rank]["waiting"])

    def __str__(self) -> str:
        shown = [0, self.slowest][: len(self.ranks)]
        heads = ["rank 0", f"slowest: rank {self.slowest}"] if self.ranks[1:] else ["per step"]
        lines = [f"{f'steps {self.steps[0]} to {self.steps[1]}':20}" + "".join(f"{head:>22}" for head in heads)]
        for name in [*PHASES, "waiting"] if self.ranks[1:] else PHASES:
            times = [self.ranks[rank][name] for rank in shown]
            label = "of which waiting" if name == "waiting" else name
            lines.append(f"  {label:18}" + "".join(f"{time:12,.1f} ms{time / self.step_ms:7.1%}" for time in times))
        largest = {name: max(rank[name] for rank in self.memory) for name in self.memory[0] if name.startswith("peak")}
        memory = ", ".join(f"{size / 2**20:,.0f} MiB {name.split('_')[1]}" for name, size in largest.items())
        data = max(1e-6, *(rank["data"] for rank in self.ranks))
        peak = f"{self.peak / 1e12:.3g} TFLOP/s a device, {self.peak_source}"
        rows = {
            "compute to data": f"{(self.step_ms - data) / data:,.1f} to 1",
            "throughput": f"{self.tokens_per_s:,.0f} tokens/s",
            "MFU": f"{self.mfu:.1%} of {peak}" if self.mfu <= 1 else f"not known: the steps beat a peak of {peak}",
            "peak memory": memory or "not known on this system",
        }
        return "\n".join(lines + [f"  {name:18}{text}" for name, text in rows.items()])


class Profile:
    """Adds up the steps' phase times until a summary is taken."""

    def __init__(self, spec: Spec, runtime: Runtime) -> None:
        self._spec, self._runtime = spec, runtime
        self._peak = gauges.peak_flops(runtime.device, getattr(torch, spec.dtype))
        self.flops_per_token = spec.model.flops_per_token
        self._steps: list[int] = []
        self._ms: Counter[str] = Counter()
        self._tokens = 0

    def fill_in(self, stats: StepStats, ms: dict[str, float], is_warm: bool) -> None:
        """Add the phase times to a step's stats. A step that warms up or compiles is left out of the summary."""
        vars(stats).update({f"{phase}_time_ms": ms[phase] for phase in PHASES})
        tokens = stats.tokens_per_s * stats.step_time_ms / 1000
        stats.step_time_ms = sum(ms[phase] for phase in PHASES)  # the host's clock stops when an update is only queued
        stats.tokens_per_s = 1000 * tokens / stats.step_time_ms
        if is_warm:
            self._steps.append(stats.step)
            self._ms.update(ms)
            self._tokens += round(tokens)

    def take(self) -> Summary | None:
        """Summarise the steps since the last call, or return None if a rank timed none. Every rank must call this."""
        steps, means = self._steps, {name: ms / len(self._steps) for name, ms in self._ms.items()}
        tokens = self._tokens // max(len(steps), 1)
        self._steps, self._ms, self._tokens = [], Counter(), 0
        ranks = self._runtime.on_all(lambda: (means, gauges.memory(self._runtime.device)))
        if not all(ms for ms, _ in ranks):
            return None
        times, uses = zip(*ranks, strict=True)
        flops = tokens * self.flops_per_token
        summary = Summary((steps[0], steps[-1]), list(times), list(uses), tokens, flops, *self._peak)
        if self._runtime.hardware.is_host and summary.mfu > _SUSPECT_MFU:
            # Other programs may have slowed the matmul that measured the peak. They never speed one up.
            self._peak = max(self._peak, gauges.peak_flops(self._runtime.device, getattr(torch, self._spec.dtype)))
            summary.peak, summary.peak_source = self._peak
        return summary
