"""Judging one baseline against another, by MindSpeed-LLM's rules."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from minilm.report.baseline import GRAD_NORM, LOSS, MEMORY, MEMORY_KINDS, TIME, Baseline

MARGINS = {LOSS: 0.02, GRAD_NORM: 0.1, TIME: 0.05, MEMORY: 0.1}
_WARM_UP_STEPS = 5
_ROUNDING = 1e-12  # so that a change of exactly the margin passes


class Finding(NamedTuple):
    key: str
    margin: float
    passed: bool | None  # None if there was nothing to compare
    detail: str


def compare(a: Baseline, b: Baseline, margins: dict[str, float], skipped: Collection[str] = ()) -> list[Finding]:
    """`b` against `a`. The given margins go before those of `a`'s file, and those before the defaults."""
    findings = []
    for key, margin in (MARGINS | a.margins | margins).items():
        sizes = [len(each.memory if key == MEMORY else each.curves[key]) for each in (a, b)]
        result: tuple[bool | None, str]
        if key in skipped:
            result = None, "as asked"
        elif not sizes[0] or (not sizes[1] and key != LOSS):  # without its loss, B is no run at all
            result = False if key in margins else None, f"{'B' if sizes[0] else 'A'} has none"
            if key != MEMORY and len(gaps := np.flatnonzero(~np.isfinite(b.curves[key]))):
                result = False, f"step {gaps[0] + 1} is missing or not finite"
        elif key == MEMORY:
            result = _memory(a.memory, b.memory, margin)
        else:
            result = (_time if key == TIME else _each_step)(a.curves[key], b.curves[key], margin)
        findings.append(Finding(key, margin, *result))
    return findings


def _each_step(a: np.ndarray, b: np.ndarray, margin: float) -> tuple[bool | None, str]:
    count = min(len(a), len(b))
    with np.errstate(all="ignore"):
        changes = np.where(a[:count] == b[:count], 0 * a[:count], (b[:count] - a[:count]) / abs(a[:count]))
    if len(departing := np.flatnonzero(~(abs(changes) <= margin + _ROUNDING))):
        at = departing[0]
        how = f"{changes[at]:+.2%}" if np.isfinite([a[at], b[at]]).all() else "missing or not finite"
        return False, f"departs at step {at + 1}: A {a[at]:.6g}, B {b[at]:.6g} ({how})"
    if len(a) != len(b):
        return False, f"departs at step {count + 1}: A has {len(a):,} steps, B {len(b):,}"
    at = abs(changes).argmax()
    return True, f"{count:,} steps, " + (f"at most {changes[at]:+.2%} at step {at + 1}" if changes[at] else "all equal")


def _time(a: np.ndarray, b: np.ndarray, margin: float) -> tuple[bool | None, str]:
    if len(a) != len(b):
        return False, f"A has {len(a):,} steps, B {len(b):,}"
    if len(gaps := np.flatnonzero(~np.isfinite(a) | ~np.isfinite(b))):
        return False, f"step {gaps[0] + 1} is missing or not finite"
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
