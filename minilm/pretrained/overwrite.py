"""What an export into a folder may replace: an earlier export of minilm, and then all of it."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from minilm.errors import InputError
from minilm.files import RUN_FILE, json_text, staging_folder
from minilm.pretrained.model_files import ModelFiles, places_of
from minilm.run import checkpoint
from minilm.run.folder import keeper_of

BASE = "base"  # the folder within an exported adapter that holds the model to load it on
_CONFIGS = ("config.json", "adapter_config.json")  # each is written last, and so marks an export that is whole
# The files of each kind of export.
_COMMON = r"(generation_config|tokenizer|tokenizer_config)\.json"
_OF_AN_ADAPTER = rf"{_COMMON}|adapter_(config\.json|model\.safetensors)"
_OF_A_MODEL = rf"{_COMMON}|config\.json|model(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index\.json"
_OF_A_MODEL_THAT_SEES = rf"{_OF_A_MODEL}|\w*processor_config\.json|chat_template\.jinja"
_WRITTEN = f"{_OF_AN_ADAPTER}|{_OF_A_MODEL_THAT_SEES}"
_READ_BESIDE = r"(special_tokens_map|added_tokens)\.json|chat_template\..*|additional_chat_templates"  # by transformers


def files_to_replace(saved: ModelFiles, out: Path, overwrite: bool) -> list[Path]:
    """Return the files of an earlier export in `out`, its config last. Refuse a folder with other model files."""
    if any(path.is_file() for path in (out, *out.parents)):
        raise InputError(f"{out} is a file, or lies in one; give a folder")
    if (out / RUN_FILE).exists() or (out / checkpoint.MANIFEST).exists() or keeper_of(out.resolve()):
        raise InputError(f"{out} belongs to a run; give the export a folder of its own")
    if not out.exists():
        return []
    if out.resolve() in _folders_behind(saved):
        raise InputError(f"{out} is the model's own folder, or its base's; give another")

    stages = [staging_folder(out / name) for name in _CONFIGS]
    configs = [out / name for name in _CONFIGS if (out / name).exists()]
    if configs:
        names = _files_of_export(configs[0])
    elif any(stage.exists() for stage in stages):  # an export was killed, perhaps while it moved its files into place
        names = _WRITTEN
    else:
        names = ""
    present = sorted(set(out.iterdir()) - set(stages), key=lambda file: (file in configs, file.name))
    ours = [file for file in present if file.is_file() and re.fullmatch(names, file.name)]
    of_its_base = []
    if (out / BASE).is_dir() and (names == _WRITTEN or (names == _OF_AN_ADAPTER and _has_its_own_base(configs[0]))):
        present.remove(out / BASE)
        of_its_base = files_to_replace(saved, out / BASE, overwrite=True)
    for file in present:
        if file not in ours and re.fullmatch(f"{_WRITTEN}|{_READ_BESIDE}", file.name):
            raise InputError(f"{file} is in the way, and no export of minilm wrote it; move it, or give another folder")
    if not overwrite and present != ours:
        raise InputError(f"{out} is not empty; give another folder")
    if not overwrite and configs:
        raise InputError(f"{out} is not empty; give another folder, or add --overwrite to replace the export there")
    return of_its_base + ours


def remove(files: Sequence[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
    for folder in {file.parent for file in files if file.parent.name == BASE}:
        with suppress(OSError):  # it is not empty
            folder.rmdir()


def _has_its_own_base(config: Path) -> bool:
    named = json.loads(config.read_bytes()).get("base_model_name_or_path")
    return Path(str(named)).name == BASE


def _folders_behind(saved: ModelFiles) -> Iterator[Path]:
    """Yield the model's folder, and those where each of its bases lies, or lay when the run began."""
    yield saved.folder.resolve()
    if saved.run and saved.record.base:
        yield from (Path(each).resolve() for each in places_of(saved.record.base, saved.run))
    if saved.has_adapters:
        yield from _folders_behind(ModelFiles(saved.base))


def _files_of_export(config: Path) -> str:
    """Return a pattern for the files that minilm wrote with this config, or "" if it did not write the config."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        text = config.read_text(encoding="utf-8")
        content = json.loads(text)
        # `transformers` and peft format their JSON differently, even when they save an export of ours again.
        if text == json_text(content) and "peft_type" in content:
            return _OF_AN_ADAPTER
        if text == json_text(content) and {"architectures", "torch_dtype"} <= {*content}:
            return _OF_A_MODEL_THAT_SEES if "vision_config" in content else _OF_A_MODEL
    return ""
