"""Dividing work on whole matrices among the ranks, so that none is done twice."""

from collections.abc import Callable

import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from minilm.runtime.shards import Cut, all_gather, all_to_all

Work = Callable[[Tensor], Tensor]  # from a stack of matrices to another like it


def on_replicas(work: Work, group: dist.ProcessGroup, stack: Tensor) -> Tensor:
    """Every rank has the same `stack`, and gets all of the result."""
    each = -(-len(stack) // group.size())
    done = work(stack[group.rank() * each :][:each])
    gathered = done.new_empty(group.size() * each, *done.shape[1:])
    all_gather(gathered, F.pad(done, (0, 0, 0, 0, 0, each - len(done))).contiguous(), group)
    return gathered[: len(stack)]


def on_columns(work: Work, cut: Cut, stack: Tensor) -> Tensor:
    return on_rows(lambda matrices: work(matrices.mT).mT, cut, stack.mT).mT


def on_rows(work: Work, cut: Cut, stack: Tensor) -> Tensor:
    """Each rank has its share of the rows of every matrix, and gets the same share of the result."""
    group, ranks, (count, own_rows, _) = cut.group, cut.group.size(), stack.shape
    each = -(-count // ranks)
    taken = [max(0, min(each, count - rank * each)) for rank in range(ranks)]  # matrices, by rank
    mine = [taken[group.rank()]] * ranks

    parts = all_to_all(F.pad(stack, (0, 0, 0, cut.share - own_rows)), group, taken, mine)
    parts = rearrange(parts, "(rank m) r c -> m (rank r) c", rank=ranks)
    parts = F.pad(work(parts[:, : cut.size]), (0, 0, 0, ranks * cut.share - cut.size))
    parts = rearrange(parts, "m (rank r) c -> (rank m) r c", rank=ranks)
    return all_to_all(parts, group, mine, taken)[:, :own_rows]
