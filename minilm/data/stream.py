"""The training batches: the next so many rows of the sources, of which a rank keeps its slice.

There is one stream of rows, whatever the number of processes.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from minilm.batch import Batch
from minilm.config import Config
from minilm.data import order
from minilm.data.blocks import BlockCorpus
from minilm.data.packing import pack, unpack
from minilm.data.rows import Packer, Place, Rows
from minilm.data.sources import Source
from minilm.data.tally import Tally
from minilm.data.threads import Threads
from minilm.tokenizer import Tokenizer


@dataclass(frozen=True)
class Position:
    places: tuple[Place, ...] = ()  # one for each source; none at the start

    def to_json(self) -> Any:
        places = [vars(place) | {"tally": asdict(place.tally)} for place in self.places]
        return places[0] if len(places) == 1 else places

    @classmethod
    def from_json(cls, state: Any) -> "Position":
        places = state if isinstance(state, list) else [state]
        return cls(tuple(Place(**place | {"tally": Tally(**place["tally"])}) for place in places))


@dataclass(kw_only=True)
class BatchStream(Packer):
    sources: Sequence[Source]
    global_batch_size: int
    document_mask: bool = False
    share: tuple[int, int] | None = None  # which of how many parts of a batch this rank takes; by default its own

    # Set at the end: the source that ran out, and its tokens that filled no batch.
    ended_by: Source | None = field(init=False, default=None)
    unread_tokens: int = field(init=False, default=0)
    _rows: list[Rows] = field(init=False, default_factory=list)

    @classmethod
    def of(
        cls,
        config: Config,
        sources: Sequence[Source],
        tokenizer: Tokenizer,
        global_batch_size: int,
        epochs: int | None,
        share: tuple[int, int],
    ) -> "BatchStream":
        same = {name: getattr(config, name) for name in ("seed", "document_mask", "max_bad_records", "num_workers")}
        same |= {"seq_len": config.max_seq_len, "global_batch_size": global_batch_size}
        return cls(sources=sources, tokenizer=tokenizer, epochs=epochs, share=share, **same)

    @property
    def tally(self) -> Tally:
        return sum((rows.tally for rows in self._rows), Tally())

    def batches(self, start: Position) -> Generator[tuple[Batch, Position], None, None]:
        """This rank's part of each global batch, with the position just after it."""
        index, parts = self.share or (self.rank, self.world_size)
        share = self.global_batch_size // parts
        with closing(Threads(self.num_workers)) as threads:
            places = start.places or [Place()] * len(self.sources)
            self._rows = [
                Rows(source, place, self, threads) for source, place in zip(self.sources, places, strict=True)
            ]
            while (batch := self._global_batch()) is not None:
                position = Position(tuple(rows.place for rows in self._rows))
                yield to_batch(batch[index * share :][:share], self.document_mask), position

    def _global_batch(self) -> np.ndarray | None:
        # A source's row n is due at n / weight. Taking the earliest keeps every share exact to within a row.
        size = self.global_batch_size
        due = np.concatenate([(rows.taken + 0.5 + np.arange(size)) / rows.source.weight for rows in self._rows])
        owners = due.argsort(kind="stable")[:size] // size
        batch = np.empty((size, self.seq_len + 1), dtype=np.int32)
        for index, rows in enumerate(self._rows):
            slots = np.flatnonzero(owners == index)
            if len(taken := rows.take(len(slots))) < len(slots):
                self.ended_by, self.unread_tokens = rows.source, len(taken) * self.seq_len + rows.left_over
                return None
            batch[slots] = taken
        return batch


def to_batch(rows: np.ndarray, document_mask: bool) -> Batch:
    ids = torch.from_numpy(unpack(rows))
    positions = None
    if document_mask:
        time = np.arange(rows.shape[1] - 1, dtype=np.int64)
        positions = torch.from_numpy(time - np.maximum.accumulate(time * (rows[:, :-1] < 0), axis=1))
    return Batch(ids[:, :-1].long(), ids[:, 1:].long(), positions)


def estimate_tokens(sources: Sequence[Source], tokenizer: Tokenizer) -> int | None:
    """Tokens until the first source ends, from a fixed sample; exact for smaller data. None if a size is unknown."""
    totals = []
    for source in sources:
        items = source.sample(order.SAMPLE_BYTES)
        tokens, size = len(pack(items, tokenizer)), sum(item.size for item in items)
        if source.corpus.size is None:
            return None
        is_all = size < order.SAMPLE_BYTES and isinstance(source.corpus, BlockCorpus)  # whose size counts blank lines
        totals.append(round(tokens * (1 if is_all else source.corpus.size / size) / source.weight))
    return min(totals)
