"""The log-likelihoods of continuations, with each shared beginning computed once.

Sorted sequences are written into a row one after another, each without the tokens that it shares with the one before.
So a row is a tree, and a token's position is its depth. With positions 0 1 2 3 2 3, two answers follow one question.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from minilm.batch import Batch
from minilm.model.attention import causal_mask
from minilm.model.custom import evaluating, is_all_ours, logits_in
from minilm.model.decoder import Decoder
from minilm.runtime.group import Runtime

_ROW = 256  # tokens; a longer row spends more on attention that the mask then hides
_TARGETS_AT_ONCE = 256  # through the output layer

Progress = Callable[[list[Any]], Iterable[Any]]  # goes through a list of batches, and may show how far it is


class Request(NamedTuple):
    tokens: tuple[int, ...]
    scored: int  # how many of the last tokens are the continuation


class Likelihood(NamedTuple):
    total: float  # the sum of the tokens' log-probabilities
    is_greedy: bool  # whether each token was the model's first choice


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    targets: dict[Request, list[tuple[int, int]]] = field(default_factory=dict)  # a place, and the token that follows


@dataclass(frozen=True, kw_only=True)
class _Trees(Batch):
    """A batch whose `targets` go unused, since a token in a tree may be followed by several."""

    wanted: Tensor  # [targets, 2]: a token's index with the rows end to end, and a token that follows it


def likelihoods(
    model: nn.Module, requests: Sequence[Request], runtime: Runtime, tokens_at_once: int, progress: Progress = iter
) -> dict[Request, Likelihood]:
    """Score the requests, of which each rank takes a share. Every rank must call this, and gets all the results."""
    # A custom layer might ignore the mask or the positions, so such a model gets plain sequences.
    takes_trees = isinstance(model, Decoder) and "forward" not in vars(model) and is_all_ours(model)
    batches = list(_batches(_rows(requests, may_branch=takes_trees), tokens_at_once))
    # Ranks that share weights must call the model equally often, so some repeat the last batch.
    own = (batches[runtime.rank :: runtime.world_size] + batches[-1:])[: math.ceil(len(batches) / runtime.world_size)]
    found: dict[Request, Likelihood] = {}
    with torch.no_grad(), evaluating(model):
        for rows in progress(own):
            found |= _score_rows(model, rows, takes_trees, runtime)
    return {request: each for part in runtime.on_all(lambda: found) for request, each in part.items()}


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens with which both sequences begin."""
    return sum(takewhile(bool, map(eq, first, second)))


def _rows(requests: Sequence[Request], may_branch: bool) -> list[_Row]:
    rows: list[_Row] = []
    previous: tuple[int, ...] = ()
    path: list[int] = []  # where the previous sequence's tokens lie in its row
    for request in sorted(set(requests)):
        inputs = request.tokens[:-1]
        shared = shared_length(previous, inputs)
        # The more that a new row would have to repeat, the longer this one may grow.
        has_room = rows and len(rows[-1].tokens) + len(inputs) - shared <= _ROW + 2 * shared
        if not has_room or (shared < len(previous) and not may_branch):
            rows.append(_Row())
            shared = 0
        row, previous = rows[-1], inputs
        path = [*path[:shared], *range(len(row.tokens), len(row.tokens) + len(inputs) - shared)]
        row.tokens += inputs[shared:]
        row.positions += range(shared, len(inputs))
        row.targets[request] = list(zip(path, request.tokens[1:], strict=True))[-request.scored :]
    return rows


def _batches(rows: list[_Row], tokens_at_once: int) -> Iterator[list[_Row]]:
    """Group rows of like length, which need little padding. The longest come first, so a lack of memory shows early."""
    rows, start = sorted(rows, key=lambda row: -len(row.tokens)), 0
    while start < len(rows):
        count = max(1, tokens_at_once // len(rows[start].tokens))
        yield rows[start : start + count]
        start += count


def _score_rows(model: nn.Module, rows: list[_Row], as_trees: bool, runtime: Runtime) -> dict[Request, Likelihood]:
    tokens = pad_sequence([torch.tensor(row.tokens) for row in rows], batch_first=True)
    positions = pad_sequence([torch.tensor(row.positions) for row in rows], batch_first=True)
    wanted = {
        request: [(index * tokens.shape[1] + place, token) for place, token in own]
        for index, row in enumerate(rows)
        for request, own in row.targets.items()
    }
    distinct = sorted(set().union(*wanted.values()))
    batch: Any = _Trees(tokens, tokens, positions, wanted=torch.tensor(distinct)).map(runtime.to_device)
    if as_trees:
        values = _score_trees(model, batch)
    else:
        logits = logits_in(model(batch.tokens)).flatten(0, 1)
        values = _score_targets(lambda places: logits[places], batch)

    by_target, found = dict(zip(distinct, values.tolist(), strict=True)), {}
    for request, own in wanted.items():
        log_probabilities, are_first = zip(*(by_target[each] for each in own), strict=True)
        found[request] = Likelihood(sum(log_probabilities), all(are_first))
    return found


def _score_targets(logits_at: Callable[[Tensor], Tensor], batch: _Trees) -> Tensor:
    """Return [targets, 2]: each target's log-probability, and 1 if it is the likeliest token."""
    values = []
    for places, targets in (part.unbind(dim=1) for part in batch.wanted.split(_TARGETS_AT_ONCE)):
        logits = logits_at(places).float()
        losses = F.cross_entropy(logits, targets, reduction="none")
        values.append(torch.stack([-losses, logits.argmax(dim=1) == targets], dim=1))
    return torch.cat(values)


def _score_trees(model: Any, batch: _Trees) -> Tensor:
    """Lend the decoder another mask and another loss. Only its `forward` makes FSDP gather the weights."""
    before = model.document_mask, model.loss
    model.document_mask, model.loss = _TreeMask(), _TargetScores()
    try:
        return model(batch)["cross_entropy"]
    finally:
        model.document_mask, model.loss = before


class _TreeMask(nn.Module):
    def forward(self, batch: Any) -> Tensor:
        """Let each token be seen until the row next goes back to its depth, or to a smaller one."""
        depths, time = F.pad(batch.positions, (0, 1)), batch.positions.shape[1]
        causal = causal_mask(time + 1, time + 1, depths.device)[:-1]
        goes_back = (depths[:, None, :] <= depths[:, :-1, None]) & ~causal  # [batch, token, later token]
        ends = goes_back.byte().argmax(dim=-1)  # the first such
        is_seen = torch.arange(time, device=depths.device)[:, None] < ends[:, None, :]  # [batch, query, key]
        return (is_seen & causal[:, :-1])[:, None]


class _TargetScores(nn.Module):
    def forward(self, hidden: Tensor, weight: Tensor, batch: _Trees) -> Tensor:
        hidden, head = hidden.flatten(0, 1), weight.to(hidden.dtype)
        return _score_targets(lambda places: F.linear(hidden[places], head), batch)
