"""Muon: momentum, with each matrix's update made orthogonal (Jordan et al., 2024)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from minilm.errors import InputError
from minilm.optim import sharing
from minilm.runtime.shards import Cut, axes_of, cuts, local_part

# Each round's quintic is the one that brings its range of singular values nearest to 1, as in Polar Express
# (Amsel et al., 2025), with 2% to spare for rounding. Together they take 0.02 to 1 into 0.89 to 1.11.
_ROUNDS = ((7.5044, -20.3948, 14.7405), (3.1911, -2.3070, 0.4601), (2.2229, -1.5568, 0.3842))
_ADAMW_RMS = 0.2  # of a typical AdamW update; matching it makes a learning rate mean the same here
_MOMENTUM_START, _MOMENTUM_RAMP_STEPS = 0.85, 300
_BATCH_ELEMENTS = 1 << 26  # per process; bounds the memory of a batch of matrices


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz on [count, rows, columns]: the same singular vectors, with singular values near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / _norms(x)).to(dtype)
    for index, (a, b, c) in enumerate(_ROUNDS):
        gram = x @ x.mT
        if index == 0:  # its norm is a closer bound on the largest singular value, which saves about a round
            bound = 1.04 * _norms(gram)
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _norms(matrices: Tensor) -> Tensor:
    return matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)


class Muon(torch.optim.Optimizer):
    """For matrices and stacks of them, whole or sharded. `dtype` is that of Newton-Schulz.

    The ranks of `group` hold the same gradients, as under DDP, and divide the work; but for spread experts.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        *,
        dtype: torch.dtype = torch.float32,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype, self.group = dtype, group

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if odd := [list(p.shape) for p in param_group["params"] if p.ndim not in (2, 3)]:
            self.param_groups.pop()
            raise InputError(f"Muon takes matrices and stacks of them; leave a tensor of shape {odd[0]} to AdamW")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for batch in _batches([p for p in group["params"] if p.grad is not None]):
                self._update(batch, group)
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dtype": self.dtype, "group": self.group}

    @torch.no_grad()
    def _update(self, batch: list[Tensor], group: dict[str, Any]) -> None:
        updates = self._orthogonalise(self._nesterov(batch, group["momentum"]), like=batch[0])
        weights, scale = [local_part(p) for p in batch], _ADAMW_RMS * max(batch[0].shape[-2:]) ** 0.5
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        updates = updates.to(weights[0].dtype).contiguous()  # or `foreach` would fall back to a loop
        torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * scale)

    def _nesterov(self, batch: list[Any], momentum: float) -> Tensor:
        """The directions, stacked."""
        states = [self.state[p] for p in batch]
        for p, state in zip(batch, states, strict=True):
            if not state:
                state.update(step=0, momentum=torch.zeros_like(p))
            state["step"] += 1
        # Gradients turn quickly at first, so the memory starts short.
        start = min(_MOMENTUM_START, momentum)
        momentum = start + (momentum - start) * min(1, states[0]["step"] / _MOMENTUM_RAMP_STEPS)
        gradients, averages = [local_part(p.grad) for p in batch], [local_part(each["momentum"]) for each in states]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        directions = torch.stack(gradients)
        torch._foreach_lerp_(directions.unbind(), averages, momentum)
        return directions.to(self.dtype)

    def _orthogonalise(self, directions: Tensor, like: Tensor) -> Tensor:
        """`directions` stacks this rank's parts of parameters that are shaped and sharded `like` one."""
        work: sharing.Work = partial(orthogonalise, dtype=self.dtype)
        for cut in _cuts_through_matrices(like):
            work = partial(sharing.on_columns if cut.dim == like.ndim - 1 else sharing.on_rows, work, cut)
        if self.group is not None and "ep" not in axes_of(like):
            work = partial(sharing.on_replicas, work, self.group)
        return work(directions.flatten(0, -3)).reshape(directions.shape)


def _cuts_through_matrices(parameter: Tensor) -> list[Cut]:
    return [cut for cut in cuts(parameter) if cut.dim >= parameter.ndim - 2]


def _batches(params: list[Tensor]) -> Iterator[list[Tensor]]:
    by_shape = defaultdict(list)
    for p in params:
        by_shape[p.shape, getattr(p, "placements", None)].append(p)
    for (shape, _), alike in by_shape.items():
        ranks = math.prod(cut.group.size() for cut in _cuts_through_matrices(alike[0]))
        size = ranks * max(1, _BATCH_ELEMENTS // shape.numel())
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
