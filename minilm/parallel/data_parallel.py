"""DDP and FSDP2. Both leave each rank with the mean of the ranks' gradients."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from minilm.model import Decoder


def shard(model: nn.Module, blocks: Sequence[nn.Module], mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """In place. On a model whose weights do not exist yet, no rank ever holds them all."""
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # The backward pass begins with the root's head and the last block, so those two stay gathered.
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=block is not blocks[-1])
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    if isinstance(model, Decoder):  # whose blocks are known to run in order
        for block, following in pairwise(blocks):
            block.set_modules_to_forward_prefetch([following])  # type: ignore[operator]


def reshard(model: nn.Module) -> None:
    """After a forward pass that no backward pass follows."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def replicate(model: nn.Module, mesh: DeviceMesh) -> DistributedDataParallel:
    """The weights must already be equal on all ranks."""
    wrapped = DistributedDataParallel(
        model, process_group=mesh.get_group(), init_sync=False, gradient_as_bucket_view=True
    )
    # DDP regroups gradients after its first pass, which changes the order of sums over three or more ranks.
    # Get that pass over with, or the first step after a resume would round differently.
    if mesh.size() > 2:
        tokens = torch.zeros(1, 2, dtype=torch.long, device=next(model.parameters()).device)
        with torch.compiler.set_stance("force_eager"):
            torch.stack(wrapped(tokens, tokens)[:2]).sum().backward()
        model.zero_grad()
    return wrapped


@torch.no_grad()
def fill(parameter: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of `whole`, without communicating."""
    if isinstance(parameter, DTensor):
        whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.copy_(whole)
