"""Reading the command line, and the presets and YAML files that it names."""

import argparse
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from minilm.config.counterparts import counterpart
from minilm.config.extra import typed
from minilm.config.settings import HOOKS, SETTINGS, Layer, coerce, kind_of
from minilm.errors import InputError, brief, log, suggestion
from minilm.files import RUN_FILE, reading, user_path
from minilm.leaves import LLAMA_FACTORY, STAGES, load_leaf

_SHAPE = ("n_layers", "dim", "n_heads", "n_kv_heads", "ffn_dim", "max_seq_len", "rope_theta")


def _preset(*shape: float, **others: Any) -> dict[str, Any]:
    return dict(zip(_SHAPE, shape, strict=True)) | others


_LARGE = {"tie_embeddings": False, "qk_norm": False, "batch_size": 1, "learning_rate": 3e-4}

# A run stores a preset's values, not its name.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {},  # the defaults
    "minimind-26m": _preset(8, 512, 8, 2, 1408, 512, 1e6, qk_norm=False),
    "minimind-64m": _preset(8, 768, 8, 4, 2432, 512, 1e6),
    "minimind-moe": _preset(8, 768, 8, 4, 2432, 512, 1e6, use_moe=True, n_experts=4, experts_per_token=1),
    "gpt2-124m": _preset(12, 768, 12, 12, 2048, 1024, 1e4, vocab_size=50304),
    "tinyllama-1b": _preset(22, 2048, 32, 4, 5632, 2048, 1e4, vocab_size=32000, **_LARGE),
    "internlm-7b": _preset(32, 4096, 32, 32, 11008, 2048, 1e4, vocab_size=103168, **_LARGE),
    "llama2-7b": _preset(32, 4096, 32, 32, 11008, 4096, 1e4, vocab_size=32000, norm_eps=1e-5, **_LARGE),
    "qwen2.5-7b": _preset(28, 3584, 28, 4, 18944, 4096, 1e6, vocab_size=152064, qkv_bias=True, **_LARGE),
    "llama3-8b": _preset(32, 4096, 32, 8, 14336, 8192, 5e5, vocab_size=128256, **_LARGE),
    "mixtral-8x7b": _preset(32, 4096, 32, 8, 14336, 32768, 1e6, vocab_size=32000, norm_eps=1e-5, **_LARGE)
    | {"use_moe": True, "n_experts": 8, "experts_per_token": 2, "aux_loss_weight": 0.02, "model_type": "mixtral"},
    # As it was pretrained, before YaRN extended its context.
    "deepseek-v3": _preset(61, 7168, 128, 128, 2048, 4096, 1e4, vocab_size=129280, **_LARGE)
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"use_moe": True, "n_experts": 256, "experts_per_token": 8, "n_shared_experts": 1, "aux_loss_weight": 1e-4}
    | {"scoring_func": "sigmoid", "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
    | {"first_k_dense_replace": 3, "intermediate_size": 18432, "learning_rate": 2.2e-4},
}


# MiniMind's names. The ignored ones decide nothing here: the launcher picks DDP, and a run always resumes.
ALIASES = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "save_dir": "out_dir",
    "use_compile": "compile",
}
IGNORED = ("ddp", "local_rank", "disable_db", "from_resume")

_MAX_YAML_BYTES, _MAX_YAML_DEPTH, _MAX_YAML_ALIASES = 16 << 20, 10, 20


