"""The commands that use a saved model."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

from minilm.cli import between, say
from minilm.cli.data import open_any_stage
from minilm.config.flags import Parser
from minilm.config.model import usual_length
from minilm.config.settings import Config, coerce, reads_examples
from minilm.errors import InputError, is_valid_text, log
from minilm.files import user_path
from minilm.leaves import STAGES

if TYPE_CHECKING:
    from minilm.data.source import Source
    from minilm.data.tokenizer import Tokenizer
    from minilm.run.folder import RunFolder

_MODEL = "a run folder, one of its checkpoints, or a transformers folder or hub name"


def evaluate(args: Sequence[str]) -> None:
    """Measure a model's loss, perplexity and bits per byte"""
    parser = Parser("eval", evaluate.__doc__)
    parser.add_argument("model", help=_MODEL)
    parser.flag("data_path", "files, folders, globs or hf:NAME; by default the run's validation data", nargs="+")
    parser.flag("text_field")
    parser.flag("encoding")
    parser.flag("quoting", default="auto")
    parser.flag("parse_special_tokens", nargs="?", const=True)
    parser.flag(
        "max_seq_len",
        "tokens per sequence; by default the model's context up to 2048, or on its own validation data the run's",
    )
    parser.flag("device", default="auto")
    parser.flag("json", "print one JSON object", action="store_true")
    options = parser.read(args)

    from minilm.data.notices import warn_about
    from minilm.data.sources import check_samples
    from minilm.pretrained.load import load_saved
    from minilm.pretrained.model import open_model
    from minilm.runtime.group import Runtime
    from minilm.tools.inference import measure

    saved = open_model(options.model)
    config = saved.run.config() if saved.run else Config(_vision=saved.settings.get("_vision"))
    if options.parse_special_tokens is not None:
        config = replace(config, parse_special_tokens=options.parse_special_tokens)
    vocabulary = saved.require_tokenizer().parsing(bool(config.parse_special_tokens))
    length = usual_length(saved.inherited["context"]) if options.data_path else config.max_seq_len
    length = coerce("max_seq_len", options.max_seq_len or length)
    if options.data_path:
        stage, given = (
            config.stage,
            {name: getattr(options, name) for name in ("data_path", "text_field", "encoding", "quoting")},
        )
        config, sources = open_any_stage(
            replace(config, **given, stage="pretrain", max_seq_len=length, max_samples=None), vocabulary
        )
        if STAGES[stage].reader == STAGES[config.stage].reader:  # the data is of the kind that the run trained on
            config = replace(config, stage=stage)
        check_samples(sources, "data_path", config.max_bad_records)
        for source in sources:
            advice = [f"{source.name}: measuring its training split; name another to measure that"]
            for remark in source.remarks() + advice * bool(source.open_validation):
                log.warning("%s", remark)
    elif saved.run:
        sources = _validation_data(saved.run, vocabulary, options.parse_special_tokens is not None)
    else:
        raise InputError(f"{options.model} is no run, so it has no validation data; give --data_path")
    runtime = Runtime(options.device)
    if reads_examples(config):
        from minilm.cli.conversations import evaluate_examples

        figures = evaluate_examples(saved, replace(config, max_seq_len=length), sources, runtime)
        return _print_figures(figures | {"max_seq_len": length}, options.json)
    model, _ = load_saved(saved, str(runtime.device))
    warn_about(sources, vocabulary)
    _print_figures(measure(model, vocabulary, sources, replace(config, max_seq_len=length)), options.json)


def _print_figures(figures: dict[str, float], as_json: bool) -> None:
    if as_json:
        return print(json.dumps({name: value if math.isfinite(value) else None for name, value in figures.items()}))
    unit = "pairs" if "pairs" in figures else "tokens"
    measured = [name for name in figures if name not in (unit, "bytes", "skipped", "max_seq_len")]
    line = "  ".join(f"{name} {figures[name]:.{2 if name == 'perplexity' else 4}f}" for name in measured)
    line += f"  over {figures[unit]:,} {unit} at a length of {figures['max_seq_len']:,}"
    print(line + (f"; {figures['skipped']:,} record(s) were skipped" if figures.get("skipped") else ""))


def _validation_data(run: "RunFolder", tokenizer: "Tokenizer", overrules_parsing: bool) -> list["Source"]:
    from minilm.data.digests import Digests
    from minilm.data.held_out import open_data
    from minilm.data.sources import check_samples, open_sources
    from minilm.data.special_tokens import ANYWHERE, SpecialTokens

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


