"""Tensor parallelism, as in Megatron-LM: a rank has some of the heads, of the MLP's width and of the vocabulary.

Between those parts, where the norms are, it has a stretch of the sequence instead. Weights are DTensors, and the
layers compute on their local parts.
"""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from minilm.batch import Batch
from minilm.model import Decoder
from minilm.model.layers import Linear
from minilm.model.loss import ChunkedCrossEntropy
from minilm.model.moe import Experts
from minilm.parallel.collectives import GatherSequence, ScatterSum, cut
from minilm.runtime.shards import Cut, all_gather, local_part

_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")
_BY_INPUTS = ("o_proj", "down_proj")


def split_tensors(model: Decoder, mesh: DeviceMesh) -> None:
    group = mesh.get_group()
    vocabulary = Cut(group, 0, model.config.vocab_size)

    def gather(_module: nn.Module, _inputs: Any, x: Tensor) -> Tensor:
        return GatherSequence.apply(x, group)

    def scatter(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return ScatterSum.apply(output, group)
        x, routing = output  # every rank has routed every token
        return ScatterSum.apply(x, group), routing._replace(wishes=routing.wishes / mesh.size())

    def embed(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
        ids, is_own = _within(tokens, vocabulary)
        rows = F.embedding(ids, local_part(embedding.weight)).to(dtype=model.compute_dtype)
        return ScatterSum.apply(rows.where(is_own[..., None], 0), group)

    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        if name in ("input_layernorm", "post_attention_layernorm", "norm"):
            module.register_forward_hook(gather)
        elif name in ("self_attn", "mlp"):
            module.register_forward_hook(scatter)
        elif name == "embed_tokens":
            cut(module, "weight", mesh, 0)
            module.forward = MethodType(embed, module)
        elif name in _BY_OUTPUTS + _BY_INPUTS:
            for part in dict(module.named_parameters()):
                cut(module, part, mesh, 1 if name in _BY_INPUTS else 0)
            module.forward = MethodType(_project, module)
        elif isinstance(module, Experts):
            for part in dict(module.named_parameters()):
                cut(module, part, mesh, 2 if part in _BY_INPUTS else 1)
            module.forward = MethodType(_run_experts, module)  # type: ignore[method-assign]
    model.loss = _SplitCrossEntropy(vocabulary)


def _project(layer: Linear, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else local_part(layer.bias).to(x.dtype)
    return F.linear(x, local_part(layer.weight).to(x.dtype), bias)


def _run_experts(experts: Experts, x: Tensor, counts: Tensor) -> Tensor:
    return experts.run(x, counts, *map(local_part, experts.parameters()))


def _within(tokens: Tensor, vocabulary: Cut) -> tuple[Tensor, Tensor]:
    """Their places in this rank's part of the vocabulary, and which of them are there at all."""
    ids = tokens - vocabulary.own.start
    clamped = ids.clamp(0, len(vocabulary.own) - 1)
    return clamped, clamped == ids


class _SplitCrossEntropy(ChunkedCrossEntropy):
    """Only a number for each token is exchanged. A rank's share is the loss of the targets that it holds."""

    def __init__(self, vocabulary: Cut) -> None:
        super().__init__()
        self.vocabulary, self.score = vocabulary, self._score

    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch) -> Tensor:
        return super().forward(hidden, local_part(weight), batch)

    def rows(self, vocab_size: int, dim: int) -> int:
        return super().rows(self.vocabulary.share, dim)  # the same on a rank with fewer entries

    def _score(self, hidden: Tensor, head: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        group, (right, is_own) = self.vocabulary.group, _within(right, self.vocabulary)
        logits = (hidden @ head.T).float()
        chosen, top = logits.gather(1, right), logits.amax(dim=-1, keepdim=True)
        odds = logits.sub_(top).exp_()  # in place, where `logsumexp` would make a copy
        totals = odds.new_empty(group.size() * len(odds), 1)
        all_gather(totals, top + odds.sum(dim=-1, keepdim=True).log(), group=group)
        total = totals.unflatten(0, (group.size(), -1)).logsumexp(dim=0)
        chosen = chosen - total
        gradient = odds.mul_((top - total).exp()).scatter_(1, right, torch.where(is_own, chosen.expm1(), chosen.exp()))
        return -chosen.where(is_own, 0), gradient.to(hidden.dtype)
