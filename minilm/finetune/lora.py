"""LoRA (Hu et al., 2021): the model is frozen, and each chosen matrix W acts as W + (alpha / rank) B A."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.config.settings import PROJECTIONS, Config, Layer, is_given, refined, with_defaults
from minilm.config.spec import Spec
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, log
from minilm.files import explaining
from minilm.model.decoder import Decoder
from minilm.model.layers import Linear, Role, model_weights
from minilm.model.moe import MoE
from minilm.pretrained import nf4
from minilm.pretrained.merging import plain_shapes
from minilm.pretrained.model import Pretrained
from minilm.runtime import launcher
from minilm.runtime.shards import fill, local_part

# Latent attention's projections, and the targets that stand for each.
_LATENT = {
    **{name: {"q_proj"} for name in ("q_a_proj", "q_b_proj")},
    **{name: {"k_proj", "v_proj"} for name in ("kv_a_proj_with_mqa", "kv_b_proj")},
}
_FEW_ROWS = 64  # a chat template has fewer special tokens; an extended tokenizer may have thousands of new ones
_FACTOR = Role(init="zeros", group="vectors")  # AdamW's group: Muon would give every rank of B A the same size


def with_lora_defaults(config: Config) -> Config:
    """Fill in LoRA's settings. Refuse those that it cannot be combined with, and those that need it."""
    lora, quantized = config.lora_rank, config.quantize != "none"
    has_details = is_given(config, "lora_alpha") or (is_given(config, "lora_targets") and config.lora_targets)
    if has_details and not lora:
        raise InputError("--lora_alpha and --lora_targets need --lora_rank")
    if quantized and not lora:
        raise InputError("--quantize freezes the weights, so it needs --lora_rank, such as 16")
    if not lora:
        return config
    if config.bias_update_speed:
        raise InputError("--lora_rank freezes the routers; omit --bias_update_speed")
    if config.pretrained_embedding_path:
        raise InputError("--lora_rank freezes the embedding; omit --pretrained_embedding_path")
    if config.tp > 1:
        raise InputError("--lora_rank together with --tp is not supported; use --parallel fsdp in its place")
    if quantized and config.ep > 1:
        raise InputError("--quantize together with --ep is not supported; use --parallel fsdp in its place")
    if not config.init_from and not config.dry_run:
        raise InputError("--lora_rank tunes a trained model; give --init_from a run, a model's folder or a hub name")
    if config.optimizer == "muon" and is_given(config, "optimizer") and launcher.rank() == 0:
        log.warning("Muon does not suit LoRA's thin factors, so AdamW trains them; omit --optimizer")
    defaults: dict[str, Any] = {"bias_update_speed": 0.0, "lora_alpha": 2 * lora}
    if quantized:  # otherwise the activations would take as much memory as the weights
        defaults["recompute"] = "full"
    targets = [name for name in PROJECTIONS if {name, "all"} & set(config.lora_targets or ["all"])]
    return refined(with_defaults(config, Layer.TASK, defaults), optimizer="adamw", lora_targets=targets)


def check_targets(config: Config) -> None:
    has_mlps = not config.use_moe or config.n_shared_experts or config.first_k_dense_replace
    if not has_mlps and not set(config.lora_targets) & set(PROJECTIONS[:4]):
        raise InputError("routed experts get no adapters, so --lora_targets names nothing here; add q_proj or v_proj")


class LoraLinear(Linear):
    """A frozen projection, perhaps quantised, with a LoRA adapter unless the rank is 0."""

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


