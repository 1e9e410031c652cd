"""Documents as one run of tokens, and that run as rows.

In a packed array the first token of each piece is stored as `~id`. So one array carries both the ids
and the boundaries that document masking needs.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np

from minilm.data.formats.plain import next_cut
from minilm.data.items import Item, Piece, Skipped, Tokens
from minilm.errors import InputError
from minilm.tokenizer import Tokenizer

# Tokenising takes about a hundred times a text's size in memory, and one text takes one core.
_LONG_TEXT, _STRETCH, _STRETCHES_AT_ONCE = 1 << 20, 1 << 16, 32


def usable(items: Iterable[Item]) -> list[Piece | Tokens]:
    return [item for item in items if not isinstance(item, Skipped)]


def encode(pieces: Sequence[Piece | Tokens], tokenizer: Tokenizer) -> tuple[np.ndarray, list[int]]:
    """All ids, with an end token after each document of text; and how many each piece has."""
    if tokens := [piece for piece in pieces if isinstance(piece, Tokens)]:  # a source has only one kind
        return _checked(tokens, tokenizer.vocab_size), [len(piece.ids) for piece in tokens]
    texts = [piece.text for piece in pieces if isinstance(piece, Piece)]
    short = iter(tokenizer.encode_batch([text for text in texts if len(text) <= _LONG_TEXT]))
    encoded = [next(short) if len(text) <= _LONG_TEXT else list(_encode_long(text, tokenizer)) for text in texts]
    for piece, ids in zip(pieces, encoded, strict=True):
        if piece.ends_document:
            ids.append(tokenizer.eos_id)
    lengths = list(map(len, encoded))
    return np.fromiter(chain.from_iterable(encoded), np.int32, sum(lengths)), lengths


def _encode_long(text: str, tokenizer: Tokenizer) -> Iterator[int]:
    cuts = [0, *(next_cut(text, near, _STRETCH // 2) for near in range(_STRETCH, len(text), _STRETCH)), len(text)]
    for first in range(0, len(cuts) - 1, _STRETCHES_AT_ONCE):
        ends = cuts[first : first + _STRETCHES_AT_ONCE + 1]
        yield from chain.from_iterable(tokenizer.encode_batch([text[a:b] for a, b in pairwise(ends)]))


def _checked(pieces: list[Tokens], vocab_size: int) -> np.ndarray:
    ids = np.concatenate([piece.ids for piece in pieces])
    if ids.min() < 0 or ids.max() >= vocab_size:
        piece, wrong = next((p, each) for p in pieces for each in p.ids.tolist() if not 0 <= each < vocab_size)
        raise InputError(
            f"{piece.source}, sequence {piece.sequence}: id {wrong} is beyond the tokenizer's vocabulary of "
            f"{vocab_size:,}; give --tokenizer the one that made the file"
        )
    return ids.astype(np.int32)


def pack(items: Iterable[Item], tokenizer: Tokenizer) -> np.ndarray:
    ids, lengths = encode(usable(items), tokenizer)
    sizes = np.array(lengths, dtype=np.int64)
    starts = (sizes.cumsum() - sizes)[sizes > 0]
    ids[starts] = ~ids[starts]
    return ids


def unpack(packed: np.ndarray) -> np.ndarray:
    return np.where(packed < 0, ~packed, packed)


def cut_rows(packed: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `seq_len + 1` that overlap by one, so that each token is a target once; and the rest."""
    count = (len(packed) - 1) // seq_len
    rows = np.column_stack(
        [packed[: count * seq_len].reshape(count, seq_len), packed[seq_len : count * seq_len + 1 : seq_len]]
    )
    return rows, packed[count * seq_len :]
