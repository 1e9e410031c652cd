"""The commands other than `pretrain`."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from minilm.config import Config
from minilm.config.parse import RUN_FILE
from minilm.config.settings import DEFAULT_VOCAB_SIZE, SETTINGS
from minilm.errors import InputError, suggestion
from minilm.storage import write_json, write_text, writing


class _Parser(argparse.ArgumentParser):
    """Takes flags with `_` or `-`, and fails with one message instead of the usage."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(f"minilm {name}", description=description, allow_abbrev=False)
        self.flags: list[str] = []

    def flag(self, name: str, help: str = "", **options: Any) -> None:
        self.flags.append(name)
        help = (help or SETTINGS[name].metadata["help"]) + (" [%(default)s]" if options.get("default") else "")
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), help=help, **options)

    def read(self, args: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_args(args)
        if unknown:
            self.error(f"unknown argument {unknown[0]}" + suggestion(unknown[0].lstrip("-"), self.flags, "--"))
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _between(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    convert.__name__ = kind.__name__  # argparse's message for a ValueError names it
    return convert


def tokenizer(args: Sequence[str]) -> None:
    """Train a byte-level BPE tokenizer"""
    parser = _Parser("tokenizer", tokenizer.__doc__)
    parser.flag("data_path", nargs="+", default=[])
    parser.flag("text_field")
    parser.flag("vocab_size", "entries", default=DEFAULT_VOCAB_SIZE)
    parser.flag("eos_token", "token that ends a document", default="<|endoftext|>")
    parser.flag("out_dir", "folder for tokenizer.json", required=True)
    parser.flag("overwrite", "replace a tokenizer that is there", action="store_true")
    config = Config(**vars(parser.read(args)))
    folder = Path(config.out_dir).expanduser()
    if (folder / RUN_FILE).exists():
        raise InputError(f"{folder} holds a run, which needs its own tokenizer; change --out_dir")
    for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        if file.exists() and not config.overwrite:
            raise InputError(f"{file} exists; change --out_dir, or add --overwrite")
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise InputError(f"{folder} is a file, or lies in one; give --out_dir a folder")

    from minilm.data import open_corpus
    from minilm.tokenizer import TRAINING_BYTES, Tokenizer

    texts = open_corpus(config, "data_path").texts(TRAINING_BYTES)
    trained = Tokenizer.train(texts, config.vocab_size or DEFAULT_VOCAB_SIZE, config.eos_token)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "tokenizer.json", trained.definition)
        write_json(folder / "tokenizer_config.json", {"eos_token": trained.eos_token})
    print(f"wrote {folder / 'tokenizer.json'} with {trained.vocab_size:,} entries")


def evaluate(args: Sequence[str]) -> None:
    """Measure a run's loss, perplexity and bits per byte"""
    parser = _Parser("eval", evaluate.__doc__)
    parser.add_argument("run", help="a run folder")
    parser.flag("data_path", "files, folders or globs; by default the run's validation data", nargs="+")
    parser.flag("text_field")
    parser.flag("device", default="auto")
    parser.flag("json", "print one JSON object", action="store_true")
    options = parser.read(args)

    from minilm.data import ValidationSet, open_corpora, open_corpus
    from minilm.evaluate import evaluate as measure
    from minilm.loading import load
    from minilm.run import RunFolder
    from minilm.runtime import Runtime

    folder = RunFolder(options.run)
    record, config = folder.record(), folder.config()
    if options.data_path:
        corpus = open_corpus(replace(config, data_path=options.data_path, text_field=options.text_field), "data_path")
    elif config.val_path:
        corpus = open_corpus(config, "val_path")
    else:
        training, corpus = open_corpora(config)
        if not record.fixed["data_path"].startswith(training.fingerprint()):
            raise InputError("the run's data has changed, so its held-out part is gone; give --data_path")
    runtime = Runtime(options.device)
    model, vocabulary = load(options.run, str(runtime.device))
    data = ValidationSet(corpus, vocabulary)
    data.tally.check(config.max_bad_records)
    data.tally.warn()
    loss, bpb = measure(model, data, config.batch_size, runtime)
    perplexity = math.inf if loss > 700 else math.exp(loss)
    result = {"loss": loss, "perplexity": perplexity, "bpb": bpb, "tokens": data.tokens, "bytes": data.bytes}
    if options.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in result.items()}))
    else:
        print(f"loss {loss:.4f}  perplexity {perplexity:.2f}  bpb {bpb:.4f}  over {data.tokens:,} tokens")


def generate(args: Sequence[str]) -> None:
    """Continue a prompt with a run's model"""
    parser = _Parser("generate", generate.__doc__)
    parser.add_argument("run", help="a run folder")
    parser.flag("prompt", "text to continue", default="")
    parser.flag("max_new_tokens", "most tokens to add", type=_between(int, 0), default=200)
    parser.flag("temperature", "0 always takes the likeliest token", type=_between(float, 0), default=0.8)
    parser.flag("top_k", "choose among this many tokens; 0 means all", type=_between(int, 0), default=0)
    parser.flag("top_p", "choose among tokens of this total probability", type=_between(float, 0, 1), default=0.95)
    parser.flag("seed", "makes the sample repeatable", type=_between(int, 0, 2**63))
    parser.flag("device", default="auto")
    options = vars(parser.read(args))
    run, device, prompt = (options.pop(name) for name in ("run", "device", "prompt"))
    if prompt.encode(errors="replace").decode() != prompt:
        raise InputError("--prompt is not valid text in this terminal's encoding")

    from minilm.generate import generate as continue_prompt
    from minilm.loading import load

    model, vocabulary = load(run, device)
    ids = vocabulary.encode(prompt)
    with suppress(BrokenPipeError):  # as with `| head`
        for text in chain([prompt], vocabulary.decode_stream(ids, continue_prompt(model, vocabulary, ids, **options))):
            print(text, end="", flush=True)
        print()


def replay(args: Sequence[str]) -> None:
    """Run a skipped step again and name where its first non-finite value appears"""
    parser = _Parser("replay", replay.__doc__)
    parser.add_argument("incident", type=Path, help="a folder in a run's incidents/")
    parser.flag("device", default="auto")
    options = parser.read(args)

    from minilm.replay import replay as run_again

    print(run_again(options.incident, options.device))
