"""What a saved model holds: its settings, its tokenizer and its weights."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minilm.config.model import ModelConfig, model_config
from minilm.config.settings import stored_shape
from minilm.data.tokenizer import Tokenizer, read_settings, roles_in, spelling
from minilm.errors import InputError
from minilm.files import damage_as_input_error, explaining
from minilm.pretrained import huggingface, minimind
from minilm.pretrained.huggingface_weights import Shapes, model_folder, open_tensors, read_weights
from minilm.pretrained.merging import merged, plain_shapes, read_trained
from minilm.pretrained.model_files import ModelFiles
from minilm.run import checkpoint
from minilm.run.record import stops_of
from minilm.run.state import has_custom_model, weight_shapes, weight_tensors
from minilm.runtime.shards import fill

_BY_VOCABULARY = ("embed_tokens.weight", "lm_head.weight")
_AT_ONCE = 1 << 28  # `whole_weights` holds about this many values at a time, in float32
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class Pretrained(ModelFiles):
    """A saved model, whose weights are read only on demand.

    With `untrained`, a LoRA or DPO run gives its base's weights, rounded as they were in training.
    `tokenizer` names the one to use if the model has none, and `eos_token` the end token that the user gave.
    """

    def __init__(
        self, source: str, untrained: bool = False, tokenizer: str | None = None, eos_token: str | None = None
    ) -> None:
        super().__init__(source)
        self._untrained, self._given_tokenizer, self._given_eos = untrained, tokenizer, eos_token

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The `Config` settings that define the model. A `transformers` folder does not give its training length."""
        if self.run:
            return asdict(model_config(self.record.config()))
        with damage_as_input_error():
            vision, config = self._parts
            if self.is_minimind:
                return minimind.settings_of(self._tensors(), config)[0]
            return huggingface.from_config(config) | ({"_vision": str(vision)} if vision else {})

    def settle(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `settings`, with the `given` ones for any that the files cannot tell. Say what is assumed."""
        if not self.is_minimind:
            return dict(self.settings)
        with damage_as_input_error():
            return minimind.settle(self.source, self._tensors(), self._parts[1], given)

    @property
    def is_minimind(self) -> bool:
        return not self.run and self._parts[1].get("model_type") == "minimind"

    @cached_property
    def vision(self) -> Any:
        """The model's `VisionConfig`, or None if it does not see."""
        if not self.settings.get("_vision"):
            return None
        from minilm.vision.config import VisionConfig

        return VisionConfig.parse(self.settings["_vision"])

    @cached_property
    def _parts(self) -> tuple[Any, dict[str, Any]]:
        """A `transformers` folder's `VisionConfig`, or None without a tower, and its decoder's config.json."""
        config = minimind.config_beside(self.folder) if self.is_pth else self._read_json("config.json")
        if "vision_config" not in config:
            return None, config
        from minilm.vision.config import PROCESSOR_FILES, from_folder

        return from_folder(config, model_folder(self.source, *PROCESSOR_FILES))

    @cached_property
    def inherited(self) -> dict[str, Any]:
        """The settings that an export keeps, though training needs none of them; see `RunRecord.inherited`."""
        if self.run:
            return self.record.passed_on()
        with damage_as_input_error():
            config = self._parts[1]
            ids = {name: config[name] for name in _TOKEN_IDS if name in config}
            has_generation = (self.folder / "generation_config.json").exists()
            generation = self._read_json("generation_config.json") if has_generation else ids
            return {
                "context": int(config.get("max_position_embeddings") or 2048),
                "document_mask": config.get("minilm_document_mask") is True,
                "token_ids": ids,
                "generation": {k: v for k, v in generation.items() if k[:1] != "_" and k != "transformers_version"},
                "tokenizer": roles_in(self._tokenizer_settings(), with_class=True),
            }

    def stops(self) -> list[int]:
        return stops_of(self.inherited)

    def tokenizer(self, eos_token: str | None = None) -> Tokenizer | None:
        """Return the model's tokenizer, with the start token that its documents had, or None if it has none."""
        if self.run:
            return self.run.tokenizer()
        eos_token = eos_token or self._given_eos
        if self.has_tokenizer:
            plain = Tokenizer.load(str(self.folder), eos_token or self._eos_of_config())
        elif self._given_tokenizer:
            plain = Tokenizer.load(self._given_tokenizer, eos_token)
        else:
            return None
        # MiniMind puts the start token before each document itself, and its tokenizer adds none.
        start = spelling(plain.settings.get("bos_token")) if self.is_minimind else plain.start_token()
        return Tokenizer(plain.definition, plain.eos_token, start, settings=plain.settings)

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.run) or (self.folder / "tokenizer.json").exists()

    def require_tokenizer(self) -> Tokenizer:
        tokenizer = self.tokenizer()
        if tokenizer is None:
            raise InputError(f"{self.source} has no tokenizer.json; give --tokenizer the one that it was trained with")
        if not self.has_tokenizer and tokenizer.vocab_size > (rows := self.settings["vocab_size"]):
            raise InputError(
                f"--tokenizer {self._given_tokenizer} has {tokenizer.vocab_size:,} entries, and {self.source} only "
                f"{rows:,}; give the one that it was trained with"
            )
        return tokenizer

    def _tokenizer_settings(self) -> dict[str, Any]:
        if self.has_tokenizer:  # which is not opened, since that may need an end token that only the user can name
            return read_settings(self.folder, None)
        given = self.tokenizer()
        return given.settings if given else {}

    def _eos_of_config(self) -> str | None:
        """Return the end token that config.json names, for a folder without the tokenizer's settings."""
        if any((self.folder / name).exists() for name in ("tokenizer_config.json", "special_tokens_map.json")):
            return None
        with damage_as_input_error():
            eos_id, added = self._parts[1].get("eos_token_id"), self._read_json("tokenizer.json")
            return next((each["content"] for each in added["added_tokens"] if each["id"] == eos_id), None)

    def shape(self, held: Path) -> ModelConfig | None:
        """Return the model's `ModelConfig`, or None for a custom model from `model_fn`."""
        if self.run:
            return None if has_custom_model(held) else model_config(self.record.config())
        return stored_shape(self.settings | {"max_seq_len": self.inherited["context"]})

    def stock_shape(self, held: Path) -> ModelConfig:
        shape = self.shape(held)
        if shape is None:
            raise InputError(f"{self.source} trained a custom model, which only its model_fn can build")
        return shape

    @torch.no_grad()
    def read(self, held: Path, shapes: Shapes, weights: Mapping[str, Tensor]) -> list[str]:
        """Fill `weights`, which may be shards of only a few of the model's `shapes`. Return the stored names."""
        with damage_as_input_error():
            if not self.run:
                return read_weights(self._tensors(), self._parts[1], shapes, weights)
            needs_base = self.has_adapters or self._untrained
            stored = plain_shapes(model_config(self.record.config())) if needs_base else weight_shapes(held)
            for name in stored:
                if stored[name] != shapes.get(name):
                    raise InputError(
                        f"its {name} has no place in the model; give the model_fn that it was trained with"
                    )
            wanted = {name: weight for name, weight in weights.items() if name in stored}
            if needs_base:
                self._read_merged(held, stored, wanted)
            else:
                checkpoint.read_into(held, weight_tensors(wanted))
            return list(stored)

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

    def _read_merged(self, held: Path, shapes: Shapes, weights: Mapping[str, Tensor]) -> None:
        """Read a LoRA run as a plain model: its base, rounded as it was in training, plus what it has learnt."""
        trained = {} if self._untrained else read_trained(held)
        frozen = {name: size for name, size in shapes.items() if name not in trained}  # all but a new tower's
        names = [name for name in weights if name in frozen]
        for name, weight in Pretrained(self.base).whole_weights(frozen, names, self.require_tokenizer()):
            fill(weights[name], merged(name, weight, trained, self.record))
        for name in weights.keys() & trained.keys():
            fill(weights[name], trained[name])

    def read_all(self, held: Path, shapes: Shapes, weights: Mapping[str, Tensor]) -> None:
        with explaining(self.source):
            found = self.read(held, shapes, weights)
            for name in shapes.keys() - found:
                raise InputError(f"it has no weights for {name}")

    def _tensors(self) -> dict[str, Tensor]:
        """Map the tensors of a model that is no run, and name them as a stock decoder would."""
        tensors, vision = open_tensors(self._weight_files), self._parts[0]
        if self.is_minimind:
            return minimind.with_stock_names(tensors)
        return {vision.our_name(key): tensor for key, tensor in tensors.items()} if vision else tensors

    def _read_json(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes(), parse_constant=lambda _: None)


