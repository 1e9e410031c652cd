"""Dividing a run's data into training and validation, so that no document is in both."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from minilm.config.settings import Config, reads_examples, split_bounds
from minilm.data import order
from minilm.data.choices import DataRecord, EarlierSource
from minilm.data.digests import Digests
from minilm.data.leaks import keep_apart
from minilm.data.order import BlockCorpus, StreamedCorpus
from minilm.data.source import Source
from minilm.data.sources import open_given, open_sources
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError

_ENOUGH_RECORDS, _LARGEST_SHARE = 50, 0.1  # to hold out


class Data(NamedTuple):
    training: list[Source]
    validation: list[Source]  # `val_path`'s; or else one for each source of `training`, which may be empty
    record: DataRecord


def open_data(
    config: Config,
    rows: Any = None,
    tokenizer: Tokenizer | None = None,
    stored: DataRecord | None = None,
    resumes: bool = False,
) -> Data:
    """Open a run's training and validation data, keeping the choices that are `stored`.

    `rows` stand in for `data_path`. `tokenizer` is None if it is yet to be trained.
    """
    record = stored or DataRecord()
    sources, given = _open(config, rows, tokenizer, record)
    training, own = map(list, zip(*(_divide(source, config) for source in sources), strict=True))
    validation, reopen = given or own, partial(_reopen, config, tokenizer)

    compared = " ".join(source.fingerprint for source in (*training, *validation))
    is_settled = all(source.is_known for source in (*sources, *given)) and record.compared in (None, compared)
    if not is_settled:
        record = keep_apart(config, tokenizer, record, training, validation, reopen, resumes)
    kept_out, trained = Digests.from_text(record.kept_out), Digests.from_text(record.trained)

    if not is_settled:
        for place, source in enumerate(training):
            is_new = source.choices.holds_out and not source.is_known
            if is_new and not replace(own[place], without=trained).has_documents():  # so it is all trained on
                training[place], own[place] = _divide(sources[place].with_choices(holds_out=False), config)
            _require_something_left(replace(training[place], without=kept_out), config)
    for earlier in record.earlier:
        if earlier.validates and not given and (reopened := reopen(earlier)):
            validation.append(reopened[1])

    record = replace(
        record,
        sources=[source.choices for source in training],
        val_sources=[source.choices for source in given],
        weights=[source.weight for source in training],
        trains_on_all=bool(config.val_path) or all(source.validates_on_its_split for source in training),
        from_python=rows is not None,
        compared=compared,
    )
    return Data(
        [replace(source, without=kept_out) for source in training],
        [replace(source, without=trained) for source in validation],
        record,
    )


def _open(
    config: Config, rows: Any, tokenizer: Tokenizer | None, record: DataRecord
) -> tuple[list[Source], list[Source]]:
    """Open the sources of `data_path` and of `val_path`, leaving the files of the latter out of the former."""
    given = open_sources(config, "val_path", tokenizer, record.val_sources) if config.val_path else []
    if rows is None:
        files = {file.resolve() for source in given for file in source.files}
        sources = open_sources(config, "data_path", tokenizer, record.sources, without=files)
    else:
        sources = [open_given(config, rows, tokenizer, record.sources)]
    if {source.fingerprint for source in sources if not source.files} & {source.fingerprint for source in given}:
        raise InputError("--val_path is the same data set as --data_path; name another split, or leave it out")
    return [source.shuffled_whole() for source in sources], given


def _divide(source: Source, config: Config) -> tuple[Source, Source]:
    """Divide a source into training and validation data. The latter is its validation split, or a held-out part."""
    validation = None
    if config.split:
        training_end, validation_end = split_bounds(config.split)
        if validation_end > training_end:
            source = source.with_choices(holds_out=False)
            validation = None if config.val_path else _cut(source, config, training_end, validation_end)
        source = _cut(source, config, 0, training_end)

    holds_out = source.choices.holds_out
    if holds_out or (holds_out is None and not config.val_path and not source.open_validation):
        share = source.choices.held_out_share or _share_to_hold_out(source, config)
        source = source.with_choices(held_out_share=share)
        kept, held_out = (replace(source, corpus=part) for part in source.corpus.hold_out(share))
        if holds_out or kept.has_documents():
            return kept.with_choices(holds_out=True), held_out.with_choices(holds_out=True)
    elif source.open_validation and not config.val_path:
        validation = replace(source.open_validation(), weight=source.weight, special_tokens=source.special_tokens)
    source = source.with_choices(holds_out=False)
    return source, validation or replace(source, corpus=StreamedCorpus([]))


def _share_to_hold_out(source: Source, config: Config) -> float:
    """Return the share to hold out. Fine-tuning may need more, since 1% of a few hundred records says little."""
    if not reads_examples(config) or not source.corpus.size or not source.usual_sample:
        return order.HELD_OUT_SHARE
    sizes = [item.size for item in source.usual_sample]
    records = min(_ENOUGH_RECORDS, _LARGEST_SHARE * source.corpus.size / max(statistics.mean(sizes), 1))
    # Use the median: a few very long records would raise the mean until all the others were held out.
    return min(max(order.HELD_OUT_SHARE, records * statistics.median(sizes) / source.corpus.size), _LARGEST_SHARE)


def _cut(source: Source, config: Config, low: float, high: float) -> Source:
    readers: Sequence[Any] = source.corpus.readers if isinstance(source.corpus, BlockCorpus) else []
    if not readers or not all(hasattr(reader, "part") for reader in readers):
        kind = "has records" if source.tokenised else "is text"
        raise InputError(f"--split cuts token files, and {source.name} {kind}; use --val_path or `minilm prepare`")
    parts = [reader.part(low, high) for reader in readers]
    size = sum(part.size for part in parts)
    if not size:
        sequences, purpose = sum(reader.sequences for reader in readers), "validation" if low else "training"
        raise InputError(
            f"--split {config.split} leaves none of the {sequences:,} sequences of {source.name} for {purpose}"
        )
    return replace(source, corpus=BlockCorpus(parts, order.piece_size(size, source.choices.seq_len)))


def _require_something_left(source: Source, config: Config) -> None:
    if not source.has_documents() and replace(source, without=Digests()).has_documents():
        advice = "leave out --val_path" if config.val_path else "give --data_path only the training files"
        unit = "prompt" if reads_examples(config) else "document"
        raise InputError(
            f"the validation data has every {unit} of {source.name}, so none is left to train on; {advice}"
        )


def _reopen(config: Config, tokenizer: Tokenizer | None, earlier: EarlierSource) -> tuple[Source, Source] | None:
    """Open an earlier source again and divide it. Return None if it is gone or has changed."""
    config = replace(config, **earlier.settings)
    with suppress(InputError):
        (source,), _ = _open(config, None, tokenizer, DataRecord([earlier.choices]))
        if source.is_known:
            return _divide(source, config)
    return None
