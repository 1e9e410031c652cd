from collections.abc import Iterator

import numpy as np
import torch

from minilm.batch import IGNORE, Batch
from minilm.data.corpus import Corpus
from minilm.data.packing import cut_rows, pack, to_batch, unpack
from minilm.data.readers import Piece
from minilm.data.tally import Tally
from minilm.tokenizer import Tokenizer


class ValidationSet:
    """A corpus packed in file order, with every token a target once, up to `max_tokens` (0 for all)."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, max_tokens: int = 0) -> None:
        # An end-of-document token goes first, as it does before any document in training.
        parts = [np.array([tokenizer.eos_id], dtype=np.int32)]
        self.tokens = self.bytes = 0
        self.tally = Tally()
        for blocks in np.array_split(corpus.blocks, corpus.windows_per_epoch):
            items = list(corpus.read(blocks))
            self.tally += Tally.of(items, self.tally.examples_wanted)
            packed = pack(items, tokenizer)
            if max_tokens and self.tokens + len(packed) > max_tokens:
                packed = packed[: max_tokens - self.tokens]
                ids = unpack(packed)
                texts = [tokenizer.decode(ids[ids != tokenizer.eos_id].tolist())]
            else:
                texts = [item.text for item in items if isinstance(item, Piece)]
            parts.append(packed)
            self.tokens += len(packed)
            self.bytes += sum(len(text.encode()) for text in texts)
            if max_tokens and self.tokens == max_tokens:
                break
        self._packed = np.concatenate(parts)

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
