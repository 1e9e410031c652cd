"""Encoding the pieces that readers yield as ids, with the tokens that begin and end a document."""

from array import array
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from itertools import chain, pairwise

import numpy as np

from minilm.data.formats.plain import next_cut
from minilm.data.items import Item, Piece, Tokens
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError

# Tokenising takes about a hundred times a text's size in memory, and one text takes one core.
_LONG_TEXT, _CHUNK, _CHUNKS_AT_ONCE = 1 << 20, 1 << 16, 32
_BOOK = 1 << 18  # texts with more characters than this are tokenised one at a time


def split_ids(piece: Tokens, eos_id: int) -> Iterator[Tokens]:
    """Cut a piece of ids after each end token."""
    ids, ends, size, *place = piece
    cuts = [0, *(np.flatnonzero(ids[:-1] == eos_id) + 1).tolist(), len(ids)]
    for start, stop in pairwise(cuts):
        is_end = stop < len(ids) or ends or bool(ids[-1] == eos_id)
        yield Tokens(ids[start:stop], is_end, size * (stop - start) // len(ids), *place)  # type: ignore[arg-type]


def usable_pieces(items: Iterable[Item]) -> list[Piece | Tokens]:
    return [item for item in items if isinstance(item, (Piece, Tokens))]


def encode_pieces(pieces: Sequence[Piece | Tokens], tokenizer: Tokenizer) -> tuple[np.ndarray, list[int]]:
    """Return the ids of all pieces, and how many each has. A piece that is tokenised already gets no token added."""
    tokens = [piece for piece in pieces if isinstance(piece, Tokens)]
    if tokens:  # a source has only one kind
        return _checked(tokens, tokenizer.vocab_size), [len(piece.ids) for piece in tokens]
    texts = [piece for piece in pieces if isinstance(piece, Piece)]
    parts = list(map(_between_marks, texts))
    short = iter(tokenizer.encode_batch([text for text in chain.from_iterable(parts) if len(text) <= _BOOK]))

    def ids_of(text: str) -> MutableSequence[int]:
        return array("i", _encode_book(text, tokenizer)) if len(text) > _BOOK else next(short)

    encoded = []
    for piece, (first, *others) in zip(texts, parts, strict=True):
        ids = ids_of(first)
        for (_, token), text in zip(piece.marks, others, strict=True):
            ids.extend([*tokenizer.ids_of_special(token), *ids_of(text)])
        if tokenizer.bos_id is not None and piece.starts_document and not _spells_its_start(piece, tokenizer):
            ids.insert(0, tokenizer.bos_id)
        if piece.ends_document and piece.marks[-1:] != ((len(piece.text), tokenizer.eos_token),):
            ids.append(tokenizer.eos_id)
        encoded.append(ids)
    lengths = list(map(len, encoded))
    return np.fromiter(chain.from_iterable(encoded), np.int32, sum(lengths)), lengths


def _between_marks(piece: Piece) -> list[str]:
    return [piece.text[start:end] for start, end in pairwise([0, *(at for at, _ in piece.marks), None])]


def _spells_its_start(piece: Piece, tokenizer: Tokenizer) -> bool:
    if tokenizer.parses_special_tokens:
        return piece.text.lstrip().startswith(tokenizer.bos_token or "")
    return any(token == tokenizer.bos_token and not piece.text[:at].strip() for at, token in piece.marks[:1])


def _encode_book(text: str, tokenizer: Tokenizer) -> Iterator[int]:
    places = range(_CHUNK, len(text), _CHUNK) if len(text) > _LONG_TEXT else ()
    cuts = [0, *(next_cut(text, near, _CHUNK // 2, tokenizer.parses_special_tokens) for near in places), len(text)]
    for first in range(0, len(cuts) - 1, _CHUNKS_AT_ONCE):
        ends = cuts[first : first + _CHUNKS_AT_ONCE + 1]
        yield from chain.from_iterable(tokenizer.encode_batch([text[a:b] for a, b in pairwise(ends)]))


def _checked(pieces: list[Tokens], vocab_size: int) -> np.ndarray:
    ids = np.concatenate([piece.ids for piece in pieces])
    if ids.min() < 0 or ids.max() >= vocab_size:
        piece, wrong = next((p, each) for p in pieces for each in p.ids.tolist() if not 0 <= each < vocab_size)
        raise InputError(
            f"{piece.source}, {piece.unit} {piece.place}: id {wrong} is beyond the tokenizer's vocabulary of "
            f"{vocab_size:,}; give --tokenizer the one that made the file"
        )
    return ids.astype(np.int32)
