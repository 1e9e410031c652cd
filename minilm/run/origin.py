"""`--init_from`: the model that a run continues, which is another run's or one of `transformers`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from minilm import hub, launcher
from minilm.checkpoint import format, state
from minilm.config import Config
from minilm.config.parse import RUN_FILE
from minilm.config.settings import SETTINGS, model_config
from minilm.config.sources import absolute_path
from minilm.errors import InputError, first_line
from minilm.hf import shapes, weights
from minilm.paths import user_path
from minilm.run.folder import RunFolder
from minilm.runtime.shards import local_part, own_slices
from minilm.tokenizer import Tokenizer

_FREE = ("max_seq_len", "rope_theta", "document_mask")  # the weights fit whatever these are


def inherit(config: Config) -> Config:
    """With the origin's shape and tokenizer. A run that has a checkpoint needs its origin no more."""
    run, source = RunFolder(config.out_dir), config.init_from
    if source and user_path(source).resolve() == run.path.resolve():
        raise InputError(f"--init_from {source} is the run's own folder; omit it to resume, or change --out_dir")
    if run.record_file.exists() and run.checkpoints.steps() and (not config.overwrite or launcher.restarts()):
        run.record()  # refuses another program's folder
        if not source and not _has_an_origin(run):
            return config
        stored = run.config()
        if source and stored.init_from not in (source, absolute_path(source)):
            raise InputError(
                f"{run.path} holds a different run: init_from was {stored.init_from}. "
                "Use another --out_dir, or --overwrite"
            )
        return _adopt(replace(config, init_from=stored.init_from), asdict(model_config(stored)))
    if not source:
        return config
    with _explaining(source):
        if _is_run(source):
            origin = RunFolder(source)
            own: Tokenizer | None = origin.tokenizer()
            settings, folder = asdict(model_config(origin.config())), origin.path
        else:
            folder = _fetch(source, "tokenizer.json", "tokenizer_config.json")
            content = json.loads((folder / "config.json").read_bytes())
            settings, own = shapes.from_config(content), _tokenizer_in(folder, config)
        if config.tokenizer and own and Tokenizer.load(config.tokenizer, own.eos_token).entries() != own.entries():
            raise InputError(f"its tokenizer is not --tokenizer {config.tokenizer}; omit that")
        config = _adopt(config, settings)
    if own is None:
        return config
    return replace(config, tokenizer=config.tokenizer or str(folder), eos_token=config.eos_token or own.eos_token)


def _has_an_origin(run: RunFolder) -> bool:
    try:
        return bool(run.config().init_from)
    except InputError:  # flags alone can resume a run whose config.yaml is lost
        return False


def _adopt(config: Config, settings: dict[str, Any]) -> Config:
    given = [name for name in settings if name in config._given or getattr(config, name) != SETTINGS[name].default]
    for name in given:
        if name not in _FREE and getattr(config, name) not in (settings[name], None):
            raise InputError(f"the model's {name} is {settings[name]}, not {getattr(config, name)}; omit --{name}")
    return replace(config, **{name: value for name, value in settings.items() if name not in set(_FREE) & set(given)})


def _tokenizer_in(folder: Path, config: Config) -> Tokenizer | None:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.load(str(folder), config.eos_token)
    if not config.tokenizer and not config.dry_run:
        raise InputError("it has no tokenizer.json; give --tokenizer")
    return None


@torch.no_grad()
def load_weights(
    source: str,
    checkpoint: Path | None,
    whole: Mapping[str, torch.Size],
    parameters: Mapping[str, Tensor],
    is_stock: bool,
) -> list[str]:
    """Each rank reads its own parts. Gives the names in the `whole` model that the origin has nothing for."""
    with _explaining(source):
        if checkpoint:
            if is_stock and state.model_shape(checkpoint) is None:
                raise InputError("it trained a model of your own; give the model_fn that it was trained with")
            found = list(stored := state.weight_shapes(checkpoint))
            if stray := next((name for name in stored if stored[name] != whole.get(name)), None):
                raise InputError(f"its {stray} has no place in the model; give the model_fn that it was trained with")
            format.read_into(checkpoint, state.weight_tensors({k: v for k, v in parameters.items() if k in stored}))
        else:
            folder = _fetch(source, weights.SINGLE, weights.INDEX)
            if not any((folder / name).exists() for name in (weights.SINGLE, weights.INDEX)):
                raise InputError(f"it has no {weights.SINGLE}, and weights in a pickle are not read")
            reader = weights.Weights(_fetch(source, *weights.file_names(folder)))
            found = reader.check(whole)
            for name in parameters.keys() & found:
                if (part := local_part(parameters[name])).numel():
                    part.copy_(reader.read(name, whole[name], own_slices(parameters[name])))
    return [name for name in whole if name not in found]


def hold_checkpoint(source: str, stack: ExitStack) -> Path | None:
    """The newest one, if the origin is a run. One rank chooses it for all, since that run may still be saving."""
    with _explaining(source):
        return stack.enter_context(RunFolder(source).newest_checkpoint()) if _is_run(source) else None


def _is_run(source: str) -> bool:
    return (user_path(source) / RUN_FILE).exists()


def _fetch(source: str, *files: str) -> Path:
    folder = hub.download(source, "config.json", *files) if hub.is_hub_name(source) else user_path(source)
    if not (folder / "config.json").is_file():
        raise InputError("it is neither a run folder nor a folder with a config.json")
    return folder


@contextmanager
def _explaining(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"--init_from {source}: {error}") from None
    except KeyError as error:
        raise InputError(f"--init_from {source}: its files lack the key {error}") from None
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"--init_from {source}: a file is missing or damaged ({first_line(error)})") from None
