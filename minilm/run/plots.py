"""A run's curves, for its loss.png and for the report. They hold no text of the user's, and leave pyplot alone."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from minilm.files import write_bytes
from minilm.run.metrics import History, Series
from minilm.runtime.gauges import PHASES

BUCKETS = 500
_DASHES = ("-", "--", ":", "-.")


class Panel(NamedTuple):
    title: str
    lines: dict[str, str]  # a metric, and its name in the legend if it shares the panel
    logarithmic: bool = False


PANELS = [
    Panel("Training loss", {"loss": ""}),
    Panel("Validation loss", {"val_loss": ""}),
    Panel("Learning rate", {"lr": ""}),
    Panel("Gradient norm", {"grad_norm": ""}, logarithmic=True),
    Panel("Tokens per second", {"tokens_per_s": ""}),
    Panel("Time per phase, ms", {f"{phase}_time_ms": phase for phase in PHASES}, logarithmic=True),
    Panel("Expert load, 1 being even", {"expert_load_max": "busiest", "expert_load_min": "idlest"}),
    Panel("Balancing loss", {"aux_loss": ""}),
]


def colour(index: int) -> str:
    return to_hex(colormaps["tab10"](index % 10))


def envelope(series: Series) -> Series:
    """The lowest and the highest point of each bucket of steps, so that no spike is averaged away."""
    steps, values = (each[np.isfinite(series.values)] for each in series)
    if len(values) <= 2 * BUCKETS:
        return Series(steps, values)
    starts = np.linspace(0, len(values), BUCKETS, endpoint=False, dtype=int)
    parts = zip(starts, np.split(values, starts[1:]), strict=True)
    kept = np.unique(
        [0, len(values) - 1, *(start + pick(part) for start, part in parts for pick in (np.argmin, np.argmax))]
    )
    return Series(steps[kept], values[kept])


def draw(panel: Panel, runs: Sequence[History]) -> Figure | None:
    """None if no run has the metric. A colour is a run; but a lone run's colours are the panel's lines."""
    if not any(name in run.series for run in runs for name in panel.lines):
        return None
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, run in enumerate(runs):
        for kind, (name, label) in enumerate(panel.lines.items()):
            steps, values = envelope(run[name])
            style = {"c": colour(kind), "ls": "-"} if len(runs) == 1 else {"c": colour(index), "ls": _DASHES[kind]}
            axes.plot(steps, values, lw=1, alpha=0.85, marker="." if len(steps) < 40 else "", **style)  # type: ignore[arg-type]
            if label and not index:
                axes.plot([], [], label=label, **style | ({"c": "grey"} if runs[1:] else {}))  # type: ignore[arg-type]
        if panel.lines.keys() & {"loss", "grad_norm"}:
            _mark_skipped(axes, run, colour(index) if runs[1:] else "red")
    if panel.logarithmic and any((run[name].values > 0).any() for run in runs for name in panel.lines):
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    axes.set(title=panel.title, xlabel="step")
    axes.xaxis.set(
        major_locator=MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]), major_formatter=EngFormatter(sep="")
    )
    axes.grid(alpha=0.3)
    return figure


def _mark_skipped(axes: Axes, run: History, shade: str) -> None:
    if len(run.skipped):
        _, first_of_each_bucket = np.unique(run.skipped * BUCKETS // run.last_step, return_index=True)
        steps, along_the_top = run.skipped[first_of_each_bucket], axes.get_xaxis_transform()
        axes.plot(steps, np.full(len(steps), 0.97), "x", c=shade, transform=along_the_top)
        if not any(line.get_label() == "skipped step" for line in axes.lines):
            axes.lines[-1].set_label("skipped step")


def draw_experts(run: History, index: int) -> Figure | None:
    load = run.usage.get("expert_load", np.empty(0))
    if not load.size:
        return None
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    scale = TwoSlopeNorm(1, 0, max(2, load.max()))
    figure.colorbar(axes.imshow(load, cmap="RdBu_r", norm=scale, aspect="auto", interpolation="none"))
    axes.set(xlabel="expert", ylabel="layer")
    axes.set_title(f"Expert load at step {run.usage['step']:,}", color=colour(index))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def encoded(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=120)
    return content.getvalue()


def save_loss(run: History, path: Path) -> None:
    figure = draw(Panel("Loss", {"loss": "training", "val_loss": "validation"}), [run])
    assert figure is not None
    write_bytes(path, encoded(figure, "png"))