class TokenRows(nn.Module):
    """Trainable offsets for some tokens' rows of a frozen embedding and head.

    A base model has never seen its special tokens. With frozen rows it could not tell them apart, and would never stop.
    """

    def __init__(self, ids: Sequence[int], dim: int, tied: bool) -> None:
        super().__init__()
        self.ids = list(ids)
        self.rows = nn.Parameter(torch.empty(1 if tied else 2, len(ids), dim))  # the embedding's, and the head's
        self.roles = {"rows": _FACTOR}
        # For each range of consecutive ids: its start in `ids`, and its length.
        firsts = [at for at, token in enumerate(ids) if not at or token != ids[at - 1] + 1]
        self._ranges = [(first, last - first) for first, last in pairwise([*firsts, len(ids)])]

    def embed(self, x: Tensor, tokens: Tensor) -> Tensor:
        if len(self.ids) > _FEW_ROWS:
            return x + self._look_up(tokens, self.rows[0].to(x.dtype))
        return x + self._one_hot(tokens, x.dtype) @ self.rows[0].to(x.dtype)

    def widen(self, hidden: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """Return `hidden` and `head` with the offsets. A few become extra features, so the head needs no gradient."""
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
        """Return each token's row of `rows`, or zeros for a token that has none."""
        places = torch.full_like(tokens, len(self.ids))
        for first, count in self._ranges:
            offsets = tokens - self.ids[first]
            places = torch.where((offsets >= 0) & (offsets < count), first + offsets, places)
        return F.embedding(places, F.pad(rows, (0, 0, 0, 1)))


def add_adapters(model: Decoder, spec: Spec) -> dict[str, torch.Size]:
    """Freeze a meta-device model in the compute dtype, add the adapters, and return the shapes of what is saved."""
    # The base lacks a new vision tower, so that stays as it is, and is saved.
    new = dict(model.vision.named_parameters(prefix="vision")) if spec.config.vision_tower else {}
    for name, weight in model.named_parameters():  # not the buffers: a router's bias needs its precision
        if name not in new:
            weight.requires_grad_(False)
            weight.data = weight.data.to(getattr(torch, spec.dtype))
    quantized, scale = spec.config.quantize == "nf4", (spec.config.lora_alpha or 0) / spec.config.lora_rank
    with torch.device("meta"):
        for parent in list(model.layers.modules()):
            for name, layer in parent.named_children():
                rank = spec.config.lora_rank if _LATENT.get(name, {name}) & set(spec.config.lora_targets) else 0
                if isinstance(layer, Linear) and nf4.is_projection(name) and (rank or quantized):
                    setattr(parent, name, LoraLinear(layer, rank, scale, quantized))
            if isinstance(parent, MoE) and quantized:
                parent.experts = nf4.QuantizedExperts(parent.experts)
        if spec.trained_tokens:
            model.markers = TokenRows(spec.trained_tokens, spec.model.dim, spec.model.tie_embeddings)
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad or name in new}


@torch.no_grad()
def load_base(source: str, model: nn.Module, spec: Spec, tokenizer: Tokenizer) -> None:
    """Fill this rank's part of the frozen weights, and give the adapters their first values."""
    shapes = plain_shapes(replace(spec.model, _vision=None) if spec.config.vision_tower else spec.model)
    for name, factor in model.named_parameters():
        if name.endswith("lora_A"):  # drawn as in peft, so that its learning rates hold
            generator = torch.Generator().manual_seed(zlib.crc32(f"{spec.config.seed} {name}".encode()))
            bound = factor.shape[1] ** -0.5
            fill(factor, torch.empty(factor.shape).uniform_(-bound, bound, generator=generator))
        elif name.endswith(("lora_B", "markers.rows")):  # so that training starts from the base
            local_part(factor).zero_()
    plain = {name: weight for name, weight in model_weights(model).items() if name in shapes}
    quantized = {name: module for name, module in model.named_modules() if isinstance(module, nf4.Quantized)}
    with explaining(f"--init_from {source}"):
        for name, weight in Pretrained(source).whole_weights(shapes, [*plain, *quantized], tokenizer):
            if name in plain:
                fill(plain[name], weight)
                continue
            module = quantized[name]
            parts = nf4.quantize(weight.to(local_part(module.codes).device))
            for own, whole in zip((module.codes, module.scales, module.byte_values), parts, strict=True):
                fill(own, whole)
