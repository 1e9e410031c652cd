"""Expert parallelism: a rank has some of each layer's experts, and tokens travel to them and back."""

from types import MethodType

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from minilm.model.moe import Experts
from minilm.parallel.collectives import AllToAll, cut
from minilm.runtime.shards import all_to_all, local_part


def spread_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    group, ranks = mesh.get_group(), mesh.size()

    @torch.compiler.disable  # its shapes depend on the routing
    def forward(experts: Experts, x: Tensor, counts: Tensor) -> Tensor:
        coming, own = all_to_all(counts, group, None, None), len(counts) // ranks  # by rank, then by own expert
        sent, received = (experts.read_counts(each.view(ranks, own).sum(dim=1), len(x)) for each in (counts, coming))
        x = AllToAll.apply(x, group, sent, received)
        wanted = torch.arange(own, device=x.device).repeat(ranks).repeat_interleave(coming, output_size=len(x))
        order = wanted.argsort(stable=True)
        x, counts = x.index_select(0, order), coming.view(ranks, own).sum(dim=0)
        x = experts.run(x, counts, *map(local_part, experts.parameters()))
        return AllToAll.apply(x.index_select(0, order.argsort()), group, received, sent)

    for module in model.modules():
        if isinstance(module, Experts):
            for name in dict(module.named_parameters()):
                cut(module, name, mesh, 0)
            module.forward = MethodType(forward, module)  # type: ignore[method-assign]
