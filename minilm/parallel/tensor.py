"""Tensor parallelism, as in Megatron-LM: a rank has some of the heads, of the MLP's width and of the vocabulary.

Each layer's `Role` says how its weights divide. They become DTensors, and the layers compute on the local parts.
Between attention and the MLP, where the norms are, a rank has a slice of the sequence instead.
Experts that `ep` spreads stay whole, and a rank routes only its slice.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from minilm.batch import Batch
from minilm.model.attention import KVCache
from minilm.model.decoder import Block, Decoder
from minilm.model.layers import Embedding, Linear, RMSNorm, SwiGLU, declared_roles
from minilm.model.loss import ChunkedCrossEntropy
from minilm.model.moe import Experts, MoE, Routing
from minilm.parallel.collectives import GatherSequence, ScatterSum, of_whole_sequences
from minilm.parallel.swap import converted, distribute, swap_all
from minilm.runtime.shards import Sharding, all_gather, local_part


def split_tensors(model: Decoder, mesh: DeviceMesh, whole_experts: bool) -> None:
    for name, role in declared_roles(model).items():
        path, _, own_name = name.rpartition(".")
        if role.tp_dim is not None and not (whole_experts and isinstance(model.get_submodule(path), Experts)):
            distribute(model.get_submodule(path), own_name, mesh, role.tp_dim)

    group = mesh.get_group()
    vocabulary = Sharding(group, 0, model.config.vocab_size)
    swap_all(model, Linear, lambda layer: converted(layer, _LocalLinear))
    swap_all(model, Block, lambda block: converted(block, _TensorParallelBlock, group=group, routes_slice=False))
    for block in model.layers.values():
        if isinstance(block.mlp, MoE) and whole_experts:
            block.routes_slice = True  # type: ignore[assignment]
            swap_all(block.mlp, SwiGLU, lambda shared: converted(shared, _SharedExperts, group=group))
        elif isinstance(block.mlp, MoE):
            block.mlp.experts = converted(block.mlp.experts, _LocalExperts)
    model.embed_tokens = converted(
        model.embed_tokens, _SplitEmbedding, vocabulary=vocabulary, compute_dtype=model.compute_dtype
    )
    model.norm = converted(model.norm, _GatheringNorm, group=group)
    model.loss = _SplitCrossEntropy(vocabulary)


class _TensorParallelBlock(Block):
    """A block on a slice of the sequence. Attention and the MLP each gather all of it, and return a term of a sum."""

    group: dist.ProcessGroup
    routes_slice: bool

    def forward(
        self, x: Tensor, rotary: Tensor, mask: Tensor | None, cache: KVCache | None
    ) -> tuple[Tensor, Routing | None]:
        x = x + self._scatter(self.self_attn(self._gather(self.input_layernorm(x)), rotary, mask, cache))
        if self.routes_slice:
            out, routing = self.mlp(self.post_attention_layernorm(x))
            return x + out, of_whole_sequences(routing, self.group)
        out = self.mlp(self._gather(self.post_attention_layernorm(x)))
        out, routing = out if isinstance(out, tuple) else (out, None)
        if routing is not None:  # every rank has routed every token, and the ranks' sums are added up
            routing = routing._replace(probabilities=routing.probabilities / self.group.size())
        out = self._scatter(out)
        return x + out, routing

    def _gather(self, x: Tensor) -> Tensor:
        return GatherSequence.apply(x, self.group)

    def _scatter(self, x: Tensor) -> Tensor:
        return ScatterSum.apply(x, self.group)


class _SharedExperts(SwiGLU):
    """Shared experts that gather the sequence themselves, for a block that routes only its slice under `ep`."""

    group: dist.ProcessGroup

    def forward(self, x: Tensor) -> Tensor:
        return ScatterSum.apply(super().forward(GatherSequence.apply(x, self.group)), self.group)


class _GatheringNorm(RMSNorm):
    group: dist.ProcessGroup

    def forward(self, x: Tensor) -> Tensor:
        return GatherSequence.apply(super().forward(x), self.group)


class _LocalLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else local_part(self.bias).to(x.dtype)
        return F.linear(x, local_part(self.weight).to(x.dtype), bias)


class _LocalExperts(Experts):
    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.run(x, counts, *map(local_part, self.parameters()))


class _SplitEmbedding(Embedding):
    vocabulary: Sharding
    compute_dtype: torch.dtype

    def forward(self, tokens: Tensor) -> Tensor:
        ids, is_own = _within(tokens, self.vocabulary)
        rows = F.embedding(ids, local_part(self.weight)).to(self.compute_dtype)
        return ScatterSum.apply(rows.where(is_own[..., None], 0), self.vocabulary.group)


def _within(tokens: Tensor, vocabulary: Sharding) -> tuple[Tensor, Tensor]:
    """Return the tokens' indices in this rank's part of the vocabulary, and which of the tokens lie in it."""
    ids = tokens - vocabulary.own.start
    clamped = ids.clamp(0, len(vocabulary.own) - 1)
    return clamped, clamped == ids


class _SplitCrossEntropy(ChunkedCrossEntropy):
    """Cross-entropy over a split vocabulary, exchanging one number per token. A rank sums the targets that it holds."""

    def __init__(self, vocabulary: Sharding) -> None:
        super().__init__()
        self.vocabulary, self.score = vocabulary, self._score

    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch, *_: Tensor) -> Tensor:
        return super().forward(hidden, local_part(weight), batch)

    def rows(self, vocab_size: int, dim: int) -> int:
        return super().rows(self.vocabulary.shard_size, dim)  # the same on a rank with fewer entries

    def _score(self, hidden: Tensor, head: Tensor, correct: Tensor) -> tuple[Tensor, Tensor]:
        group, (correct, is_own) = self.vocabulary.group, _within(correct, self.vocabulary)
        logits = (hidden @ head.T).float()
        chosen, top = logits.gather(1, correct), logits.amax(dim=-1, keepdim=True)
        odds = logits.sub_(top).exp_()  # in place, where `logsumexp` would make a copy
        totals = odds.new_empty(group.size() * len(odds), 1)
        all_gather(totals, top + odds.sum(dim=-1, keepdim=True).log(), group=group)
        total = totals.unflatten(0, (group.size(), -1)).logsumexp(dim=0)
        chosen = chosen - total
        gradient = odds.mul_((top - total).exp()).scatter_(
            1, correct, torch.where(is_own, chosen.expm1(), chosen.exp())
        )
        return -chosen.where(is_own, 0), gradient.to(hidden.dtype)
