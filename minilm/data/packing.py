"""Documents as one run of tokens, and that run as rows.

In a packed array the first token of each piece is stored as `~id`. So one array carries both the ids
and the boundaries that document masking needs.
"""

from collections.abc import Iterable

import numpy as np
import torch

from minilm.batch import Batch
from minilm.data.readers import Piece, Skipped
from minilm.tokenizer import Tokenizer


def pack(items: Iterable[Piece | Skipped], tokenizer: Tokenizer) -> np.ndarray:
    pieces = [item for item in items if isinstance(item, Piece)]
    packed: list[int] = []
    for piece, ids in zip(pieces, tokenizer.encode_batch([piece.text for piece in pieces]), strict=True):
        if piece.ends_document:
            ids.append(tokenizer.eos_id)
        if ids:
            ids[0] = ~ids[0]
        packed += ids
    return np.array(packed, dtype=np.int32)


def unpack(packed: np.ndarray) -> np.ndarray:
    return np.where(packed < 0, ~packed, packed)


def cut_rows(packed: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `seq_len + 1` that overlap by one, so that each token is a target once; and the rest."""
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
        positions = torch.from_numpy(time - np.maximum.accumulate(time * (rows[:, :-1] < 0), axis=1))
    return Batch(ids[:, :-1].long(), ids[:, 1:].long(), positions)
