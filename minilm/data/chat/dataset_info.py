"""Data that a dataset_info.json of LLaMA-Factory describes, named as `FOLDER/dataset_info.json:NAME`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from minilm.data.chat.conversations import Shape
from minilm.data.formats.records import Field, NoTextField
from minilm.errors import InputError, brief, suggestion
from minilm.files import DATASET_INFO, reading, user_path

_UNSUPPORTED = {
    "num_samples": "give --max_steps, or a weight before each source",
    "folder": "download that folder, and give it as file_name",
    "script_url": "save its rows, and give them as file_name",
    "cloud_file_name": "download it, and give it as file_name",
}


def described(
    entries: Sequence[str], stage: str, text_field: str | None, sees: bool
) -> tuple[list[str], Callable[[Sequence[Any], Path | str], Field], str]:
    """The paths that `entries` stand for; how their records are read; and what of that a resume must find unchanged."""
    paths, shapes = [], {}
    for entry in entries:
        folder, is_described, name = entry.rpartition(f"{DATASET_INFO}:")
        if is_described:
            entry, shape = _look_up(user_path(folder) / DATASET_INFO, name, stage)
            shapes[entry] = replace(shape, sees=sees, folder=user_path(folder).absolute())
        paths.append(entry)
    usual = replace(Shape.named(stage, text_field), sees=sees)

    def choose(values: Sequence[Any], source: Path | str) -> Field:
        own = (shape for path, shape in shapes.items() if Path(source).is_relative_to(path))
        return next(own, usual).choose(values, source)

    names = "".join(f", read as {dict(shape.columns)} {dict(shape.tags)}" for shape in shapes.values())
    return paths, choose, names


def _look_up(file: Path, name: str, stage: str) -> tuple[str, Shape]:
    with reading(file):
        content = file.read_bytes()
    try:
        known = dict(json.loads(content))
        entry = dict(known.get(name, {}))
        columns, tags = ({k: str(v) for k, v in dict(entry.get(key) or {}).items() if v} for key in ("columns", "tags"))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is not JSON with an object for each data set ({error})") from None
    if name not in known:
        raise InputError(f"{file} has no data set {brief(name)}" + suggestion(name, known))
    for key in entry.keys() & _UNSUPPORTED.keys():
        raise InputError(f"{file}: {name} has {key}, which minilm lacks; {_UNSUPPORTED[key]}")
    if "kto_tag" in columns:
        raise InputError(f"{file}: {name} is data for KTO, which minilm lacks; it holds bad answers too")
    if bool(entry.get("ranking")) != (stage == "dpo"):
        other = "dpo" if entry.get("ranking") else "sft"
        refusal = NoTextField(f"{file}: {name} is data for `minilm {other}`, by its ranking")
        refusal.stage = other
        raise refusal

    if entry.get("hf_hub_url"):
        path = f"hf:{entry['hf_hub_url']}:{entry.get('subset') or ''}:{entry.get('split') or 'train'}"
    elif entry.get("file_name"):
        path = str((file.parent / str(entry["file_name"])).absolute())
    else:
        raise InputError(f"{file}: {name} has neither file_name nor hf_hub_url; download it, and give it as file_name")
    return path, Shape(stage, columns, tags)