def _grow(matrix: Tensor, rows: int, pieces: Mapping[int, list[int]]) -> Tensor:
    """Grow a matrix to `rows`. A new token starts as the mean of its `pieces`, so that its logit lies among theirs."""
    grown = torch.cat([matrix, matrix.mean(dim=0).expand(rows - len(matrix), -1)])
    for index, ids in pieces.items():
        if ids:
            grown[index] = matrix[ids].mean(dim=0)
    return grown


def open_model(source: str, tokenizer: str | None = None) -> Pretrained:
    return open_models([source], tokenizer)[0]


def open_models(sources: Sequence[str], tokenizer: str | None = None) -> list[Pretrained]:
    """Open saved models, and refuse at once one that minilm cannot run. `tokenizer` is for those that have none."""
    models = []
    for source in sources:
        with explaining(source):
            models.append(saved := Pretrained(source, tokenizer=tokenizer))
            if not saved.run:
                saved.settle({})
                saved.shape(saved.folder)
        if saved.has_adapters:
            _ = saved.base
    if tokenizer and all(saved.has_tokenizer for saved in models):
        own = models[0].require_tokenizer()
        if Tokenizer.load(tokenizer, own.eos_token).entries() != own.entries():
            raise InputError(f"{sources[0]} has a tokenizer of its own, and {tokenizer} is another; omit --tokenizer")
    return models
