"""`minilm tokenizer` and `minilm prepare`, which make files from data."""

import re
import signal
import sys
from pathlib import Path
from typing import Any

from minilm.cli.printing import say
from minilm.config.settings import Config
from minilm.data.notices import warn_about
from minilm.data.sources import check_samples, named_tokenizer, new_tokenizer, open_sources
from minilm.data.survey import Pass
from minilm.data.survey import prepare as write_token_files
from minilm.errors import InputError
from minilm.files import holds_a_model, user_path, write_json, write_text, writing


def tokenizer(**settings: Any) -> None:
    config = Config(**settings)
    folder = user_path(config.out_dir)
    if holds_a_model(folder):
        raise InputError(f"{folder} holds a run or a model, which needs its own tokenizer; change --out_dir")
    for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        if file.exists() and not config.overwrite:
            raise InputError(f"{file} exists; change --out_dir, or add --overwrite")
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise InputError(f"{folder} is a file, or lies in one; give --out_dir a folder")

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


def prepare(out: str, **settings: Any) -> None:
    config = Config(**settings)
    prefix = user_path(re.sub(r"\.(bin|idx)$", "", out))
    if not prefix.name or prefix.is_dir() or out.endswith(("/", "\\")):
        raise InputError(f"--out {out} is a folder; give the files' prefix, such as {prefix / 'corpus'}")
    ids_path, index_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    for file in (ids_path, index_path):
        if file.exists() and not config.overwrite:
            raise InputError(f"{file} exists; change --out, or add --overwrite")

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
