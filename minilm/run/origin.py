"""The weights that a new run starts from, if not random ones: `--init_from` and `--pretrained_embedding_path`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minilm.config.model import model_config
from minilm.config.settings import Config, is_given
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, first_line, log
from minilm.files import RUN_FILE, absolute_path, download, is_hub_name, user_path
from minilm.run import checkpoint, huggingface
from minilm.run.folder import RunFolder
from minilm.run.state import saved_model_config, weight_shapes, weight_tensors
from minilm.runtime.group import Runtime
from minilm.runtime.shards import fill, local_part, own_slices

_MAY_CHANGE = ("max_seq_len", "rope_theta", "document_mask")  # the weights fit whatever these are
_EMBEDDING_KEYS = ("weight", "embed_tokens.weight")


def follow_origin(config: Config, stored: Config | None = None) -> Config:
    """With the origin's shape and tokenizer. A run with a checkpoint has them `stored`, and needs no origin."""
    run, source = RunFolder(config.out_dir), config.init_from or ""
    if source and user_path(source).resolve() == run.path.resolve():
        raise InputError(f"--init_from {source} is the run's own folder; omit it to resume, or change --out_dir")
    if stored:
        if source and stored.init_from not in (source, absolute_path(source)):
            raise InputError(
                f"{run.path} holds a different run: init_from was {stored.init_from}. "
                "Use another --out_dir, or --overwrite"
            )
        return _adopt(replace(config, init_from=stored.init_from), asdict(model_config(stored)))
    with _explaining(source):
        if _is_run(source):
            origin = RunFolder(source)
            own: Tokenizer | None = origin.tokenizer()
            settings, folder = asdict(model_config(origin.config())), origin.path
        else:
            folder = _fetch(source, "tokenizer.json", "tokenizer_config.json")
            content = json.loads((folder / "config.json").read_bytes())
            settings, own = huggingface.from_config(content), _tokenizer_in(folder, config)
        if config.tokenizer and own and Tokenizer.load(config.tokenizer, own.eos_token).entries() != own.entries():
            raise InputError(f"its tokenizer is not --tokenizer {config.tokenizer}; omit that")
        config = _adopt(config, settings)
    if own is None:
        return config
    return replace(config, tokenizer=config.tokenizer or str(folder), eos_token=config.eos_token or own.eos_token)


def _adopt(config: Config, settings: dict[str, Any]) -> Config:
    given = [name for name in settings if is_given(config, name)]
    for name in given:
        if name not in _MAY_CHANGE and getattr(config, name) not in (settings[name], None):
            raise InputError(f"the model's {name} is {settings[name]}, not {getattr(config, name)}; omit --{name}")
    changed = set(given) & set(_MAY_CHANGE)
    return replace(config, **{name: value for name, value in settings.items() if name not in changed})


def _tokenizer_in(folder: Path, config: Config) -> Tokenizer | None:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.load(str(folder), config.eos_token)
    if not config.tokenizer and not config.dry_run:
        raise InputError("it has no tokenizer.json; give --tokenizer")
    return None


def load_origin(
    source: str, shapes: Mapping[str, torch.Size], weights: Mapping[str, Tensor], runtime: Runtime, is_stock: bool
) -> None:
    """Collective. `shapes` are the whole model's, and each rank reads only the parts that are its `weights`."""
    with ExitStack() as stack, _explaining(source):
        # One rank chooses the checkpoint for all, since that run may still be saving.
        folder = runtime.on_rank(
            0, lambda: stack.enter_context(RunFolder(source).newest_checkpoint()) if _is_run(source) else None
        )

        def read() -> list[str]:
            with _damage_as_input_error():
                return (
                    _read_run(folder, shapes, weights, is_stock)
                    if folder
                    else _read_pretrained(source, shapes, weights)
                )

        found = runtime.on_all(read)[0]
        fresh = [name for name in shapes if name not in found]
        if fresh and is_stock:
            raise InputError(f"it has no weights for {fresh[0]}")
    if fresh and runtime.is_main:
        log.warning("%s has nothing for %d tensor(s), such as %s; they start afresh", source, len(fresh), fresh[0])


