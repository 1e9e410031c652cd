"""The commands beside the stages, and their flags. Nothing slow is imported, so help and typos are answered at once."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from minilm.config.flags import Parser
from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import Config
from minilm.files import user_path

BASELINE_KEYS = {"loss": "lm loss", "grad_norm": "grad norm", "time": "time info", "memory": "memo info"}
_MODEL = "a run folder, one of its checkpoints, a transformers folder or hub name, or MiniMind's .pth"
_TOKENIZER = "tokenizer.json, folder or hub name, for a model that has none, such as a .pth"


def _between(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    convert.__name__ = kind.__name__  # argparse's message for a ValueError names it
    return convert


def _data(parser: Parser, help: str = "", max_bad_records: float | None = Config.max_bad_records) -> None:
    parser.flag("data_path", help, nargs="+", action="extend", default=[])
    parser.flag("text_field")
    parser.flag("encoding")
    parser.flag("quoting", default="auto")
    parser.flag("parse_special_tokens", nargs="?", const=True)
    parser.flag("max_bad_records", default=max_bad_records)


def _tokenizer(parser: Parser) -> None:
    _data(parser)
    parser.flag("vocab_size", "entries", default=DEFAULT_VOCAB_SIZE)
    parser.flag("eos_token", "token that ends a document", default="<|endoftext|>")
    parser.flag("out_dir", "folder for tokenizer.json", required=True)
    parser.flag("overwrite", "replace a tokenizer that is there", action="store_true")


def _inspect(parser: Parser) -> None:
    _data(parser)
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
    parser.flag("json", "print one JSON object", action="store_true", dest="as_json")
    parser.flag("dump", "print only the documents, each as a JSON string on a line", action="store_true")


def _prepare(parser: Parser) -> None:
    _data(parser, "files, folders, globs or hf:NAME; by default Python's source")
    parser.flag("tokenizer", "tokenizer.json, folder or hub name", required=True)
    parser.flag("eos_token")
    parser.flag("bos_token", "token that begins each document; by default none")
    parser.flag("out", "PREFIX", required=True)
    parser.flag("overwrite", "replace token files that are there", action="store_true")


def _eval(parser: Parser) -> None:
    parser.add_argument("models", nargs="+", metavar="model", help=_MODEL)
    help = "files, folders, globs or hf:NAME; without tasks, by default the run's validation data"
    _data(parser, help, max_bad_records=None)  # a run has its own
    parser.flag("tasks", "benchmarks such as arc_easy or blimp, or files of questions", nargs="+", action="extend")
    parser.flag("limit", "score a sample of so many questions of each task, always the same", type=_between(int, 1))
    parser.flag("tokenizer", _TOKENIZER)
    parser.flag(
        "max_seq_len",
        "tokens per sequence; by default the model's context, for text up to 2048, or on its validation data the run's",
    )
    parser.flag("device", default="auto")
    parser.flag("json", "print one JSON object", action="store_true", dest="as_json")


def _sampling(parser: Parser, max_new_tokens: int) -> None:
    parser.add_argument("model", help=_MODEL)
    parser.flag("tokenizer", _TOKENIZER)
    parser.flag("parse_special_tokens", "read a special token's spelling as that token", nargs="?", const=True)
    parser.flag("max_new_tokens", "most tokens to add", type=_between(int, 0), default=max_new_tokens)
    parser.flag("temperature", "0 always takes the likeliest token", type=_between(float, 0), default=0.8)
    parser.flag("top_k", "choose among this many tokens; 0 means all", type=_between(int, 0), default=0)
    parser.flag("top_p", "choose among tokens of this total probability", type=_between(float, 0, 1), default=0.95)
    parser.flag("seed", "makes the sample repeatable", type=_between(int, 0, 2**63))
    parser.flag("device", default="auto")


def _generate(parser: Parser) -> None:
    parser.flag("prompt", "text to continue", default="")
    _sampling(parser, max_new_tokens=200)


def _chat(parser: Parser) -> None:
    parser.flag("prompt", "print the answer to this message and nothing else, and end")
    parser.flag("system", "the system's message, which the conversation begins with")
    parser.flag("chat_template", "Jinja, or a file or model with it; by default the model's")
    parser.flag("image", "pictures that go with the first message", nargs="+", action="extend", default=[])
    _sampling(parser, max_new_tokens=1024)


def _export(parser: Parser) -> None:
    dtypes = ["float32", "bfloat16", "float16", "q8_0"]
    parser.add_argument("model", help=_MODEL)
    parser.add_argument("out", type=user_path, help="the folder to write, or FILE.gguf")
    parser.flag("dtype", "of the weights; q8_0 is for a .gguf", choices=dtypes, default="float32", type=str.lower)
    parser.flag("tokenizer", _TOKENIZER)
    parser.flag("overwrite", "replace an earlier export of minilm", action="store_true")
    parser.flag("adapter", "write a LoRA run's adapter alone, for peft; without this it is merged", action="store_true")


def _replay(parser: Parser) -> None:
    parser.add_argument("incident", type=user_path, help="a folder in a run's incidents/")
    parser.flag("device", default="auto")


def _report(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", type=user_path, metavar="run", help="a run, or a folder with runs in it")
    parser.flag("out", "the file; by default report.html in the first folder", type=user_path)
    parser.flag("rank_by", "a metric, such as score/blimp or score_bpb/blimp", default="val_loss")
    parser.flag("json", "print the ranking as one JSON object", action="store_true", dest="as_json")


def _baseline(parser: Parser) -> None:
    parser.add_argument("run", type=user_path, help="a run folder")
    parser.add_argument("file", type=user_path, help="to write; a baseline that is there keeps its other keys")


def _compare(parser: Parser) -> None:
    parser.add_argument("a", type=user_path, metavar="A", help="the reference: a run folder or a baseline")
    parser.add_argument("b", type=user_path, metavar="B", help="what is judged: a run folder or a baseline")
    for name, key in BASELINE_KEYS.items():
        share = _between(float, 0, 0.5 if name == "loss" else 100)  # 2 would be meant as 2%
        parser.flag(f"{name}_margin", f"share by which {key!r} may depart, such as 0.01", type=share)
    parser.flag("skip", "what not to judge; may be repeated", action="append", choices=list(BASELINE_KEYS), default=[])


class Command(NamedTuple):
    summary: str  # its line in `minilm --help`
    function: str  # in this folder. It is imported only to be run, and gets the flags as keywords
    add_flags: Callable[[Parser], None] | None = None  # without these it has pretrain's, and gets them unparsed


COMMANDS = {
    "plan": Command("Find settings that fit --world_size devices of a --target, for pretrain's flags", "plan:plan"),
    "tokenizer": Command("Train a byte-level BPE tokenizer", "data:tokenizer", _tokenizer),
    "inspect": Command("Show what training would read, and what it would skip", "inspect:inspect", _inspect),
    "prepare": Command("Tokenise data into Megatron's PREFIX.bin and PREFIX.idx", "data:prepare", _prepare),
    "eval": Command("Measure models: bits per byte on text, and scores on tasks", "evaluate:evaluate", _eval),
    "generate": Command("Continue a prompt with a model", "models:generate", _generate),
    "chat": Command("Talk with a model in the terminal", "models:chat", _chat),
    "export": Command("Write a model as a folder for transformers, or a .gguf for llama.cpp", "models:export", _export),
    "replay": Command("Run a skipped step again, and find its first non-finite value", "models:replay", _replay),
    "profile": Command("Time and trace a few steps with pretrain's flags, and say what bounds them", "train:profile"),
    "report": Command("Rank runs, with their seeds grouped, and plot them in an HTML file", "report:report", _report),
    "baseline": Command("Write a run's curves as a baseline for `compare`", "baselines:baseline", _baseline),
    "compare": Command(
        "A regression check: exit 1 if B departs from A. To rank runs, use `report`", "baselines:compare", _compare
    ),
}
