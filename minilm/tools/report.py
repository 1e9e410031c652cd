"""`minilm report`: one HTML file, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from itertools import count

import numpy as np
from matplotlib.figure import Figure

from minilm.run import plots
from minilm.run.metrics import History

SIGNATURE = '<!doctype html>\n<meta name="generator" content="minilm">'
_HEAD = """
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  body { font: 15px system-ui, sans-serif; background: #fff; max-width: 1200px; margin: 2em auto; padding: 0 1em }
  h1 { overflow-wrap: anywhere }
  .table { overflow-x: auto; margin: 1em 0 }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { text-align: left; padding: .3em 1.2em .3em 0; border-bottom: 1px solid #ddd }
  .plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 460px), 1fr)); gap: 1em }
  img { width: 100% }
  summary { cursor: pointer }
</style>"""


def page(runs: Sequence[History]) -> str:
    figures = [plots.draw(panel, runs) for panel in plots.PANELS]
    figures += [plots.draw_experts(run, index) for index, run in enumerate(runs)]
    images = [_image(figure) for figure in figures if figure is not None]
    names = list(map(escape, _names(runs)))
    labels = [f'<span style="color: {plots.colour(index)}">■</span> {name}' for index, name in enumerate(names)]
    settings = {name: [_shown(run.settings[name]) for run in runs] for name in runs[0].settings}
    differing = [[name, *values] for name, values in settings.items() if len(set(values)) > 1]

    heads = ["run", "steps", "tokens", "loss", "validation loss", "bits per byte", "median tokens/s", "skipped steps"]
    parts = [SIGNATURE + _HEAD, f"<title>{', '.join(names)}</title>", f"<h1>{', '.join(names)}</h1>"]
    parts.append(_table(heads, ([label, *_figures(run)] for label, run in zip(labels, runs, strict=True))))
    parts += ['<div class="plots">', *images, "</div>"]
    if any(run.last_step > 2 * plots.BUCKETS for run in runs):
        parts.append(f"<p>A long curve shows the lowest and highest point of each of {plots.BUCKETS} stretches.</p>")
    if not any("forward_time_ms" in run.series for run in runs):
        parts.append("<p>Train with <code>--profile</code> to see the time per phase.</p>")
    if runs[1:]:
        parts += ["<h2>Settings that differ</h2>", _table(["", *labels], differing) if differing else "<p>None.</p>"]
    common = [[name, values[0]] for name, values in settings.items() if len(set(values)) == 1]
    parts.append(
        f"<details><summary>Settings{' in common' if runs[1:] else ''}</summary>{_table([], common)}</details>"
    )
    return "\n".join(parts) + "\n</html>\n"


def _image(figure: Figure) -> str:
    content = b64encode(plots.encoded(figure, "svg")).decode()
    return f'<img alt="{figure.axes[0].get_title()}" src="data:image/svg+xml;base64,{content}">'


def _names(runs: Sequence[History]) -> list[str]:
    """As short as tells them apart."""
    paths = {run.path for run in runs}
    depth = next(depth for depth in count(1) if len({path.parts[-depth:] for path in paths}) == len(paths))
    return ["/".join(run.path.parts[-depth:]) for run in runs]


def _figures(run: History) -> list[str]:
    def last(name: str, layout: str) -> str:
        return format(run[name].values[-1], layout) if name in run.series else ""

    steps = f"{run.last_step:,} of {run.planned_steps:,}" if run.last_step < run.planned_steps else f"{run.last_step:,}"
    speed = f"{np.median(run['tokens_per_s'].values):,.0f}" if "tokens_per_s" in run.series else ""
    skipped = ", ".join(f"{step:.0f}" for step in run.skipped[:5]) or "none"
    if len(run.skipped) > 5:
        skipped += f" and {len(run.skipped) - 5:,} more"
    return [
        steps,
        last("tokens", ",.0f"),
        *(last(name, ".4f") for name in ("loss", "val_loss", "val_bpb")),
        speed,
        skipped,
    ]


def _shown(value: object) -> str:
    return escape("" if value is None else " ".join(value) if isinstance(value, list) else str(value))


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    """The cells are HTML already."""
    lines = [
        "".join(f"<th>{cell}</th>" for cell in heads),
        *("".join(f"<td>{cell}</td>" for cell in row) for row in rows),
    ]
    return '<div class="table"><table>' + "\n".join(f"<tr>{line}</tr>" for line in lines if line) + "</table></div>"
