import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from minilm.batch import IGNORE, Batch
from minilm.data import order
from minilm.data.items import Piece, in_chunks
from minilm.data.packing import cut_rows, pack, unpack
from minilm.data.sources import Source
from minilm.data.stream import to_batch
from minilm.data.tally import Tally
from minilm.tokenizer import Tokenizer


class ValidationSet:
    """Sources packed in file order, with every token a target once, up to their shares of `max_tokens` (0 for all)."""

    def __init__(self, sources: Sequence[Source], tokenizer: Tokenizer, max_tokens: int = 0) -> None:
        # An end-of-document token goes first, as it does before any document in training.
        parts = [np.array([tokenizer.eos_id], dtype=np.int32)]
        self.bytes, self.tally = 0, Tally()
        for source in sources:
            room = max(1, round(max_tokens * source.weight)) if max_tokens else math.inf
            for items in in_chunks(source.corpus.items(), order.WINDOW_BYTES):
                self.tally += Tally.of(items, self.tally.examples_wanted)
                packed = pack(items, tokenizer)
                texts = [item.text for item in items if isinstance(item, Piece)]
                if len(packed) > room or source.tokenised:
                    packed = packed[: int(min(room, len(packed)))]
                    ids = unpack(packed)
                    texts = [tokenizer.decode(ids[ids != tokenizer.eos_id].tolist())]
                parts.append(packed)
                self.bytes += sum(len(text.encode()) for text in texts)
                if not (room := room - len(packed)):
                    break
        self._packed = np.concatenate(parts)
        self.tokens = len(self._packed) - 1

    def batches(
        self, seq_len: int, batch_size: int, document_mask: bool, rank: int = 0, world_size: int = 1
    ) -> Iterator[Batch]:
        """Equally many for every rank, as FSDP needs. The last are filled up with ignored targets."""
        batch_size = min(batch_size, -(-self.tokens // (seq_len * world_size)))
        size = batch_size * seq_len
        for first in range(0, self.tokens, size * world_size):
            packed = self._packed[first + rank * size :][: size + 1]
            rows, _ = cut_rows(np.pad(packed, (0, size + 1 - len(packed))), seq_len)
            batch = to_batch(rows, document_mask)
            batch.targets[torch.arange(size).view(batch_size, seq_len) >= len(packed) - 1] = IGNORE
            yield batch
