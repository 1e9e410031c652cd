"""A researcher's own figures, on their way into a step's line."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from minilm.errors import InputError
from minilm.run import StepStats
from minilm.runtime import Runtime
from minilm.trainer.journal import Journal


class OwnMetrics:
    def __init__(self, runtime: Runtime, journal: Journal) -> None:
        self._runtime, self._journal = runtime, journal
        self.pending: list[tuple[str, Any]] = []  # from within a step; reading a tensor then would wait for the device
        self._is_open = False
        self._shown: StepStats | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        self._is_open = True
        try:
            yield
        finally:
            self._is_open, self._shown = False, None

    @contextmanager
    def showing(self, stats: StepStats) -> Iterator[None]:
        """While the caller of `steps` has its turn."""
        self._shown = stats
        yield
        self._shown = None
        self._journal.seal()

    def add(self, metrics: Mapping[str, Any], is_training: bool) -> None:
        values = [(name, _number(name, value)) for name, value in metrics.items()]
        if self._shown is not None:
            self._shown.own |= {name: float(value) for name, value in values}
            self._journal.amend(self._shown)
        elif not self._is_open:
            raise InputError("there is no step to log to; call trainer.log within the loop over trainer.steps()")
        elif is_training:
            self.pending += values

    def take_means(self) -> dict[str, float]:
        """Collective. Over all calls on all ranks."""
        pending, self.pending = self.pending, []
        values = defaultdict(list)
        for calls in self._runtime.on_all(lambda: [(name, float(value)) for name, value in pending]):
            for name, value in calls:
                values[name].append(value)
        return {name: sum(each) / len(each) for name, each in values.items()}


def _number(name: object, value: Any) -> Any:
    if not isinstance(name, str) or name in StepStats.__dataclass_fields__:
        raise InputError(f"a metric cannot be named {name!r}: it takes a text that minilm does not use itself")
    if isinstance(value, Tensor) and value.numel() == 1:
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach()
    if not isinstance(value, Real):
        raise InputError(f"the metric {name} must be one number, not this {type(value).__name__}")
    return value
