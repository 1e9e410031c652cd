"""The origin of a run that goes on needing it: LoRA's frozen weights, and DPO's reference.

Such a run keeps that model in its own folder, or names its revision on the hub. It records the weights' checksum,
and never reads others in their place.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minilm.config.model import ModelConfig
from minilm.config.settings import stored_shape
from minilm.config.spec import Spec
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, first_line
from minilm.files import absolute_path, is_hub_name
from minilm.model import lora, nf4
from minilm.model.decoder import Decoder
from minilm.model.layers import model_weights
from minilm.run import checkpoint
from minilm.run.folder import RunFolder
from minilm.run.origin import read_origin
from minilm.run.saved import SavedModel, Shapes, explaining
from minilm.run.state import weight_shapes, weight_tensors
from minilm.runtime.group import Runtime
from minilm.runtime.shards import fill, local_part

_AT_ONCE = 1 << 28  # values that are held whole, in float32


def describe_base(source: str, run: RunFolder) -> dict[str, str]:
    """For `RunRecord.base`. A run stands for its newest checkpoint, which a later one must not replace."""
    with explaining(f"--init_from {source}"):
        origin = SavedModel(source)
        with origin.held() as held:
            checksum = _checksum(origin, held)
    if is_hub_name(source):
        return {"source": origin.source, "checksum": checksum}
    base = {"source": absolute_path(str(held)), "checksum": checksum}
    with suppress(ValueError):  # Windows has no way from one drive to another
        base["relative"] = os.path.relpath(base["source"], run.path)
    return base


def _checksum(origin: SavedModel, held: Path) -> str:
    total = hashlib.sha256()
    for path in origin.weight_files(held):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]


def places_of(base: Mapping[str, str], run: RunFolder) -> list[str]:
    """Where the base was when the run began; and where that is now, if it was moved together with the run."""
    moved = [os.path.normpath(run.path.absolute() / base["relative"])] if "relative" in base else []
    return [base["source"], *moved]


def find_base(base: Mapping[str, str], run: RunFolder, run_id: str) -> str:
    """The run's own copy, or without a sound one the original."""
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
    """Gives `source`, with its revision if it is on the hub."""
    with explaining("it cannot be read"):
        origin = SavedModel(source)
        with origin.held() as held:
            is_the_same = _checksum(origin, held) == checksum
    if not is_the_same:
        raise InputError("its weights have changed since the run began")
    return origin.source


def plain_shapes(shape: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in model_weights(Decoder(shape)).items()}


def _whole_weights(
    origin: SavedModel, held: Path, shapes: Shapes, names: Sequence[str], tokenizer: Tokenizer
) -> Iterator[tuple[str, Tensor]]:
    """A few are read at a time, so a model that only fits quantised never lies in memory whole."""
    group: dict[str, Tensor] = {}
    for name in names:
        group[name] = torch.empty(shapes[name])
        if name == names[-1] or sum(each.numel() for each in group.values()) >= _AT_ONCE:
            for missing in shapes.keys() - read_origin(origin, held, shapes, group, tokenizer):
                raise InputError(f"it has no weights for {missing}")
            while group:
                yield group.popitem()


@torch.no_grad()
def load_base(source: str, model: torch.nn.Module, spec: Spec, tokenizer: Tokenizer, runtime: Runtime) -> None:
    """Collective. Fills this rank's part of the frozen weights, and gives the adapters their first values."""
    shapes = plain_shapes(replace(spec.model, _sight=None) if spec.vision_tower else spec.model)
    for name, weight in model.named_parameters():
        if name.endswith(lora.TRAINED):
            fill(weight, lora.initial_value(name, weight.shape, spec.seed))
    plain = {name: weight for name, weight in model_weights(model).items() if name in shapes}
    quantized = {name: module for name, module in model.named_modules() if isinstance(module, nf4.Quantized)}

    def read() -> None:
        with explaining(f"--init_from {source}"):
            origin = SavedModel(source)
            with origin.held() as held:
                for name, weight in _whole_weights(origin, held, shapes, [*plain, *quantized], tokenizer):
                    if name in plain:
                        fill(plain[name], weight)
                        continue
                    module = quantized[name]
                    parts = nf4.quantize(weight.to(local_part(module.codes).device))
                    for own, whole in zip((module.codes, module.scales, module.byte_values), parts, strict=True):
                        fill(own, whole)

    runtime.on_all(read)


def read_trained(held: Path) -> dict[str, Tensor]:
    """All that a LoRA run's checkpoint has of the model."""
    trained = {name: torch.empty(size) for name, size in weight_shapes(held).items()}
    checkpoint.read_into(held, weight_tensors(trained))
    return trained


def read_merged(
    saved: SavedModel, held: Path, shapes: Shapes, weights: Mapping[str, Tensor], untrained: bool = False
) -> list[str]:
    """A LoRA run as a plain model: its base, rounded as it was in training, plus what it has learnt."""
    assert saved.run
    fixed, trained = saved.run.record().fixed, {} if untrained else read_trained(held)
    own, origin = plain_shapes(stored_shape(fixed)), SavedModel(saved.base)
    for name in own:
        if own[name] != shapes.get(name):
            raise InputError(f"its {name} has no place in the model")
    with origin.held() as base:
        frozen = {name: size for name, size in own.items() if name not in trained}  # all but a new tower's
        names = [name for name in weights if name in frozen]
        for name, weight in _whole_weights(origin, base, frozen, names, saved.run.tokenizer()):
            fill(weights[name], _merged(name, weight, trained, fixed))
    for name in weights.keys() & own & trained.keys():
        fill(weights[name], trained[name])
    return list(own)


def first_model(saved: SavedModel) -> Decoder:
    """As it was before the run's first step, which makes it DPO's reference."""
    shape = stored_shape(saved.settings)
    with torch.device("meta"):
        model = Decoder(shape)
    weights = model_weights(model.to_empty(device="cpu"))
    read_merged(saved, saved.folder, plain_shapes(shape), weights, untrained=True)
    return model.eval()


def _merged(name: str, weight: Tensor, trained: Mapping[str, Tensor], fixed: Mapping[str, Any]) -> Tensor:
    if fixed["quantize"] == "nf4" and lora.is_quantized(name):
        weight = nf4.dequantize(*nf4.quantize(weight), weight.shape)
    layer, _, kind = name.rpartition(".")
    if kind == "weight" and f"{layer}.lora_A" in trained:
        weight.addmm_(
            trained[f"{layer}.lora_B"], trained[f"{layer}.lora_A"], alpha=fixed["lora_alpha"] / fixed["lora_rank"]
        )
    if layer in ("embed_tokens", "lm_head") and "markers.rows" in trained:
        weight[fixed["markers"]] += trained["markers.rows"][0 if layer == "embed_tokens" else -1]
    return weight
