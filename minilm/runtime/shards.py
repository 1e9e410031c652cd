"""Which part of a tensor this rank holds, and the collectives that move parts."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

# These two were renamed after 2.11.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_to_all(x: Tensor, group: dist.ProcessGroup, sent: list[int] | None, received: list[int] | None) -> Tensor:
    """Send the next `sent[r]` rows to each rank r, and receive `received[r]` from it. None means equal parts."""
    result = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), received, sent, group)
    return result


class Sharding(NamedTuple):
    """The ranks of `group` divide `size` entries along `dim`, as `torch.chunk` does."""

    group: dist.ProcessGroup
    dim: int
    size: int

    @property
    def shard_size(self) -> int:
        """The number of entries in a full shard. The last ranks may have fewer."""
        return math.ceil(self.size / self.group.size())

    @property
    def own(self) -> range:
        return range(self.size)[self.group.rank() * self.shard_size :][: self.shard_size]


def shardings(tensor: Tensor) -> list[Sharding]:
    """Return a tensor's shardings in the order applied: FSDP divides what tensor or expert parallelism has left."""
    found, shape = [], list(tensor.shape)
    if isinstance(tensor, DTensor):
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            dim = getattr(placement, "dim", None)
            if dim is not None:
                found.append(Sharding(tensor.device_mesh.get_group(axis), dim, shape[dim]))
                shape[dim] = len(found[-1].own)
    return found


def own_slices(tensor: Tensor) -> tuple[slice, ...]:
    """Return the slices of the whole tensor that this rank holds."""
    spans = [range(size) for size in tensor.shape]
    for sharding in shardings(tensor):
        spans[sharding.dim] = spans[sharding.dim][sharding.own.start : sharding.own.stop]
    return tuple(slice(span.start, span.stop) for span in spans)


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard. An operation on it costs far less host time than one on the DTensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def axes_of(tensor: Tensor) -> tuple[str, ...]:
    """Return the names of the dimensions of a DTensor's mesh, or () for a plain tensor."""
    return tuple(tensor.device_mesh.mesh_dim_names or ()) if isinstance(tensor, DTensor) else ()


@torch.no_grad()
def fill(parameter: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of `whole` into `parameter`, without communicating."""
    local_part(parameter).copy_(whole[own_slices(parameter)])
