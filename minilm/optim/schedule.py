import math
from dataclasses import dataclass

_WSD_DECAY_SHARE = 0.65


@dataclass(frozen=True)
class Schedule:
    """The learning rate as a function of the step alone, so that it has no state to save."""

    kind: str  # wsd, linear or cosine
    peak: float
    final: float
    warmup: float  # steps or, below 1, a fraction of them
    steps: int

    def __call__(self, step: int) -> float:
        """`step` counts from 1. Beyond `steps`, which may be an estimate, the rate stays final."""
        warmup = round(self.warmup * self.steps if self.warmup < 1 else self.warmup)
        if step <= warmup:
            return self.peak * step / warmup
        start = max(warmup, 1, self.steps * (1 - _WSD_DECAY_SHARE) if self.kind == "wsd" else 0)
        if step <= start:
            return self.peak
        left = max(0.0, self.steps - step) / max(self.steps - start, 1e-9)
        if self.kind == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        return self.final + (self.peak - self.final) * left
