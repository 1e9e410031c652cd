"""Rows of whole examples as batches, for training and for validation."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, ClassVar

import numpy as np
import torch

from minilm.batch import IGNORE, Batch, CountedBatch, Counts
from minilm.data import order
from minilm.data.items import Item, Tally, in_chunks
from minilm.data.source import Source
from minilm.data.validation import share_names
from minilm.finetune.chat.examples import Encoder, Example, Row, count_targets, length, pack, usable
from minilm.finetune.chat.sample import Sample

_NARROWEST = 64  # the width of a narrowed batch is a multiple of this


@dataclass(frozen=True)
class ExamplePacker:
    """Fine-tuning's counterpart of `Packer`. Each window is packed by itself, so nothing is carried over."""

    encoder: Encoder
    seq_len: int
    has_pairs: bool
    packing: bool = True
    reference: dict[int, float] = field(default_factory=dict)  # DPO fills in its scores, by `pair_keys`
    keeps_last_rows: ClassVar[bool] = True

    @property
    def reads_files(self) -> bool:
        return bool(self.encoder.placeholders)

    def epoch_tokens(self, source: Source) -> int | None:
        return Sample(source, self.encoder, self.seq_len).epoch_tokens(self.seq_len, self.packing)

    def screen(self, items: Sequence[Item]) -> Sequence[Item]:
        return self.encoder.examples(items, self.seq_len)

    def encode(self, items: Sequence[Item]) -> list[Row]:
        return pack(usable(items), self.seq_len) if self.packing else [[example] for example in usable(items)]

    def first_carry(self) -> list[int]:
        return []

    def cut(self, carry: list[int], encoded: list[Row]) -> tuple[list[Row], list[int]]:
        return encoded, []

    def batch(self, rows: Sequence[Row], own: slice, may_narrow: bool = False) -> CountedBatch:
        """Return this rank's slice `own` of a global batch. Past the end, the first rows repeat without targets."""
        taken = list(islice(cycle(rows), own.start, own.stop))
        width = self.seq_len
        if may_narrow and not self.packing:
            width = min(width, _NARROWEST * math.ceil(max(length(example) for (example,) in rows) / _NARROWEST))
        tokens, targets, positions, pairs = np.stack([_lay_out(row, width) for row in taken], axis=1)
        real = max(0, len(rows) - own.start)
        targets[real:], pairs[real:] = IGNORE, 0
        count = sum(map(len, rows)) if self.has_pairs else sum(count_targets(each) for row in rows for each in row)
        extra: dict[str, Any] = {}
        if self.encoder.placeholders:
            pictures = [[each for example in row for text in example for each in text.pictures] for row in taken]
            extra["pictures"] = tuple(map(self.encoder.placeholders.shown, tokens, pictures))
        if self.has_pairs:
            reference = np.zeros(pairs.shape, np.float32)
            for place, key in pair_keys(tokens, targets, pairs).items():
                reference[place] = self.reference.get(key, math.nan)
            extra |= {"pairs": torch.from_numpy(pairs), "reference": torch.from_numpy(reference)}
        plain = Batch(*map(torch.from_numpy, (tokens, targets, positions)))
        return CountedBatch(
            *plain.tensors().values(),
            counts=Counts(targets=count, sequences=len(rows)),
            documents=plain.document_lengths(),
            answers=tuple((targets != IGNORE).sum(axis=1).tolist()),
            **extra,
        )


def _lay_out(row: Row, width: int) -> np.ndarray:
    """Return a row's tokens, targets, positions and pair numbers.

    Positions go back to 0 at each text, and at the padding, so that none attends to another.
    """
    tokens, targets, positions, pairs = fields = np.zeros((4, width), np.int64)
    end = 0
    for number, example in enumerate(row, 1):
        for ids, is_target, side, *_ in example:
            start, end = end, end + len(ids) - 1
            tokens[start:end], targets[start:end] = ids[:-1], np.where(is_target, ids, IGNORE)[1:]
            positions[start:end], pairs[start:end] = np.arange(end - start), -number if side else number
    targets[end:], positions[end:] = IGNORE, np.arange(width - end)
    return fields


def pair_keys(tokens: np.ndarray, targets: np.ndarray, pairs: np.ndarray) -> dict[tuple[int, int], int]:
    """Return a hash of each pair, by its row and its index there. The hash is the same wherever the pair is packed."""
    keys = {}
    for row, numbers in enumerate(abs(pairs)):
        for number in range(1, numbers.max() + 1):
            within = numbers == number
            content = np.stack([tokens[row, within], targets[row, within], pairs[row, within] > 0])
            keys[row, number - 1] = int.from_bytes(hashlib.sha256(content.astype("<i4").tobytes()).digest()[:7])
    return keys


def validation_rows(
    sources: Sequence[Source], packer: ExamplePacker, max_tokens: int
) -> tuple[dict[str, list[Row]], Tally]:
    """Pack the validation rows. Sources share `max_tokens` (0 for all) by weight, and a source's files equally."""
    named: dict[str, list[Example]] = {}
    names, tally = iter(share_names(sources)), Tally()
    for source in sources:
        shares = source.shares()
        for share in shares:
            examples = named.setdefault(next(names), [])
            room = max_tokens * source.weight / len(shares) or math.inf
            for chunk in in_chunks(share(), int(min(order.WINDOW_BYTES, 4 * room))):
                screened = packer.screen(chunk)
                tally += Tally.of(screened, tally.examples_wanted)
                for example in usable(screened):
                    if room > 0:
                        examples.append(example)
                        room -= length(example)
                if room <= 0:
                    break
    return {name: pack(examples, packer.seq_len) for name, examples in named.items() if examples}, tally


class ExampleSet:
    """Fine-tuning's counterpart of `ValidationSet`. Its `tokens` and `bytes` count only the targets."""

    def __init__(self, packer: ExamplePacker, by_name: dict[str, list[Row]], tally: Tally) -> None:
        rows = [row for each in by_name.values() for row in each]
        self.parts = {
            name: ExampleSet(packer, {name: own}, tally) if len(by_name) > 1 else self for name, own in by_name.items()
        }
        self._packer, self.rows, self.tally = packer, rows, tally
        texts = [text for row in rows for example in row for text in example]
        self.examples, self.tokens = sum(map(len, rows)), count_targets(texts)
        decode = packer.encoder.template.tokenizer.decode
        self.bytes = sum(len(decode(text.ids[text.is_target].tolist(), True).encode()) for text in texts)

    def bits_per_byte(self, total_loss: float) -> float:
        return total_loss / math.log(2) / max(self.bytes, 1)

    def batches(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        size = min(batch_size, math.ceil(len(self.rows) / world_size)) or 1
        for first in range(0, len(self.rows), size * world_size):
            rows = self.rows[first : first + size * world_size]
            yield self._packer.batch(rows, slice(rank * size, (rank + 1) * size))
