"""The batches that the data pipeline hands to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

IGNORE = -100  # a target that counts for nothing, such as padding
Lengths = tuple[tuple[int, ...], ...]  # the lengths of the documents in each sequence


class Counts(NamedTuple):
    """The divisors of a step's summed losses. They cover the global batch: every micro-batch of every rank."""

    targets: int  # under DPO, the number of pairs
    sequences: int  # not counting the filler sequences that pad the batch


class Shown(NamedTuple):
    """A picture within a sequence."""

    places: Sequence[int]  # of the tokens that stand for it
    pixels: Tensor  # on the host
    grid: tuple[int, ...] = ()  # Qwen's: its patches in time, height and width


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [sequences, time]
    targets: Tensor  # [sequences, time], the next tokens
    positions: Tensor | None = None  # [sequences, time], back to 0 at each document; None without masking

    def document_lengths(self) -> Lengths:
        """Return the lengths of the documents in each sequence, or () if documents are not masked."""
        if self.positions is None:
            return ()
        starts = document_starts(self.positions).cpu()
        return tuple(tuple(row.nonzero()[:, 0].diff(append=torch.tensor([len(row)])).tolist()) for row in starts)

    def split(self, size: int) -> list["Batch"]:
        return [self.map(itemgetter(slice(start, start + size))) for start in range(0, len(self.tokens), size)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(self, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True, kw_only=True)
class CountedBatch(Batch):
    """A batch with the counts that a training step needs. Custom code gets a plain `Batch`, which has only tensors."""

    counts: Counts  # of the global batch that this is a part of
    documents: Lengths = ()  # kept on the host, so that reading them does not wait for the device

    # Only in fine-tuning.
    answers: tuple[int, ...] = ()  # how many targets each sequence has
    pictures: tuple[Sequence[Shown], ...] = ()  # of each sequence
    weights: Tensor | None = None  # [sequences, time]: of each target, which only GRPO's loss reads
    pairs: Tensor | None = None  # [sequences, time]: n within the chosen side of a row's nth pair, and -n the rejected
    reference: Tensor | None = None  # [sequences, time]: at n - 1, how much the reference prefers pair n's chosen side

    def document_lengths(self) -> Lengths:
        return self.documents or super().document_lengths()

    def split(self, size: int) -> list[Batch]:
        parts: list[Any] = super().split(size)
        rows = [slice(start, start + size) for start in range(0, len(self.tokens), size)]
        return [
            replace(part, documents=self.documents[own], answers=self.answers[own], pictures=self.pictures[own])
            for part, own in zip(parts, rows, strict=True)
        ]


def document_starts(positions: Tensor) -> Tensor:
    """Return True at each position 0, and at the start of a sequence that begins in the middle of a document."""
    return (positions == 0) | (torch.arange(positions.shape[1], device=positions.device) == 0)


def has_targets(batch: Batch) -> Tensor:
    """Tell for each sequence whether it has any targets. A filler sequence, which only pads a batch, has none."""
    return (batch.targets != IGNORE).any(dim=1)


def counted(batch: Batch, counts: Counts | None = None) -> CountedBatch:
    """Attach `counts` to a batch. Without them, count it as a whole global batch."""
    counts = counts or Counts(int((batch.targets != IGNORE).sum()), int(has_targets(batch).sum()))
    tensors: dict[str, Any] = batch.tensors()
    return CountedBatch(**tensors, counts=counts, documents=batch.document_lengths())
