"""Expert parallelism: a rank has some of each layer's experts, and tokens travel to them and back."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from minilm.model.moe import Experts, Permute, sort_by_expert
from minilm.parallel.collectives import AllToAll
from minilm.parallel.swap import converted, distribute, swap_all
from minilm.runtime.shards import all_to_all, local_part


def split_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    def split(experts: Experts) -> Experts:
        for name in dict(experts.named_parameters()):
            distribute(experts, name, mesh, 0)
        return converted(experts, _ExpertParallel, group=mesh.get_group())

    swap_all(model, Experts, split)


class _ExpertParallel(Experts):
    group: dist.ProcessGroup

    @torch.compiler.disable  # its shapes depend on the routing
    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        group, ranks = self.group, self.group.size()
        own_experts = len(counts) // ranks
        arriving = all_to_all(counts, group, None, None)  # by the rank that sends them, then by own expert
        sent = self.kernels.read_counts(counts.view(ranks, own_experts).sum(dim=1), len(x))
        assumed = round(self.kernels.routing_margin * len(x))  # only a dry run uses it
        received = self.kernels.read_counts(arriving.view(ranks, own_experts).sum(dim=1), assumed)
        x = AllToAll.apply(x, group, sent, received)

        # The tokens arrive sorted by rank, and the experts take them sorted by expert.
        expert = (
            torch.arange(own_experts, device=x.device).repeat(ranks).repeat_interleave(arriving, output_size=len(x))
        )
        order, inverse = sort_by_expert(expert)
        x, counts = Permute.apply(x, order, inverse), arriving.view(ranks, own_experts).sum(dim=0)
        x = self.run(x, counts, *map(local_part, self.parameters()))
        return AllToAll.apply(Permute.apply(x, inverse, order), group, received, sent)
