"""Measuring a model for `minilm eval`, `evaluate` and `score`: its loss on text or examples, and its scores."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from tqdm import tqdm

from minilm.batch import IGNORE, Batch
from minilm.config.settings import Config, reads_examples
from minilm.data.packing import Packer
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer
from minilm.data.validation import ValidationSet
from minilm.errors import InputError, printable
from minilm.finetune import dpo
from minilm.finetune.chat.batches import ExampleSet, validation_rows
from minilm.finetune.chat.template import template_of
from minilm.model.custom import cross_entropy, evaluating, generation_config_of, logits_in
from minilm.model.decoder import Decoder, Sums
from minilm.pretrained.load import load_saved
from minilm.pretrained.model import Pretrained
from minilm.runtime.group import Runtime
from minilm.scores.scoring import TOKENS_AT_ONCE, EncodedTask
from minilm.scores.tasks import Tasks
from minilm.tools.texts import Text
from minilm.trainer.task import find_task

Figures = dict[str, Any]
_TOKENS_AT_ONCE = 2048  # per batch of text, which may hold all their logits at once
_SIZES = ("tokens", "bytes", "pairs", "skipped")
_progress = partial(tqdm, delay=2, mininterval=1, leave=False, bar_format="{l_bar}{bar}| {remaining} left")


def measure_saved(
    saved: Pretrained, texts: Mapping[str, Text], tasks: Tasks, length: int | None, runtime: Runtime
) -> Figures:
    """Return a model's row of `minilm eval`. The tasks are cut to `length`, or else to its context."""
    # Examples come before the model, so that it is never in memory beside DPO's reference.
    examples = {name: _examples(saved, *text, runtime) for name, text in texts.items() if reads_examples(text.config)}
    model, tokenizer = load_saved(saved, str(runtime.device))
    by_source = {}
    for name, (source, config) in texts.items():
        if name in examples:
            by_source[name] = _measure(model, examples[name], config, source.name, batch_size=1)
            by_source[name]["skipped"] = sum(examples[name].tally.skipped.values())
        else:
            parsing = tokenizer.parsing(bool(config.parse_special_tokens))
            by_source[name] = measure_text(model, parsing, [source], config)
    figures = _together(list(by_source.values())) | {"by_source": by_source} if texts else {}
    if tasks:
        length = length or saved.inherited["context"]
        figures["scores"] = score_tasks(model, tokenizer, tasks, length)
        figures.setdefault("max_seq_len", length)
    return figures


def measure_text(model: nn.Module, tokenizer: Tokenizer, sources: Sequence[Source], config: Config) -> Figures:
    length, masks = config.max_seq_len, isinstance(model, Decoder) and generation_config_of(model).document_mask
    data = ValidationSet(sources, Packer(tokenizer, length, masks))
    data.tally.check(config.max_bad_records)
    data.tally.warn()
    return _measure(model, data, config, sources[0].name, batch_size=max(1, _TOKENS_AT_ONCE // length))


def _examples(saved: Pretrained, source: Source, config: Config, runtime: Runtime) -> ExampleSet:
    """Pack conversations, or pairs with their scores by the model that the run began with."""
    tokenizer = saved.require_tokenizer().parsing(bool(config.parse_special_tokens))
    if template_of(tokenizer.settings) is None:
        raise InputError(
            f"{saved.source} has no chat template, so conversations cannot be measured; `minilm sft` gives it one"
        )
    if config._vision and not saved.run:  # as a run from it would see the pictures
        from minilm.finetune.pictures import with_vision_config

        config = with_vision_config(config)
    task: Any = find_task(config)
    packer = task.packer(config, tokenizer, saved.inherited)
    if packer.has_pairs and not (saved.run and saved.run.record().base):
        raise InputError(f"{saved.source} is no run of `minilm dpo`, so there is no reference to measure pairs against")
    data = ExampleSet(packer, *validation_rows([source], packer, max_tokens=0))
    data.tally.require_documents(f"--data_path {source.name}")
    data.tally.check(config.max_bad_records)
    data.tally.warn()
    if packer.has_pairs:
        reference, _ = load_saved(Pretrained(saved.source, untrained=True), str(runtime.device))
        objective = dpo.Preference(config.dpo_beta, 0, runtime)
        packer.reference.update(dpo.score_pairs(reference, objective, data.batches(1), runtime))
    return data


def _measure(model: nn.Module, data: Any, config: Config, name: str, batch_size: int) -> Figures:
    """Validate as the stage does in a run, and add the data's size."""

    def forward(batch: Batch) -> Sums:
        bar.update(int((batch.targets != IGNORE).sum()))
        if getattr(model.forward, "__func__", None) is Decoder.forward:
            return model(batch)
        output = model(batch.tokens) if batch.positions is None else model(batch.tokens, positions=batch.positions)
        return {"cross_entropy": cross_entropy(logits_in(output), batch)}

    task, runtime = find_task(config), Runtime.alone(next(model.parameters()).device)
    with evaluating(model), _progress(desc=printable(name), total=data.tokens) as bar:
        found = task.validate(forward, data, config, batch_size, runtime)
    if isinstance(task, dpo.DPO):
        return found | {"pairs": data.examples, "max_seq_len": config.max_seq_len}
    others = {key: value for key, value in found.items() if not key.startswith("loss/")}  # not each file's own
    sizes = {"tokens": data.tokens, "bytes": data.bytes, "max_seq_len": config.max_seq_len}
    return {"loss": found["loss"], "perplexity": _perplexity(found["loss"])} | others | sizes


def _together(parts: Sequence[Figures]) -> Figures:
    """Add up the sources' sizes, and average their other figures by size."""
    if len(parts) == 1:
        return parts[0]

    def total(name: str) -> float:
        return sum(each[name] for each in parts)

    def mean(name: str) -> float:
        unit = "pairs" if "pairs" in parts[0] else "bytes" if name == "bpb" else "tokens"
        return sum(each[name] * each[unit] for each in parts) / max(total(unit), 1)

    whole = {name: total(name) if name in _SIZES else mean(name) for name in parts[0]}
    whole["max_seq_len"] = parts[0]["max_seq_len"]
    return whole | {"perplexity": _perplexity(whole["loss"])} if "perplexity" in whole else whole


def _perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def score_tasks(model: nn.Module, tokenizer: Tokenizer, tasks: Tasks, length: int) -> dict[str, dict[str, float]]:
    runtime, scores = Runtime.alone(next(model.parameters()).device), {}
    for name, questions in tasks.items():
        task, progress = EncodedTask(questions, tokenizer, length), partial(_progress, desc=printable(name))
        scores[name] = task.scores(task.likelihoods(model, runtime, TOKENS_AT_ONCE, progress))
    return scores
