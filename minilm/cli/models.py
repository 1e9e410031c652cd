"""The commands that use a run's model."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from minilm.cli import between, say
from minilm.config.flags import Parser
from minilm.errors import InputError
from minilm.files import user_path


def evaluate(args: Sequence[str]) -> None:
    """Measure a run's loss, perplexity and bits per byte"""
    parser = Parser("eval", evaluate.__doc__)
    parser.add_argument("run", help="a run folder")
    parser.flag("data_path", "files, folders, globs or hf:NAME; by default the run's validation data", nargs="+")
    parser.flag("text_field")
    parser.flag("encoding")
    parser.flag("device", default="auto")
    parser.flag("json", "print one JSON object", action="store_true")
    options = parser.read(args)

    from minilm.data.packing import ValidationSet
    from minilm.data.sources import check_samples, identity, open_data, open_sources
    from minilm.run.folder import RunFolder
    from minilm.runtime.group import Runtime
    from minilm.tools.load import load
    from minilm.trainer.step import evaluate as measure

    folder = RunFolder(options.run)
    record, config = folder.record(), folder.config()
    if options.data_path:
        config = replace(config, data_path=options.data_path, text_field=options.text_field, encoding=options.encoding)
    if options.data_path or config.val_path:
        flag = "data_path" if options.data_path else "val_path"
        sources = open_sources(config, flag)
        check_samples(sources, flag, config.max_bad_records)
    else:
        training, sources = open_data(config)
        if record.fixed["data_path"] != identity(training, config):
            raise InputError(
                "the run's data has changed or came from Python, so its held-out part is gone; give --data_path"
            )
    runtime = Runtime(options.device)
    model, vocabulary = load(options.run, str(runtime.device))
    data = ValidationSet(sources, vocabulary)
    data.tally.check(config.max_bad_records)
    data.tally.warn()
    loss, bpb = measure(model, data, model.config, config.batch_size, runtime)
    perplexity = math.inf if loss > 700 else math.exp(loss)
    result = {"loss": loss, "perplexity": perplexity, "bpb": bpb, "tokens": data.tokens, "bytes": data.bytes}
    if options.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in result.items()}))
    else:
        print(f"loss {loss:.4f}  perplexity {perplexity:.2f}  bpb {bpb:.4f}  over {data.tokens:,} tokens")


def generate(args: Sequence[str]) -> None:
    """Continue a prompt with a run's model"""
    parser = Parser("generate", generate.__doc__)
    parser.add_argument("run", help="a run folder")
    parser.flag("prompt", "text to continue", default="")
    parser.flag("max_new_tokens", "most tokens to add", type=between(int, 0), default=200)
    parser.flag("temperature", "0 always takes the likeliest token", type=between(float, 0), default=0.8)
    parser.flag("top_k", "choose among this many tokens; 0 means all", type=between(int, 0), default=0)
    parser.flag("top_p", "choose among tokens of this total probability", type=between(float, 0, 1), default=0.95)
    parser.flag("seed", "makes the sample repeatable", type=between(int, 0, 2**63))
    parser.flag("device", default="auto")
    options = vars(parser.read(args))
    run, device, prompt = (options.pop(name) for name in ("run", "device", "prompt"))
    if prompt.encode(errors="replace").decode() != prompt:
        raise InputError("--prompt is not valid text in this terminal's encoding")

    from minilm.model.generate import generate as continue_prompt
    from minilm.tools.load import load

    model, vocabulary = load(run, device)
    ids = vocabulary.encode(prompt)
    new_ids = continue_prompt(model, ids, vocabulary.eos_id, vocabulary.vocab_size, **options)
    for text in chain([prompt], vocabulary.decode_stream(ids, new_ids)):
        print(text, end="", flush=True)
    print()


def export(args: Sequence[str]) -> None:
    """Write a run's model and tokenizer as a folder that `transformers` loads"""
    parser = Parser("export", export.__doc__)
    parser.add_argument("run", type=user_path, help="a run folder")
    parser.add_argument("out", type=user_path, metavar="dir", help="the folder to write")
    parser.flag("dtype", "of the weights", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.flag("overwrite", "replace a model that is there", action="store_true")
    options = parser.read(args)

    from minilm.tools.export import export as write

    say(f"wrote {options.out}, a {write(**vars(options))}")


def replay(args: Sequence[str]) -> None:
    """Run a skipped step again and name where its first non-finite value appears"""
    parser = Parser("replay", replay.__doc__)
    parser.add_argument("incident", type=user_path, help="a folder in a run's incidents/")
    parser.flag("device", default="auto")
    options = parser.read(args)

    from minilm.tools.replay import replay as run_again

    print(run_again(options.incident, options.device))
