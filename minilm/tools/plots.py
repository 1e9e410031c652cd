"""Drawing curves for a run's loss.png and for the report, without touching pyplot's global state."""

import io
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from minilm.errors import printable
from minilm.files import write_bytes
from minilm.run.metrics import History, Series
from minilm.runtime.gauges import PHASES

BUCKETS = 500
X_AXES = ("step", "tokens", "minutes")
COLOURED, FEW_RUNS = 10, 6  # the most groups that get a colour, and the most runs whose raw curves are drawn
_DASHES = ("-", "--", ":", "-.")
_SMOOTH_POINTS = 150


class Panel(NamedTuple):
    title: str
    lines: dict[str, str]  # a metric, and its name in the legend if it shares the panel
    logarithmic: bool = False
    noisy: bool = True


PANELS = [
    Panel("Validation loss", {"val_loss": ""}, noisy=False),
    Panel("Training loss", {"loss": ""}),
    Panel("Learning rate", {"lr": ""}, noisy=False),
    Panel("Gradient norm", {"grad_norm": ""}, logarithmic=True),
    Panel("Tokens per second", {"tokens_per_s": ""}),
    Panel("Time per phase, ms", {f"{phase}_time_ms": phase for phase in PHASES}, logarithmic=True),
    Panel("Expert load, 1 being even", {"expert_load_max": "busiest", "expert_load_min": "idlest"}),
    Panel("Balancing loss", {"aux_loss": ""}),
]


def colour(index: int) -> str:
    return to_hex(colormaps["tab10"](index)) if index < COLOURED else "#d0d0d0"


def envelope(series: Series) -> Series:
    """Reduce a series to the lowest and highest point of each bucket of steps, so that no spike is averaged away."""
    steps, values = (each[np.isfinite(series.values)] for each in series)
    if len(values) <= 2 * BUCKETS:
        return Series(steps, values)
    starts = np.linspace(0, len(values), BUCKETS, endpoint=False, dtype=int)
    parts = zip(starts, np.split(values, starts[1:]), strict=True)
    kept = np.unique(
        [0, len(values) - 1, *(start + pick(part) for start, part in parts for pick in (np.argmin, np.argmax))]
    )
    return Series(steps[kept], values[kept])


