"""Recomputation and compilation of each block. Both replace `forward`, so parameters keep their names."""

from collections.abc import Iterable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

# Costly to run again; the norms, rotations and activations between them are not.
_KEPT_WHEN_SELECTIVE = (
    "mm",
    "addmm",
    "_grouped_mm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def recompute_blocks(blocks: Iterable[nn.Module], selective: bool) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if selective:
        kept = [getattr(torch.ops.aten, name).default for name in _KEPT_WHEN_SELECTIVE]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)

    def forward(block: nn.Module, *args: Any) -> Any:
        return checkpoint(type(block).forward, block, *args, **options)

    for block in blocks:
        block.forward = MethodType(forward, block)


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """The blocks are alike, so one compilation serves them all."""
    for block in blocks:
        block.forward = torch.compile(block.forward, dynamic=False)
