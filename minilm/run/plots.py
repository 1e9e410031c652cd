"""Drawing curves for a run's loss.png and for the report, without touching pyplot's global state."""

import io
import warnings
from collections.abc import Mapping, Sequence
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


def _along(run: History, steps: np.ndarray, x_axis: str) -> np.ndarray:
    """Convert steps to positions on the x axis. Minutes count only the steps, without evaluations and restarts."""
    known, values = run["tokens" if x_axis == "tokens" else "step_time_ms"]
    if x_axis == "step" or not len(known):
        return steps
    return np.interp(steps, known, values if x_axis == "tokens" else np.nancumsum(values) / 60_000)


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
            style = {"color": shade, "zorder": 2 + 1 / (1 + index)}  # the best on top
            if _draw_group(axes, group, name, panel, x_axis, len(runs) <= FEW_RUNS, style | {"ls": dashes}):
                entry = label if index < COLOURED else f"the other {len(groups) - COLOURED}"
                legend.setdefault(entry, axes.lines[-1])
                legend.setdefault(kind_label, axes.plot([], [], c="grey" if len(groups) > 1 else shade, ls=dashes)[0])
        for run in group if panel.lines.keys() & {"loss", "grad_norm"} else ():
            if len(run.skipped):
                _mark_skipped(axes, run, x_axis, colour(index) if len(groups) > 1 else "red")
                legend.setdefault("skipped step", axes.lines[-1])
    if panel.logarithmic and any((run[name].values > 0).any() for run in runs for name in panel.lines):
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
    elif len(groups) > 1 and "loss" in next(iter(panel.lines)):
        _leave_out_the_first_fall(axes, [run[name].values for run in runs for name in panel.lines])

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
    axes: Axes, runs: Sequence[History], name: str, panel: Panel, x_axis: str, shows_raw: bool, style: dict[str, Any]
) -> bool:
    """Draw the seeds' mean as a line and their range as a band. Tell whether there was anything to draw."""
    runs = [run for run in runs if np.isfinite(run[name].values).any()]
    if not runs:
        return False
    is_smoothed = panel.noisy and max(len(run[name].steps) for run in runs) >= 50
    for run in runs if is_smoothed and shows_raw else ():
        steps, values = envelope(run[name])
        axes.plot(_along(run, steps, x_axis), values, lw=0.6, alpha=0.25, **style)
    steps, seeds = over_seeds([(smoothed if is_smoothed else envelope)(run[name]) for run in runs])
    x = _along(max(runs, key=lambda run: run.last_step), steps, x_axis)
    if runs[1:]:
        axes.fill_between(x, np.nanmin(seeds, axis=0), np.nanmax(seeds, axis=0), color=style["color"], alpha=0.2, lw=0)
    axes.plot(x, np.nanmean(seeds, axis=0), lw=1.2, marker="." if len(x) < 40 else "", **style)
    return True


def _leave_out_the_first_fall(axes: Axes, losses: Sequence[np.ndarray]) -> None:
    """Fit the y axis to the last 90% of each run, since the first fall would squeeze differences into a few pixels."""
    later = np.concatenate([each[len(each) // 10 :] for each in losses])
    later = later[np.isfinite(later)]
    if len(later) and later.max() > later.min():
        margin = (later.max() - later.min()) / 20
        axes.set_ylim(max(axes.get_ylim()[0], later.min() - margin), min(axes.get_ylim()[1], later.max() + margin))


def _short(text: str) -> str:
    text = printable(text).encode(errors="replace").decode()
    return text if len(text) <= 40 else f"{text[:20]}…{text[-19:]}"


def _mark_skipped(axes: Axes, run: History, x_axis: str, shade: str) -> None:
    _, first_of_each_bucket = np.unique(run.skipped * BUCKETS // run.last_step, return_index=True)
    x, along_the_top = _along(run, run.skipped[first_of_each_bucket], x_axis), axes.get_xaxis_transform()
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
