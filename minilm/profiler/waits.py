"""Telling a rank's own work from its wait for the others, which DDP and FSDP hide within forward and backward."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


def watch_waits(model: nn.Module, waiting: Callable[[bool], None], is_first_stage: bool) -> None:
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded and is_first_stage:
        # The first parameter's gradient comes last. After it, DDP only waits for the averages.
        next(model.parameters()).register_post_accumulate_grad_hook(lambda _: waiting(True))

    def hook(forward: bool, backward: bool | None) -> Callable[..., None]:
        def switch(_module: nn.Module, *values: Any) -> None:
            waiting(forward)
            tensor = values[-1][0] if isinstance(values[-1], tuple) and values[-1] else values[-1]
            if backward is not None and isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: waiting(backward))

        return switch

    # FSDP communicates in hooks on a module and on its input and output. These go on either side of each.
    for module in sharded:
        module.register_forward_pre_hook(hook(True, None), prepend=True)
        module.register_forward_pre_hook(hook(False, backward=True))
        module.register_forward_hook(hook(True, backward=True), prepend=True)
        module.register_forward_hook(hook(False, backward=False))
