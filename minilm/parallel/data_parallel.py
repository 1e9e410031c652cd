"""DDP and FSDP2. Both leave each rank with the mean of the ranks' gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from minilm.model import Decoder
from minilm.model.foreign import Scored
from minilm.model.moe import Experts
from minilm.runtime.meshes import Meshes


def shard(model: nn.Module, blocks: Sequence[nn.Module], meshes: Meshes, dtype: torch.dtype, zero2: bool) -> None:
    """In place. On a model whose weights do not exist yet, no rank ever holds them all."""
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # The backward pass begins with the root's head and the last block, so those two stay gathered.
    for block in blocks:
        divide = partial(fully_shard, mp_policy=policy, reshard_after_forward=not zero2 and block is not blocks[-1])
        for experts in [each for each in block.modules() if isinstance(each, Experts) and meshes.ep is not None]:
            divide(experts, mesh=meshes.expert_data)
        divide(block, mesh=meshes.data)
    fully_shard(model, mesh=meshes.data, mp_policy=policy, reshard_after_forward=False)
    if isinstance(model, Decoder):  # whose blocks are known to run in order
        for block, following in pairwise(blocks):
            units = [each for each in following.modules() if isinstance(each, FSDPModule)]
            block.set_modules_to_forward_prefetch(units)  # type: ignore[operator]
    model.keeps_weights = zero2  # type: ignore[assignment]


def reshard(model: nn.Module) -> None:
    """After a forward pass that no backward pass follows."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def replicate(model: nn.Module, mesh: DeviceMesh, shortest: int, may_skip: bool) -> DistributedDataParallel:
    """The weights must already be equal on all ranks. `shortest` is a length of sequence that the model takes.

    `may_skip` says that a pass may leave some parameters unused.
    """
    wrapped = DistributedDataParallel(
        model,
        process_group=mesh.get_group(),
        init_sync=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=may_skip,
    )
    # DDP regroups gradients after its first pass, which changes the order of sums over three or more ranks.
    # Get that pass over with, or the first step after a resume would round differently.
    if mesh.size() > 2 and not may_skip:
        tokens = torch.zeros(1, shortest, dtype=torch.long, device=next(model.parameters()).device)
        with torch.compiler.set_stance("force_eager"):
            torch.stack(wrapped(tokens, tokens)[:2]).sum().backward()
        model.zero_grad()
    return wrapped


@contextmanager
def accumulating(model: nn.Module, more_to_come: bool) -> Iterator[None]:
    """Around a micro-batch. What is needed only once a step waits for the last."""
    if isinstance(root := model.model if isinstance(model, Scored) else model, FSDPModule):
        root.set_requires_all_reduce(not more_to_come)
        root.set_reshard_after_backward(not (more_to_come and getattr(root, "keeps_weights", False)))
    if isinstance(model, DistributedDataParallel) and more_to_come:
        with model.no_sync():
            yield
    else:
        yield
