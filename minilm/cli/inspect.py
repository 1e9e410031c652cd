"""`minilm inspect`: what training would read, and what it would skip."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from minilm.cli.printing import quoted, show_survey, skipped_lines
from minilm.config.settings import Config, reads_examples
from minilm.data.notices import warn_about
from minilm.data.source import Source
from minilm.data.sources import named_tokenizer, open_sources
from minilm.data.survey import Pass, Segment, Survey, segments
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.leaves import STAGES
from minilm.tools.any_stage import open_any_stage


def inspect(as_json: bool, dump: bool, **settings: Any) -> None:
    if as_json and dump:
        raise InputError("--json and --dump both claim the output; give one of them")
    config = Config(**settings)
    if "reward" in STAGES[config.stage].flags:
        raise InputError(f"{config.stage} learns what it samples; to inspect prompts with answers, use --stage sft")

    if config.init_from or config.vision_tower:
        from minilm.cli.conversations import follow_model  # torch, which plain text need not wait for

        config, tokenizer = follow_model(config)
    else:
        tokenizer = named_tokenizer(config)
    if "stage" in settings:
        sources = open_sources(config, "data_path", tokenizer)
    else:
        config = replace(config, stage="sft" if config.chat_template else "pretrain")
        config, sources = open_any_stage(config, tokenizer, prefers_examples=bool(config.init_from))

    if reads_examples(config):
        from minilm.cli.conversations import inspect_examples

        inspect_examples(config, tokenizer, sources, as_json, dump)
    else:
        _inspect_text(config, tokenizer, sources, as_json, dump)


def _inspect_text(
    config: Config, tokenizer: Tokenizer | None, sources: Sequence[Source], as_json: bool, dump: bool
) -> None:
    warn_about(sources, tokenizer)
    passes = [Pass(source, False if dump else None) for source in sources]
    if dump:
        for each in passes:
            _dump(segments(each, tokenizer if each.source.tokenised else None))
            each.tally.warn()
    else:
        survey = Survey.of(passes, tokenizer)
        special = {source.name: source.special_tokens for source in sources if source.special_tokens.places}
        found = survey.to_json() | {"special_tokens": {name: dict(each.places) for name, each in special.items()}}
        rows = {
            "special": list(map(str, special.values())),
            "documents": [f"{survey.documents:,}"],
            "bytes": ["give --tokenizer to count" if survey.bytes is None else f"{survey.bytes:,}"],
            "tokens": ["give --tokenizer to count" if survey.tokens is None else f"{survey.tokens:,}"],
            "skipped": skipped_lines(found),
            "lengths": _lengths(survey) if survey.lengths else [],
            "samples": list(map(quoted, survey.samples)),
        }
        show_survey(sources, found, rows, as_json)
    for each in passes:
        each.check(config.max_bad_records)


def _dump(stream: Iterable[Segment]) -> None:
    """Print each document as a JSON string, or an array of ids. It is streamed, since it may not fit in memory."""
    begun = False
    for text, ids, ends_document in stream:
        if text is None and ids is not None:
            opening, content, closing = ", " if begun else "[", str(ids.tolist())[1:-1], "]\n"
        else:
            opening, content, closing = "" if begun else '"', quoted(text or "")[1:-1], '"\n'
        sys.stdout.write(opening + content + (closing if ends_document else ""))
        begun = not ends_document


def _lengths(survey: Survey) -> list[str]:
    """Return the quantiles of the documents' lengths, and a histogram by powers of two."""
    by_power: Counter[int] = Counter()
    for length, count in survey.lengths.items():
        by_power[length.bit_length()] += count
    histogram = [
        f"< {1 << power:<12,}{by_power[power]:>12,} {'#' * round(40 * by_power[power] / max(by_power.values()))}"
        for power in range(min(by_power), max(by_power) + 1)
    ]
    quantiles = ", ".join(f"{name} {length:,}" for name, length in survey.quantiles().items())
    return [f"in {survey.unit}: {quantiles}", *histogram]
