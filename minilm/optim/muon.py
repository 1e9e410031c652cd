"""Muon: momentum, with each matrix's update made orthogonal (Jordan et al., 2024).

That needs whole matrices. The last three functions divide them among the ranks, so that none is worked on twice.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.optim.optimizer import ParamsT

from minilm.config.spec import Recipe
from minilm.errors import InputError
from minilm.runtime.shards import Sharding, all_gather, all_to_all, axes_of, local_part, shardings

Groups = dict[Tensor, dict[str, Any]]  # from a parameter to its group
Work = Callable[[Tensor], Tensor]  # from a stack of matrices to another like it
_PLAIN = Recipe()  # for a Muon that a script builds, whose stored runs must go on as they began
_TINY = 1e-18  # a norm below this would have lost its squares to rounding
_BATCH_ELEMENTS = 1 << 26  # per process; bounds the memory of a batch of matrices


def orthogonalise(
    matrices: Tensor, dtype: torch.dtype, rounds: Sequence[Sequence[float]], balance: bool = False
) -> Tensor:
    """Run Newton-Schulz on [count, rows, columns], which keeps the singular vectors and takes the values near 1.

    To `balance` is to give all rows, and then all columns, the same norm first, so that no neuron is left behind.
    """
    x = F.normalize(F.normalize(matrices, dim=2, eps=_TINY), dim=1) if balance else matrices / _norms(matrices)
    tall = matrices.shape[1] > matrices.shape[2]
    x = (x.mT if tall else x).to(dtype)
    for index, (a, b, c) in enumerate(rounds):
        gram = x @ x.mT
        if index == 0:  # its norm is a closer bound on the largest singular value, which saves about a round
            bound = 1.04 * _norms(gram)
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _norms(matrices: Tensor) -> Tensor:
    return matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)


def nesterov(gradients: list[Tensor], averages: list[Tensor], momentum: float, dtype: torch.dtype) -> Tensor:
    """Move each average towards its gradient, and return the Nesterov directions, stacked."""
    torch._foreach_lerp_(averages, gradients, 1 - momentum)
    directions = torch.stack(gradients)
    torch._foreach_lerp_(directions.unbind(), averages, momentum)
    return directions.to(dtype)


def descend(weights: list[Tensor], updates: Tensor, rate: float, decay: float) -> None:
    torch._foreach_mul_(weights, 1 - decay)
    updates = updates.to(weights[0].dtype).contiguous()  # or `foreach` would fall back to a loop
    torch._foreach_add_(weights, updates.unbind(), alpha=-rate)


class Stages(NamedTuple):
    """The three stages of a Muon update. `compiled.py` has a faster set."""

    nesterov: Callable[..., Tensor]
    orthogonalise: Callable[..., Tensor]
    descend: Callable[..., None]


class Muon(torch.optim.Optimizer):
    """The Muon optimizer, for matrices and stacks of them, whole or sharded. Newton-Schulz runs in `dtype`.

    The ranks of `group` hold the same gradients, as under DDP, and divide the work.
    """

    _stages = Stages(nesterov, orthogonalise, descend)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        *,
        dtype: torch.dtype = torch.float32,
        group: dist.ProcessGroup | None = None,
        _recipe: Recipe = _PLAIN,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype, self.group, self._recipe = dtype, group, _recipe

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        odd = [list(p.shape) for p in param_group["params"] if p.ndim not in (2, 3)]
        if odd:
            self.param_groups.pop()
            raise InputError(f"Muon takes matrices and stacks of them; leave a tensor of shape {odd[0]} to AdamW")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        groups = {p: group for group in self.param_groups for p in group["params"] if p.grad is not None}
        for batch in _batches(groups):
            self._update(batch, groups)
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dtype": self.dtype, "group": self.group, "_recipe": self._recipe}

    @torch.no_grad()
    def _update(self, batch: list[Tensor], groups: Groups) -> None:
        updates = self._orthogonalise(self._nesterov(batch, groups[batch[0]]["momentum"]), like=batch[0])
        scale, done = self._recipe.muon_update_rms * max(batch[0].shape[-2:]) ** 0.5, 0
        for (lr, decay), members in groupby(batch, lambda p: (groups[p]["lr"], groups[p]["weight_decay"])):
            weights = [local_part(p) for p in members]
            self._stages.descend(weights, updates[done : done + len(weights)], lr * scale, lr * decay)
            done += len(weights)

    def _nesterov(self, batch: list[Any], momentum: float) -> Tensor:
        """Update the momentum of a batch of parameters, and return their directions, stacked."""
        states = [self.state[p] for p in batch]
        for p, state in zip(batch, states, strict=True):
            if not state:
                state.update(step=0, momentum=torch.zeros_like(p))
            state["step"] += 1
        start = min(self._recipe.muon_first_momentum, momentum)
        momentum = start + (momentum - start) * min(1, states[0]["step"] / self._recipe.muon_momentum_steps)
        gradients, averages = [local_part(p.grad) for p in batch], [local_part(each["momentum"]) for each in states]
        return self._stages.nesterov(gradients, averages, momentum, self.dtype)

    def _orthogonalise(self, directions: Tensor, like: Tensor) -> Tensor:
        """Orthogonalise `directions`, a stack of this rank's parts of parameters shaped and sharded as `like` is."""
        rounds, balance = self._recipe.newton_schulz, self._recipe.muon_balances
        work: Work = partial(self._stages.orthogonalise, dtype=self.dtype, rounds=rounds, balance=balance)
        for sharding in _shardings_within_matrices(like):
            work = partial(_on_columns if sharding.dim == like.ndim - 1 else _on_rows, work, sharding)
        if self.group is not None and "ep" not in axes_of(like):  # under ep the ranks have different experts
            work = partial(_on_replicas, work, self.group)
        return work(directions.flatten(0, -3)).reshape(directions.shape)


