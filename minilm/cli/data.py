"""The commands that read data, none of which needs torch."""

import argparse
import json
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from minilm.cli import say
from minilm.cli.showing import file_rows, quoted, show_rows
from minilm.config.flags import Parser
from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import SETTINGS, Config, reads_examples
from minilm.errors import InputError
from minilm.files import DATASET_INFO, holds_a_model, user_path, write_json, write_text, writing

if TYPE_CHECKING:
    from minilm.data.source import Source
    from minilm.data.survey import Segment, Survey
    from minilm.data.tokenizer import Tokenizer


def _data_parser(name: str, description: str | None, data_help: str = "") -> Parser:
    parser = Parser(name, description)
    parser.flag("data_path", data_help, nargs="+", default=[])
    parser.flag("text_field")
    parser.flag("encoding")
    parser.flag("quoting", default="auto")
    parser.flag("parse_special_tokens", nargs="?", const=True)
    parser.flag("max_bad_records", default=SETTINGS["max_bad_records"].default)
    return parser


def tokenizer(args: Sequence[str]) -> None:
    """Train a byte-level BPE tokenizer"""
    parser = _data_parser("tokenizer", tokenizer.__doc__)
    parser.flag("vocab_size", "entries", default=DEFAULT_VOCAB_SIZE)
    parser.flag("eos_token", "token that ends a document", default="<|endoftext|>")
    parser.flag("out_dir", "folder for tokenizer.json", required=True)
    parser.flag("overwrite", "replace a tokenizer that is there", action="store_true")
    config = Config(**vars(parser.read(args)))
    folder = user_path(config.out_dir)
    if holds_a_model(folder):
        raise InputError(f"{folder} holds a run or a model, which needs its own tokenizer; change --out_dir")
    for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        if file.exists() and not config.overwrite:
            raise InputError(f"{file} exists; change --out_dir, or add --overwrite")
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise InputError(f"{folder} is a file, or lies in one; give --out_dir a folder")

    from minilm.data.sources import check_samples, new_tokenizer, open_sources

    sources = [source.shuffled_whole() for source in open_sources(config, "data_path")]
    check_samples(sources, "data_path", config.max_bad_records)
    for remark in (remark for source in sources for remark in source.remarks()):
        say(remark)
    trained = new_tokenizer(config, sources)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "tokenizer.json", trained.definition)
        write_json(folder / "tokenizer_config.json", {"eos_token": trained.eos_token})
    say(f"wrote {folder / 'tokenizer.json'} with {trained.vocab_size:,} entries")


def prepare(args: Sequence[str]) -> None:
    """Tokenise data into Megatron's PREFIX.bin and PREFIX.idx"""
    parser = _data_parser("prepare", prepare.__doc__, "files, folders, globs or hf:NAME; by default Python's source")
    parser.flag("tokenizer", "tokenizer.json, folder or hub name", required=True)
    parser.flag("eos_token")
    parser.flag("bos_token", "token that begins each document; by default none")
    parser.flag("out", "PREFIX", required=True)
    parser.flag("overwrite", "replace token files that are there", action="store_true")
    options = vars(parser.read(args))
    out, config = options.pop("out"), Config(**options)
    prefix = user_path(re.sub(r"\.(bin|idx)$", "", out))
    if not prefix.name or prefix.is_dir() or out.endswith(("/", "\\")):
        raise InputError(f"--out {out} is a folder; give the files' prefix, such as {prefix / 'corpus'}")
    ids_path, index_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    for file in (ids_path, index_path):
        if file.exists() and not config.overwrite:
            raise InputError(f"{file} exists; change --out, or add --overwrite")

    from minilm.data.notices import warn_about
    from minilm.data.sources import check_samples, named_tokenizer, open_sources
    from minilm.data.survey import Pass
    from minilm.data.survey import prepare as write_token_files

    vocabulary = named_tokenizer(config)
    assert vocabulary
    source, *others = open_sources(config, "data_path", vocabulary, without={ids_path.resolve()})
    if others:
        raise InputError("token files hold no weights; prepare each source by itself, and give the weights to pretrain")
    check_samples([source], "data_path", config.max_bad_records)
    for remark in source.remarks():
        say(remark)
    warn_about([source], vocabulary)
    chunks = Pass(source, progress=True)
    before = signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # to remove the unfinished files
    try:
        documents, tokens = write_token_files(chunks, vocabulary, ids_path, index_path, config.max_bad_records)
    finally:
        signal.signal(signal.SIGTERM, before)
    chunks.tally.warn()
    if chunks.tally.skipped:
        print(chunks.tally)
    say(f"wrote {ids_path} and {index_path}: {documents:,} documents, {tokens:,} tokens")


