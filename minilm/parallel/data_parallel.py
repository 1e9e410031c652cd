"""DDP and FSDP2. Both leave each rank with the mean of the ranks' gradients."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from minilm.batch import Batch
from minilm.errors import InputError, first_line
from minilm.model.custom import find_blocks
from minilm.model.decoder import Decoder
from minilm.model.moe import Experts
from minilm.runtime.gauges import Timer
from minilm.runtime.group import Runtime
from minilm.runtime.shards import axes_of, local_part


def shard(model: nn.Module, runtime: Runtime, dtype: torch.dtype | None) -> None:
    """Apply FSDP in place. If the model's weights do not exist yet, no rank ever holds them all."""
    meshes, blocks = runtime.meshes, find_blocks(model)
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Every rank has a vision tower whole: gathering it would need all ranks, and only some may have a picture.
    tower = set(model.vision.tower.parameters()) if isinstance(model, Decoder) and model.vision else None
    try:
        # The backward pass begins with the root's head and the last block, so those two stay gathered.
        for block in blocks:
            reshard = not runtime.layout.zero2 and block is not blocks[-1]
            for experts in [each for each in block.modules() if isinstance(each, Experts) and meshes.ep is not None]:
                _shard_part(experts, meshes.expert_data, policy, reshard)
            _shard_part(block, meshes.data, policy, reshard)
        fully_shard(model, mesh=meshes.data, mp_policy=policy, reshard_after_forward=False, ignored_params=tower)
    except ValueError as error:
        raise InputError(f"this model cannot be sharded ({first_line(error)}); use --parallel ddp") from error
    if isinstance(model, Decoder):  # whose blocks are known to run in order
        for (index, block), (next_index, following) in pairwise(model.layers.items()):
            if int(next_index) == int(index) + 1:  # or else it begins another stage of a pipeline
                units = [each for each in following.modules() if isinstance(each, FSDPModule)]
                block.set_modules_to_forward_prefetch(units)  # type: ignore[operator]


def _shard_part(module: nn.Module, mesh: Any, policy: MixedPrecisionPolicy, reshard: bool) -> None:
    ranks = mesh["shard"].size()
    stacks = {weight for each in module.modules() if isinstance(each, Experts) for weight in each.parameters(False)}

    def placement(weight: nn.Parameter) -> Shard:
        """Shard by dimension 0, but within each expert if there are so few that most ranks would hold nothing."""
        shape = local_part(weight.detach()).shape
        return Shard(1 if weight in stacks and shape[0] < ranks and shape[1] % ranks == 0 else 0)

    fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard, shard_placement_fn=placement)


def replicate(model: nn.Module, runtime: Runtime, may_skip_parameters: bool) -> DistributedDataParallel:
    """Wrap a model in DDP. It broadcasts nothing, so the weights must be equal on all ranks by the first step."""
    assert runtime.meshes.data is not None
    wrapped = DistributedDataParallel(
        model,
        process_group=runtime.meshes.data.get_group(),
        init_sync=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=may_skip_parameters,
    )
    if runtime.device.type == "cuda" and not may_skip_parameters:
        wrapped.register_forward_pre_hook(_release_first_bucket)
    # DDP regroups gradients after its first pass, which changes the order of sums over three or more ranks.
    # Get that pass over with, or the first step after a resume would round differently.
    if runtime.world_size > 2 and not may_skip_parameters:
        tokens = torch.zeros(1, 2 * runtime.layout.cp, dtype=torch.long, device=runtime.device)
        with torch.compiler.set_stance("force_eager"):
            sums = wrapped(Batch(tokens, tokens))
            torch.stack([each for each in sums.values() if each.requires_grad]).sum().backward()
        model.zero_grad()
    return wrapped


def _release_first_bucket(ddp: Any, _inputs: object) -> None:
    """Wait for NCCL's watchdog to release what was sent, or DDP's regrouping would hold the gradients twice."""
    if not ddp._has_rebuilt_buckets:
        ddp.process_group._wait_for_pending_works()


@torch.no_grad()
def reduce_remaining_gradients(gradients: list[Tensor], runtime: Runtime) -> None:
    """Reduce the gradients that neither DDP nor FSDP does under tp, ep or pp.

    Without this the gradients would be wrong while the loss still looked right. Every rank must call this.
    """
    layout, meshes = runtime.layout, runtime.meshes
    experts = [each for each in gradients if "ep" in axes_of(each)]
    others = [each for each in gradients if "ep" not in axes_of(each)]
    if meshes.tp is not None:  # a norm or a router has seen only some tokens, heads or columns
        _add_up([each for each in others if "tp" not in axes_of(each)], meshes.tp.get_group())
    if layout.shard_size == 1:  # DDP takes no DTensors and no pipeline
        for each, mesh in ((others, meshes.data), (experts, meshes.expert_data)):
            if mesh is not None:
                _add_up(each, mesh.get_group())
                _divide(each, mesh.size())
    if experts:  # their mean was over the ranks of `expert_data`, and should be over `dp_cp`
        _divide(experts, layout.ep / layout.tp)


def _add_up(gradients: list[Tensor], group: dist.ProcessGroup) -> None:
    for work in [dist.all_reduce(local_part(each), group=group, async_op=True) for each in gradients]:
        work.wait()


def _divide(gradients: list[Tensor], count: float) -> None:
    torch._foreach_div_([local_part(each) for each in gradients], count)


def time_waits(model: nn.Module, runtime: Runtime, timer: Timer) -> None:
    """Add hooks that time a rank's wait for the others, which DDP and FSDP hide within forward and backward."""
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded and runtime.layout.pp_rank(runtime.rank) == 0:
        # The first parameter's gradient comes last. After it, DDP only waits for the averages.
        first = next(parameter for parameter in model.parameters() if parameter.requires_grad)
        first.register_post_accumulate_grad_hook(lambda _: timer.waiting(True))

    def hook(forward: bool, backward: bool | None) -> Callable[..., None]:
        def switch(_module: nn.Module, *values: Any) -> None:
            timer.waiting(forward)
            tensor = values[-1][0] if isinstance(values[-1], tuple) and values[-1] else values[-1]
            if backward is not None and isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: timer.waiting(backward))

        return switch

    # FSDP communicates in hooks on a module and on its input and output. These go on either side of each.
    for module in sharded:
        module.register_forward_pre_hook(hook(True, None), prepend=True)
        module.register_forward_pre_hook(hook(False, backward=True))
        module.register_forward_hook(hook(True, backward=True), prepend=True)
        module.register_forward_hook(hook(False, backward=False))
