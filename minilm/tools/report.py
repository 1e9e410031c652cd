"""`minilm report`: one HTML file, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import zip_longest

import numpy as np
from matplotlib.figure import Figure

from minilm.run.folder import RunFolder
from minilm.run.metrics import History, StepStats
from minilm.tools import plots
from minilm.tools.study import Group, branch_point, cautions, ranking, score_names, settings_of, short_names

_MOST_CUSTOM_PANELS, _MOST_SAMPLED_STEPS = 24, 8
_PAGE_WIDTH = 124  # in digits
SIGNATURE = '<!doctype html>\n<meta name="generator" content="minilm">'
_HEAD = """
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  body { font: 15px system-ui, sans-serif; background: #fff; max-width: 1200px; margin: 2em auto; padding: 0 1em }
  h1, .long { overflow-wrap: anywhere }
  .table { overflow-x: auto; margin: 1em 0 }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { text-align: left; padding: .3em 1.2em .3em 0; border-bottom: 1px solid #ddd }
  .plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 460px), 1fr)); gap: 1em }
  img { width: 100% }
  summary, label { cursor: pointer }
  td { vertical-align: top }
  .samples td { white-space: pre-wrap }
  .samples td:first-child { white-space: nowrap }
  label { margin-right: 1em }
  .along { display: none; margin-top: 1em }
  #step:checked ~ .step, #tokens:checked ~ .tokens, #minutes:checked ~ .minutes { display: grid }
