"""Weights that several ranks hold: making their gradients agree, and counting each once."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from minilm.runtime import Runtime
from minilm.runtime.shards import axes_of, cuts, local_part

_EMBEDDING = "embed_tokens.weight"


@torch.no_grad()
def reconcile_gradients(parameters: Mapping[str, Tensor], runtime: Runtime, tied: bool) -> None:
    """Collective, once a step. What neither DDP nor FSDP has done; without it the loss would still look right."""
    layout, meshes = runtime.layout, runtime.meshes
    if max(layout.tp, layout.ep, layout.pp) == 1:
        return
    gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
    experts = [each for each in gradients.values() if "ep" in axes_of(each)]
    others = [each for each in gradients.values() if "ep" not in axes_of(each)]
    if meshes.tp is not None:  # a norm or a router has seen only some tokens, heads or columns
        _add_up([each for each in others if "tp" not in axes_of(each)], meshes.tp.get_group())
    if layout.shards == 1:  # DDP takes no DTensors and no pipeline
        for each, mesh in ((others, meshes.data), (experts, meshes.expert_data)):
            if mesh is not None:
                _add_up(each, mesh.get_group())
                _divide(each, mesh.size())
    if experts:  # each has had the tokens of `ep` ranks
        _divide(experts, layout.ep)
    if tied and meshes.pp is not None and _EMBEDDING in gradients:
        _add_other_end(local_part(gradients[_EMBEDDING]), meshes.pp.get_group())


def _add_up(gradients: list[Tensor], group: dist.ProcessGroup) -> None:
    for work in [dist.all_reduce(local_part(each), group=group, async_op=True) for each in gradients]:
        work.wait()


def _divide(gradients: list[Tensor], count: int) -> None:
    torch._foreach_div_([local_part(each) for each in gradients], count)


def _add_other_end(gradient: Tensor, stages: dist.ProcessGroup) -> None:
    theirs, peer = torch.empty_like(gradient), stages.size() - 1 - stages.rank()
    transfers = [(dist.isend, gradient), (dist.irecv, theirs)]
    for work in dist.batch_isend_irecv([dist.P2POp(*each, group=stages, group_peer=peer) for each in transfers]):
        work.wait()
    gradient += theirs


def own_names(weights: Mapping[str, Tensor], runtime: Runtime) -> set[str]:
    """Of the ranks that hold the same part of a weight, only the first is given its name."""
    rank, stage = runtime.rank, runtime.layout.stage(runtime.rank)

    def is_first_copy(weight: Tensor) -> bool:
        # Going back to the first part along every cut leads to the stage's first rank only from the first copy.
        back = sum(rank - dist.get_global_rank(cut.group, 0) for cut in cuts(weight))
        return rank - back == stage * runtime.layout.stage_ranks

    return {name for name, each in weights.items() if is_first_copy(each) and not (stage and name == _EMBEDDING)}