def _sampling_flags(parser: Parser, max_new_tokens: int) -> None:
    parser.flag("parse_special_tokens", "read a special token's spelling as that token", nargs="?", const=True)
    parser.flag("max_new_tokens", "most tokens to add", type=between(int, 0), default=max_new_tokens)
    parser.flag("temperature", "0 always takes the likeliest token", type=between(float, 0), default=0.8)
    parser.flag("top_k", "choose among this many tokens; 0 means all", type=between(int, 0), default=0)
    parser.flag("top_p", "choose among tokens of this total probability", type=between(float, 0, 1), default=0.95)
    parser.flag("seed", "makes the sample repeatable", type=between(int, 0, 2**63))
    parser.flag("device", default="auto")


def generate(args: Sequence[str]) -> None:
    """Continue a prompt with a model"""
    parser = Parser("generate", generate.__doc__)
    parser.add_argument("model", help=_MODEL)
    parser.flag("prompt", "text to continue", default="")
    _sampling_flags(parser, max_new_tokens=200)
    options = vars(parser.read(args))
    source, device, prompt, parse = (
        options.pop(name) for name in ("model", "device", "prompt", "parse_special_tokens")
    )
    if not is_valid_text(prompt):
        raise InputError("--prompt is not valid text in this terminal's encoding")

    from minilm.model.generate import generate as continue_prompt
    from minilm.pretrained.load import load_saved
    from minilm.pretrained.model import open_model

    saved = open_model(source)
    model, vocabulary = load_saved(saved, device)
    if parse is not None:
        vocabulary = vocabulary.parsing(coerce("parse_special_tokens", parse))
    ids = vocabulary.encode_prompt(prompt)
    options |= {"context": saved.inherited["context"], "other_stops": saved.stops()}
    new_ids = continue_prompt(model, ids, vocabulary.eos_id, vocabulary.vocab_size, **options)
    for text in chain([prompt], vocabulary.decode_stream(ids, new_ids)):
        print(text, end="", flush=True)
    print()


def chat(args: Sequence[str]) -> None:
    """Talk with a model in the terminal"""
    parser = Parser("chat", chat.__doc__)
    parser.add_argument("model", help=_MODEL)
    parser.flag("prompt", "print the answer to this message and nothing else, and end")
    parser.flag("system", "the system's message, which the conversation begins with")
    parser.flag("chat_template", "Jinja, or a file or model with it; by default the model's")
    parser.flag("image", "pictures that go with the first message", nargs="+", action="extend", default=[])
    _sampling_flags(parser, max_new_tokens=1024)
    options = vars(parser.read(args))
    source, prompt, template = (options.pop(name) for name in ("model", "prompt", "chat_template"))
    parses = coerce("parse_special_tokens", options.pop("parse_special_tokens") or False)

    from minilm.tools.chat import Chat

    conversation = Chat(source, template=template, parses=parses, **options)
    if prompt is None:
        conversation.converse()
    else:
        conversation.print_answer(prompt)


def export(args: Sequence[str]) -> None:
    """Write a model and its tokenizer as a folder for `transformers`, or as a .gguf file for llama.cpp"""
    parser = Parser("export", export.__doc__)
    parser.add_argument("source", metavar="model", help=_MODEL)
    parser.add_argument("out", type=user_path, help="the folder to write, or FILE.gguf")
    parser.flag("dtype", "of the weights", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.flag("overwrite", "replace an earlier export of minilm", action="store_true")
    parser.flag("adapter", "write a LoRA run's adapter alone, for peft; without this it is merged", action="store_true")
    options = parser.read(args)

    if vars(options).pop("adapter"):
        if options.out.suffix.lower() == ".gguf":
            raise InputError("a .gguf is written merged; omit --adapter, or give a folder")
        from minilm.pretrained.adapter import export_adapter

        kind = export_adapter(**vars(options))
    elif options.out.suffix.lower() == ".gguf":
        from minilm.pretrained.gguf_file import export_gguf

        kind = export_gguf(**vars(options))
    else:
        from minilm.pretrained.export import export as export_folder

        kind = export_folder(**vars(options))
    say(f"wrote {options.out}, a {kind}")


def replay(args: Sequence[str]) -> None:
    """Run a skipped step again and name where its first non-finite value appears"""
    parser = Parser("replay", replay.__doc__)
    parser.add_argument("incident", type=user_path, help="a folder in a run's incidents/")
    parser.flag("device", default="auto")
    options = parser.read(args)

    from minilm.tools.replay import replay as run_again

    print(run_again(options.incident, options.device))
