"""A model that is on the disk or the hub: a run, one checkpoint of a run, or a folder of `transformers`."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minilm.config.model import ModelConfig, model_config
from minilm.config.settings import stored_shape
from minilm.data.tokenizer import FILES, Tokenizer
from minilm.errors import InputError, first_line
from minilm.files import (
    at_revision,
    damage_as_input_error,
    download,
    explaining,
    is_hub_name,
    user_path,
)
from minilm.pretrained import huggingface, huggingface_weights
from minilm.pretrained.merging import merged, plain_shapes, read_trained
from minilm.run import checkpoint
from minilm.run.folder import RunFolder, find_run
from minilm.run.record import stops_of
from minilm.run.state import has_custom_model, weight_shapes, weight_tensors
from minilm.runtime.shards import fill, local_part, own_slices

Shapes = Mapping[str, torch.Size]
_BY_VOCABULARY = ("embed_tokens.weight", "lm_head.weight")
_AT_ONCE = 1 << 28  # `whole_weights` holds about this many values at a time, in float32
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class Pretrained:
    """A saved model, whose weights are read only on demand.

    With `untrained`, a LoRA or DPO run gives its base's weights, rounded as they were in training.
    """

    def __init__(self, source: str, untrained: bool = False) -> None:
        self.source, self.folder, self._untrained = source, user_path(source), untrained
        self.run: RunFolder | None = None
        self.checkpoint: Path | None = None
        if "/" in source and is_hub_name(source):
            self.folder = download(source, "config.json", "generation_config.json", *FILES)
            self.source = at_revision(source, self.folder)
        elif found := find_run(source):
            self.run, self.checkpoint = found
        elif not (self.folder / "config.json").is_file():
            raise InputError("it is not a run folder, a checkpoint or a folder with a config.json")
        self.folder = self.run.path if self.run else self.folder

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The `Config` settings that define the model. A `transformers` folder does not give its training length."""
        if self.run:
            return asdict(model_config(self.run.record().config()))
        with damage_as_input_error():
            vision, config = self._parts
            return huggingface.from_config(config) | ({"_vision": str(vision)} if vision else {})

    @cached_property
    def _parts(self) -> tuple[Any, dict[str, Any]]:
        """A `transformers` folder's `VisionConfig`, or None without a tower, and its decoder's config.json."""
        config = self._read_json("config.json")
        if "vision_config" not in config:
            return None, config
        from minilm.vision.config import PROCESSOR_FILES, from_folder

        if is_hub_name(self.source):
            download(self.source, "config.json", *PROCESSOR_FILES)
        return from_folder(config, self.folder)

    @cached_property
    def inherited(self) -> dict[str, Any]:
        """The settings that an export keeps, though training needs none of them; see `RunRecord.inherited`."""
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
        return bool(self.run and self.run.record().settings.get("lora_rank"))

    @cached_property
    def base(self) -> str:
        """The location of the weights that a LoRA or DPO run began with, verified by their checksum."""
        assert self.run
        record = self.run.record()
        return find_base(record.base, self.run, record.id)

    def stops(self) -> list[int]:
        return stops_of(self.inherited)

    def tokenizer(self, eos_token: str | None = None) -> Tokenizer | None:
        """Return the model's tokenizer, with the start token that its documents had, or None if it has none."""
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
        """Return the end token that config.json names, for a folder without the tokenizer's settings."""
        if any((self.folder / name).exists() for name in ("tokenizer_config.json", "special_tokens_map.json")):
            return None
        with damage_as_input_error():
            eos_id, added = self._parts[1].get("eos_token_id"), self._read_json("tokenizer.json")
            return next((each["content"] for each in added["added_tokens"] if each["id"] == eos_id), None)

    def held(self) -> AbstractContextManager[Path]:
        """Yield the folder with the weights, which a job that is training will not prune meanwhile."""
        return self.run.holding(self.checkpoint) if self.run else nullcontext(self.folder)

    def shape(self, held: Path) -> ModelConfig | None:
        """Return the model's `ModelConfig`, or None for a custom model from `model_fn`."""
        if self.run:
            return None if has_custom_model(held) else model_config(self.run.record().config())
        return stored_shape(self.settings | {"max_seq_len": self.inherited["context"]})

    def checksum(self, held: Path) -> str:
        total = hashlib.sha256()
        for path in self.weight_files(held):
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()[:32]

    @torch.no_grad()
    def read(self, held: Path, shapes: Shapes, weights: Mapping[str, Tensor]) -> list[str]:
        """Fill `weights`, which may be shards of only a few of the model's `shapes`. Return the stored names."""
        with damage_as_input_error():
            if self.has_adapters or self._untrained:
                return self._read_merged(held, shapes, weights)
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

    def read_grown(self, held: Path, shapes: Shapes, weights: Mapping[str, Tensor], tokenizer: Tokenizer) -> list[str]:
        """Read as `read` does, and add rows for the entries that `tokenizer` has beyond this model's."""
        rows, own = self.settings["vocab_size"], self.tokenizer(tokenizer.eos_token)
        added = sorted(set(tokenizer.entries().values()) - set(own.entries().values())) if own else []
        grown = [name for name in shapes if name.endswith(_BY_VOCABULARY) and (added or shapes[name][0] > rows)]
        smaller = {name: torch.Size([rows, shapes[name][1]]) for name in grown}
        whole = {name: torch.empty(size) for name, size in smaller.items() if name in weights}
        found = self.read(held, {**shapes, **smaller}, {**weights, **whole})
        pieces = own.encode_batch([tokenizer.decode([index]) for index in added]) if own else []
        for name in whole.keys() & found:
            fill(weights[name], _grow(whole[name], shapes[name][0], dict(zip(added, pieces, strict=True))))
        return found

    def whole_weights(self, shapes: Shapes, names: Sequence[str], tokenizer: Tokenizer) -> Iterator[tuple[str, Tensor]]:
        """Yield the named weights, read a few at a time, so that a large model never lies in memory whole."""
        group: dict[str, Tensor] = {}
        with self.held() as held:
            for name in names:
                group[name] = torch.empty(shapes[name])
                if name == names[-1] or sum(each.numel() for each in group.values()) >= _AT_ONCE:
                    for missing in shapes.keys() - self.read_grown(held, shapes, group, tokenizer):
                        raise InputError(f"it has no weights for {missing}")
                    while group:
                        yield group.popitem()

    def _read_merged(self, held: Path, shapes: Shapes, weights: Mapping[str, Tensor]) -> list[str]:
        """Read a LoRA run as a plain model: its base, rounded as it was in training, plus what it has learnt."""
        assert self.run
        record, trained = self.run.record(), {} if self._untrained else read_trained(held)
        own = plain_shapes(model_config(record.config()))
        for name in own:
            if own[name] != shapes.get(name):
                raise InputError(f"its {name} has no place in the model")
        frozen = {name: size for name, size in own.items() if name not in trained}  # all but a new tower's
        names = [name for name in weights if name in frozen]
        for name, weight in Pretrained(self.base).whole_weights(frozen, names, self.run.tokenizer()):
            fill(weights[name], merged(name, weight, trained, record))
        for name in weights.keys() & own & trained.keys():
            fill(weights[name], trained[name])
        return list(own)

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
        """Return the model's files, by their paths in a copy of it. Those of a LoRA run include its local base."""
        if not self.run:
            names = ("config.json", "generation_config.json", huggingface_weights.INDEX, *FILES)
            found = [*(self.folder / name for name in names), *self.folder.glob("*processor_config.json")]
            return {file.name: file for file in [*found, *self.weight_files(held)] if file.exists()}
        files = {file.name: file for file in (self.run.record_file, self.run.config_file, self.run.tokenizer_file)}
        files |= {f"checkpoints/{held.name}/{name}": file for name, file in checkpoint.files(held).items()}
        if self.has_adapters and not is_hub_name(self.base):
            base, kept = Pretrained(self.base), self.run.kept("base", self.run.record().id)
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


