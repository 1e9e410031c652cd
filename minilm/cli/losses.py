"""The columns of `minilm eval` that are text: a model's loss on each source, and on all of them together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minilm.cli.data import open_any_stage
from minilm.config.model import usual_length
from minilm.config.settings import Config, reads_examples
from minilm.data.digests import Digests
from minilm.data.held_out import open_data
from minilm.data.notices import warn_about
from minilm.data.paths import weighted
from minilm.data.source import Source
from minilm.data.sources import MOST_NAMED, check_samples, open_sources
from minilm.data.special_tokens import ANYWHERE, SpecialTokens
from minilm.data.tokenizer import Tokenizer
from minilm.data.validation import short_names
from minilm.errors import InputError, log
from minilm.leaves import STAGES
from minilm.pretrained.load import load_saved
from minilm.pretrained.model import Pretrained
from minilm.run.folder import RunFolder
from minilm.runtime.group import Runtime
from minilm.tools.inference import measure, perplexity


class Text(NamedTuple):
    source: Source
    config: Config  # with the stage that reads it


def open_text(saved: Pretrained, paths: Sequence[str], given: Mapping[str, Any], remarks: bool) -> dict[str, Text]:
    """Open each of the `paths` by itself, or else the run's validation data. `given` are the command's settings."""
    config = saved.run.config() if saved.run else Config(_vision=saved.settings.get("_vision"))
    if paths:
        length = usual_length(saved.inherited["context"])
        config = replace(config, text_field=None, encoding=None, max_samples=None, max_seq_len=length)
    config = replace(config, **given)
    tokenizer = saved.require_tokenizer().parsing(bool(config.parse_special_tokens))
    if paths:
        texts = _given_data(config, paths, tokenizer, remarks)
    elif config.stage == "grpo":
        raise InputError(f"{saved.source} was validated by a reward, which only grpo runs; give --data_path or --tasks")
    elif saved.run:
        sources = _validation_data(saved.run, tokenizer, "parse_special_tokens" in given)
        texts = [Text(part, config) for source in sources for part in _by_path(source)]
    else:
        raise InputError(f"{saved.source} is no run, so it has no validation data; give --data_path or --tasks")
    warn_about([text.source for text in texts if not reads_examples(text.config)], tokenizer)
    return dict(zip(short_names([text.source.name for text in texts]), texts, strict=True))


def _given_data(config: Config, paths: Sequence[str], tokenizer: Tokenizer, remarks: bool) -> list[Text]:
    groups = [group for _, group in weighted(paths, "data_path")]
    if len(groups) == 1 and len(groups[0]) <= MOST_NAMED:
        groups = [[path] for path in groups[0]]
    texts: dict[object, Text] = {}
    for group in groups:
        own, (source,) = open_any_stage(replace(config, data_path=group, stage="pretrain"), tokenizer)
        if STAGES[config.stage].reader == STAGES[own.stage].reader:  # the data is of the kind that the run trained on
            own = replace(own, stage=config.stage)
        check_samples([source], "data_path", config.max_bad_records)
        advice = [f"{source.name}: measuring its training split; name another to measure that"]
        for remark in source.remarks() + advice * bool(source.open_validation) if remarks else ():
            log.warning("%s", remark)
        texts.setdefault(tuple(source.files) or source.name, Text(source, own))  # a token file has two names
    if len({text.config.stage for text in texts.values()}) > 1:
        raise InputError("--data_path has records of several kinds, such as text and conversations; measure each alone")
    return list(texts.values())


def _validation_data(run: RunFolder, tokenizer: Tokenizer, overrules_parsing: bool) -> list[Source]:
    record = run.record()
    config = run.config()
    if config.val_path:  # which needs no training data
        sources = open_sources(config, "val_path", tokenizer, record.data.val_sources)
        check_samples(sources, "val_path", config.max_bad_records)
        sources = [replace(source, without=Digests.from_text(record.data.trained)) for source in sources]
    else:
        _, sources, now = open_data(config, None, tokenizer, record.data)
        if now.identity(config) != record.data.identity(config):
            raise InputError(
                "the run's data has changed or came from Python, so its held-out part is gone; give --data_path"
            )
    sources = [source for source in sources if source.has_documents()]
    if not sources:
        raise InputError(f"{run.path} has no validation data; give --data_path")
    places = {tokenizer.eos_token: ANYWHERE} if tokenizer.parses_special_tokens else {}
    special_tokens = SpecialTokens(places, tokenizer.eos_token, tokenizer.eos_id)
    return [replace(source, special_tokens=special_tokens) for source in sources] if overrules_parsing else sources


def _by_path(source: Source) -> list[Source]:
    """Divide a source of validation data by the paths that the user gave, as a run does for `val_loss/NAME`."""
    files = list(zip(source.paths_by_file, source.by_file, strict=True))
    shares = {path: [parts for own, parts in files if own == path] for path in source.paths_by_file}
    return [
        replace(source, name=path, by_file=own, paths_by_file=[path] * len(own)) for path, own in shares.items()
    ] or [source]


def measure_text(saved: Pretrained, texts: Mapping[str, Text], runtime: Runtime) -> dict[str, Any]:
    config = next(iter(texts.values())).config
    if reads_examples(config):
        from minilm.cli.conversations import evaluate_examples

        by_source = {name: evaluate_examples(saved, config, [text.source], runtime) for name, text in texts.items()}
    else:
        model, tokenizer = load_saved(saved, str(runtime.device))
        tokenizer = tokenizer.parsing(bool(config.parse_special_tokens))
        by_source = {name: measure(model, tokenizer, [text.source], config) for name, text in texts.items()}
    by_source = {name: each | {"max_seq_len": config.max_seq_len} for name, each in by_source.items()}
    return _together(list(by_source.values())) | {"by_source": by_source}


def _together(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    """Add up the sources' sizes, and average their other figures by size."""
    if len(parts) == 1:
        return parts[0]
    sizes: dict[str, float] = {
        name: sum(each[name] for each in parts) for name in ("tokens", "bytes", "pairs", "skipped") if name in parts[0]
    }

    def mean(name: str) -> float:
        unit = "pairs" if "pairs" in sizes else "bytes" if name == "bpb" else "tokens"
        return sum(each[name] * each[unit] for each in parts) / max(sizes[unit], 1)

    whole = {name: sizes[name] if name in sizes else mean(name) for name in parts[0]}
    whole["max_seq_len"] = parts[0]["max_seq_len"]
    return whole | {"perplexity": perplexity(whole["loss"])} if "perplexity" in whole else whole
