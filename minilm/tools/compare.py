"""Baselines in MindSpeed-LLM's format, a JSON object with a list for each key, and its rules for judging them."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minilm.errors import InputError
from minilm.run.folder import RunFolder

LOSS, GRAD_NORM, TIME, MEMORY = "lm loss", "grad norm", "time info", "memo info"
FIRST_STEP = "first step"  # our addition to the format, since a branch does not begin at 1
_METRICS = {LOSS: "loss", GRAD_NORM: "grad_norm", TIME: "step_time_ms"}
MEMORY_KINDS = {"allocated memory": "allocated_bytes", "max allocated memory": "peak_allocated_bytes"}
MARGINS = {LOSS: 0.02, GRAD_NORM: 0.1, TIME: 0.05, MEMORY: 0.1}
_WARM_UP_STEPS = 5
_ROUNDING = 1e-12  # so that a change of exactly the margin passes


@dataclass
class Baseline:
    curves: dict[str, np.ndarray]  # from `first_step` on; NaN where a step is missing or not finite
    memory: list[dict[str, float]]  # in MiB, by rank
    margins: dict[str, float] = field(default_factory=dict)
    first_step: int = 1

    @classmethod
    def of_file(cls, path: Path) -> "Baseline":
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a baseline: it is not whole JSON ({error})") from None
        if not isinstance(content, dict) or not content.keys() & {*_METRICS, MEMORY}:
            raise InputError(f"{path} is not a baseline: it has none of the keys {[*_METRICS, MEMORY]}")
        baseline = cls({}, [], first_step=content.get(FIRST_STEP, 1))
        if type(baseline.first_step) is not int or not 0 < baseline.first_step < 1e9:
            raise InputError(f"{path}: {FIRST_STEP!r} must be the number of a step, such as 1")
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
        values = content.get(key, [])
        if not isinstance(values, list):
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
    def of_run(cls, folder: Path) -> "Baseline":
        run, curves = RunFolder(folder).history(), {}
        for key, name in _METRICS.items():
            curve = np.full(run.last_step, math.nan)
            curve[run[name].steps.astype(int) - 1] = run[name].values
            curves[key] = curve[run.start.step :]
        # The host has no allocator to ask, and a process's size says too little about a run.
        ranks = [rank for rank in run.usage.get("memory", []) if rank.keys() >= set(MEMORY_KINDS.values())]
        memory = [{kind: rank[name] / 2**20 for kind, name in MEMORY_KINDS.items()} for rank in ranks]
        return cls(curves, memory, first_step=run.start.step + 1)

    def to_json(self) -> dict[str, Any]:
        curves = {
            key: [each if math.isfinite(each) else None for each in curve.tolist()]
            for key, curve in self.curves.items()
        }
        memory = [{"rank": rank} | sizes for rank, sizes in enumerate(self.memory)]
        return {FIRST_STEP: self.first_step} | curves | {MEMORY: memory}

    def gap(self, key: str) -> int | None:
        """Return the first step of a curve that is missing or not finite, if there is one."""
        is_finite = np.isfinite(self.curves.get(key, []))
        return None if is_finite.all() else self.first_step + int(is_finite.argmin())


def _number(value: Any) -> float:
    if isinstance(value, bool):
        raise TypeError
    return math.nan if value is None else float(value)


class Finding(NamedTuple):
    key: str
    margin: float
    passed: bool | None  # None if there was nothing to compare
    detail: str


def judge(a: Baseline, b: Baseline, margins: dict[str, float], skipped: Collection[str] = ()) -> list[Finding]:
    """Judge `b` against `a`. The given margins override those in `a`'s file, which override the defaults."""
    findings = []
    for key, margin in (MARGINS | a.margins | margins).items():
        sizes = [len(each.memory if key == MEMORY else each.curves[key]) for each in (a, b)]
        result: tuple[bool | None, str]
        if key in skipped:
            result = None, "as asked"
        elif gaps := [f"step {step} of {name}" for name, each in (("A", a), ("B", b)) if (step := each.gap(key))]:
            result = False, f"missing or not finite: {' and '.join(gaps)}"
        elif not sizes[0] or (not sizes[1] and key != LOSS):  # without its loss, B is no run at all
            result = False if key in margins else None, f"{'B' if sizes[0] else 'A'} has none"
        elif key == MEMORY:
            result = _memory(a.memory, b.memory, margin)
        else:
            result = _curves(a, b, key, margin)
        findings.append(Finding(key, margin, *result))
    return findings


def _curves(a: Baseline, b: Baseline, key: str, margin: float) -> tuple[bool | None, str]:
    """Judge the steps from where both sides have begun. They must end together."""
    first = max(a.first_step, b.first_step)
    ends = [each.first_step + len(each.curves[key]) - 1 for each in (a, b)]
    before, after = (each.curves[key][first - each.first_step :] for each in (a, b))
    count = min(len(before), len(after))
    with np.errstate(all="ignore"):
        changes = np.where(before[:count] == after[:count], 0, (after[:count] - before[:count]) / abs(before[:count]))
    within = abs(changes) <= margin + _ROUNDING
    if key != TIME and not within.all():
        at = within.argmin()
        return False, f"departs at step {first + at}: A {before[at]:.6g}, B {after[at]:.6g} ({changes[at]:+.2%})"
    if ends[0] != ends[1] or not count:
        return False, f"departs at step {min(ends) + 1}: A has steps up to {ends[0]:,}, B up to {ends[1]:,}"
    if key == TIME:
        return _time(before, after, margin)
    at = abs(changes).argmax()
    worst = f"at most {changes[at]:+.2%} at step {first + at}" if changes[at] else "all equal"
    return True, f"steps {first:,} to {ends[0]:,}, {worst}"


def _time(a: np.ndarray, b: np.ndarray, margin: float) -> tuple[bool | None, str]:
    if len(a) <= _WARM_UP_STEPS:
        return None, f"no step after the first {_WARM_UP_STEPS}"
    before, after = a[_WARM_UP_STEPS:].mean(), b[_WARM_UP_STEPS:].mean()
    return bool(after <= before * (1 + margin + _ROUNDING)), f"mean {_change(before, after, 'ms')}"


def _memory(a: list[dict[str, float]], b: list[dict[str, float]], margin: float) -> tuple[bool | None, str]:
    if len(a) != len(b):
        return False, f"A has {len(a)} rank(s), B {len(b)}"
    pairs = [(f"rank {rank}, {kind}", a[rank][kind], b[rank][kind]) for rank in range(len(a)) for kind in MEMORY_KINDS]
    over = [pair for pair in pairs if not pair[2] <= pair[1] * (1 + margin + _ROUNDING) < np.inf]
    name, before, after = over[0] if over else max(pairs, key=lambda pair: pair[2] - pair[1])
    return not over, f"{name}: {_change(before, after, 'MiB')}"


def _change(before: float, after: float, unit: str) -> str:
    return f"A {before:,.1f} {unit}, B {after:,.1f} {unit}" + (f" ({after / before - 1:+.1%})" if before else "")


def table(findings: list[Finding]) -> str:
    words = {True: "ok", False: "FAILED", None: "skipped"}
    lines = [f"{each.key:11}{f'{100 * each.margin:g}%':>8}  {words[each.passed]:9}{each.detail}" for each in findings]
    return "\n".join([f"{'':11}{'margin':>8}", *lines])
