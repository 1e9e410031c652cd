"""Baselines in MindSpeed-LLM's format: a JSON object with a list for each key."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minilm.errors import InputError
from minilm.report.history import History

LOSS, GRAD_NORM, TIME, MEMORY = "lm loss", "grad norm", "time info", "memo info"
_METRICS = {LOSS: "loss", GRAD_NORM: "grad_norm", TIME: "step_time_ms"}
MEMORY_KINDS = {"allocated memory": "allocated_bytes", "max allocated memory": "peak_allocated_bytes"}


@dataclass
class Baseline:
    curves: dict[str, np.ndarray]  # from step 1 on; NaN where a step is missing or not finite
    memory: list[dict[str, float]]  # in MiB, by rank
    margins: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        """Of a run folder or a file."""
        if path.is_dir():
            return cls._of(History.read(path))
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; give a run folder or a baseline") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a baseline: it is not whole JSON ({error})") from None
        if not isinstance(content, dict) or not content.keys() & {*_METRICS, MEMORY}:
            raise InputError(f"{path} is not a baseline: it has none of the keys {[*_METRICS, MEMORY]}")
        baseline = cls({}, [])
        for key in (*_METRICS, MEMORY):
            try:
                baseline._take(key, content)
            except (TypeError, ValueError, KeyError, OverflowError):
                entries = f"objects with {list(MEMORY_KINDS)}" if key == MEMORY else "numbers"
                raise InputError(
                    f"{path}: {key!r} must be a list of {entries}, and its margin a share such as 0.02"
                ) from None
        return baseline

    def _take(self, key: str, content: dict[str, Any]) -> None:
        if not isinstance(values := content.get(key, []), list):
            raise TypeError
        if key == MEMORY:
            entries = [({kind: _number(each[kind]) for kind in MEMORY_KINDS}, each.get("rank", 0)) for each in values]
            self.memory = [sizes for sizes, _ in sorted(entries, key=lambda entry: int(entry[1]))]
        else:
            self.curves[key] = np.array([_number(value) for value in values])
        if f"{key} margin" in content:
            self.margins[key] = _number(content[f"{key} margin"])
            if not 0 <= self.margins[key] < math.inf:
                raise ValueError

    @classmethod
    def _of(cls, run: History) -> "Baseline":
        curves = {key: np.full(run.last_step, math.nan) for key in _METRICS}
        for key, name in _METRICS.items():
            steps, values = run[name]
            curves[key][steps.astype(int) - 1] = values
        # The host has no allocator to ask, and a process's size says too little about a run.
        ranks = [rank for rank in run.usage.get("memory", []) if rank.keys() >= set(MEMORY_KINDS.values())]
        return cls(curves, [{kind: rank[name] / 2**20 for kind, name in MEMORY_KINDS.items()} for rank in ranks])

    def to_json(self) -> dict[str, Any]:
        curves = {
            key: [each if math.isfinite(each) else None for each in curve.tolist()]
            for key, curve in self.curves.items()
        }
        memory = [{"rank": rank} | sizes for rank, sizes in enumerate(self.memory)]
        return curves | {MEMORY: memory}


def _number(value: Any) -> float:
    if isinstance(value, bool):
        raise TypeError
    return math.nan if value is None else float(value)
