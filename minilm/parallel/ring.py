"""Ring attention (Liu et al., 2023): a rank keeps its queries, and all ranks' keys and values pass by in turn.

A late token has more to attend to than an early one. So a sequence is cut into two chunks for each rank, and a rank
has one from the start and its mirror image from the end.

What the queries may see of the passing keys is a few blocks, each either full or causal. So there is no mask, nothing
is computed between different documents, and no query is ever left without a key.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minilm.batch import Batch, Lengths
from minilm.model.attention import DotProductAttention
from minilm.parallel.partial_attention import Kernel, choose_kernel


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


@dataclass(frozen=True)
class Documents:
    """The lengths of a batch's documents, which ring attention takes in place of a mask."""

    lengths: Lengths


class DocumentLengths(nn.Module):
    def forward(self, batch: Batch) -> Documents:
        return Documents(batch.document_lengths())


class Block(NamedTuple):
    """A block of attention. `queries` and `keys` each index [batch, heads, time] among the tokens of one rank."""

    queries: tuple[slice, slice, slice]
    keys: tuple[slice, slice, slice]
    is_causal: bool


def blocks(documents: Documents | None, rank: int, source: int, ranks: int, time: int) -> Iterator[Block]:
    """Yield the blocks in which the `time` queries of `rank` see the keys of `source`."""
    size, heads = time // 2, slice(None)
    lengths = documents.lengths if documents else ((time * ranks,),)
    for row, own in enumerate(lengths):
        rows = slice(row, row + 1) if len(set(lengths)) > 1 else slice(None)
        for start, end in pairwise([0, *accumulate(own)]):
            queries, keys = (_parts(start, end, chunks_of(each, ranks), size) for each in (rank, source))
            for (query_chunk, query_span), (key_chunk, key_span) in product(queries, keys):
                if key_chunk <= query_chunk:
                    yield Block((rows, heads, query_span), (rows, heads, key_span), key_chunk == query_chunk)
        if rows == slice(None):  # all are alike
            return


def _parts(start: int, end: int, chunks: tuple[int, int], size: int) -> list[tuple[int, slice]]:
    """Return the `chunks` of a rank that a document overlaps, each with the overlap's slice of the rank's tokens."""
    spans = [(max(0, start - chunk * size), min(size, end - chunk * size)) for chunk in chunks]
    return [(chunks[at], slice(at * size + a, at * size + b)) for at, (a, b) in enumerate(spans) if a < b]


class RingAttention(DotProductAttention):
    group: dist.ProcessGroup

    @torch.compiler.disable  # its blocks depend on the documents
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
        return _Ring.apply(q, k, v, mask, self.group, choose_kernel(self.kernels, q.shape[-1]))


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Documents | None, group: dist.ProcessGroup, kernel: Kernel
    ) -> Tensor:
        out = torch.zeros_like(q, dtype=torch.float32)
        lse = out.new_full(q.shape[:-1], -torch.inf)  # each query's log-sum-exp of its scores so far
        ctx.mask, ctx.group, ctx.kernel = mask, group, kernel
        for source, (keys, values) in _round_the_ring(k, v, group):
            for at, seen, is_causal in blocks(mask, group.rank(), source, group.size(), q.shape[2]):
                part, part_lse = kernel.forward(q[at], keys[seen], values[seen], is_causal)
                # A block counts by its share of the softmax.
                out[at].lerp_(part.float(), (part_lse - lse[at]).sigmoid()[..., None])
                lse[at] = torch.logaddexp(lse[at], part_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Pass the keys' and values' gradients round the ring behind them. One more step takes them to their owner."""
        (q, k, v, out, lse), group = ctx.saved_tensors, ctx.group
        grad_q, arriving = torch.zeros_like(q, dtype=torch.float32), None
        for source, (keys, values) in _round_the_ring(k, v, group):
            grad_kv = grad_q.new_zeros(2, *k.shape)
            for at, seen, is_causal in blocks(ctx.mask, group.rank(), source, group.size(), q.shape[2]):
                parts = ctx.kernel.backward(grad[at], q[at], keys[seen], values[seen], out[at], lse[at], is_causal)
                for total, part in zip((grad_q[at], grad_kv[0][seen], grad_kv[1][seen]), parts, strict=True):
                    total += part
            if arriving:
                grad_kv += arriving.wait()
            arriving = _Transfer(grad_kv, group)
        assert arriving
        grad_k, grad_v = arriving.wait().to(k.dtype)
        return grad_q.to(q.dtype), grad_k, grad_v, None, None, None


def _round_the_ring(k: Tensor, v: Tensor, group: dist.ProcessGroup) -> Iterator[tuple[int, Tensor]]:
    """Yield each rank's number with its keys and values. The next are on their way while the caller computes."""
    both = torch.stack([k, v])
    for step in range(group.size()):
        following = _Transfer(both, group) if step + 1 < group.size() else None
        yield (group.rank() - step) % group.size(), both
        if following:
            both = following.wait()


class _Transfer:
    """An exchange in flight, which sends a tensor to the next rank and receives one like it from the rank before."""

    def __init__(self, tensor: Tensor, group: dist.ProcessGroup) -> None:
        self._sent, self._received, rank, ranks = tensor, torch.empty_like(tensor), group.rank(), group.size()
        send = dist.P2POp(dist.isend, tensor, group=group, group_peer=(rank + 1) % ranks)
        receive = dist.P2POp(dist.irecv, self._received, group=group, group_peer=(rank - 1) % ranks)
        self._works = dist.batch_isend_irecv([send, receive])

    def wait(self) -> Tensor:
        while self._works:
            self._works.pop().wait()
        del self._sent
        return self._received
