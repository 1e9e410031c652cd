"""A researcher's own figures, on their way into a step's line."""

from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from minilm.errors import InputError
from minilm.run import StepStats
from minilm.runtime import Runtime


def checked(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors stay on their device, since reading one would wait for it."""
    for name, value in metrics.items():
        if not isinstance(name, str) or name in StepStats.__dataclass_fields__:
            raise InputError(f"a metric cannot be named {name!r}: it takes a text that minilm does not use itself")
        if not isinstance(value, Real) and not (isinstance(value, Tensor) and value.numel() == 1):
            raise InputError(f"the metric {name} must be one number, not this {type(value).__name__}")
    whole = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in metrics.items()}
    return {name: value.detach() if isinstance(value, Tensor) else value for name, value in whole.items()}


def mean_over_ranks(logged: list[dict[str, Any]], runtime: Runtime) -> dict[str, float]:
    """Collective. Of all that was logged within a step."""
    values = defaultdict(list)
    for calls in runtime.on_all(lambda: [(name, float(value)) for call in logged for name, value in call.items()]):
        for name, value in calls:
            values[name].append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}
