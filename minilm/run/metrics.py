"""metrics.jsonl: one line of strict JSON for each step, each step once."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minilm.storage import sync, writing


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
    own: dict[str, float] = field(default_factory=dict)  # from `Trainer.log`


def to_record(stats: StepStats) -> dict[str, Any]:
    """What was not measured is left out, and what is not finite is null."""
    measured = {name: value for name, value in vars(stats).items() if value is not None and name != "own"} | stats.own
    return {name: value if math.isfinite(value) else None for name, value in measured.items()}


def from_record(record: dict[str, Any]) -> StepStats:
    values: dict[str, Any] = {name: math.nan if value is None else value for name, value in record.items()}
    own = {name: values.pop(name) for name in record if name not in StepStats.__dataclass_fields__}
    return StepStats(**values, own=own)


def _line(stats: StepStats) -> bytes:
    return json.dumps(to_record(stats), allow_nan=False).encode() + b"\n"


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self.path, self._last_line = path, 0

    def append(self, stats: StepStats) -> None:
        with writing(self.path), self.path.open("ab") as file:
            self._last_line = file.tell()
            file.write(_line(stats))

    def amend(self, stats: StepStats) -> None:
        """Write the line that was last appended again."""
        with writing(self.path), self.path.open("r+b") as file:
            file.seek(self._last_line)
            file.write(_line(stats))
            file.truncate()

    def read(self, first: int, last: int) -> Iterator[dict[str, Any]]:
        if first <= last:
            with self.path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, KeyError, TypeError):
                        if (record := json.loads(line))["step"] > last:
                            return
                        if record["step"] >= first:
                            yield record

    def sync(self) -> None:
        if self.path.exists():
            sync(self.path)

    def rewind(self, step: int) -> dict[str, Any]:
        """Drop the lines after `step`, and a torn last one. Returns the last record left, if any."""
        if not self.path.exists():
            return {}
        last: dict[str, Any] = {}
        end = 0
        with writing(self.path), self.path.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                    if record["step"] > step or not line.endswith(b"\n"):
                        break
                except (ValueError, KeyError, TypeError):
                    continue  # goes only if no good line follows it
                last, end = record, file.tell()
            if end < self.path.stat().st_size:
                os.truncate(self.path, end)
        return last
