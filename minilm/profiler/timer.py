"""Cutting each step into phases, with marks that are read once the device has passed them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from torch.profiler import record_function

from minilm.runtime.gauges import Mark

PHASES = ("data", "forward", "backward", "optimizer")


class Timer:
    """A phase lasts until the next is entered, so nothing falls between them. Without `mark` it does nothing."""

    def __init__(self, mark: Callable[[], Mark] | None = None) -> None:
        self._mark = mark
        self._step: list[tuple[Mark, str, bool]] = []  # from each mark on: the phase, and whether it is waiting
        self._ended: deque[list[tuple[Mark, str, bool]]] = deque()
        self.labelling = False  # whether phases also show in a trace, which costs more than their marks
        self._label = ExitStack()

    def enter(self, phase: str) -> None:
        """`data` begins a step. Work outside a step, such as an evaluation, is not timed."""
        if self._mark and (self._step or phase == "data"):
            self._step.append((self._mark(), phase, False))
            if self.labelling:
                self._label.close()
                self._label.enter_context(record_function(phase))

    @contextmanager
    def backward_within_forward(self) -> Iterator[None]:
        self.enter("backward")
        yield
        self.enter("forward")

    def waiting(self, is_waiting: bool) -> None:
        """Whether the phase is now waiting for other ranks."""
        if self._mark and self._step and self._step[-1][2] != is_waiting:
            self._step.append((self._mark(), self._step[-1][1], is_waiting))

    def end_step(self) -> None:
        if self._mark:
            self._ended.append([*self._step, (self._mark(), "", False)])
            self.abandon_step()

    def abandon_step(self) -> None:
        self._label.close()
        self._step = []

    def read(self, wait: bool) -> Iterator[dict[str, float]]:
        """For each step that the device has finished: ms in each phase, and of all those in `waiting`."""
        while self._ended and (wait or self._ended[0][-1][0].query()):
            marks = self._ended.popleft()
            if wait:
                marks[-1][0].synchronize()
            ms = dict.fromkeys([*PHASES, "waiting"], 0.0)
            for (start, phase, is_waiting), (end, _, _) in pairwise(marks):
                ms[phase] += (elapsed := start.elapsed_time(end))
                ms["waiting"] += elapsed * is_waiting
            yield ms
