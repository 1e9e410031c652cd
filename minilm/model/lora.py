"""LoRA (Hu et al., 2021): the model is frozen, and each chosen matrix W acts as W + (alpha / rank) B A."""

import zlib
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.config.spec import Spec
from minilm.model import nf4
from minilm.model.decoder import Decoder
from minilm.model.layers import Linear, Role
from minilm.model.moe import MoE

TRAINED = ("lora_A", "lora_B", "markers.rows")  # how the names of what trains end
# Latent attention's projections, and the targets that stand for each.
_LATENT = {
    **{name: {"q_proj"} for name in ("q_a_proj", "q_b_proj")},
    **{name: {"k_proj", "v_proj"} for name in ("kv_a_proj_with_mqa", "kv_b_proj")},
}
_FEW_ROWS = 64  # a chat template has fewer markers, and an extended tokenizer may have thousands of new entries
_FACTOR = Role(init="zeros", group="vectors")  # which is AdamW's: Muon would give every rank of B A the same size


class LoraLinear(Linear):
    """A frozen projection, perhaps quantised. With a rank of 0 it has no adapter."""

    def __init__(self, layer: Linear, rank: int, scale: float, quantized: bool) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = layer.weight.shape
        self.weight = nf4.Quantized(layer.weight.shape) if quantized else layer.weight  # type: ignore[assignment]
        self.bias, self.rank, self.scale = layer.bias, rank, scale
        if rank:
            self.lora_A = nn.Parameter(torch.empty(rank, self.in_features))
            self.lora_B = nn.Parameter(torch.empty(self.out_features, rank))
            self.roles = {"lora_A": _FACTOR, "lora_B": _FACTOR}

    def forward(self, x: Tensor) -> Tensor:
        # The adapter goes first, so that a recomputation can stop before the large matmul.
        rows = x.flatten(0, -2)
        added: Tensor = self.bias
        if self.rank:
            narrow = F.linear(rows, self.lora_A.to(x.dtype)) * self.scale
            added = F.linear(narrow, self.lora_B.to(x.dtype), self.bias)
        if isinstance(self.weight, nf4.Quantized):
            out = nf4.linear(rows, self.weight)
            out = out if added is None else out + added
        else:
            out = torch.addmm(added, rows, self.weight.T)
        return out.unflatten(0, x.shape[:-1])


class MarkerRows(nn.Module):
    """What is added to some tokens' rows of a frozen embedding and head.

    A base model has never seen its markers. With their rows frozen it could not tell them apart, and would never stop.
    """

    def __init__(self, ids: Sequence[int], dim: int, tied: bool) -> None:
        super().__init__()
        self.ids = list(ids)
        self.rows = nn.Parameter(torch.empty(1 if tied else 2, len(ids), dim))  # the embedding's, and the head's
        self.roles = {"rows": _FACTOR}
        # Each range of neighbouring ids: its first one's place in `ids`, and its length.
        firsts = [at for at, token in enumerate(ids) if not at or token != ids[at - 1] + 1]
        self._ranges = [(first, last - first) for first, last in pairwise([*firsts, len(ids)])]

    def embed(self, x: Tensor, tokens: Tensor) -> Tensor:
        if len(self.ids) > _FEW_ROWS:
            return x + self._look_up(tokens, self.rows[0].to(x.dtype))
        return x + self._one_hot(tokens, x.dtype) @ self.rows[0].to(x.dtype)

    def widen(self, hidden: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """What a few rows add to their logits becomes a few more features. So the head needs no gradient."""
        vocabulary = torch.arange(len(head), device=head.device)
        if len(self.ids) > _FEW_ROWS:
            return hidden, head + self._look_up(vocabulary, self.rows[-1])
        features = F.linear(hidden, self.rows[-1].to(hidden.dtype))
        columns = self._one_hot(vocabulary, head.dtype)
        padding = (0, -len(self.ids) % 8)  # a GPU's matmuls want multiples of 8
        return torch.cat([hidden, F.pad(features, padding)], dim=-1), torch.cat([head, F.pad(columns, padding)], dim=-1)

    def _one_hot(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.stack([tokens == each for each in self.ids], dim=-1).to(dtype)

    def _look_up(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """Each token's row, or zeros."""
        places = torch.full_like(tokens, len(self.ids))
        for first, count in self._ranges:
            offsets = tokens - self.ids[first]
            places = torch.where((offsets >= 0) & (offsets < count), first + offsets, places)
        return F.embedding(places, F.pad(rows, (0, 0, 0, 1)))


def add_adapters(model: Decoder, spec: Spec) -> dict[str, torch.Size]:
    """To a model on the meta device. Gives the shapes of what trains; the rest is held in the dtype of computation."""
    new = dict(model.vision.named_parameters(prefix="vision")) if spec.vision_tower else {}  # which the base lacks
    kept = set(model.vision.modules()) if new else set()
    for module in set(model.modules()) - kept:  # buffers stay as they are: a router's bias needs its precision
        for name, weight in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, nn.Parameter(weight.to(getattr(torch, spec.dtype)), requires_grad=False))
    quantized = spec.quantize == "nf4"
    with torch.device("meta"):
        for parent in list(model.layers.modules()):
            for name, layer in parent.named_children():
                rank = spec.lora_rank if _LATENT.get(name, {name}) & set(spec.lora_targets) else 0
                if isinstance(layer, Linear) and "_proj" in name and (rank or quantized):
                    setattr(parent, name, LoraLinear(layer, rank, spec.lora_alpha / spec.lora_rank, quantized))
            if isinstance(parent, MoE) and quantized:
                parent.experts = nf4.QuantizedExperts(parent.experts)
        if spec.markers:
            model.markers = MarkerRows(spec.markers, spec.model.dim, spec.model.tie_embeddings)
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad or name in new}


def is_quantized(name: str) -> bool:
    """Whether `--quantize` takes the plain model's weight of this name."""
    return name.startswith("layers.") and name.removesuffix(".weight").endswith(("_proj", "_proj_with_mqa"))


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """B starts at zero, so training starts from the base. A is drawn as in peft, whose learning rates then hold."""
    if not name.endswith("lora_A"):
        return torch.zeros(shape)
    generator, bound = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())), shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
