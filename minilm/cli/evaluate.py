"""`minilm eval`: one table, with a row for each model and a column for each file and task."""

import json
import math
from collections.abc import Sequence
from typing import Any

from minilm.cli.printing import say_table
from minilm.config.settings import Config, coerce
from minilm.errors import InputError
from minilm.pretrained.model import open_models
from minilm.runtime.group import Runtime
from minilm.scores.tasks import open_tasks
from minilm.tools.evaluation import Figures, measure_saved
from minilm.tools.texts import open_texts


def evaluate(
    models: list[str],
    data_path: list[str],
    tasks: list[str] | None,
    limit: int | None,
    tokenizer: str | None,
    device: str,
    as_json: bool,
    **settings: Any,
) -> None:
    if limit and not tasks:
        raise InputError("--limit takes a sample of each task; give --tasks, or omit it")
    # Everything is opened first, so that a mistake in the last name does not come after an hour's work.
    given = {name: coerce(name, value) for name, value in settings.items() if value is not None}
    runtime, saved = Runtime(device), open_models(models, tokenizer)
    fingerprints = {each.require_tokenizer().fingerprint() for each in saved}
    texts = [open_texts(each, data_path, given, each is saved[0]) if data_path or not tasks else {} for each in saved]
    if data_path and len(fingerprints) > 1 and any(text.source.tokenised for text in texts[0].values()):
        raise InputError("--data_path has token ids, and the models' tokenizers differ; give the text")
    questions, length = open_tasks(tasks or [], Config(**given), limit=limit), given.get("max_seq_len")
    results = [measure_saved(each, own, questions, length, runtime) for each, own in zip(saved, texts, strict=True)]

    if as_json:
        named = [{"model": name} | figures for name, figures in zip(models, results, strict=True)]
        text = json.dumps({"models": named} if named[1:] else results[0])
        print(json.dumps(json.loads(text, parse_constant=lambda _: None)))  # JSON has no NaN
    elif results[1:] or tasks or len(results[0]["by_source"]) > 1:
        say_table(_table(models, results), _notes(models, results))
    else:
        print(_line(results[0]))


def _line(figures: Figures) -> str:
    unit = "pairs" if "pairs" in figures else "tokens"
    measured = [name for name in figures if name not in (unit, "bytes", "skipped", "max_seq_len", "by_source")]
    line = "  ".join(f"{name} {figures[name]:.{2 if name == 'perplexity' else 4}f}" for name in measured)
    line += f"  over {figures[unit]:,} {unit} at a length of {figures['max_seq_len']:,}"
    return line + (f"; {figures['skipped']:,} record(s) were skipped" if figures.get("skipped") else "")


def _table(models: Sequence[str], results: Sequence[Figures]) -> list[list[str]]:
    columns = [["", "", *models, "chance"], ["", "context", *(f"{each['max_seq_len']:,}" for each in results), ""]]
    for name in dict.fromkeys(name for each in results for name in each.get("by_source", ())):
        found = [each["by_source"].get(name, {}) for each in results]
        key, heading = ("bpb", "bits/byte") if any("bpb" in each for each in found) else ("loss", "loss")
        columns.append([name, heading, *(f"{each[key]:.4f}" if key in each else "" for each in found), ""])
    for name, first in results[0].get("scores", {}).items():
        scores = [each["scores"][name] for each in results]
        columns.append([name, f"% of {first['count']:,}", *map(_accuracy, scores), f"{100 * first['chance']:4.1f}"])
        columns.append(["", "bits/byte", *(f"{each['bpb']:.4f}" for each in scores), ""])
    rows = [list(row) for row in zip(*columns, strict=True)]
    return rows if "scores" in results[0] else rows[:-1]


def _accuracy(scores: Figures) -> str:
    error = "" if math.isnan(scores["stderr"]) else f" +- {100 * scores['stderr']:.1f}"
    return f"{100 * scores['accuracy']:4.1f}{error}"


def _notes(models: Sequence[str], results: Sequence[Figures]) -> list[str]:
    notes = []
    for model, figures in zip(models, results, strict=True):
        cut = [f"{own['truncated']:,} of {name}" for name, own in figures.get("scores", {}).items() if own["truncated"]]
        if cut:
            notes.append(f"{model}: questions that exceed its context lost their beginning: {', '.join(cut)}")
        if figures.get("skipped"):
            notes.append(f"{model}: {figures['skipped']:,} record(s) were skipped")
    if len({each.get("bytes") for each in results}) > 1:
        notes.append("The models were not measured on the same text, so their bits per byte on it do not compare.")
    return notes
