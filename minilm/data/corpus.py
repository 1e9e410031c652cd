"""Files laid end to end and cut into blocks of bytes, which can be shuffled knowing only the sizes."""

import copy
import hashlib
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from minilm.config import Config
from minilm.data.files import find_files, standard_library
from minilm.data.readers import Piece, Skipped, open_reader
from minilm.data.tally import Tally
from minilm.errors import InputError

# These numbers decide every batch. A stored run resumes exactly only as long as they stay.
_BLOCK_BYTES = 32 << 10
SAMPLE_BYTES = 1 << 20
_MAX_BLOCKS = 1 << 22
_WINDOW_BYTES = 4 << 20
_HELD_OUT_SHARE, _HELD_OUT_MAX_BYTES = 0.01, 2 << 20
_FINGERPRINT_SPANS, _FINGERPRINT_SPAN_BYTES = 128, 256 << 10


def permutation(count: int, *key: int) -> np.ndarray:
    # RandomState, because NumPy promises that its numbers never change; Generator's may.
    return np.random.RandomState(list(hashlib.sha256(repr(key).encode()).digest())).permutation(count)


class Corpus:
    def __init__(self, files: list[Path], text_field: str | None = None, seq_len: int = 0) -> None:
        self.files = files
        self.offsets = [0, *accumulate(file.stat().st_size for file in files)]
        size = self.offsets[-1]
        # A small corpus is cut finer, so that it still has parts to shuffle and to hold out.
        self.block_size = max(256, min(size // 1024, _BLOCK_BYTES), size // _MAX_BLOCKS)
        piece_size = max(256, min(size // 64, max(_BLOCK_BYTES, 16 * seq_len)))
        self.blocks = np.arange(-(-size // self.block_size))
        self._window_bytes = max(_WINDOW_BYTES, 64 * max(self.block_size, piece_size))
        self._reader = cache(partial(open_reader, text_field=text_field, piece_size=piece_size))

    @property
    def size(self) -> int:
        """Bytes in this corpus's blocks."""
        return min(len(self.blocks) * self.block_size, self.offsets[-1])

    @property
    def windows_per_epoch(self) -> int:
        return max(1, round(self.size / self._window_bytes))

    def read(self, blocks: Iterable[int]) -> Iterator[Piece | Skipped]:
        for block in blocks:
            for path, start, stop in self._ranges(int(block) * self.block_size, self.block_size):
                with _reading(path):
                    yield from self._reader(path).read(start, stop)

    def window(self, number: int, seed: int) -> list[Piece | Skipped]:
        """Blocks from all over the corpus, their documents shuffled. `number` runs on through the epochs."""
        epoch, index = divmod(number, self.windows_per_epoch)
        order = _epoch_order(len(self.blocks), seed, epoch)
        items = list(self.read(np.sort(self.blocks[order[index :: self.windows_per_epoch]])))
        return [items[place] for place in permutation(len(items), seed, epoch, index)]

    def sample(self, size: int) -> Iterator[Piece | Skipped]:
        """About `size` bytes from all over the corpus, the same whatever the run's seed."""
        for item in self.read(self.blocks[permutation(len(self.blocks))]):
            yield item
            if (size := size - item.size) <= 0:
                return

    def texts(self, size: int) -> Iterator[str]:
        return (item.text for item in self.sample(size) if isinstance(item, Piece))

    def check(self, flag: str, max_bad_records: float) -> None:
        """Refuse a file in the wrong format now, not when training gets to it; and data whose sample is bad."""
        for path in self.files:
            with _reading(path):
                self._reader(path)
        tally = Tally.of(list(self.sample(SAMPLE_BYTES)), examples=1)
        tally.require_documents(flag)
        tally.check(max_bad_records, share_read=min(1, SAMPLE_BYTES / max(self.size, 1)))

    def hold_out(self) -> tuple["Corpus", "Corpus"]:
        """Training and validation parts. The latter has at least one document, whatever the run's seed."""
        wanted = min(self.size * _HELD_OUT_SHARE, _HELD_OUT_MAX_BYTES)
        taken, too_large, found = [], [], 0
        for block in self.blocks[permutation(len(self.blocks))]:
            size = sum(item.size for item in self.read([block]) if isinstance(item, Piece))
            if size > self.size / 10:
                too_large.append((size, block))
            elif size:
                taken.append(block)
                if (found := found + size) >= wanted:
                    break
        training, validation = copy.copy(self), copy.copy(self)
        validation.blocks = np.sort(taken or [min(too_large)[1]])
        training.blocks = np.setdiff1d(self.blocks, validation.blocks, assume_unique=True)
        return training, validation

    def fingerprint(self) -> str:
        """Tells corpora apart wherever they lie: by sizes, and by up to 32 MiB spread over the content."""
        digest = hashlib.sha256(repr(self.offsets).encode())
        stride = max(_FINGERPRINT_SPAN_BYTES, self.offsets[-1] // _FINGERPRINT_SPANS)
        for span in range(0, self.offsets[-1], stride):
            for path, start, stop in self._ranges(span, _FINGERPRINT_SPAN_BYTES):
                with _reading(path), path.open("rb") as file:
                    file.seek(start)
                    digest.update(file.read(stop - start))
        return f"{len(self.files)} file(s) of {self.offsets[-1]:,} bytes, content {digest.hexdigest()[:16]}"

    def _ranges(self, start: int, size: int) -> Iterator[tuple[Path, int, int]]:
        """A span of the whole, as a range within each file that it touches."""
        for index in range(bisect_right(self.offsets, start) - 1, len(self.files)):
            begin, end = self.offsets[index : index + 2]
            if begin >= start + size:
                return
            if end > begin:
                yield self.files[index], max(start - begin, 0), min(start + size, end) - begin


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(count, seed, epoch)


def open_corpus(config: Config, flag: str, without: Collection[Path] = ()) -> Corpus:
    """The files of `data_path` or `val_path`."""
    paths = getattr(config, flag)
    files = find_files(paths, flag) if paths else standard_library()
    if not (files := [file for file in files if file.resolve() not in without]):
        raise InputError("--val_path covers all of --data_path; leave it out to have a part held out instead")
    corpus = Corpus(files, config.text_field, config.max_seq_len)
    corpus.check(flag, config.max_bad_records)
    return corpus


def open_corpora(config: Config) -> tuple[Corpus, Corpus]:
    """The training and the validation data, which share no byte."""
    if config.val_path:
        validation = open_corpus(config, "val_path")
        return open_corpus(config, "data_path", without={file.resolve() for file in validation.files}), validation
    training, validation = open_corpus(config, "data_path").hold_out()
    if next(training.texts(training.size), None) is None:
        raise InputError("--data_path is too small to hold a document out for validation; add data or --val_path")
    return training, validation
