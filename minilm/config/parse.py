"""Flags and YAML files, layered into one dictionary of settings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any

import yaml

from minilm.config.presets import PRESETS
from minilm.config.values import coerce, kind_of
from minilm.errors import InputError, brief, suggestion
from minilm.paths import user_path

Specs = Mapping[str, Field[Any]]

RUN_FILE = "run.json"  # marks a folder as a run

# MiniMind's names. The ignored ones decide nothing here: the launcher picks DDP, and a run always resumes.
ALIASES = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "save_dir": "out_dir",
    "use_compile": "compile",
}
IGNORED = ("ddp", "local_rank", "disable_db", "from_resume")

_MAX_YAML_BYTES, _MAX_YAML_DEPTH, _MAX_YAML_ALIASES = 16 << 20, 10, 20
_BATCH_SPELLINGS = {"accumulation_steps", "global_batch_size"}


def parse(args: Sequence[str], specs: Specs) -> dict[str, Any]:
    flags = _read_flags([str(arg) for arg in args], specs)
    file = _read_yaml(user_path(flags.pop("config")), specs) if "config" in flags else {}
    preset = flags.pop("preset", file.pop("preset", "tiny"))
    if preset not in PRESETS:
        raise InputError(f"unknown preset {brief(preset)}; choose one of {', '.join(PRESETS)}")
    if flags.keys() & _BATCH_SPELLINGS:  # two ways to say one thing, so either flag replaces both keys
        file = {name: value for name, value in file.items() if name not in _BATCH_SPELLINGS}
    may_shrink = "batch_size" in file and "batch_size" not in flags
    return PRESETS[preset] | file | flags | {"_batch_size_may_shrink": may_shrink, "_given": (*file, *flags)}


def without(args: Sequence[str], names: Sequence[str]) -> list[str]:
    """`args`, less the flags for the settings `names` and their values."""
    kept, dropping = [], False
    for arg in args:
        if arg.startswith("--"):
            dropping = _canonical(arg[2:].partition("=")[0]).removeprefix("no_") in names
        if not dropping:
            kept.append(arg)
    return kept


def _read_flags(args: list[str], specs: Specs) -> dict[str, Any]:
    groups: list[tuple[str, list[str]]] = []
    for arg in args:
        if arg.startswith("--"):
            flag, equals, value = arg[2:].partition("=")
            groups.append((flag, [value] if equals else []))
        elif groups:
            groups[-1][1].append(arg)
        else:
            raise InputError(f"unexpected argument {arg!r}; settings are given as flags, such as --data_path FILE")

    settings: dict[str, Any] = {}
    for flag, values in groups:
        name = _canonical(flag)
        if name in IGNORED:
            continue
        if name.startswith("no_") and _is_switch(specs.get(_canonical(name[3:]))):
            if values:
                raise InputError(f"--{flag} takes no value, but got {values[0]!r}")
            name, values = _canonical(name[3:]), ["false"]
        if name not in specs and name not in ("config", "preset"):
            raise InputError(f"unknown flag --{flag}" + suggestion(name, [*specs, "config", "preset"], "--"))
        if not values and _is_switch(specs.get(name)):
            values = ["true"]
        if not values:
            raise InputError(f"--{flag} needs a value")
        if name in specs and kind_of(specs[name]) is Sequence:
            settings[name] = settings.get(name, []) + values
        elif len(values) > 1:
            raise InputError(f"--{flag} takes one value, but {values[1]!r} follows {values[0]!r}")
        else:
            settings[name] = values[0]
    return settings


def _read_yaml(path: Path, specs: Specs) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_YAML_BYTES + 1)
        if len(text) > _MAX_YAML_BYTES:
            raise InputError(f"{path} is over {_MAX_YAML_BYTES >> 20} MiB, so it is no file of settings")
        content = yaml.load(text, _TextLoader)
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:400]}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings; write them as lines of the form `key: value`")

    # A run's own config.yaml belongs to the folder it lies in, wherever that has been moved.
    own = path.name == "config.yaml" and path.with_name(RUN_FILE).exists()
    settings: dict[str, Any] = {"out_dir": str(path.parent)} if own else {}
    for key, value in content.items():
        name = _canonical(str(key))
        try:
            if name == "split" and isinstance(value, list):
                value = ",".join(each if isinstance(each, str) else brief(each) for each in value)
            if name in specs:
                settings[name] = coerce(specs[name], value)
            elif name == "preset":
                settings[name] = value if isinstance(value, str) else brief(value)
            elif name not in IGNORED:
                raise InputError(f"unknown key {brief(key)}" + suggestion(name, [*specs, "preset"]))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return settings


class _TextLoader(yaml.SafeLoader):
    """Leaves values as typed, for `coerce`: YAML's own guesses make 010 eight and a folder `no` False."""

    depth = aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Nested aliases turn a line into gigabytes, and deep nesting overflows the stack."""
        self.depth += 1
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.depth > _MAX_YAML_DEPTH or self.aliases > _MAX_YAML_ALIASES:
            raise yaml.YAMLError(f"settings may nest {_MAX_YAML_DEPTH} deep, and use {_MAX_YAML_ALIASES} aliases")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if twice := [key for key, count in keys.items() if count > 1]:
            raise yaml.YAMLError(f"the key {twice[0]!r} is given twice")
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _canonical(name: str) -> str:
    name = name.replace("-", "_")
    return ALIASES.get(name, name)


def _is_switch(spec: Field[Any] | None) -> bool:
    return spec is not None and (kind_of(spec) is bool or "true" in spec.metadata["choices"])
