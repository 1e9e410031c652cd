"""Context parallelism, as in DeepSpeed-Ulysses: a rank has a stretch of each sequence.

For attention it trades that for some heads of the whole sequence, so masks and positions stay as they are.
"""

import math
from functools import partial
from typing import Any

import torch.distributed as dist
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from minilm.model import Decoder
from minilm.model.attention import Attention
from minilm.model.moe import MoE
from minilm.parallel.collectives import AllToAll


def split_context(model: Decoder, mesh: DeviceMesh) -> None:
    group, ranks, head_dim = mesh.get_group(), mesh.size(), model.config.head_dim

    def stretch(x: Tensor) -> Tensor:
        return x.chunk(ranks, dim=1)[group.rank()]

    def by_heads(_module: nn.Module, _inputs: Any, x: Tensor) -> Tensor:
        if (copies := ranks // math.gcd(ranks, x.shape[-1] // head_dim)) > 1:  # too few KV heads to go round
            x = repeat(x, "b t (h d) -> b t (h c d)", d=head_dim, c=copies)
        x = AllToAll.apply(rearrange(x, "b t (r f) -> r b t f", r=ranks), group, None, None)
        return rearrange(x, "r b t f -> b (r t) f")

    def by_stretches(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        x = AllToAll.apply(rearrange(inputs[0], "b (r t) f -> r b t f", r=ranks), group, None, None)
        return rearrange(x, "r b t f -> b t (r f)")

    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(lambda _, inputs: stretch(inputs[0]))
        elif isinstance(module, Attention):
            for projection in (module.q_proj, module.k_proj, module.v_proj):
                projection.register_forward_hook(by_heads)
            module.o_proj.register_forward_pre_hook(by_stretches)
        elif isinstance(module, MoE):
            module.register_forward_hook(partial(_balance_whole_sequences, group))
    model.loss.register_forward_pre_hook(lambda _, inputs: (*inputs[:2], inputs[2].map(stretch)))


def _balance_whole_sequences(group: dist.ProcessGroup, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    x, routing = output
    counts = routing.counts.clone()
    dist.all_reduce(counts, group=group)
    return x, routing._replace(counts=counts, wishes=routing.wishes / group.size())
