"""`minilm export`: a run's newest model as a folder that stock `transformers` loads."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from minilm.config.model import ModelConfig
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, MinilmError, log
from minilm.files import RUN_FILE, staged, staging_folder, write_json
from minilm.run import checkpoint, huggingface
from minilm.run.folder import RunFolder
from minilm.run.state import saved_model_config, weight_shapes, weight_tensors

_WEIGHT_FILES = r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
_BEFORE_THE_CONFIG = rf"{_WEIGHT_FILES}|(generation_config|tokenizer|tokenizer_config)\.json"
# An export writes none of these, but `transformers` would read them with it.
_READ_BESIDE = r"(special_tokens_map|added_tokens|adapter_config)\.json|chat_template\..*"
_FILE_ELEMENTS = 1 << 29  # in a file of weights; the memory that an export takes follows from this


def export(run: Path, out: Path, dtype: str = "float32", overwrite: bool = False) -> str:
    """Gives the name of the class that loads it."""
    folder = RunFolder(run)
    tokenizer = folder.tokenizer()
    _check_room(out, overwrite)
    with folder.newest_checkpoint() as source:
        shape = saved_model_config(source)
        if shape is None:
            raise InputError(f"{folder.path} trained a model_fn, which no stock class of transformers can stand for")
        tokens = {"bos_token_id": tokenizer.eos_id, "eos_token_id": tokenizer.eos_id}
        config = huggingface.to_config(shape, huggingface.is_qwen2s(json.loads(tokenizer.definition)))
        config |= tokens | {"torch_dtype": dtype}
        try:
            with staged(out / "config.json") as stage:
                write_json(stage / "config.json", config)
                write_json(stage / "generation_config.json", tokens | _generation(tokenizer, shape))
                _write_tokenizer(stage, tokenizer, shape)
                _write_weights(stage, source, shape, config)
                # An earlier export may have cut its weights into other files.
                for old in [*_matching(out, r"config\.json"), *_matching(out, _WEIGHT_FILES)]:
                    old.unlink()
        except (OSError, SafetensorError) as error:
            raise MinilmError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None
    for file in _matching(out, _READ_BESIDE):
        log.warning("%s is no part of the export, but transformers will read it; remove it unless you want that", file)
    return config["architectures"][0]


def _matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.iterdir() if re.fullmatch(pattern, file.name))


def _check_room(out: Path, overwrite: bool) -> None:
    if any(path.is_file() for path in (out, *out.parents)):
        raise InputError(f"{out} is a file, or lies in one; give a folder")
    if (out / RUN_FILE).exists() or (out / checkpoint.MANIFEST).exists():
        raise InputError(f"{out} belongs to a run; give the export a folder of its own")
    if not out.exists():
        return
    for path in _matching(out, rf"config\.json|{_BEFORE_THE_CONFIG}"):
        if path.is_dir():
            raise InputError(f"{path} is a folder, where an export writes a file; move it, or give another folder")
    if overwrite:
        return
    taken = set(out.iterdir()) - set(out.glob(".writing-*"))  # what a killed export of release 1 left
    stage = staging_folder(out / "config.json")
    if stage in taken:  # an export was killed, perhaps while it moved its files into place
        taken -= {stage, *_matching(out, _BEFORE_THE_CONFIG)}
    if out / "config.json" in taken and _matching(out, _WEIGHT_FILES):
        raise InputError(f"{out} is not empty; give another folder, or add --overwrite to replace the model there")
    if taken:
        raise InputError(f"{out} is not empty; give another folder")


def _generation(tokenizer: Tokenizer, shape: ModelConfig) -> dict[str, Any]:
    spare = list(range(tokenizer.vocab_size, shape.vocab_size))  # rows that no text stands for
    return {"pad_token_id": tokenizer.eos_id} | ({"suppress_tokens": spare} if spare else {})


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, shape: ModelConfig) -> None:
    """As it was used in training: it adds no token to a text, and cuts none off."""
    definition = json.loads(tokenizer.definition) | {"post_processor": None, "truncation": None, "padding": None}
    if "dropout" in definition["model"]:
        definition["model"]["dropout"] = None
    write_json(folder / "tokenizer.json", definition)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": shape.max_seq_len}
    settings |= {"eos_token": tokenizer.eos_token, "pad_token": tokenizer.eos_token}
    settings |= {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / "tokenizer_config.json", settings)


def _write_weights(folder: Path, source: Path, shape: ModelConfig, config: dict[str, Any]) -> None:
    groups = list(_by_file(weight_shapes(source)))
    files: dict[str, str] = {}
    size, dtype = 0, getattr(torch, config["torch_dtype"])
    for number, group in enumerate(groups, 1):
        name = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if groups[1:] else huggingface.SINGLE
        ours = {key: torch.empty(each, dtype=dtype) for key, each in group.items()}
        checkpoint.read_into(source, weight_tensors(ours))
        theirs = dict(pair for key in group for pair in huggingface.to_tensors(key, ours.pop(key), shape, config))
        save_file(theirs, folder / name, {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / name)  # safetensors makes its files private
        files, size = files | dict.fromkeys(theirs, name), size + sum(each.nbytes for each in theirs.values())
    if groups[1:]:
        write_json(folder / huggingface.INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def _by_file(sizes: dict[str, torch.Size]) -> Iterator[dict[str, torch.Size]]:
    group: dict[str, torch.Size] = {}
    for name in sorted(sizes):
        if group and sum(each.numel() for each in [*group.values(), sizes[name]]) > _FILE_ELEMENTS:
            yield group
            group = {}
        group[name] = sizes[name]
    yield group
