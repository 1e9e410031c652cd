"""Data that a dataset_info.json of LLaMA-Factory describes, named as `FOLDER/dataset_info.json:NAME`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from minilm.config.settings import Config, reads_pictures
from minilm.data.choices import Choices
from minilm.data.formats.records import Field, NoTextField
from minilm.errors import AbsentData, InputError, brief, suggestion
from minilm.files import DATASET_INFO, reading, user_path
from minilm.finetune.chat.fields import Shape
from minilm.finetune.chat.release_2 import EarlyShape

_UNSUPPORTED = {
    "num_samples": "give --max_steps, or a weight before each source",
    "folder": "download that folder, and give it as file_name",
    "script_url": "save its rows, and give them as file_name",
    "cloud_file_name": "download it, and give it as file_name",
}


class DataSet(NamedTuple):
    path: str
    folder: Path  # of the dataset_info.json
    columns: dict[str, str]
    tags: dict[str, str]


def read_conversations(
    entries: Sequence[str], config: Config, choices: Choices, stage: str = "sft", shape: type[Shape] = Shape
) -> tuple[list[str], Callable[[Sequence[Any], Path | str], Field], str]:
    """Return the paths that `entries` stand for, how their records are read, and what their fingerprint gains."""
    usual = (shape if choices.reads_every_field else EarlyShape).named(stage, config.text_field)
    usual = replace(usual, sees=reads_pictures(config))
    paths, shapes = [], {}
    for entry in entries:
        if found := _look_up(entry, stage):
            entry, folder = found.path, found.folder
            shapes[entry] = replace(usual, columns=found.columns, tags=found.tags, folder=folder, is_described=True)
        paths.append(entry)

    def choose(values: Sequence[Any], source: Path | str) -> Field:
        own = (shape for path, shape in shapes.items() if Path(source).is_relative_to(path))
        return next(own, usual).choose(values, source)

    names = "".join(f", read as {dict(shape.columns)} {dict(shape.tags)}" for shape in shapes.values())
    return paths, choose, names


read_pairs = partial(read_conversations, stage="dpo")


def text_paths(entries: Sequence[str]) -> tuple[list[str], str]:
    """Return the paths that `entries` stand for in pretraining, and the `--text_field` that reads them."""
    found = [_look_up(entry, "pretrain") or DataSet(entry, Path(), {}, {}) for entry in entries]
    return [each.path for each in found], ",".join(dict.fromkeys(each.columns.get("prompt", "text") for each in found))


def _look_up(entry: str, stage: str) -> DataSet | None:
    """Return the data set that an entry of `--data_path` names, or None if the entry is a plain path."""
    folder, is_described, name = entry.rpartition(f"{DATASET_INFO}:")
    if not is_described:
        return None
    file = user_path(folder) / DATASET_INFO
    if not file.exists():
        raise AbsentData(f"{file} does not exist; check it")
    with reading(file):
        content = file.read_bytes()
    try:
        known = dict(json.loads(content))
        fields = dict(known.get(name, {}))
        columns, tags = (
            {k: str(v) for k, v in dict(fields.get(key) or {}).items() if v} for key in ("columns", "tags")
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is not JSON with an object for each data set ({error})") from None
    if name not in known:
        raise InputError(f"{file} has no data set {brief(name)}" + suggestion(name, known))
    for key in fields.keys() & _UNSUPPORTED.keys():
        raise InputError(f"{file}: {name} has {key}, which minilm lacks; {_UNSUPPORTED[key]}")
    if "kto_tag" in columns:
        raise InputError(f"{file}: {name} is data for KTO, which minilm lacks; it holds bad answers too")
    if bool(fields.get("ranking")) != (stage == "dpo"):
        other = "dpo" if fields.get("ranking") else "sft"
        refusal = NoTextField(f"{file}: {name} is data for `minilm {other}`, by its ranking")
        refusal.stage = other
        raise refusal

    if fields.get("hf_hub_url"):
        path = f"hf:{fields['hf_hub_url']}:{fields.get('subset') or ''}:{fields.get('split') or 'train'}"
    elif fields.get("file_name"):
        path = str((file.parent / str(fields["file_name"])).absolute())
    else:
        raise InputError(f"{file}: {name} has neither file_name nor hf_hub_url; download it, and give it as file_name")
    return DataSet(path, file.parent.absolute(), columns, tags)