def smoothed(series: Series) -> Series:
    """Average over 4% of the steps around each point. The window is centred, so the curve does not lag."""
    steps, values = (each[np.isfinite(series.values)] for each in series)
    places = np.unique(np.linspace(0, len(values) - 1, min(len(values), _SMOOTH_POINTS), dtype=int))
    reach = np.minimum(len(values) // 50, places)
    first, last, sums = places - reach, np.minimum(places + reach + 1, len(values)), np.r_[0, values.cumsum()]
    return Series(steps[places], (sums[last] - sums[first]) / (last - first))


def over_seeds(curves: Sequence[Series]) -> tuple[np.ndarray, np.ndarray]:
    """Return the longest curve's steps, and all curves' values there as [runs, steps], with NaN outside a curve."""
    steps = max(curves, key=lambda curve: curve.steps[-1]).steps
    return steps, np.array([np.interp(steps, *curve, left=np.nan, right=np.nan) for curve in curves])


def _axis(run: History, x_axis: str) -> Series:
    """Return each step's tokens or minutes, with a parent's before it. Minutes leave out evaluations and restarts."""
    start, (steps, values) = run.start, run["tokens" if x_axis == "tokens" else "step_time_ms"]
    if run.parent:
        before = _until(_axis(run.parent, x_axis), start.step)
    elif x_axis == "tokens":
        before = Series(np.array([start.step]), np.array([start.tokens]))
    else:  # a lost parent is taken to have been as fast as its branch
        speed = np.nanmedian(run["tokens_per_s"].values) if start.tokens else 1
        before = Series(np.array([start.step]), np.array([start.tokens / speed / 60]))
    if x_axis == "minutes":
        values = before.values[-1] + np.nancumsum(values) / 60_000
    return Series(np.r_[before.steps, steps], np.r_[before.values, values])


def _along(runs: Sequence[History], steps: np.ndarray, x_axis: str) -> np.ndarray:
    """Convert steps to positions on the x axis, as the mean over the runs that have come so far."""
    if x_axis == "step":
        return steps
    return np.mean([np.interp(steps, *_axis(run, x_axis)) for run in runs if run.last_step >= steps[-1]], axis=0)


def _until(curve: Series, step: int) -> Series:
    """Cut a curve at `step`, and end it with a point there if it passes through."""
    steps = curve.steps[curve.steps < step]
    if len(curve.steps) and curve.steps[0] <= step <= curve.steps[-1]:
        steps = np.r_[steps, step]
    return Series(steps, np.interp(steps, *curve)) if len(steps) else Series(steps, steps)


def _is_smoothed(run: History, name: str, panel: Panel) -> bool:
    return panel.noisy and len(run[name].steps) >= 50


def _curve(run: History, name: str, panel: Panel) -> Series:
    """Return the points to draw. A branch's begin on its parent's curve."""
    own = (smoothed if _is_smoothed(run, name, panel) else envelope)(run[name])
    if not run.parent:
        return own
    before = _until(_curve(run.parent, name, panel), run.start.step)
    return Series(np.r_[before.steps[-1:], own.steps], np.r_[before.values[-1:], own.values])


def _ancestors(groups: Collection[Sequence[History]]) -> list[tuple[list[History], int]]:
    """List the runs that lead to the groups and are not among them, by seeds, each with the last step that matters."""
    shown, found = {run.id for group in groups for run in group}, dict[frozenset[str], tuple[list[History], int]]()
    for group in groups:
        while parents := [run.parent for run in group if run.parent]:
            if not (ids := frozenset(run.id for run in parents)) <= shown:
                found[ids] = parents, max(group[0].start.step, found[ids][1] if ids in found else 0)
            group = parents
    return list(found.values())


def draw(panel: Panel, groups: Mapping[str, Sequence[History]], x_axis: str = "step") -> Figure | None:
    """Draw a panel, or return None if no run has its metrics. Colours mark the groups, or a lone group's metrics."""
    runs = [run for group in groups.values() for run in group]
    if not any(name in run.series for run in runs for name in panel.lines):
        return None
    named = sum(map(bool, list(groups)[: COLOURED + 1]))
    figure = Figure(figsize=(6, 3.4 + 0.11 * named), layout="constrained")
    axes = figure.subplots()
    legend: dict[str, Any] = {}
    for index, (label, group) in enumerate(groups.items()):
        for kind, (name, kind_label) in enumerate(panel.lines.items()):
            shade, dashes = (colour(index), _DASHES[kind]) if len(groups) > 1 else (colour(kind), "-")
            style: dict[str, Any] = {"color": shade, "zorder": 2 + 1 / (1 + index)}  # the best on top
            for run in group if len(runs) <= FEW_RUNS else ():
                if _is_smoothed(run, name, panel) and len((raw := envelope(run[name])).steps):
                    axes.plot(_along([run], raw.steps, x_axis), raw.values, lw=0.6, alpha=0.25, ls=dashes, **style)
            if _draw_group(axes, group, [_curve(run, name, panel) for run in group], x_axis, style | {"ls": dashes}):
                entry = label if index < COLOURED else f"the other {len(groups) - COLOURED}"
                legend.setdefault(entry, axes.lines[-1])
                legend.setdefault(kind_label, axes.plot([], [], c="grey" if len(groups) > 1 else shade, ls=dashes)[0])
        for run in group if panel.lines.keys() & {"loss", "grad_norm"} else ():
            if len(run.skipped):
                _mark_skipped(axes, run, x_axis, colour(index) if len(groups) > 1 else "red")
                legend.setdefault("skipped step", axes.lines[-1])
    for parents, step in _ancestors(groups.values()):
        for name, dashes in zip(panel.lines, _DASHES, strict=False):
            curves = [_until(_curve(run, name, panel), step) for run in parents]
            if _draw_group(axes, parents, curves, x_axis, {"color": "#444", "ls": dashes}):
                legend.setdefault("before the branch", axes.lines[-1])
    if panel.logarithmic and any((run[name].values > 0).any() for run in runs for name in panel.lines):
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
    elif len(groups) > 1 and "loss" in next(iter(panel.lines)):
        _leave_out_the_first_fall(axes, runs, panel)

    legend.pop("", None)
    with rc_context({"text.parse_math": False}):  # a name is the user's text
        labels = [_short(each) for each in legend]
        figure.legend(legend.values(), labels, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    axes.set_title(_short(panel.title), parse_math=False)
    axes.set_xlabel(x_axis)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_axis != "minutes", steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:g}" if x_axis == "minutes" else EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    return figure


def _draw_group(
    axes: Axes, runs: Sequence[History], curves: Sequence[Series], x_axis: str, style: dict[str, Any]
) -> bool:
    """Draw the seeds' mean as a line and their range as a band. Tell whether there was anything to draw."""
    curves = [curve for curve in curves if len(curve.steps)]
    if not curves:
        return False
    steps, seeds = over_seeds(curves)
    x = _along(runs, steps, x_axis)
    if curves[1:]:
        axes.fill_between(x, np.nanmin(seeds, axis=0), np.nanmax(seeds, axis=0), color=style["color"], alpha=0.2, lw=0)
    is_sparse = 40 * (steps[-1] - steps[0]) >= steps[-1] * (len(steps) - 1)
    measured = np.flatnonzero(steps > runs[0].start.step).tolist()  # not the point where a branch leaves its parent
    axes.plot(x, np.nanmean(seeds, axis=0), lw=1.2, marker="." * bool(is_sparse), markevery=measured, **style)
    return True


def _leave_out_the_first_fall(axes: Axes, runs: Sequence[History], panel: Panel) -> None:
    """Fit the y axis to the last 90% of each run, since the first fall would squeeze differences into a few pixels."""
    losses = [(run, each) for run in runs for name in panel.lines for each in (run[name], _curve(run, name, panel))]
    later = np.concatenate([values[steps > run.last_step / 10] for run, (steps, values) in losses])
    later = later[np.isfinite(later)]
    if len(later) and later.max() > later.min():
        margin = (later.max() - later.min()) / 20
        axes.set_ylim(max(axes.get_ylim()[0], later.min() - margin), min(axes.get_ylim()[1], later.max() + margin))


def _short(text: str) -> str:
    text = printable(text).encode(errors="replace").decode()
    return text if len(text) <= 40 else f"{text[:20]}…{text[-19:]}"


def _mark_skipped(axes: Axes, run: History, x_axis: str, shade: str) -> None:
    _, first_of_each_bucket = np.unique(run.skipped * BUCKETS // run.last_step, return_index=True)
    x, along_the_top = _along([run], run.skipped[first_of_each_bucket], x_axis), axes.get_xaxis_transform()
    axes.plot(x, np.full(len(x), 0.97), "x", c=shade, transform=along_the_top)


def draw_experts(run: History, name: str) -> Figure | None:
    load = run.usage.get("expert_load", np.empty(0))
    if not load.size:
        return None
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    scale = TwoSlopeNorm(1, 0, max(2, load.max()))
    figure.colorbar(axes.imshow(load, cmap="RdBu_r", norm=scale, aspect="auto", interpolation="none"))
    axes.set(ylabel="layer", title=f"Expert load at step {run.usage['step']:,}")
    axes.set_xlabel(f"expert, in {_short(name)}", parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def encoded(figure: Figure, kind: str) -> bytes:
    """Render a figure as PNG or SVG. An SVG leaves its text to the browser, whose fonts cover every script."""
    content = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=kind, dpi=120)
    return content.getvalue()


def save_loss(run: History, path: Path) -> None:
    figure = draw(Panel("Loss", {"loss": "training", "val_loss": "validation"}, noisy=False), {"": [run]})
    assert figure is not None
    write_bytes(path, encoded(figure, "png"))