</style>"""
# In a window that is too narrow for a table, each row folds into labelled cells.
_FOLDING = """<style>@container w{width} (width < {width}ch) {{
  table, tbody {{ display: block }}
  tr {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(18ch, 1fr)); border-top: 1px solid #888 }}
  tr:first-child {{ display: none }}
  td {{ border: 0; overflow-wrap: anywhere }}
  td:first-child {{ grid-column: 1 / -1; font-weight: bold }}
  td + td::before {{ content: attr(data-head); display: block; color: #666; font-size: 80% }}
}}</style>"""


def page(groups: Sequence[Group]) -> str:
    runs = [run for group in groups for run in group.runs]
    names = short_names(runs)
    title = escape(
        ", ".join(names[run.path] for run in runs) if len(runs) <= 3 else f"{len(runs)} runs in {len(groups)} groups"
    )
    parts = [SIGNATURE + _HEAD, f"<title>{title}</title>", f"<h1>{title}</h1>"]
    if runs[1:]:
        parts += [_ranking(groups), *(f"<p>{escape(note)}</p>" for note in cautions(groups))]

    heads = ["run", "seed", "steps", "tokens", "loss", "validation loss", "bits per byte"]
    scores = score_names(runs)
    each_run = _tables(
        [*heads, *scores, "median tokens/s", "skipped steps", "branch_from"],
        [
            [names[run.path], str(run.settings["seed"]), *_figures(run, scores), branch_point([run], names)]
            for run in runs
        ],
    )
    parts.append(_folded("Each run", each_run) if runs[1:] else each_run)
    parts += _plots(groups)

    sampled = [_folded(names[run.path], table, is_open=run is runs[0]) for run in runs if (table := _samples(run))]
    parts += ["<h2>Samples</h2>", *sampled] if sampled else []
    common = [
        [escape(name), escape(value)] for name, value in settings_of(runs[0]).items() if name not in groups[0].differing
    ]
    parts += ["<h2>Settings</h2>", _folded("In common" if groups[1:] else "All", _table([], common))]
    return "\n".join(parts) + "\n</html>\n"


def _ranking(groups: Sequence[Group]) -> str:
    heads, *rows = ranking(groups)
    name = heads.index("name")
    del heads[name]
    for row in rows:
        row[0] += f". {row.pop(name)}"
    return _tables(heads, [[cell.replace(" +- ", " ± ") for cell in row] for row in rows], is_coloured=True)


def _plots(groups: Sequence[Group]) -> list[str]:
    """Return the HTML of the curves. They are drawn for each x axis, so that choosing one needs no script."""
    runs = [run for group in groups for run in group.runs]
    labelled = {
        f"{place}. {group.name}" if groups[1:] else group.name: group.runs for place, group in enumerate(groups, 1)
    }
    scores = score_names(runs)
    custom = sorted({name for run in runs for name in run.series} - {*StepStats.__dataclass_fields__, *scores})
    panels = [*plots.PANELS, *(plots.Panel(name, {name: ""}, noisy=False) for name in scores)]
    panels += [plots.Panel(name, {name: ""}) for name in custom[:_MOST_CUSTOM_PANELS]]
    parts = ["<h2>Curves</h2>", "Along"]
    for axis in plots.X_AXES:
        checked = " checked" * (axis == "step")
        parts.append(f'<input type="radio" name="x" id="{axis}"{checked}><label for="{axis}">{axis}</label>')
    for axis in plots.X_AXES:
        parts += [f'<div class="plots along {axis}">', *_images(plots.draw(each, labelled, axis) for each in panels)]
        parts.append("</div>")
    experts = (plots.draw_experts(group.runs[0], group.name) for group in groups[: plots.COLOURED])
    parts += ['<div class="plots">', *_images(experts), "</div>"]

    notes = ["Noisy curves are smoothed over 4% of their steps."]
    notes += ["The faint lines are the raw values."] * (len(runs) <= plots.FEW_RUNS)
    notes += ["A line is the mean over the seeds, and its band their range."] * (len(runs) > len(groups))
    if any(run.branch and not run.parent for run in runs):
        notes.append("A parent that was not found has no curve, and its minutes are estimated; report on it too.")
    notes += [f"{len(custom) - _MOST_CUSTOM_PANELS} more metrics are only in metrics.jsonl."] * (
        len(custom) > _MOST_CUSTOM_PANELS
    )
    if not any("forward_time_ms" in run.series for run in runs):
        notes.append("Train with <code>--profile</code> to see the time per phase.")
    return [*parts, f"<p>{' '.join(notes)}</p>"]


def _images(figures: Iterable[Figure | None]) -> Iterator[str]:
    for figure in filter(None, figures):
        content = b64encode(plots.encoded(figure, "svg")).decode()
        yield f'<img alt="{escape(figure.axes[0].get_title())}" src="data:image/svg+xml;base64,{content}">'


def _samples(run: History) -> str:
    """Return a table of the samples from a few evaluations, spread from the first to the last."""
    samples = [each for each in RunFolder(run.path).samples() if each["step"] <= run.last_step]
    steps = sorted({each["step"] for each in samples})
    shown = {steps[place] for place in np.linspace(0, len(steps) - 1, _MOST_SAMPLED_STEPS, dtype=int) if steps}
    rows = [
        [
            f"{each['step']:,}",
            f"<b>{escape(each['prompt'])}</b>{escape(each['text'])}",
            escape(str(each.get("reward", ""))),
        ]
        for each in samples
        if each["step"] in shown
    ]
    heads = ["step", "prompt and continuation", "reward" * any(row[2] for row in rows)]
    return _table(heads, rows, "samples") if rows else ""


def _figures(run: History, scores: list[str]) -> list[str]:
    def last(name: str, layout: str) -> str:
        return format(run[name].values[-1], layout) if name in run.series else ""

    steps = f"{run.last_step:,}" if run.is_finished else f"{run.last_step:,} of {run.planned_steps:,}"
    speed = f"{np.median(run['tokens_per_s'].values):,.0f}" if "tokens_per_s" in run.series else ""
    skipped = ", ".join(f"{step:.0f}" for step in run.skipped[:5]) or "none"
    if len(run.skipped) > 5:
        skipped += f" and {len(run.skipped) - 5:,} more"
    return [
        steps,
        last("tokens", ",.0f"),
        *(last(name, ".4f") for name in ("loss", "val_loss", "val_bpb", *scores)),
        speed,
        skipped,
    ]


def _folded(summary: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{escape(summary)}</summary>{content}</details>"


def _tables(heads: list[str], rows: list[list[str]], is_coloured: bool = False) -> str:
    """Spread the columns that have any text over as many tables as the page's width needs. Each repeats the first."""
    first, *others = ((head, cells) for head, *cells in zip(heads, *rows, strict=True) if any(cells))
    parts = [[first]]
    for column in others:
        if parts[-1][1:] and _width([*parts[-1], column]) > _PAGE_WIDTH:
            parts.append([first])
        parts[-1].append(column)
    return "\n".join(_folding_table(columns, is_coloured) for columns in parts)


def _width(columns: list[tuple[str, list[str]]]) -> int:
    return sum(2 + max(map(len, [*head.split(), *cells])) for head, cells in columns)


def _folding_table(columns: list[tuple[str, list[str]]], is_coloured: bool) -> str:
    heads, width = [escape(head) for head, _ in columns], min(_width(columns), _PAGE_WIDTH)
    rows = [list(map(escape, row)) for row in zip(*(cells for _, cells in columns), strict=True)]
    for index, row in enumerate(rows if is_coloured else []):
        row[0] = f'<span style="color: {plots.colour(index)}">■</span> {row[0]}'
    return f'{_FOLDING.format(width=width)}<div style="container: w{width} / inline-size">{_table(heads, rows)}</div>'


def _table(heads: list[str], rows: Iterable[list[str]], kind: str = "") -> str:
    """Return an HTML table of cells that are already escaped."""
    lines = ["".join(f"<th>{cell}</th>" for cell in heads)]
    for row in rows:
        line = ""
        for head, cell in zip_longest(heads, row, fillvalue=""):
            may_break = ' class="long"' * (len(cell) > 24)  # a path may break anywhere, and a figure never
            line += f'<td data-head="{head}"{may_break}>{cell}</td>'
        lines.append(line)
    return (
        f'<div class="table {kind}"><table>'
        + "\n".join(f"<tr>{line}</tr>" for line in lines if line)
        + "</table></div>"
    )
