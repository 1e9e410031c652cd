"""A run's metrics, as columns."""

import json
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minilm.config.settings import stored_settings
from minilm.errors import InputError
from minilm.run import RunFolder


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # NaN where the file has null


@dataclass
class History:
    path: Path
    settings: dict[str, Any]
    planned_steps: int
    series: dict[str, Series]
    usage: dict[str, Any]  # empty until the first evaluation

    @classmethod
    def read(cls, path: Path) -> "History":
        """The run may still be going on."""
        folder = RunFolder(path)
        record, settings = folder.record(), stored_settings(folder.config())
        series = _read_metrics(folder.metrics.path)
        if "loss" not in series:
            raise InputError(f"{folder.metrics.path} has no step yet, or has been removed")
        return cls(folder.path, settings, record.steps, series, _read_usage(folder.usage_file))

    def __getitem__(self, name: str) -> Series:
        return self.series.get(name, Series(np.empty(0), np.empty(0)))

    @property
    def last_step(self) -> int:
        return int(self["loss"].steps[-1])

    @property
    def skipped(self) -> np.ndarray:
        steps, flags = self["skipped"]
        return steps[flags > 0]


def _read_metrics(path: Path) -> dict[str, Series]:
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, value...
    number = last = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                try:
                    record = json.loads(line) if line.strip() else {}
                except ValueError:
                    if line.endswith(b"\n"):
                        raise
                    break  # it is being written, or was when the job was killed
                if record and not (last < (last := record.pop("step")) < 1e9 and "loss" in record):
                    raise ValueError
                for name, value in record.items():
                    columns[name].extend((last, math.nan if value is None else value))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise InputError(
            f"{path}, line {number}: not the metrics of a next step; restore the file, or remove the line"
        ) from None
    return {name: Series(*np.asarray(column).reshape(-1, 2).T) for name, column in columns.items()}


def _read_usage(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        usage = json.loads(path.read_bytes())
        memory = [{name: int(size) for name, size in rank.items()} for rank in usage["memory"]]
        load = np.array(usage["expert_load"] or [[]], dtype=float, ndmin=2)
        return {"step": int(usage["step"]), "memory": memory, "expert_load": load}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"{path} is damaged; restore or remove it") from None
