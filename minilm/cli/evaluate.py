"""`minilm eval`: one table, with a row for each model and a column for each file and task."""

import argparse
import json
import math
from collections.abc import Sequence
from typing import Any

from minilm.cli import between, say_table
from minilm.cli.models import MODEL, TOKENIZER
from minilm.config.flags import Parser
from minilm.config.settings import Config, coerce
from minilm.errors import InputError

Figures = dict[str, Any]


def evaluate(args: Sequence[str]) -> None:
    """Measure models: the loss and bits per byte on text, and the scores on tasks"""
    parser = Parser("eval", evaluate.__doc__)
    parser.add_argument("models", nargs="+", metavar="model", help=MODEL)
    parser.flag(
        "data_path",
        "files, folders, globs or hf:NAME; without tasks, by default the run's validation data",
        nargs="+",
        action="extend",
    )
    parser.flag("tasks", "benchmarks such as arc_easy or blimp, or files of questions", nargs="+", action="extend")
    parser.flag("limit", "score a sample of so many questions of each task, always the same", type=between(int, 1))
    parser.flag("tokenizer", TOKENIZER)
    parser.flag("text_field")
    parser.flag("encoding")
    parser.flag("quoting", default="auto")
    parser.flag("max_bad_records")
    parser.flag("parse_special_tokens", nargs="?", const=True)
    parser.flag(
        "max_seq_len",
        "tokens per sequence; by default the model's context, for text up to 2048, or on its validation data the run's",
    )
    parser.flag("device", default="auto")
    parser.flag("json", "print one JSON object", action="store_true")
    options = parser.read(args)
    if options.limit and not options.tasks:
        raise InputError("--limit takes a sample of each task; give --tasks, or omit it")
    results = _measure(options)

    if options.json:
        models = [{"model": name} | figures for name, figures in zip(options.models, results, strict=True)]
        text = json.dumps({"models": models} if models[1:] else results[0])
        print(json.dumps(json.loads(text, parse_constant=lambda _: None)))  # JSON has no NaN
    elif results[1:] or options.tasks or len(results[0]["by_source"]) > 1:
        say_table(_table(options.models, results), _notes(options.models, results))
    else:
        print(_line(results[0]))


def _measure(options: argparse.Namespace) -> list[Figures]:
    from minilm.cli.losses import measure_text, open_text
    from minilm.pretrained.load import load_saved
    from minilm.pretrained.model import open_models
    from minilm.runtime.group import Runtime
    from minilm.scores.tasks import open_tasks
    from minilm.tools.inference import score_tasks

    # Everything is opened first, so that a mistake in the last name does not come after an hour's work.
    names = "text_field", "encoding", "quoting", "max_bad_records", "parse_special_tokens", "max_seq_len"
    given = {name: coerce(name, value) for name in names if (value := getattr(options, name)) is not None}
    runtime, models = Runtime(options.device), open_models(options.models, options.tokenizer)
    tokenizers = [saved.require_tokenizer() for saved in models]
    has_text = options.data_path or not options.tasks
    texts = [open_text(saved, options.data_path, given, saved is models[0]) if has_text else {} for saved in models]
    has_ids = options.data_path and any(text.source.tokenised for text in texts[0].values())
    if has_ids and len({each.fingerprint() for each in tokenizers}) > 1:
        raise InputError("--data_path has token ids, and the models' tokenizers differ; give the text")
    tasks = open_tasks(options.tasks or [], Config(**given), limit=options.limit)

    results = []
    for saved, text in zip(models, texts, strict=True):
        figures = measure_text(saved, text, runtime) if text else {}
        if tasks:
            length = given.get("max_seq_len") or saved.inherited["context"]
            figures["scores"] = score_tasks(*load_saved(saved, str(runtime.device)), tasks, length)
            figures.setdefault("max_seq_len", length)
        results.append(figures)
    return results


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
        notes += [f"{model}: questions that exceed its context lost their beginning: {', '.join(cut)}"] * bool(cut)
        notes += [f"{model}: {figures['skipped']:,} record(s) were skipped"] if figures.get("skipped") else []
    if len({each.get("bytes") for each in results}) > 1:
        notes.append("The models were not measured on the same text, so their bits per byte on it do not compare.")
    return notes
