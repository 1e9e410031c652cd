"""Context parallelism: a rank has a slice of each sequence, and only attention needs the rest.

In DeepSpeed-Ulysses a rank trades its slice for some heads of the whole sequence, so the mask stays as it is.
The other way is in `ring.py`.
"""

import math

import torch
import torch.distributed as dist
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from minilm.model.attention import DotProductAttention, Mask
from minilm.model.decoder import Decoder
from minilm.model.moe import MoE, Routing
from minilm.parallel import ring
from minilm.parallel.collectives import AllToAll, of_whole_sequences
from minilm.parallel.swap import converted, swap_all


def split_context(model: Decoder, mesh: DeviceMesh, method: str) -> None:
    group, kind = mesh.get_group(), ring.RingAttention if method == "ring" else _UlyssesAttention
    model.context_slice = ContextSlice(group, method)
    if method == "ring":
        model.document_mask = ring.DocumentLengths()
    swap_all(model, DotProductAttention, lambda attention: converted(attention, kind, group=group))
    swap_all(model, MoE, lambda moe: converted(moe, _ContextParallelMoE, group=group))


class ContextSlice(nn.Module):
    """A module that keeps this rank's slice of the sequence in a tensor of [batch, time, ...]."""

    def __init__(self, group: dist.ProcessGroup, method: str) -> None:
        super().__init__()
        self.rank, self.ranks, self.method = group.rank(), group.size(), method

    def forward(self, x: Tensor) -> Tensor:
        parts = [x[:, span.start : span.stop] for span in self.spans(x.shape[1])]
        return torch.cat(parts, dim=1) if parts[1:] else parts[0]

    def spans(self, time: int) -> list[range]:
        chunks = ring.chunks_of(self.rank, self.ranks) if self.method == "ring" else (self.rank,)
        size = time // (len(chunks) * self.ranks)
        return [range(chunk * size, (chunk + 1) * size) for chunk in chunks]


class _UlyssesAttention(DotProductAttention):
    group: dist.ProcessGroup

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        out = super().forward(self._by_heads(q), self._by_heads(k), self._by_heads(v), mask)
        out = AllToAll.apply(rearrange(out, "b h (r t) d -> r b t h d", r=self.group.size()), self.group, None, None)
        return rearrange(out, "r b t h d -> b t (r h) d").transpose(1, 2)

    def _by_heads(self, x: Tensor) -> Tensor:
        """Exchange all heads of a slice of the sequence for some heads of all of it."""
        ranks = self.group.size()
        copies = ranks // math.gcd(ranks, x.shape[1])
        if copies > 1:  # too few KV heads to go round
            x = repeat(x, "b h t d -> b (h c) t d", c=copies)
        x = AllToAll.apply(rearrange(x, "b (r h) t d -> r b t h d", r=ranks), self.group, None, None)
        return rearrange(x, "r b t h d -> b (r t) h d").transpose(1, 2)


class _ContextParallelMoE(MoE):
    group: dist.ProcessGroup

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        out, routing = super().forward(x)
        return out, of_whole_sequences(routing, self.group)
