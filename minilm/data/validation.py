"""The validation data: packed in file order, with every token a target once."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from minilm.batch import IGNORE, Batch
from minilm.data import order
from minilm.data.encoding import encode_pieces, usable_pieces
from minilm.data.items import Item, Piece, Tally, in_chunks
from minilm.data.packing import cut_rows, mark_starts, to_batch
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer

_ALL = 10**18
_Items = Callable[[], Iterator[Item]]


class ValidationSet:
    def __init__(
        self, sources: Sequence[Source], tokenizer: Tokenizer, max_tokens: int = 0, joined: bool = False
    ) -> None:
        """Each source has its weight's share of `max_tokens` (0 for all), and its files equal shares of that.

        In `parts` each is packed by itself, so its loss does not depend on the others. Release 1 had them `joined`.
        """
        taken: list[_Taken] = []
        for source in sources:
            room = max(1, round(max_tokens * source.weight)) if max_tokens else _ALL
            taken += _share_out(source.shares(), room, tokenizer)
        # An end-of-document token goes first, as it does before any document in training.
        first, named = np.array([tokenizer.eos_id], np.int32), list(zip(short_names(sources), taken, strict=True))

        def packed(wanted: Collection[str]) -> _Packed:
            return _Packed([first, *(array for name, each in named if name in wanted for array in each.packed)])

        names = list(dict.fromkeys(name for name, each in named if each.tokens))
        self.batches = packed(names).batches
        self.parts = {"": packed(names)} if joined and names else {name: packed([name]) for name in names}
        self.tokens = sum(each.tokens for each in taken)
        self.bytes, self.lost_bytes = sum(each.bytes for each in taken), sum(each.lost_bytes for each in taken)
        self.tally = sum((each.tally for each in taken), Tally())

    def bits_per_byte(self, total_loss: float) -> float:
        """The model is never asked for what the tokenizer loses, so those bytes cost all of their bits."""
        return (total_loss / math.log(2) + 8 * self.lost_bytes) / max(self.bytes, 1)


def short_names(sources: Sequence[Source]) -> list[str]:
    """For each file that has its own share, and each other source: the end of the path that the user gave for it."""
    paths = [each for source in sources for each in source.paths_by_file or [source.name]]
    parts = {
        path: Path(re.sub(r"(\.(jsonl?|txt|csv|tsv|parquet|arrow|bin|idx|gz|zst|xz|bz2))+$", "", path)).parts
        for path in paths
    }
    for depth in range(1, max(map(len, parts.values())) + 1):
        names = {path: re.sub(r"[^\w.-]+", "_", "_".join(each[-depth:])) for path, each in parts.items()}
        if len(set(names.values())) == len(names):
            return [names[path] for path in paths]
    return [f"source_{list(parts).index(path) + 1}" for path in paths]


class _Packed:
    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays, self.tokens = arrays, sum(map(len, arrays)) - 1

    def batches(
        self, seq_len: int, batch_size: int, document_mask: bool, rank: int = 0, world_size: int = 1
    ) -> Iterator[Batch]:
        """Equally many for every rank, as FSDP needs. The last are filled up with ignored targets."""
        batch_size = min(batch_size, math.ceil(self.tokens / (seq_len * world_size))) or 1
        size, whole = batch_size * seq_len, np.concatenate(self._arrays)
        for first in range(0, self.tokens, size * world_size):
            packed = whole[first + rank * size :][: size + 1]
            rows, _ = cut_rows(np.pad(packed, (0, size + 1 - len(packed))), seq_len)
            batch = to_batch(rows, document_mask)
            batch.targets[torch.arange(size).view(batch_size, seq_len) >= len(packed) - 1] = IGNORE
            yield batch


@dataclass
class _Taken:
    packed: list[np.ndarray] = field(default_factory=list)
    tokens: int = 0
    bytes: int = 0
    lost_bytes: int = 0
    tally: Tally = field(default_factory=Tally)


def _share_out(files: Sequence[_Items], room: int, tokenizer: Tokenizer) -> list[_Taken]:
    """What a short file leaves of its share goes to the others."""
    taken: dict[int, _Taken] = {}
    while len(taken) < len(files):
        waiting = [index for index in range(len(files)) if index not in taken]
        left = room - sum(each.tokens for each in taken.values())
        shares = {index: max(1, (left + place) // len(waiting)) for place, index in enumerate(waiting)}
        trials = {index: _take(files[index](), share, tokenizer) for index, share in shares.items()}
        taken |= {index: trial for index, trial in trials.items() if trial.tokens < shares[index]} or trials
    return [taken[index] for index in range(len(files))]


def _take(items: Iterable[Item], room: int, tokenizer: Tokenizer) -> _Taken:
    taken = _Taken()
    for chunk in in_chunks(items, min(order.WINDOW_BYTES, 4 * room)):
        taken.tally += Tally.of(chunk, taken.tally.examples_wanted)
        pieces = usable_pieces(chunk)
        ids, lengths = encode_pieces(pieces, tokenizer)
        wanted, start = min(room - taken.tokens, len(ids)), 0
        for piece, length in zip(pieces, lengths, strict=True):
            if start >= wanted:
                break
            text = piece.text if isinstance(piece, Piece) else None
            size, lost = _measure(text, ids[start : start + length].tolist(), wanted - start, tokenizer)
            taken.bytes, taken.lost_bytes, start = taken.bytes + size, taken.lost_bytes + lost, start + length
        taken.packed.append(mark_starts(ids, lengths)[:wanted])
        taken.tokens += wanted
        if taken.tokens == room:
            break
    return taken


def _measure(text: str | None, ids: list[int], wanted: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """The bytes that the first `wanted` of a piece's ids stand for, and how many of those are lost."""
    size, lost = (0, 0) if text is None else tokenizer.measure(text, ids)
    if lost:
        share = min(1, wanted / len(ids)) if ids else 1
        return round(size * share), round(lost * share)
    if text is None or wanted < len(ids):
        size = len(tokenizer.decode(ids[:wanted], skip_special_tokens=True).encode())
    return size, 0
