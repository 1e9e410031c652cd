"""DDP and FSDP2. Both leave each rank with the mean of the ranks' gradients."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from minilm.model import Decoder


def shard(model: Decoder, mesh: DeviceMesh) -> None:
    """In place, and before the weights exist, so that no rank ever holds them all."""
    policy = MixedPrecisionPolicy(model.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in model.layers.values():
        fully_shard(block, mesh=mesh, mp_policy=policy)
    # The root holds the embedding and the head. By default it would stay gathered after an evaluation.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def replicate(model: Decoder, mesh: DeviceMesh) -> DistributedDataParallel:
    """The weights must already be equal on all ranks."""
    wrapped = DistributedDataParallel(
        model, process_group=mesh.get_group(), init_sync=False, gradient_as_bucket_view=True
    )
    # DDP regroups gradients after its first pass, which changes the order of sums over three or more ranks.
    # Get that pass over with, or the first step after a resume would round differently.
    if mesh.size() > 2:
        tokens = torch.zeros(1, 2, dtype=torch.long, device=model.embed_tokens.weight.device)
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
