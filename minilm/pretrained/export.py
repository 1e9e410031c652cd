"""`minilm export`: a model as a folder that stock `transformers` loads."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from minilm.config.model import ModelConfig
from minilm.data.tokenizer import Tokenizer, spelling
from minilm.errors import MinilmError
from minilm.files import staged, write_json
from minilm.pretrained import huggingface
from minilm.pretrained.huggingface_weights import INDEX, SINGLE, joined_experts, their_name, to_tensors
from minilm.pretrained.merging import plain_shapes
from minilm.pretrained.model import Pretrained, open_model
from minilm.pretrained.overwrite import files_to_replace, remove

_PRECISE = "router.bias"  # stays in float32: rounded, it would choose other experts
_FILE_ELEMENTS = 1 << 29  # in a file of weights; the memory that an export takes follows from this


def export(
    source: str | os.PathLike[str],
    out: Path,
    dtype: str = "float32",
    overwrite: bool = False,
    tokenizer_path: str | None = None,
) -> str:
    """Write a model as a folder for `transformers`, and return the name of the class that loads it."""
    saved = open_model(os.fspath(source), tokenizer_path)
    return write_model(saved, out, dtype, files_to_replace(saved, out, overwrite))


def write_model(saved: Pretrained, out: Path, dtype: str, earlier: Sequence[Path] = ()) -> str:
    """Write a model to `out`, and return its class's name. Remove the `earlier` files once the new ones are whole."""
    tokenizer, inherited, vision = saved.require_tokenizer(), saved.inherited, saved.vision
    with saved.held() as held:
        shape = saved.stock_shape(held)
        config = huggingface.to_config(shape, huggingface.is_qwen2s(json.loads(tokenizer.definition)))
        config |= _token_ids(tokenizer, inherited, "token_ids")
        config |= {"max_position_embeddings": inherited["context"], "torch_dtype": dtype}
        if inherited.get("document_mask"):  # so that minilm measures the export as it does the run
            config["minilm_document_mask"] = True
        whole = vision.their_config(config, tokenizer) if vision else config
        with exporting(out), staged(out / "config.json") as stage:
            write_json(stage / "config.json", whole)
            if vision:
                vision.write_processor(stage, tokenizer)
            write_json(stage / "generation_config.json", generation_settings(tokenizer, shape, inherited))
            write_tokenizer(stage, tokenizer, inherited)
            _write_weights(stage, weight_groups(saved, held, shape, getattr(torch, dtype)), shape, config, vision)
            remove(earlier)
    return whole["architectures"][0]


