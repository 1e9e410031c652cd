"""Muon: momentum, with each matrix's update made orthogonal (Jordan et al., 2024)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from minilm.runtime.group import local_part

_ROUNDS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2  # of a typical AdamW update; matching it makes a learning rate mean the same here
_MOMENTUM_START, _MOMENTUM_RAMP_STEPS = 0.85, 300
_BATCH_ELEMENTS = 1 << 26  # per process; bounds the memory of a batch of matrices


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz on [count, rows, columns]: the same singular vectors, with singular values near 1."""
    a, b, c = _COEFFICIENTS
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """For matrices and stacks of them, whole or sharded by FSDP. `dtype` is that of Newton-Schulz."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for batch in _batches([p for p in group["params"] if p.grad is not None]):
                directions = torch.stack([self._nesterov(p, group["momentum"]) for p in batch])
                scale = _ADAMW_RMS * max(batch[0].shape[-2:]) ** 0.5
                for p, update in zip(batch, self._orthogonalise(directions, like=batch[0]), strict=True):
                    local_part(p).mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * scale)

    def _nesterov(self, p: Any, momentum: float) -> Tensor:
        state = self.state[p]
        if not state:
            state.update(step=0, momentum=torch.zeros_like(p))
        state["step"] += 1
        # Gradients turn quickly at first, so the memory starts short.
        start = min(_MOMENTUM_START, momentum)
        momentum = start + (momentum - start) * min(1, state["step"] / _MOMENTUM_RAMP_STEPS)
        gradient = local_part(p.grad)
        return gradient.lerp(local_part(state["momentum"]).lerp_(gradient, 1 - momentum), momentum)

    def _orthogonalise(self, directions: Tensor, like: Tensor) -> Tensor:
        """`directions` stacks this rank's parts of parameters that are shaped and sharded `like` one."""
        if like.ndim == 3 or not isinstance(like, DTensor):  # FSDP cuts a stack between its matrices
            return orthogonalise(directions.flatten(0, -3), self.dtype).reshape(directions.shape)
        whole = torch.empty(len(directions), *like.shape, device="meta")

        def reshard(part: Tensor, old: int, new: int) -> Tensor:
            mesh = like.device_mesh
            tensor = DTensor.from_local(part.contiguous(), mesh, [Shard(old)], shape=whole.shape, stride=whole.stride())
            return tensor.redistribute(mesh, [Shard(new)]).to_local()

        # Trade rows of every matrix for some whole matrices, so that the ranks share the work.
        return reshard(orthogonalise(reshard(directions, 1, 0), self.dtype), 0, 1)


def _batches(params: list[Tensor]) -> Iterator[list[Tensor]]:
    by_shape = defaultdict(list)
    for p in params:
        by_shape[p.shape].append(p)
    for shape, alike in by_shape.items():
        ranks = alike[0].device_mesh.size() if isinstance(alike[0], DTensor) else 1
        size = (1 if len(shape) == 3 else ranks) * max(1, _BATCH_ELEMENTS // shape.numel())
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