def _read_run(
    folder: Path, shapes: Mapping[str, torch.Size], weights: Mapping[str, Tensor], is_stock: bool
) -> list[str]:
    if is_stock and saved_model_config(folder) is None:
        raise InputError("it trained a model of your own; give the model_fn that it was trained with")
    stored = weight_shapes(folder)
    for name in stored:
        if stored[name] != shapes.get(name):
            raise InputError(f"its {name} has no place in the model; give the model_fn that it was trained with")
    checkpoint.read_into(folder, weight_tensors({name: each for name, each in weights.items() if name in stored}))
    return list(stored)


@torch.no_grad()
def _read_pretrained(source: str, shapes: Mapping[str, torch.Size], weights: Mapping[str, Tensor]) -> list[str]:
    folder = _fetch(source, huggingface.SINGLE, huggingface.INDEX)
    if not any((folder / name).exists() for name in (huggingface.SINGLE, huggingface.INDEX)):
        raise InputError(f"it has no {huggingface.SINGLE}, and weights in a pickle are not read")
    reader = huggingface.Weights(_fetch(source, *huggingface.file_names(folder)))
    found = reader.check(shapes)
    for name in weights.keys() & found:
        part = local_part(weights[name])
        if part.numel():
            part.copy_(reader.read(name, shapes[name], own_slices(weights[name])))
    return found


def _is_run(source: str) -> bool:
    return (user_path(source) / RUN_FILE).exists()


def _fetch(source: str, *files: str) -> Path:
    folder = download(source, "config.json", *files) if is_hub_name(source) else user_path(source)
    if not (folder / "config.json").is_file():
        raise InputError("it is neither a run folder nor a folder with a config.json")
    return folder


@contextmanager
def _explaining(source: str) -> Iterator[None]:
    try:
        with _damage_as_input_error():
            yield
    except InputError as error:
        raise InputError(f"--init_from {source}: {error}") from None


@contextmanager
def _damage_as_input_error() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"its files lack the key {error}") from None
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"a file is missing or damaged ({first_line(error)})") from None


def load_embedding(
    path: Path, name: str | None, shapes: Mapping[str, torch.Size], weights: Mapping[str, Tensor]
) -> None:
    if name is None or name not in shapes:
        raise InputError("--pretrained_embedding_path found no nn.Embedding of the vocabulary in this model")
    try:
        weight = _read_embedding(path)
        if weight.shape != shapes[name]:
            raise InputError(
                f"has shape {list(weight.shape)}, but the model's vocab_size and dim are {list(shapes[name])}"
            )
    except InputError as error:
        raise InputError(f"--pretrained_embedding_path {path} {error}") from None
    if name in weights:  # not in a pipeline's later stages
        fill(weights[name], weight)


def _read_embedding(path: Path) -> Tensor:
    if not path.is_file():
        raise InputError("is not a file")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            with safe_open(path, "pt") as tensors:
                keys = tensors.keys()
                fitting = [key for key in keys if len(keys) == 1 or key.removeprefix("model.") in _EMBEDDING_KEYS]
                content = {"weight": tensors.get_tensor(fitting[0])} if fitting else {}
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)  # which runs no code from the file
    except PermissionError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except Exception:  # each way to be damaged has a kind of its own
        raise InputError("is damaged, is neither safetensors nor a .pth, or holds more than tensors") from None
    weight = content.get("weight") if isinstance(content, dict) else None
    if not isinstance(weight, Tensor):
        raise InputError('holds no embedding; save it as {"weight": tensor}')
    if not weight.is_floating_point() or not weight.isfinite().all():
        raise InputError("holds something other than finite floating-point numbers")
    return weight.detach()
