"""Opening the text that `minilm eval` measures: each of the given paths, or else a run's validation data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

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
from minilm.pretrained.model import Pretrained
from minilm.run.folder import RunFolder
from minilm.tools.any_stage import open_any_stage


class Text(NamedTuple):
    source: Source
    config: Config  # with the stage that reads it


def open_texts(saved: Pretrained, paths: Sequence[str], given: Mapping[str, Any], remarks: bool) -> dict[str, Text]:
    """Open each of the `paths` by itself, or else the run's validation data. `given` are the command's settings."""
    config = saved.run.config() if saved.run else Config(_vision=saved.settings.get("_vision"))
    if paths:
        length = usual_length(saved.inherited["context"])
        config = replace(config, text_field=None, encoding=None, max_samples=None, max_seq_len=length)
    config = replace(config, **given)
    tokenizer = saved.require_tokenizer().parsing(bool(config.parse_special_tokens))
    if paths:
        texts = _given_data(config, paths, tokenizer, remarks)
    elif "reward" in STAGES[config.stage].flags:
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
        for remark in source.remarks() if remarks else ():
            log.warning("%s", remark)
        if remarks and source.open_validation:
            log.warning("%s: measuring its training split; name another to measure that", source.name)
        texts.setdefault(tuple(source.files) or source.name, Text(source, own))  # a token file has two names
    if len({text.config.stage for text in texts.values()}) > 1:
        raise InputError("--data_path has records of several kinds, such as text and conversations; measure each alone")
    return list(texts.values())


def _validation_data(run: RunFolder, tokenizer: Tokenizer, overrules_parsing: bool) -> list[Source]:
    record, config = run.record(), run.config()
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
