"""`--init_from`: the settings, tokenizer and weights that a new run takes from another model, its origin."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minilm.config.model import ROPE_DETAILS, model_config, usual_length
from minilm.config.settings import Config, is_given, with_default_batch_size
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, log
from minilm.files import is_same_source, user_path
from minilm.run.folder import RunFolder, keeper_of
from minilm.run.saved import SavedModel, Shapes, explaining
from minilm.runtime.group import Runtime
from minilm.runtime.shards import fill

_ROPE_SCALING = ("rope_scaling", *ROPE_DETAILS)
_MAY_CHANGE = ("max_seq_len", "rope_theta", "document_mask", *_ROPE_SCALING)  # the weights fit whatever these are
_BY_VOCABULARY = ("embed_tokens.weight", "lm_head.weight")


def follow_origin(config: Config, stored: Config | None = None) -> Config:
    """With the origin's shape and tokenizer. A run with a checkpoint has them `stored`, and needs no origin."""
    run, source = RunFolder(config.out_dir), config.init_from or ""
    place = user_path(source).resolve()
    folders = [place, keeper_of(place), place.parent.parent if place.parent.name == "checkpoints" else None]
    if source and not config.dry_run and run.path.resolve() in folders:
        raise InputError(f"--init_from {source} is the run's own folder; omit it to resume, or change --out_dir")
    if stored:
        is_another = source and not is_same_source(source, stored.init_from)
        if is_another and not run.record().base:  # a base is known by its checksum, so it may move
            raise InputError(
                f"{run.path} holds a different run: init_from was {stored.init_from}. "
                "Omit --init_from to resume it; or use another --out_dir, or --overwrite"
            )
        if config.vision_tower and is_same_source(config.vision_tower, stored.vision_tower):
            config = replace(config, vision_tower=stored.vision_tower)
        return _adopt(
            replace(config, init_from=source if is_another else stored.init_from), asdict(model_config(stored))
        )
    with explaining(f"--init_from {source}"):
        origin = SavedModel(source)
        settings, own = origin.settings, origin.tokenizer(config.eos_token)
        if own is None and not config.tokenizer and not config.dry_run:
            raise InputError("it has no tokenizer.json; give --tokenizer")
        rows = max(settings["vocab_size"], config.vocab_size or 0, _extended_size(config, own))
        if not origin.run and not is_given(config, "max_seq_len"):
            config = _at_length(config, usual_length(origin.inherited["context"]))
        config = replace(config, init_from=origin.source)  # from here on, one revision on the hub
        adapted = {"vocab_size": rows, "document_mask": origin.inherited.get("document_mask", False)}
        config = _adopt(config, settings | adapted | stretched_rope(config, origin))
    if config._sight or config.vision_tower:
        from minilm.run.vision import with_sight

        config = with_sight(config)
    if own is None:
        return config
    return replace(
        config,
        tokenizer=config.tokenizer or str(origin.folder),
        eos_token=config.eos_token or own.eos_token,
        bos_token=config.bos_token or own.bos_token,
    )


def _at_length(config: Config, length: int) -> Config:
    """With fewer sequences to a batch as they get longer, so that a step needs no more memory than usual."""
    if not is_given(config, "batch_size"):
        halvings = max(0, math.ceil(math.log2(length / Config.max_seq_len)))
        config = with_default_batch_size(config, Config.batch_size >> halvings)
    return replace(config, max_seq_len=length)


def _extended_size(config: Config, own: Tokenizer | None) -> int:
    if not (config.tokenizer and own):
        return 0
    given = Tokenizer.load(config.tokenizer, own.eos_token)
    if not own.entries().items() <= given.entries().items():
        raise InputError(
            f"--tokenizer {config.tokenizer} does not keep the ids of the model's own; omit it, "
            "or add your entries to that one, as `add_tokens` does"
        )
    return given.vocab_size


