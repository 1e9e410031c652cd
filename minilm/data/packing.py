"""Encoding and packing for pretraining: documents become one run of tokens, which is cut into rows.

A piece is a document, or a part of a long one. In a packed array each piece's first id is stored as `~id`, which is
-id - 1. So one array carries both the ids and the boundaries that document masking needs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Protocol

import numpy as np
import torch

from minilm.batch import IGNORE, Batch, Counts, counted
from minilm.data import order
from minilm.data.encoding import encode_pieces, usable_pieces
from minilm.data.items import Item
from minilm.data.order import BlockCorpus
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer


class AnyPacker(Protocol):
    """The interface through which the batch stream handles tokens. A stage may bring a packer of its own."""

    @property
    def seq_len(self) -> int: ...

    @property
    def keeps_last_rows(self) -> bool:
        """Whether the rows that fill no batch at the end of the data make one, with padding."""

    @property
    def reads_files(self) -> bool:
        """Whether `batch` reads files, such as pictures, and so may fail on one rank alone."""

    def screen(self, items: Sequence[Item]) -> Sequence[Item]:
        """Put `Skipped` in the place of each item that cannot be packed."""

    def encode(self, items: Sequence[Item]) -> Any:
        """Encode one window. Windows are encoded side by side, on any thread or rank."""

    def first_carry(self) -> list[int]:
        """Return the tokens that go before the first window."""

    def cut(self, carry: list[int], encoded: Any) -> tuple[Any, list[int]]:
        """Return a window's rows, behind the `carry` that the window before left over, and the next carry."""

    def batch(self, rows: Sequence[Any], own: slice, may_narrow: bool = False) -> Batch:
        """Make this rank's part of a global batch. With `may_narrow` its rows may be shorter than `seq_len`."""

    def epoch_tokens(self, source: Source) -> int | None:
        """Estimate the tokens that the whole mix gives until this source ends. Return None if its size is unknown."""


@dataclass(frozen=True)
class Packer:
    """The packer for pretraining, which joins documents end to end and cuts them into full rows."""

    tokenizer: Tokenizer
    seq_len: int
    document_mask: bool = False
    keeps_last_rows = reads_files = False

    def screen(self, items: Sequence[Item]) -> Sequence[Item]:
        return items

    def encode(self, items: Sequence[Item]) -> np.ndarray:
        return pack(items, self.tokenizer)

    def first_carry(self) -> list[int]:
        return [self.tokenizer.eos_id]  # the first document follows an end token, as every other does

    def cut(self, carry: list[int], encoded: np.ndarray) -> tuple[np.ndarray, list[int]]:
        rows, rest = cut_rows(np.concatenate([np.array(carry, dtype=np.int32), encoded]), self.seq_len)
        return rows, rest.tolist()

    def batch(self, rows: Sequence[np.ndarray], own: slice, may_narrow: bool = False) -> Batch:
        # Where `own` reaches past the rows it repeats the first, without targets, so that experts are evenly loaded.
        batch = to_batch(np.array(list(islice(cycle(rows), own.start, own.stop))), self.document_mask)
        batch.targets[max(0, len(rows) - own.start) :] = IGNORE
        # Every rank sees all the rows, so the counts need no communication.
        return counted(batch, Counts(targets=len(rows) * self.seq_len, sequences=len(rows)))

    def epoch_tokens(self, source: Source) -> int | None:
        if source.corpus.size is None:
            return None
        items = source.usual_sample
        tokens, size = len(pack(source.documents(items), self.tokenizer)), sum(item.size for item in items)
        is_all = size < order.SAMPLE_BYTES and isinstance(source.corpus, BlockCorpus)  # whose size counts blank lines
        return round(tokens * (1 if is_all else source.corpus.size / size) / source.weight)


def pack(items: Iterable[Item], tokenizer: Tokenizer) -> np.ndarray:
    return mark_starts(*encode_pieces(usable_pieces(items), tokenizer))


def mark_starts(ids: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    sizes = np.array(lengths, dtype=np.int64)
    starts = (sizes.cumsum() - sizes)[sizes > 0]
    ids[starts] = ~ids[starts]
    return ids


def unpack(packed: np.ndarray) -> np.ndarray:
    return np.where(packed < 0, ~packed, packed)


def cut_rows(packed: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of `seq_len + 1` tokens, which overlap by one so that each is a target once, and the rest."""
    count = (len(packed) - 1) // seq_len
    rows = np.column_stack(
        [packed[: count * seq_len].reshape(count, seq_len), packed[seq_len : count * seq_len + 1 : seq_len]]
    )
    return rows, packed[count * seq_len :]


def to_batch(rows: np.ndarray, document_mask: bool) -> Batch:
    ids = torch.from_numpy(unpack(rows))
    positions = None
    if document_mask:
        time = np.arange(rows.shape[1] - 1, dtype=np.int64)
        document_start = np.maximum.accumulate(np.where(rows[:, :-1] < 0, time, 0), axis=1)
        positions = torch.from_numpy(time - document_start)
    return Batch(ids[:, :-1].long(), ids[:, 1:].long(), positions)