def inspect(args: Sequence[str]) -> None:
    """Show what training would read, and what it would skip"""
    parser = _data_parser("inspect", inspect.__doc__)
    parser.flag("tokenizer", "tokenizer.json, folder or hub name, to count tokens or to decode them")
    parser.flag("eos_token")
    parser.flag("bos_token", "token that begins each document; by default none")
    parser.flag("init_from", "for conversations: the model whose tokenizer and chat template are to be used")
    parser.flag("chat_template")
    parser.flag("vision_tower")
    parser.flag("image_max_pixels")
    parser.flag(
        "max_seq_len", "for conversations: tokens in a row; by default what fits them", default=argparse.SUPPRESS
    )
    parser.flag("max_samples")
    parser.flag("stage", "pretrain, sft or dpo; by default the first that can read the data", default=argparse.SUPPRESS)
    parser.flag("json", "print one JSON object", action="store_true")
    parser.flag("dump", "print only the documents, each as a JSON string on a line", action="store_true")
    options = vars(parser.read(args))
    as_json, dump = options.pop("json"), options.pop("dump")
    if as_json and dump:
        raise InputError("--json and --dump both claim the output; give one of them")
    config = Config(**options)
    if config.stage == "grpo":
        raise InputError("inspect shows what is learnt, which grpo samples; for prompts with answers, use --stage sft")

    from minilm.data.notices import warn_about
    from minilm.data.sources import named_tokenizer
    from minilm.data.survey import Pass, Survey, segments

    if config.chat_template and "stage" not in options:
        config = replace(config, stage="sft")
    if config.vision_tower or (config.init_from and not config.tokenizer and options.get("stage") != "pretrain"):
        from minilm.cli.conversations import with_vision_of_model

        config = with_vision_of_model(config)
    for_text, vocabulary = replace(config, tokenizer=config.tokenizer or config.init_from), None
    with suppress(InputError):  # conversations have other ways to a tokenizer
        vocabulary = named_tokenizer(for_text)
    found_stage = None
    if config.init_from and "stage" not in options:
        from minilm.cli.conversations import as_conversations

        found_stage = as_conversations(config)
    config, sources = found_stage or open_any_stage(config, vocabulary, may_change="stage" not in options)
    if reads_examples(config):
        from minilm.cli.conversations import inspect_examples

        return inspect_examples(config, sources, as_json, dump)
    vocabulary = vocabulary or named_tokenizer(for_text)
    warn_about(sources, vocabulary)
    passes = [Pass(source, False if dump else None) for source in sources]
    files = [str(file) for source in sources for file in source.files]
    passed_over = [str(file) for source in sources for file in source.passed_over]
    special_tokens = {
        source.name: dict(source.special_tokens.places) for source in sources if source.special_tokens.places
    }
    with suppress(BrokenPipeError):  # as with `| head`
        if dump:
            for each in passes:
                _dump(segments(each, vocabulary if each.source.tokenised else None))
                each.tally.warn()
        elif as_json:
            found = {"files": len(files), "passed_over": passed_over, "special_tokens": special_tokens}
            print(json.dumps(Survey.of(passes, vocabulary).to_json() | found))
        else:
            _show(Survey.of(passes, vocabulary), sources)
        for each in passes:
            each.check(config.max_bad_records)


def open_any_stage(
    config: Config, tokenizer: "Tokenizer | None", may_change: bool = True
) -> tuple[Config, list["Source"]]:
    """Open `data_path`. If `config`'s stage cannot read it, switch to the stage that its records' keys suggest."""
    from minilm.data.formats.records import NoTextField
    from minilm.data.sources import open_sources

    adds_or_drops = bool(re.search(r"(^|,)\s*[+-]", config.text_field or ""))  # which only conversations take
    if may_change and (adds_or_drops or any(f"{DATASET_INFO}:" in path for path in config.data_path)):
        config = replace(config, stage="sft")
    try:
        return config, open_sources(config, "data_path", tokenizer)
    except NoTextField as refusal:
        if not may_change or not refusal.stage or (config.text_field and not adds_or_drops):
            raise
        config = replace(config, stage=refusal.stage)
    return config, open_sources(config, "data_path", tokenizer)


def _dump(stream: Iterable["Segment"]) -> None:
    """Print each document as a JSON string, or an array of ids. It is streamed, since it may not fit in memory."""
    begun = False
    for text, ids, ends_document in stream:
        if text is None and ids is not None:
            opening, content, closing = ", " if begun else "[", str(ids.tolist())[1:-1], "]\n"
        else:
            opening, content, closing = "" if begun else '"', quoted(text or "")[1:-1], '"\n'
        sys.stdout.write(opening + content + (closing if ends_document else ""))
        begun = not ends_document


def _show(survey: "Survey", sources: Sequence["Source"]) -> None:
    by_power: Counter[int] = Counter()
    for length, count in survey.lengths.items():
        by_power[length.bit_length()] += count
    histogram = [
        f"< {1 << power:<12,}{by_power[power]:>12,} {'#' * round(40 * by_power[power] / max(by_power.values()))}"
        for power in range(min(by_power, default=1), max(by_power, default=0) + 1)
    ]
    quantiles = ", ".join(f"{name} {length:,}" for name, length in survey.quantiles().items())
    reasons = [f"{count:,} {reason}" for reason, count in survey.tally.skipped.items()]
    rows = {
        **file_rows(sources),
        "special": [str(source.special_tokens) for source in sources if source.special_tokens.places],
        "documents": [f"{survey.documents:,}"],
        "bytes": ["give --tokenizer to count" if survey.bytes is None else f"{survey.bytes:,}"],
        "tokens": ["give --tokenizer to count" if survey.tokens is None else f"{survey.tokens:,}"],
        "skipped": [", ".join(reasons) or "none", *survey.tally.examples],
        "lengths": [f"in {survey.unit}: {quantiles}", *histogram] if histogram else [],
        "samples": list(map(quoted, survey.samples)),
    }
    show_rows(rows)
