"""A model that is on the disk or the hub: a run, one checkpoint of a run, or a folder of `transformers`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from minilm.config.model import ModelConfig, model_config
from minilm.config.settings import stored_shape
from minilm.data.tokenizer import FILES, Tokenizer
from minilm.errors import InputError, first_line
from minilm.files import RUN_FILE, at_revision, download, is_hub_name, locked, user_path
from minilm.run import checkpoint, huggingface, huggingface_weights
from minilm.run.folder import RunFolder, stops_of
from minilm.run.state import STATE_FILE, saved_model_config, weight_shapes, weight_tensors
from minilm.runtime.shards import local_part, own_slices

Shapes = Mapping[str, torch.Size]
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class SavedModel:
    """Making one reads no weights. A LoRA run that is `untrained` has the frozen weights alone, as it held them."""

    def __init__(self, source: str, untrained: bool = False) -> None:
        self.source, self.folder, self._untrained = source, user_path(source), untrained
        self.run: RunFolder | None = None
        self.checkpoint: Path | None = None
        if "/" in source and is_hub_name(source):
            self.folder = download(source, "config.json", "generation_config.json", *FILES)
            self.source = at_revision(source, self.folder)
        elif (self.folder / RUN_FILE).exists():
            self.run = RunFolder(source)
        elif (self.folder / checkpoint.MANIFEST).exists() and (self.folder / STATE_FILE).exists():
            self.checkpoint = self.folder.resolve()
            self.run = RunFolder(self.checkpoint.parent.parent)
            if not self.run.record_file.exists():
                raise InputError("it is a checkpoint without its run, which has the tokenizer; put it back")
        elif not (self.folder / "config.json").is_file():
            raise InputError("it is not a run folder, a checkpoint or a folder with a config.json")
        self.folder = self.run.path if self.run else self.folder

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those of `Config` that make its function. `transformers` does not say at what length it was trained."""
        if self.run:
            return asdict(model_config(self.run.config()))
        with damage_as_input_error():
            sight, config = self._parts
            return huggingface.from_config(config) | ({"_sight": str(sight)} if sight else {})

    @cached_property
    def _parts(self) -> tuple[Any, dict[str, Any]]:
        """Of a folder of `transformers`: its `Sight`, if it sees, and its decoder's config.json."""
        config = self._read_json("config.json")
        if "vision_config" not in config:
            return None, config
        from minilm.vision.sight import PROCESSOR_FILES, from_folder

        if is_hub_name(self.source):
            download(self.source, "config.json", *PROCESSOR_FILES)
        return from_folder(config, self.folder)

    @cached_property
    def inherited(self) -> dict[str, Any]:
        """What an export keeps though training needs none of it; see `RunRecord.inherited`."""
        if self.run:
            return self.run.record().passed_on()
        with damage_as_input_error():
            config, tokenizer = self._parts[1], self.tokenizer()
            ids = {name: config[name] for name in _TOKEN_IDS if name in config}
            has_generation = (self.folder / "generation_config.json").exists()
            generation = self._read_json("generation_config.json") if has_generation else ids
            return {
                "context": int(config.get("max_position_embeddings") or 2048),
                "document_mask": config.get("minilm_document_mask") is True,
                "token_ids": ids,
                "generation": {k: v for k, v in generation.items() if k[:1] != "_" and k != "transformers_version"},
                "tokenizer": tokenizer.roles(with_class=True) if tokenizer else {},
            }

    @cached_property
    def has_adapters(self) -> bool:
        return bool(self.run and self.run.record().fixed.get("lora_rank"))

    @cached_property
    def base(self) -> str:
        """Of a run of LoRA or DPO: where the weights lie that it began with. Refuses any others."""
        from minilm.run.base import find_base

        assert self.run
        record = self.run.record()
        return find_base(record.base, self.run, record.id)

    def stops(self) -> list[int]:
        return stops_of(self.inherited)

    def tokenizer(self, eos_token: str | None = None) -> Tokenizer | None:
        """With the start token that its documents had."""
        if self.run:
            return self.run.tokenizer()
        if not (self.folder / "tokenizer.json").exists():
            return None
        plain = Tokenizer.load(str(self.folder), eos_token or self._eos_of_config())
        return Tokenizer(plain.definition, plain.eos_token, plain.start_token(), settings=plain.settings)

    def require_tokenizer(self) -> Tokenizer:
        tokenizer = self.tokenizer()
        if tokenizer is None:
            raise InputError(f"{self.source} has no tokenizer.json; put its tokenizer's there")
        return tokenizer

    def _eos_of_config(self) -> str | None:
        """For a folder whose tokenizer does not name its end token."""
        if any((self.folder / name).exists() for name in ("tokenizer_config.json", "special_tokens_map.json")):
            return None
        with damage_as_input_error():
            eos_id, added = self._parts[1].get("eos_token_id"), self._read_json("tokenizer.json")
            return next((each["content"] for each in added["added_tokens"] if each["id"] == eos_id), None)

    @contextmanager
    def held(self) -> Iterator[Path]:
        """The folder with its weights, which a job that is training will not prune meanwhile."""
        with ExitStack() as stack:
            if self.checkpoint:
                with suppress(OSError):  # what is wrong is found next
                    manifest = self.checkpoint / checkpoint.MANIFEST
                    stack.enter_context(locked(manifest, f"{self.source} is being removed by its run", shared=True))
                problem = checkpoint.find_damage(self.checkpoint)
                if problem:
                    raise InputError(f"{self.source} is damaged: {problem}; restore it, or give another checkpoint")
                yield self.checkpoint
            elif self.run:
                yield stack.enter_context(self.run.newest_checkpoint())
            else:
                yield self.folder

    def shape(self, held: Path) -> ModelConfig | None:
        """None for a model from `model_fn`."""
        if self.run:
            return saved_model_config(held)
        return stored_shape(self.settings | {"max_seq_len": self.inherited["context"]})

    @torch.no_grad()
    def read(self, held: Path, shapes: Shapes, weights: Mapping[str, Tensor]) -> list[str]:
        """Fills `weights`, which may be shards of a few of the model's `shapes`. Gives the names that it has."""
        with damage_as_input_error():
            if self.has_adapters:
                from minilm.run.base import read_merged

                return read_merged(self, held, shapes, weights, self._untrained)
            if self.run:
                stored = weight_shapes(held)
                for name in stored:
                    if stored[name] != shapes.get(name):
                        raise InputError(
                            f"its {name} has no place in the model; give the model_fn that it was trained with"
                        )
                checkpoint.read_into(held, weight_tensors({name: weights[name] for name in stored if name in weights}))
                return list(stored)
            reader = huggingface_weights.Weights(self._with_weights(), *self._parts)
            found = reader.check(shapes)
            for name in weights.keys() & found:
                part = local_part(weights[name])
                if part.numel():
                    part.copy_(reader.read(name, shapes[name], own_slices(weights[name])))
            return found

    def read_all(self, held: Path, shapes: Shapes, weights: Mapping[str, Tensor]) -> None:
        with explaining(self.source):
            found = self.read(held, shapes, weights)
            for name in shapes.keys() - found:
                raise InputError(f"it has no weights for {name}")

    def weight_files(self, held: Path) -> list[Path]:
        if self.run:
            return sorted(held.glob("shard-*.safetensors"))
        folder = self._with_weights()
        return [folder / name for name in huggingface_weights.file_names(folder)]

    def files(self, held: Path) -> dict[str, Path]:
        """All that makes it a model, by their names in a folder of its own. A LoRA run's base is among them."""
        if not self.run:
            names = ("config.json", "generation_config.json", huggingface_weights.INDEX, *FILES)
            found = [*(self.folder / name for name in names), *self.folder.glob("*processor_config.json")]
            return {file.name: file for file in [*found, *self.weight_files(held)] if file.exists()}
        files = {file.name: file for file in (self.run.record_file, self.run.config_file, self.run.tokenizer_file)}
        files |= {f"checkpoints/{held.name}/{name}": file for name, file in checkpoint.files(held).items()}
        if self.has_adapters and not is_hub_name(self.base):
            base, kept = SavedModel(self.base), self.run.kept("base", self.run.record().id)
            with base.held() as its_weights:
                files |= {f"{kept.name}/{name}": file for name, file in base.files(its_weights).items()}
        return files

    def _with_weights(self) -> Path:
        on_the_hub = is_hub_name(self.source)
        folder = (
            download(self.source, "config.json", huggingface_weights.SINGLE, huggingface_weights.INDEX)
            if on_the_hub
            else self.folder
        )
        if not any((folder / name).exists() for name in (huggingface_weights.SINGLE, huggingface_weights.INDEX)):
            raise InputError(f"it has no {huggingface_weights.SINGLE}, and weights in a pickle are not read")
        return download(self.source, *huggingface_weights.file_names(folder)) if on_the_hub else folder

    def _read_json(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes(), parse_constant=lambda _: None)


def open_model(source: str) -> SavedModel:
    """Refuses at once one that minilm cannot run."""
    with explaining(source):
        saved = SavedModel(source)
        if not saved.run:
            saved.shape(saved.folder)
    if saved.has_adapters:
        _ = saved.base
    return saved


@contextmanager
def explaining(subject: str) -> Iterator[None]:
    try:
        with damage_as_input_error():
            yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


@contextmanager
def damage_as_input_error() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"its files lack the key {error}") from None
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"a file is missing or damaged ({first_line(error)})") from None