def _shardings_within_matrices(parameter: Tensor) -> list[Sharding]:
    return [sharding for sharding in shardings(parameter) if sharding.dim >= parameter.ndim - 2]


def _batches(groups: Groups) -> Iterator[list[Tensor]]:
    """Yield batches of parameters that can be stacked, whatever their learning rates."""
    by_shape = defaultdict(list)
    for p, group in groups.items():
        by_shape[p.shape, getattr(p, "placements", None), axes_of(p), group["momentum"]].append(p)
    for (shape, *_), alike in by_shape.items():
        ranks = math.prod(sharding.group.size() for sharding in _shardings_within_matrices(alike[0]))
        size = ranks * max(1, _BATCH_ELEMENTS // shape.numel())
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _on_replicas(work: Work, group: dist.ProcessGroup, stack: Tensor) -> Tensor:
    """Divide `work` on a `stack` that every rank has among the ranks, and gather the whole result on each."""
    each = -(-len(stack) // group.size())
    done = work(stack[group.rank() * each :][:each])
    gathered = done.new_empty(group.size() * each, *done.shape[1:])
    all_gather(gathered, F.pad(done, (0, 0, 0, 0, 0, each - len(done))).contiguous(), group)
    return gathered[: len(stack)]


def _on_columns(work: Work, sharding: Sharding, stack: Tensor) -> Tensor:
    return _on_rows(lambda matrices: work(matrices.mT).mT, sharding, stack.mT).mT


def _on_rows(work: Work, sharding: Sharding, stack: Tensor) -> Tensor:
    """Run `work` on whole matrices of which each rank has some rows, and return this rank's rows of the result."""
    group, ranks, (count, own_rows, _) = sharding.group, sharding.group.size(), stack.shape
    each = -(-count // ranks)
    taken = [max(0, min(each, count - rank * each)) for rank in range(ranks)]  # matrices, by rank
    mine = [taken[group.rank()]] * ranks

    parts = all_to_all(F.pad(stack, (0, 0, 0, sharding.shard_size - own_rows)), group, taken, mine)
    parts = rearrange(parts, "(rank m) r c -> m (rank r) c", rank=ranks)
    parts = F.pad(work(parts[:, : sharding.size]), (0, 0, 0, ranks * sharding.shard_size - sharding.size))
    parts = rearrange(parts, "m (rank r) c -> (rank m) r c", rank=ranks)
    return all_to_all(parts, group, mine, taken)[:, :own_rows]