def stretched_rope(config: Config, origin: SavedModel) -> dict[str, Any]:
    """Where the user asks for a scaling, the origin's context is what it stretches."""
    own, context = origin.settings, origin.inherited["context"] if is_given(config, "rope_scaling") else 0
    if not context:
        return {}
    if config.rope_scaling != own.get("rope_scaling", "none"):
        return dict.fromkeys(ROPE_DETAILS) | {"rope_original_len": None if config.rope_scaling == "none" else context}
    is_longer = config.max_seq_len > context or config.rope_factor
    return {"rope_factor": None, "rope_attention_factor": None} if is_longer else {}


def _adopt(config: Config, settings: dict[str, Any]) -> Config:
    given = [name for name in settings if is_given(config, name)]
    for name in given:
        if name not in _MAY_CHANGE and getattr(config, name) != settings[name]:
            raise InputError(f"the model's {name} is {settings[name]}, not {getattr(config, name)}; omit --{name}")
    changed = set(given) & set(_MAY_CHANGE)
    config = replace(config, **{name: value for name, value in settings.items() if name not in changed})
    model_config(replace(config, init_from=None))  # now that nothing is left for the origin to fill in
    return config


def inheritance(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    """See `RunRecord.inherited`."""
    with explaining(f"--init_from {config.init_from}"):
        origin = SavedModel(config.init_from or "")
        inherited, before = origin.inherited, origin.settings
    shape, context = model_config(config), inherited["context"]
    if (shape.rope_scaling, shape.rope_factor) != (before.get("rope_scaling", "none"), before.get("rope_factor")):
        context = round((shape.rope_original_len or before["rope_original_len"]) * (shape.rope_factor or 1))
    return inherited | {"context": context, "tokenizer": inherited.get("tokenizer", {}) | tokenizer.roles()}


def load_origin(
    source: str, shapes: Shapes, weights: Mapping[str, Tensor], tokenizer: Tokenizer, runtime: Runtime, is_stock: bool
) -> None:
    """Collective. `shapes` are the whole model's, and each rank reads only the parts that are its `weights`."""
    with ExitStack() as stack, explaining(f"--init_from {source}"):
        origin = runtime.on_rank(0, lambda: SavedModel(source))
        # One rank chooses the checkpoint for all, since that run may still be saving.
        held = runtime.on_rank(0, lambda: stack.enter_context(origin.held()))
        if is_stock and origin.shape(held) is None:
            raise InputError("it trained a model of your own; give the model_fn that it was trained with")
        found = runtime.on_all(lambda: read_origin(origin, held, shapes, weights, tokenizer))[0]
        fresh = [name for name in shapes if name not in found]
        if fresh and is_stock:
            raise InputError(f"it has no weights for {fresh[0]}")
    if fresh and runtime.is_main:
        log.warning("%s has nothing for %d tensor(s), such as %s; they start afresh", source, len(fresh), fresh[0])


def read_origin(
    origin: SavedModel, held: Path, shapes: Shapes, weights: Mapping[str, Tensor], tokenizer: Tokenizer
) -> list[str]:
    """As `SavedModel.read`, with rows for the entries that `tokenizer` has beyond the origin's."""
    rows, own = origin.settings["vocab_size"], origin.tokenizer(tokenizer.eos_token)
    added = sorted(set(tokenizer.entries().values()) - set(own.entries().values())) if own else []
    grown = [name for name in shapes if name.endswith(_BY_VOCABULARY) and (added or shapes[name][0] > rows)]
    smaller = {name: torch.Size([rows, shapes[name][1]]) for name in grown}
    whole = {name: torch.empty(size) for name, size in smaller.items() if name in weights}
    found = origin.read(held, {**shapes, **smaller}, {**weights, **whole})
    pieces = own.encode_batch([tokenizer.decode([index]) for index in added]) if own else []
    for name in whole.keys() & found:
        fill(weights[name], _grow(whole[name], shapes[name][0], dict(zip(added, pieces, strict=True))))
    return found


def _grow(matrix: Tensor, rows: int, pieces: Mapping[int, list[int]]) -> Tensor:
    """A new entry starts as the mean of the tokens that it was spelt with, so its logit lies among theirs."""
    grown = torch.cat([matrix, matrix.mean(dim=0).expand(rows - len(matrix), -1)])
    for index, ids in pieces.items():
        if ids:
            grown[index] = matrix[ids].mean(dim=0)
    return grown
