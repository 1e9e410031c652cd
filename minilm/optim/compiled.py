"""Muon's stages in a form for the compiler, which makes one kernel of `_nesterov` and one of `_descend`.

Numbers that change from step to step go in as tensors, or each step would be compiled anew.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minilm.optim.muon import Stages, orthogonalise

_SHAPES = 64  # how many shapes of batches to compile. Past its default of 8 the compiler would run the rest eagerly


def compiled_stages() -> Stages:
    nesterov, descend = _compiled(_nesterov), _compiled(_descend)
    return Stages(
        lambda gradients, averages, momentum, dtype: nesterov(gradients, averages, torch.tensor(momentum), dtype),
        _compiled(orthogonalise),
        lambda weights, updates, rate, decay: descend(weights, updates, torch.tensor(rate), torch.tensor(1 - decay)),
    )


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.config.patch(recompile_limit=_SHAPES)(torch.compile(function, dynamic=False))


def _nesterov(gradients: list[Tensor], averages: list[Tensor], momentum: Tensor, dtype: torch.dtype) -> Tensor:
    """Move each average towards its gradient, and return the directions, stacked.

    Use nothing that came from the old averages after the copy: for a GPU, Inductor computes it again from the new ones.
    """
    torch._foreach_copy_(averages, _towards(gradients, averages, momentum))
    return torch.stack([each.to(dtype) for each in _towards(gradients, averages, momentum)])


def _towards(starts: list[Tensor], ends: list[Tensor], weight: Tensor) -> tuple[Tensor, ...]:
    return torch._foreach_add(starts, torch._foreach_mul(torch._foreach_sub(ends, starts), weight))


def _descend(weights: list[Tensor], updates: Tensor, rate: Tensor, kept: Tensor) -> None:
    torch._foreach_mul_(weights, kept)
    torch._foreach_sub_(weights, torch._foreach_mul([each.float() for each in updates.unbind()], rate))
