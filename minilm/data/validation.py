"""The validation data: packed in file order, with every token a target once."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from minilm.batch import IGNORE, Batch
from minilm.data import order
from minilm.data.encoding import encode_pieces, usable_pieces
from minilm.data.items import Item, Piece, Tally, in_chunks
from minilm.data.packing import Packer, cut_rows, mark_starts, to_batch
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer

_ALL = 10**18
_Items = Callable[[], Iterator[Item]]


class AnyValidationSet(Protocol):
    """The interface that an evaluation needs of the validation data."""

    tokens: int  # the number of targets; 0 if there is no validation data
    tally: Tally

    @property
    def parts(self) -> Mapping[str, Any]:
        """The part of each source, by name. Each has `tokens` and `batches` too."""

    def batches(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        """Yield this rank's batches. Every rank gets equally many, as FSDP needs."""

    def bits_per_byte(self, total_loss: float) -> float: ...


class _Packed:
    """Tokens in file order, which are cut into batches when they are needed."""

    def __init__(self, taken: Iterable["_Taken"], packer: Packer) -> None:
        # An end-of-document token goes first, as it does before any document in training.
        self._arrays = [np.array([packer.tokenizer.eos_id], np.int32), *(ids for each in taken for ids in each.packed)]
        self._packer, self.tokens = packer, sum(map(len, self._arrays)) - 1

    def batches(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        """Yield this rank's batches, equally many on every rank. The last are padded with ignored targets."""
        seq_len, document_mask = self._packer.seq_len, self._packer.document_mask
        batch_size = min(batch_size, math.ceil(self.tokens / (seq_len * world_size))) or 1
        size, whole = batch_size * seq_len, np.concatenate(self._arrays)
        for first in range(0, self.tokens, size * world_size):
            packed = whole[first + rank * size :][: size + 1]
            rows, _ = cut_rows(np.pad(packed, (0, size + 1 - len(packed))), seq_len)
            batch = to_batch(rows, document_mask)
            batch.targets[torch.arange(size).view(batch_size, seq_len) >= len(packed) - 1] = IGNORE
            yield batch


class ValidationSet(_Packed):
    """Packed validation text. Sources share `max_tokens` (0 for all) by weight, and a source's files equally."""

    def __init__(self, sources: Sequence[Source], packer: Packer, max_tokens: int = 0) -> None:
        taken: list[_Taken] = []
        for source in sources:
            room = max(1, round(max_tokens * source.weight)) if max_tokens else _ALL
            taken += _share_out(source.shares(), room, packer.tokenizer)
        super().__init__(taken, packer)
        self.bytes, self.lost_bytes = sum(each.bytes for each in taken), sum(each.lost_bytes for each in taken)
        self.tally = sum((each.tally for each in taken), Tally())

        # Each part is packed by itself, so that its loss does not depend on the others.
        by_name, joined = defaultdict(list), any(source.choices.as_release_1 for source in sources)
        for name, each in zip(share_names(sources), taken, strict=True):
            if each.tokens:
                by_name["" if joined else name].append(each)
        self.parts = {name: _Packed(own, packer) for name, own in by_name.items()}

    def bits_per_byte(self, total_loss: float) -> float:
        return bits_per_byte(total_loss, self.bytes, self.lost_bytes)


def bits_per_byte(total_loss: float, size: int, lost: int) -> float:
    """Convert a summed loss to bits per byte. A byte that the tokenizer loses is never predicted, so costs 8."""
    return (total_loss / math.log(2) + 8 * lost) / max(size, 1)


def share_names(sources: Sequence[Source]) -> list[str]:
    """Name each source, or each file that has its own share, by the path that the user gave for it."""
    return short_names([each for source in sources for each in source.paths_by_file or [source.name]])


def short_names(paths: Sequence[str]) -> list[str]:
    """Shorten the paths to as many of their last parts as tell them apart."""
    parts = {
        path: Path(re.sub(r"(\.(jsonl?|txt|csv|tsv|parquet|arrow|bin|idx|gz|zst|xz|bz2))+$", "", path)).parts
        for path in paths
    }
    for depth in range(1, max(map(len, parts.values())) + 1):
        names = {path: re.sub(r"[^\w.-]+", "_", "_".join(each[-depth:])) for path, each in parts.items()}
        if len(set(names.values())) == len(names):
            return [names[path] for path in paths]
    return [f"source_{list(parts).index(path) + 1}" for path in paths]


@dataclass
class _Taken:
    packed: list[np.ndarray] = field(default_factory=list)
    tokens: int = 0
    bytes: int = 0
    lost_bytes: int = 0
    tally: Tally = field(default_factory=Tally)


def _share_out(files: Sequence[_Items], room: int, tokenizer: Tokenizer) -> list[_Taken]:
    """Take `room` tokens from the files in equal shares. What a short file leaves of its share goes to the others."""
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
    """Count the bytes that the first `wanted` of a piece's ids stand for, and how many of those are lost."""
    size, lost = (0, 0) if text is None else tokenizer.measure(text, ids)
    if lost:
        share = min(1, wanted / len(ids)) if ids else 1
        return round(size * share), round(lost * share)
    if text is None or wanted < len(ids):
        size = len(tokenizer.decode(ids[:wanted], skip_special_tokens=True).encode())
    return size, 0
