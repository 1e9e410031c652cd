"""Deciding whether to apply a step's update, from its loss and gradient norm, which are the same on every rank."""

import math
import statistics
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

_PATIENCE = 10  # unusable steps in a row that end the run
_RECENT_STEPS = 100  # the run also ends if half of this many recent steps are unusable

_NORMS_KEPT, _NORMS_NEEDED = 32, 4
_SPIKE_OVER_MEDIAN, _SPIKE_OVER_LARGEST = 10, 4
_SPIKES_IN_A_ROW = 3  # one more is taken as a lasting shift, and passes

_INITIAL_LOSS_SCALE = 2.0**16
_MAX_LOSS_SCALE, _SCALE_GROWTH_STEPS = 2.0**24, 1000


class Verdict(Enum):
    PASSED = "passed"
    OVERFLOW = "float16 overflow"  # routine: the loss scale was too high
    SPIKE = "gradient-norm spike"
    BAD_LOSS = "non-finite loss"
    BAD_GRADIENT = "non-finite gradient"
    NO_GRADIENT = "zero gradient"


def _is_usable(loss: float, grad_norm: float) -> bool:
    """Tell whether a step gave a usable gradient. Huge weights can overflow in a norm: a finite loss, no gradient."""
    return math.isfinite(loss) and math.isfinite(grad_norm) and (grad_norm > 0 or loss == 0)


@dataclass
class Guard:
    """Judges each step, and adjusts float16's loss scale. The fields are its whole state, and are saved as JSON."""

    loss_scale: float | None = None  # None unless computing in float16
    steps_at_scale: int = 0
    norms: list[float] = field(default_factory=list)  # of the last steps that passed
    spikes: int = 0  # in a row
    failures: list[int] = field(default_factory=list)  # the recent unusable steps
    failures_in_a_row: int = 0
    first_loss: float = 0

    @classmethod
    def for_dtype(cls, dtype: str, **stored: Any) -> "Guard":
        """Create a guard for `dtype` from any `stored` state, which may have been saved under another dtype."""
        guard = cls(**stored)
        guard.loss_scale = (guard.loss_scale or _INITIAL_LOSS_SCALE) if dtype == "float16" else None
        return guard

    @property
    def gave_up(self) -> bool:
        return self.failures_in_a_row >= _PATIENCE or len(self.failures) >= _RECENT_STEPS // 2

    def judge(self, step: int, loss: float, grad_norm: float) -> Verdict:
        self.failures = [failure for failure in self.failures if failure > step - _RECENT_STEPS]
        if _is_usable(loss, grad_norm):
            self.first_loss = self.first_loss or loss
            self.failures_in_a_row = 0
            self._grow_scale()
            return self._judge_size(grad_norm) if grad_norm else Verdict.PASSED  # beside 0, any norm is a spike
        if math.isfinite(loss) and grad_norm != 0 and self.loss_scale is not None and self.loss_scale > 1:
            self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
            return Verdict.OVERFLOW
        self.failures.append(step)
        self.failures_in_a_row += 1
        if not math.isfinite(loss):
            return Verdict.BAD_LOSS
        return Verdict.NO_GRADIENT if grad_norm == 0 else Verdict.BAD_GRADIENT

    def proves_weights(self, loss: float) -> bool:
        """Tell whether a passed step's loss shows weights worth going back to: it is at most twice the run's first."""
        return loss <= 2 * self.first_loss

    def _judge_size(self, grad_norm: float) -> Verdict:
        if len(self.norms) >= _NORMS_NEEDED and grad_norm > max(
            _SPIKE_OVER_MEDIAN * statistics.median(self.norms), _SPIKE_OVER_LARGEST * max(self.norms)
        ):
            if self.spikes < _SPIKES_IN_A_ROW:
                self.spikes += 1
                return Verdict.SPIKE
            self.norms = []
        self.spikes, self.norms = 0, [*self.norms, grad_norm][-_NORMS_KEPT:]
        return Verdict.PASSED

    def _grow_scale(self) -> None:
        if self.loss_scale is not None:
            self.steps_at_scale += 1
            if self.steps_at_scale == _SCALE_GROWTH_STEPS:
                self.loss_scale, self.steps_at_scale = min(2 * self.loss_scale, _MAX_LOSS_SCALE), 0