def _grow(matrix: Tensor, rows: int, pieces: Mapping[int, list[int]]) -> Tensor:
    """Grow a matrix to `rows`. A new token starts as the mean of its `pieces`, so that its logit lies among theirs."""
    grown = torch.cat([matrix, matrix.mean(dim=0).expand(rows - len(matrix), -1)])
    for index, ids in pieces.items():
        if ids:
            grown[index] = matrix[ids].mean(dim=0)
    return grown


def places_of(base: Mapping[str, str], run: RunFolder) -> list[str]:
    """Return where the base was when the run began, and where it is now if it was moved together with the run."""
    moved = [os.path.normpath(run.path.absolute() / base["relative"])] if "relative" in base else []
    return [base["source"], *moved]


def find_base(base: Mapping[str, str], run: RunFolder, run_id: str) -> str:
    """Return the location of the run's copy of its base, or of the original if that copy is missing or damaged."""
    problems = {}
    for source in dict.fromkeys([str(run.kept("base", run_id)), *places_of(base, run)]):
        try:
            return require_weights(source, base["checksum"])
        except InputError as error:
            problems[source] = first_line(error)
    raise InputError(
        f"{run.path} needs its base model {base['source']}, and {problems[base['source']]}; "
        "put the original back, or repeat the run's command with its new place as --init_from"
    )


def require_weights(source: str, checksum: str) -> str:
    """Refuse a `source` whose weights lack this checksum. Return it, with its revision if it is on the hub."""
    with explaining("it cannot be read"):
        pretrained = Pretrained(source)
        with pretrained.held() as held:
            is_the_same = pretrained.checksum(held) == checksum
    if not is_the_same:
        raise InputError("its weights have changed since the run began")
    return pretrained.source


def open_model(source: str) -> Pretrained:
    """Open a saved model, and refuse at once one that minilm cannot run."""
    with explaining(source):
        saved = Pretrained(source)
        if not saved.run:
            saved.shape(saved.folder)
    if saved.has_adapters:
        _ = saved.base
    return saved
