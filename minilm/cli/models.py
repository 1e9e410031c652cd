"""The commands that use a saved model."""

from collections.abc import Sequence
from itertools import chain

from minilm.cli import between, say
from minilm.config.flags import Parser
from minilm.config.settings import coerce
from minilm.errors import InputError, is_valid_text
from minilm.files import user_path

MODEL = "a run folder, one of its checkpoints, a transformers folder or hub name, or MiniMind's .pth"
TOKENIZER = "tokenizer.json, folder or hub name, for a model that has none, such as a .pth"
_DTYPES = ["float32", "bfloat16", "float16", "q8_0"]


def _sampling_flags(parser: Parser, max_new_tokens: int) -> None:
    parser.flag("tokenizer", TOKENIZER)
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
    parser.add_argument("model", help=MODEL)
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

    saved = open_model(source, options.pop("tokenizer"))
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
    parser.add_argument("model", help=MODEL)
    parser.flag("prompt", "print the answer to this message and nothing else, and end")
    parser.flag("system", "the system's message, which the conversation begins with")
    parser.flag("chat_template", "Jinja, or a file or model with it; by default the model's")
    parser.flag("image", "pictures that go with the first message", nargs="+", action="extend", default=[])
    _sampling_flags(parser, max_new_tokens=1024)
    options = vars(parser.read(args))
    source, prompt, template = (options.pop(name) for name in ("model", "prompt", "chat_template"))
    parses = coerce("parse_special_tokens", options.pop("parse_special_tokens") or False)

    from minilm.tools.chat import Chat

    conversation = Chat(source, template=template, parses=parses, tokenizer_path=options.pop("tokenizer"), **options)
    if prompt is None:
        conversation.converse()
    else:
        conversation.print_answer(prompt)


def export(args: Sequence[str]) -> None:
    """Write a model and its tokenizer as a folder for `transformers`, or as a .gguf file for llama.cpp"""
    parser = Parser("export", export.__doc__)
    parser.add_argument("source", metavar="model", help=MODEL)
    parser.add_argument("out", type=user_path, help="the folder to write, or FILE.gguf")
    parser.flag("dtype", "of the weights; q8_0 is for a .gguf", choices=_DTYPES, default="float32", type=str.lower)
    parser.flag("tokenizer", TOKENIZER, dest="tokenizer_path", metavar="TOKENIZER")
    parser.flag("overwrite", "replace an earlier export of minilm", action="store_true")
    parser.flag("adapter", "write a LoRA run's adapter alone, for peft; without this it is merged", action="store_true")
    options = parser.read(args)
    is_gguf = options.out.suffix.lower() == ".gguf"
    if options.dtype == "q8_0" and not is_gguf:
        raise InputError(f"q8_0 is a type of llama.cpp's; give a file such as {options.out.name}.gguf")

    if vars(options).pop("adapter"):
        if is_gguf:
            raise InputError("a .gguf is written merged; omit --adapter, or give a folder")
        from minilm.pretrained.adapter import export_adapter

        kind = export_adapter(**vars(options))
    elif is_gguf:
        from minilm.pretrained.gguf_file import export_gguf

        kind = f"model in llama.cpp's {export_gguf(**vars(options))} layout"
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