@contextmanager
def exporting(out: Path) -> Iterator[None]:
    """Turn a failure to write an export into a MinilmError."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise MinilmError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None


def _token_ids(tokenizer: Tokenizer, inherited: dict[str, Any], part: str) -> dict[str, Any]:
    """Return the pretrained model's token ids from `inherited[part]`, with the run's start token and stop tokens."""
    declared = tokenizer.entries().get(spelling(tokenizer.settings.get("bos_token")) or "", tokenizer.eos_id)
    ids: dict[str, Any] = dict(inherited.get(part, {"bos_token_id": declared}))
    if tokenizer.bos_id is not None:
        ids["bos_token_id"] = tokenizer.bos_id
    stops = ids.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    needed = [tokenizer.eos_id, inherited.get("chat", {}).get("end_of_turn", tokenizer.eos_id)]
    if not set(needed) <= set(stops):
        stops = list(dict.fromkeys(stops + needed))
        ids["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    return ids


def generation_settings(tokenizer: Tokenizer, shape: ModelConfig, inherited: dict[str, Any]) -> dict[str, Any]:
    settings = _token_ids(tokenizer, inherited, "generation")
    if "generation" not in inherited:
        settings["pad_token_id"] = tokenizer.entries().get(_padding(tokenizer), tokenizer.eos_id)
    if "generation" not in inherited or settings.pop("suppress_tokens", None):  # its rows may be in use now
        spare = list(range(tokenizer.vocab_size, shape.vocab_size))  # rows that no text stands for
        settings |= {"suppress_tokens": spare} if spare else {}
    return settings


def _padding(tokenizer: Tokenizer) -> str:
    return spelling(tokenizer.settings.get("pad_token")) or tokenizer.eos_token


def write_tokenizer(folder: Path, tokenizer: Tokenizer, inherited: dict[str, Any]) -> None:
    """Write the tokenizer as training used it: it truncates nothing, and adds only the start token, if any."""
    definition = json.loads(tokenizer.definition) | {"post_processor": None, "truncation": None, "padding": None}
    if "dropout" in definition["model"]:
        definition["model"]["dropout"] = None
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    if "token_ids" not in inherited:  # a `transformers` model without a pad token gets none
        settings["pad_token"] = _padding(tokenizer)
    for name, value in inherited.get("tokenizer", {}).items():
        settings[name] = spelling(value) if name.endswith("_token") else value
    if "chat_template" in settings:
        settings["chat_template"] = template_to_export(tokenizer, settings)
    # Version 5 of `transformers` spells these two in a way that stops version 4. Both read the older spelling.
    if isinstance(settings.get("extra_special_tokens"), list):
        listed = [*(settings.get("additional_special_tokens") or []), *settings.pop("extra_special_tokens")]
        settings["additional_special_tokens"] = list(dict.fromkeys(map(spelling, listed)))
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings |= {"eos_token": tokenizer.eos_token, "add_eos_token": False, "add_bos_token": bool(tokenizer.bos_token)}
    settings |= {"model_max_length": inherited["context"], "model_input_names": ["input_ids", "attention_mask"]}
    if tokenizer.bos_token:
        settings["bos_token"] = tokenizer.bos_token
        start = {"id": "start", "ids": [tokenizer.bos_id], "tokens": [tokenizer.bos_token]}
        rule = TemplateProcessing("start $A", "start $A start:1 $B:1", [start])
        definition["post_processor"] = json.loads(rule.__getstate__())
    write_json(folder / "tokenizer.json", definition)
    write_json(folder / "tokenizer_config.json", settings)


def weight_groups(saved: Pretrained, held: Path, shape: ModelConfig, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """Yield all the model's weights, one file's worth at a time."""
    sizes = plain_shapes(shape)
    for group in _by_file(sizes):
        weights = {
            name: torch.empty(size, dtype=torch.float32 if name.endswith(_PRECISE) else dtype)
            for name, size in group.items()
        }
        saved.read_all(held, sizes, weights)
        yield weights


def _write_weights(
    folder: Path, groups: Iterator[dict[str, Tensor]], shape: ModelConfig, config: dict[str, Any], vision: Any
) -> None:
    count, size = len(list(_by_file(plain_shapes(shape)))), 0
    files: dict[str, str] = {}
    for number, ours in enumerate(groups, 1):
        name = f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else SINGLE
        theirs = _their_tensors(ours, shape, config, vision)
        save_file(theirs, folder / name, {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / name)  # safetensors makes its files private
        files, size = files | dict.fromkeys(theirs, name), size + sum(each.nbytes for each in theirs.values())
        del theirs  # before the next are read
    if count > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def _their_tensors(
    ours: dict[str, Tensor], shape: ModelConfig, config: dict[str, Any], vision: Any
) -> dict[str, Tensor]:
    """Convert weights to the names and layout of `transformers`. Empty `ours`, so that no weight is held twice."""
    theirs = {name: ours.pop(name) for name in list(ours) if name.startswith("vision.")}
    if vision and vision.family == "qwen3":
        theirs |= joined_experts(ours)
    for name in list(ours):
        for key, tensor in to_tensors(name, ours.pop(name), shape, config):
            theirs[their_name(key, config["model_type"])] = tensor
    return {vision.their_name(name): tensor for name, tensor in theirs.items()} if vision else theirs


def _by_file(sizes: dict[str, torch.Size]) -> Iterator[dict[str, torch.Size]]:
    group: dict[str, torch.Size] = {}
    for name in sorted(sizes):
        is_sibling = name.endswith((".experts.gate_proj", ".experts.up_proj"))  # a layer's experts share a file
        if group and not is_sibling and sum(each.numel() for each in [*group.values(), sizes[name]]) > _FILE_ELEMENTS:
            yield group
            group = {}
        group[name] = sizes[name]
    yield group


def template_to_export(tokenizer: Tokenizer, settings: dict[str, Any]) -> Any:
    """Return the template with a missing start token set to "". Other programs would raise, or insert their own."""
    template, no_start = settings.get("chat_template"), "{% set bos_token = '' %}"
    if isinstance(template, str) and "bos_token" in template and not (tokenizer.bos_token or settings.get("bos_token")):
        return template if template.startswith(no_start) else no_start + template
    return template