class Parser(argparse.ArgumentParser):
    """Every command's parser. It takes flags with `_` or `-`, and fails with one message instead of the usage."""

    def __init__(self, name: str, description: str | None, add_help: bool = True, **options: Any) -> None:
        super().__init__(f"minilm {name}", description=description, allow_abbrev=False, add_help=False, **options)
        if add_help:  # without -h, which would claim every value that begins so
            self.add_argument("--help", action="help", help=argparse.SUPPRESS)
        self.flags: list[str] = []
        self._negative_number_matcher = re.compile(r"-[^-]")  # so that a value may begin with one dash

    def flag(self, name: str, help: str = "", **options: Any) -> None:
        """Add a flag. Without `help`, it takes the help of the setting of the same name."""
        self.flags.append(name)
        help = (help or SETTINGS[name].metadata["help"]).replace("%", "%%")
        if options.get("default") and options["default"] != argparse.SUPPRESS:
            help += " [%(default)s]"
        self.add_argument(f"--{name}", help=help, **options)

    def read(self, args: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_args(["--help" if arg == "-h" else _with_underscores(arg) for arg in args])
        self.refuse(unknown)
        return options

    def refuse(self, unknown: Sequence[str]) -> None:
        flags = list(dict.fromkeys(word.partition("=")[0] for word in unknown if word.startswith("--")))
        if flags:
            self.error(_unknown("flag", [flag[2:] for flag in flags], self.flags, "--"))
        if unknown:
            self.error(
                f"unexpected argument {brief(unknown[0])}; give settings as flags, of which each takes one value"
            )

    def error(self, message: str) -> NoReturn:
        reason = getattr(sys.exc_info()[1], "__context__", None)
        if isinstance(reason, InputError):  # argparse has replaced our message by "invalid value"
            raise reason from None
        raise InputError(re.sub(r"argument (\S+): expected (at least )?one argument", r"\1 needs a value", message))


def _unknown(kind: str, names: Sequence[str], known: Sequence[str], prefix: str = "") -> str:
    """Return one message for all unknown names. Other tools' flags are explained only if the command takes a preset."""
    parts = []
    for name in names[:50]:
        advice, typo = "preset" in known and counterpart(name), suggestion(name, known, prefix)
        hint = f" ({advice or typo.removeprefix('; ')})" if advice or (typo and names[1:]) else typo
        parts.append((prefix + name[:80] if prefix else brief(name)) + hint)
    return f"unknown {kind}{'s' * (len(names) > 1)} {'; '.join(parts)}"


def _with_underscores(arg: str) -> str:
    return re.sub(r"(?<=^--)[\w-]+(?=$|=)", lambda name: name[0].replace("-", "_"), arg)


def setting_help(name: str, command: str = "pretrain") -> str:
    if name not in SETTINGS:
        return {"preset": f"one of {', '.join(PRESETS)} [tiny]", "config": "YAML file with these keys"}[name]
    choices, help, default = SETTINGS[name].metadata["choices"], SETTINGS[name].metadata["help"], SETTINGS[name].default
    if command in STAGES:
        default = {**STAGES[command].defaults, "stage": command}.get(name, default)
    return f"{', '.join(choices)}: " * bool(choices) + help + f" [{str(default).lower()}]" * (default not in (None, ()))


def settings_parser() -> Parser:
    """Return a parser of all settings. It leaves values as text for `coerce`, and omits flags that are not given."""
    parser = Parser("pretrain", None, add_help=False, argument_default=argparse.SUPPRESS)
    for name in ("preset", "config"):
        parser.flag(name, setting_help(name))
    for name, declared in SETTINGS.items():
        if kind_of(name) is bool or "true" in declared.metadata["choices"]:
            parser.flag(name, nargs="?", const="true")
            parser.add_argument(f"--no_{name}", dest=name, action="store_const", const="false")
        elif kind_of(name) in (Sequence, Mapping):
            parser.flag(name, nargs="+", action="extend")
        else:
            parser.flag(name)
    for name in IGNORED:
        parser.add_argument(f"--{name}", nargs="*")
    return parser


def read_settings(args: Sequence[str], stage: str | None = None) -> dict[str, Any]:
    """Read a command line into the keywords of a `Config`. A fine-tuning command passes its `stage`."""
    parser = settings_parser()
    options, unknown = parser.parse_known_args([word for arg in args for word in _spelled_out(arg)])
    flags = vars(options)
    path = user_path(flags.pop("config")) if "config" in flags else None
    file = _read_yaml(path) if path else {}
    implied: dict[str, Any] = {}
    if stage or (file | flags).get("stage", "pretrain") != "pretrain":
        file, flags, implied = load_leaf(LLAMA_FACTORY)(file, flags, unknown, stage)
    else:
        parser.refuse(unknown)
    flags = {name: value for name, value in flags.items() if name not in IGNORED}
    file = _checked(file, path) if path else {}
    preset = flags.pop("preset", file.pop("preset", "tiny"))
    if preset not in PRESETS:
        raise InputError(f"unknown preset {brief(preset)}; choose one of {', '.join(PRESETS)}")
    # Each of these is two ways to say one thing, so either flag replaces both keys.
    for spellings in ({"accumulation_steps", "global_batch_size"}, {"max_steps", "max_tokens"}):
        if (flags | implied).keys() & spellings:
            file = {name: value for name, value in file.items() if name not in spellings}
    if "extra" in flags:
        flags["extra"] = file.get("extra", {}) | coerce("extra", flags["extra"])
    if path:
        _warn_of_another_width(path, file, flags)
    # A preset names only what sets it apart, so a pretrained model or a parent run still decides the rest.
    shape = {name: value for name, value in PRESETS[preset].items() if value != SETTINGS[name].default}
    layers = {Layer.PRESET: shape, Layer.FILE: file, Layer.USER: flags, Layer.LLAMA_FACTORY: implied}
    sources = {name: layer for layer, values in layers.items() for name in values}
    return {"_layers": sources, "_is_command": True} | shape | file | flags | implied


def _warn_of_another_width(path: Path, file: dict[str, Any], flags: dict[str, Any]) -> None:
    """Warn if `--dim` overrides a file that fixes what usually follows the width, as a run's config.yaml does."""
    names = ("ffn_dim", "n_heads", "n_kv_heads", "head_dim", "learning_rate", "min_lr")
    kept = [f"{name} {file[name]}" for name in names if file.get(name) is not None and name not in flags]
    if (
        kept
        and "dim" in flags.keys() & file
        and coerce("dim", flags["dim"]) != file["dim"]
        and os.environ.get("RANK", "0") == "0"
    ):
        log.warning(
            "--dim is %s, but %s still come from %s, where dim is %s. "
            "Give them too; or remove them there, to have them follow the width",
            *(flags["dim"], ", ".join(kept), path, file["dim"]),
        )


def _spelled_out(arg: str) -> list[str]:
    """Rename a flag to our spelling. A value after `=` becomes a separate word, since more values may follow it."""
    if not arg.startswith("--"):
        return [arg]
    name, equals, value = arg[2:].partition("=")
    flag = f"--{_canonical(name)}"
    if value.startswith("--"):
        return [f"{flag}={value}"]
    return [flag, value] if equals else [flag]


def _canonical(name: str) -> str:
    name = name.replace("-", "_")
    if name.startswith("no_"):
        return f"no_{_canonical(name[3:])}"
    return ALIASES.get(name, name)


def without(args: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return `args` without the flags for the settings `names`, and without their values."""
    kept, dropping = [], False
    for arg in args:
        if arg.startswith("--"):
            dropping = _canonical(arg[2:].partition("=")[0]).removeprefix("no_") in names
        if not dropping:
            kept.append(arg)
    return kept


def _read_yaml(path: Path) -> dict[str, Any]:
    with reading(f"--config {path}"), path.open("rb") as file:
        text = file.read(_MAX_YAML_BYTES + 1)
    if len(text) > _MAX_YAML_BYTES:
        raise InputError(f"{path} is over {_MAX_YAML_BYTES >> 20} MiB, so it is no file of settings")
    try:
        content = yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:400]}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings; write them as lines of the form `key: value`")

    # A run's own config.yaml belongs to the folder it lies in, wherever that has been moved.
    is_a_runs = path.name == "config.yaml" and path.with_name(RUN_FILE).exists()
    place = {"out_dir": str(path.parent)} if is_a_runs else {}
    if isinstance(content.get("optimizer_fn"), dict):  # in a run's record, this holds the hook's settings
        made = ("optimizer", "learning_rate", "min_lr")
        content = {key: value for key, value in content.items() if key not in made} | content["optimizer_fn"]
    return place | {_canonical(str(key)): value for key, value in content.items() if key not in HOOKS}


def _checked(content: dict[str, Any], path: Path) -> dict[str, Any]:
    unknown = [name for name in content if name not in (*SETTINGS, *IGNORED, "preset")]
    if unknown:
        raise InputError(f"{path}: {_unknown('key', unknown, [*SETTINGS, 'preset'])}")
    settings: dict[str, Any] = {}
    for name, value in content.items():
        try:
            if name == "split" and isinstance(value, list):
                value = ",".join(each if isinstance(each, str) else brief(each) for each in value)
            if name in SETTINGS:
                settings[name] = coerce(name, value)
            elif name == "preset":
                settings[name] = value if isinstance(value, str) else brief(value)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return settings


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that leaves values as text, for `coerce`. YAML would read 010 as 8 and a folder `no` as False."""

    depth = aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Limit aliases, which can turn a line into gigabytes, and nesting, which can overflow the stack."""
        self.depth += 1
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.depth > _MAX_YAML_DEPTH or self.aliases > _MAX_YAML_ALIASES:
            raise yaml.YAMLError(f"settings may nest {_MAX_YAML_DEPTH} deep, and use {_MAX_YAML_ALIASES} aliases")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, times in keys.items():
            if times > 1:
                raise yaml.YAMLError(f"the key {key!r} is given twice")
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if key.value == "extra" and isinstance(value, yaml.MappingNode):
                mapping["extra"] = _typed_node(value)
        return mapping


def _typed_node(node: yaml.Node, depth: int = 0) -> Any:
    """Read values whose types no setting declares, as `--extra` does. What stands in quotes is text."""
    if depth > 2 * _MAX_YAML_DEPTH:
        raise yaml.YAMLError("extra contains itself")
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _typed_node(value, depth + 1) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_typed_node(each, depth + 1) for each in node.value]
    return node.value if getattr(node, "style", None) else typed(node.value)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
