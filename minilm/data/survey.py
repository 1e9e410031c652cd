"""One pass over all the data, in file order: to count it, to print it, or to write it as token files."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from minilm.data import order
from minilm.data.encoding import encode_pieces, usable_pieces
from minilm.data.formats.megatron import TokenWriter
from minilm.data.items import Item, Piece, Tally, Tokens, in_chunks
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.files import staged

_SAMPLES, _SAMPLE_CHARACTERS = 3, 200


class Pass:
    """A pass over a source, which yields the usable pieces a few MiB at a time and counts the skipped records."""

    def __init__(self, source: Source, progress: bool | None = None) -> None:
        """Prepare the pass. If `progress` is None, a progress bar is shown on a terminal only."""
        self.source, self.tally, self._progress = source, Tally(), progress

    def __iter__(self) -> Iterator[list[Piece | Tokens]]:
        return (usable_pieces(self.source.split(items)) for items in self.chunks())

    def chunks(self, screen: Callable[[Sequence[Item]], Sequence[Item]] = list) -> Iterator[Sequence[Item]]:
        """Yield the items as `screen` leaves them, the skipped ones among them."""
        corpus = self.source.corpus
        with (
            self.source.watch.unchanged(),
            tqdm(
                disable=None if self._progress is None else not self._progress, unit="B", unit_scale=True, mininterval=1
            ) as bar,
        ):
            bar.total = None if bar.disable else corpus.size
            for items in map(screen, in_chunks(corpus.items(), order.WINDOW_BYTES)):
                self.tally += Tally.of(items, self.tally.examples_wanted, max_scan_bytes=math.inf)
                yield items
                bar.update(self.tally.size - bar.n)
            bar.total = self.tally.size

    def check(self, max_bad_records: float) -> None:
        self.tally.require_documents(f"--data_path {self.source.name}")
        self.tally.check(max_bad_records)


class Segment(NamedTuple):
    """A piece as text and as ids. Without a tokenizer, one of the two is None."""

    text: str | None
    ids: np.ndarray | None
    ends_document: bool


def segments(chunks: Pass, tokenizer: Tokenizer | None) -> Iterator[Segment]:
    held: list[int] = []  # the last ids of a piece, if they end within a character
    for pieces in chunks:
        ids, lengths = encode_pieces(pieces, tokenizer) if tokenizer else (None, [0] * len(pieces))
        for piece, end, length in zip(pieces, np.cumsum(lengths), lengths, strict=True):
            if isinstance(piece, Piece):
                yield Segment(piece.text, None if ids is None else ids[end - length : end], piece.ends_document)
            elif tokenizer is None:
                yield Segment(None, piece.ids, piece.ends_document)
            else:
                whole = held + piece.ids[piece.ids != tokenizer.eos_id].tolist()
                for cut in range(len(whole), max(len(whole) - 4, -1), -1):
                    text = tokenizer.decode(whole[:cut])
                    if not text.endswith("\ufffd") or piece.ends_document:
                        break
                held = whole[cut:]
                yield Segment(text, piece.ids, piece.ends_document)


@dataclass
class Survey:
    """Statistics of the data. Without a tokenizer, `bytes` is None for ids and `tokens` is None for text."""

    documents: int = 0
    bytes: int | None = 0
    tokens: int | None = 0
    tally: Tally = field(default_factory=Tally)
    lengths: Counter[int] = field(default_factory=Counter)  # of documents, in `unit`
    samples: list[str] = field(default_factory=list)
    unit: str = "tokens"

    @classmethod
    def of(cls, passes: Sequence[Pass], tokenizer: Tokenizer | None) -> "Survey":
        tokenised = [each.source.tokenised for each in passes]
        survey = cls(unit="tokens" if tokenizer or all(tokenised) else "bytes")
        for each in passes:
            survey._add(segments(each, tokenizer))
            survey.tally += each.tally
        return survey

    def _add(self, stream: Iterator[Segment]) -> None:
        length, samples = 0, 0
        for text, ids, ends_document in stream:
            size = len(text.encode()) if text is not None else 0
            self.bytes = None if text is None or self.bytes is None else self.bytes + size
            self.tokens = None if ids is None or self.tokens is None else self.tokens + len(ids)
            if not length and samples < _SAMPLES:
                samples += 1
                self.samples.append(text[:_SAMPLE_CHARACTERS] if text is not None else " ".join(map(str, ids[:30])))  # type: ignore[index]
            length += len(ids) if ids is not None and self.unit == "tokens" else size
            if ends_document:
                self.documents += 1
                self.lengths[length] += 1
                length = 0

    def quantiles(self) -> dict[str, int]:
        lengths = sorted(self.lengths)
        below = np.cumsum([self.lengths[length] for length in lengths])
        shares = {"min": 0, "10%": 0.1, "median": 0.5, "90%": 0.9, "99%": 0.99, "max": 1} if lengths else {}
        return {name: lengths[below.searchsorted(share * self.documents)] for name, share in shares.items()}

    def to_json(self) -> dict[str, Any]:
        return {
            "documents": self.documents,
            "bytes": self.bytes,
            "tokens": self.tokens,
            "skipped": self.tally.skipped,
            "skipped_examples": self.tally.examples,
            "lengths": {"unit": self.unit} | self.quantiles(),
            "samples": self.samples,
        }


def prepare(
    chunks: Pass, tokenizer: Tokenizer, ids_path: Path, index_path: Path, max_bad_records: float
) -> tuple[int, int]:
    """Write Megatron token files, and return the numbers of documents and tokens.

    The tokenizer uses all cores, while this thread reads and writes.
    """
    try:
        with staged(index_path) as stage, (stage / ids_path.name).open("wb") as file, ThreadPoolExecutor(2) as pool:
            writer = TokenWriter(file, tokenizer.vocab_size)
            jobs = ((pool.submit(encode_pieces, own, tokenizer), [p.ends_document for p in own]) for own in chunks)
            ahead = deque(islice(jobs, 2))
            while ahead:
                encoding, ends = ahead.popleft()
                ahead.extend(islice(jobs, 1))
                writer.add(*encoding.result(), ends)
            chunks.check(max_bad_records)
            with (stage / index_path.name).open("wb") as index_file:
                writer.write_index(index_file)
    except OSError as error:
        raise InputError(f"cannot write {ids_path}: {error.strerror}; make room, or change --out") from None
    return writer.documents, writer.tokens
