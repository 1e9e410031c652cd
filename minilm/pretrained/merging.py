"""Turning what a LoRA run has stored, and the weights of its base, into those of a plain model."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from minilm.config.model import ModelConfig
from minilm.model.decoder import Decoder
from minilm.model.layers import model_weights
from minilm.pretrained import nf4
from minilm.run import checkpoint
from minilm.run.record import RunRecord
from minilm.run.state import weight_shapes, weight_tensors


def plain_shapes(shape: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in model_weights(Decoder(shape)).items()}


def read_trained(held: Path) -> dict[str, Tensor]:
    """Read all the weights that a LoRA run's checkpoint holds."""
    trained = {name: torch.empty(size) for name, size in weight_shapes(held).items()}
    checkpoint.read_into(held, weight_tensors(trained))
    return trained


def merged(name: str, weight: Tensor, trained: Mapping[str, Tensor], record: RunRecord) -> Tensor:
    """Round one of the base's weights as the run did, and add what the run has learnt for it."""
    settings = record.settings
    if settings["quantize"] == "nf4" and name.startswith("layers.") and nf4.is_projection(name.removesuffix(".weight")):
        weight = nf4.dequantize(*nf4.quantize(weight), weight.shape)
    layer, _, kind = name.rpartition(".")
    if kind == "weight" and f"{layer}.lora_A" in trained:
        scale = settings["lora_alpha"] / settings["lora_rank"]
        weight.addmm_(trained[f"{layer}.lora_B"], trained[f"{layer}.lora_A"], alpha=scale)
    if layer in ("embed_tokens", "lm_head") and "markers.rows" in trained:
        weight[record.trained_tokens] += trained["markers.rows"][0 if layer == "embed_tokens" else -1]
    return weight
