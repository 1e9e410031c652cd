"""metrics.jsonl: one line of strict JSON for each step, each step once."""

import json
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minilm.config.spec import FROM_ZERO, Start
from minilm.errors import InputError
from minilm.files import reading, sync, writing
from minilm.run.record import Branch

SCORES = "score/", "score_bpb/"  # how the names of a task's metrics begin


@dataclass
class StepStats:
    """A line of metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    step_time_ms: float
    tokens_per_s: float
    skipped: bool
    aux_loss: float | None = None
    expert_load_max: float | None = None
    expert_load_min: float | None = None
    data_time_ms: float | None = None
    forward_time_ms: float | None = None
    backward_time_ms: float | None = None
    optimizer_time_ms: float | None = None
    val_loss: float | None = None
    val_bpb: float | None = None
    val_loss_before: float | None = None  # at step 1, of the model that the run starts from
    own: dict[str, float] = field(default_factory=dict)  # custom metrics from `Trainer.log`, and the stage's extra ones


def to_record(stats: StepStats) -> dict[str, Any]:
    """Turn `stats` into a JSON record, leaving out what was not measured and writing null for what is not finite."""
    measured = {name: value for name, value in vars(stats).items() if value is not None and name != "own"} | stats.own
    return {name: value if math.isfinite(value) else None for name, value in measured.items()}


def from_record(record: dict[str, Any]) -> StepStats:
    values: dict[str, Any] = {name: math.nan if value is None else value for name, value in record.items()}
    own = {name: values.pop(name) for name in record if name not in StepStats.__dataclass_fields__}
    return StepStats(**values, own=own)


def evaluated(names: Iterable[str]) -> list[str]:
    """Return those of the metrics' names that show an evaluation."""
    return [name for name in names if name == "val_loss" or name.startswith("score_bpb/")]


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # NaN where the file has null


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_line = 0  # the offset of the line last appended

    def append(self, stats: StepStats) -> None:
        with writing(self.path), self.path.open("ab") as file:
            self._last_line = file.tell()
            file.write(_line(stats))

    def amend(self, stats: StepStats) -> None:
        """Replace the line that was last appended."""
        with writing(self.path), self.path.open("r+b") as file:
            file.seek(self._last_line)
            file.write(_line(stats))
            file.truncate()

    def sync(self) -> None:
        if self.path.exists():
            sync(self.path)

    def read(self, first: int, last: int) -> Iterator[dict[str, Any]]:
        records = (record for _, record, _ in self._lines() if record)
        return (record for record in takewhile(lambda each: each["step"] <= last, records) if record["step"] >= first)

    def rewind(self, step: int) -> dict[str, Any]:
        """Drop the lines after `step` and any half-written last line. Return the last record left, or an empty one."""
        last: dict[str, Any] = {}
        end = 0
        for line, record, offset in self._lines():
            if record and (record["step"] > step or not line.endswith(b"\n")):
                break
            if record:  # a bad line goes only if no good one follows it
                last, end = record, offset
        if self.path.exists() and end < self.path.stat().st_size:
            with writing(self.path):
                os.truncate(self.path, end)
        return last

    def columns(self) -> dict[str, Series]:
        """Read each metric as a series over the steps that have it. The run may still be training."""
        columns: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, value...
        previous = 0
        for number, (line, record, _) in enumerate(self._lines(), 1):
            if record is None and not (line.strip() and line.endswith(b"\n")):
                continue  # it is blank, or is being written, or was when the job was killed
            try:
                if record is None or not previous < record["step"] < 1e9 or "loss" not in record:
                    raise TypeError
                previous = record.pop("step")
                for name, value in record.items():
                    columns[name].extend((previous, math.nan if value is None else value))
            except (TypeError, OverflowError):
                advice = "restore the file, or remove the line"
                raise InputError(f"{self.path}, line {number}: not the metrics of a next step; {advice}") from None
        return {name: Series(*np.asarray(column).reshape(-1, 2).T) for name, column in columns.items()}

    def _lines(self) -> Iterator[tuple[bytes, dict[str, Any] | None, int]]:
        """Yield each line, its record (None unless it is a step's), and the offset at which it ends."""
        if not self.path.exists():
            return
        with reading(self.path), self.path.open("rb") as file:
            end = 0
            for line in file:
                end += len(line)
                try:
                    record = json.loads(line)
                    is_a_step = isinstance(record["step"], int | float)
                except (ValueError, KeyError, TypeError, RecursionError):
                    record, is_a_step = None, False
                yield line, record if is_a_step else None, end


def _line(stats: StepStats) -> bytes:
    return json.dumps(to_record(stats), allow_nan=False).encode() + b"\n"


@dataclass
class History:
    """A run's settings and metrics as read from its folder, for plots and baselines."""

    path: Path
    settings: dict[str, Any]
    planned_steps: int
    series: dict[str, Series]
    usage: dict[str, Any]  # empty until the first evaluation
    lineage: dict[str, Any]  # see `RunRecord.lineage`
    id: str
    branch: Branch | None
    parent: "History | None" = None  # of a branch, once a report has found it

    def __getitem__(self, name: str) -> Series:
        return self.series.get(name, Series(np.empty(0), np.empty(0)))

    @property
    def start(self) -> Start:
        return self.branch.start if self.branch else FROM_ZERO

    @property
    def last_step(self) -> int:
        return int(self["loss"].steps[-1])

    @property
    def evaluated_steps(self) -> np.ndarray:
        return self[next(iter(evaluated(self.series)), "val_loss")].steps

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached its planned length, and has evaluated its last step if it evaluates any."""
        is_evaluated = all(self.evaluated_steps[-1:] == self.last_step)
        # With `epochs` the planned length is only an estimate.
        return is_evaluated and self.last_step >= self.planned_steps * (0.9 if self.settings["epochs"] else 1)

    @property
    def skipped(self) -> np.ndarray:
        steps, flags = self["skipped"]
        return steps[flags > 0]
