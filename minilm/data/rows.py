"""One source's rows.

They are made a window at a time: a window's documents are tokenised, packed behind what the window before
left over, and cut into rows, and the rows are shuffled.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from minilm.data.blocks import BlockCorpus
from minilm.data.items import Window
from minilm.data.order import permutation
from minilm.data.packing import cut_rows, pack
from minilm.data.sources import Source
from minilm.data.tally import Tally
from minilm.data.threads import Threads
from minilm.tokenizer import Tokenizer


@dataclass(frozen=True)
class Place:
    """A place in a source. Returning to it tokenises one window, however late it is."""

    window: int = 0
    row: int = 0  # rows of that window already used
    carry: list[int] = field(default_factory=list)  # packed tokens that the windows before it left over
    tally: Tally = field(default_factory=Tally)  # of the windows before it
    cursor: Any = None  # the window's own, in data that is read forward
    taken: int = 0  # rows used in all


class _Packed(NamedTuple):
    tokens: np.ndarray
    tally: Tally
    share: float | None
    cursor: Any


@dataclass(kw_only=True)
class Packer:
    """What the sources of a stream have in common."""

    tokenizer: Tokenizer
    seq_len: int
    seed: int = 0
    epochs: int | None = None  # None repeats for ever
    max_bad_records: float = 0.01
    num_workers: int = 1
    rank: int = 0
    world_size: int = 1
    # Runs a function on one rank and hands its result to all. With it the ranks share the work;
    # without it each does it all.
    on_rank: Callable[[int, Callable[[], Any]], Any] | None = None


class Rows:
    def __init__(self, source: Source, start: Place, packer: Packer, threads: Threads) -> None:
        self.source, self.taken, self.tally, self._packer = source, start.taken, start.tally, packer
        self._carry = np.array(start.carry or [packer.tokenizer.eos_id], dtype=np.int32)
        self._place, self._used = start, start.row
        self._rows: np.ndarray | None = None
        self._windows = enumerate(self._packed_windows(start, threads), start.window)

    @property
    def place(self) -> Place:
        return replace(self._place, row=self._used, taken=self.taken)

    @property
    def left_over(self) -> int:
        """Tokens that fill no row."""
        return len(self._carry) - 1

    def take(self, wanted: int) -> np.ndarray:
        """Fewer than `wanted` only at the end."""
        parts = [np.empty((0, self._packer.seq_len + 1), dtype=np.int32)]
        while wanted:
            if self._rows is not None and self._used < len(self._rows):
                parts.append(self._rows[self._used : self._used + wanted])
                self._used, self.taken = self._used + len(parts[-1]), self.taken + len(parts[-1])
                wanted -= len(parts[-1])
            elif not self._next_window():
                break
        return np.concatenate(parts)

    def _next_window(self) -> bool:
        number, window = next(self._windows, (0, None))
        if window is None:
            return False
        self._place = Place(number, carry=self._carry.tolist(), tally=self.tally, cursor=window.cursor)
        if window.share is not None:  # later epochs meet the same records again
            known, self.tally = len(self.tally.examples), self.tally + window.tally
            self.tally.check(self._packer.max_bad_records, window.share)
            if self._packer.rank == 0:
                self.tally.warn(already=known)
        rows, self._carry = cut_rows(np.concatenate([self._carry, window.tokens]), self._packer.seq_len)
        self._used = self._used if self._rows is None else 0
        self._rows = rows[permutation(len(rows), self._packer.seed, number, -1)]
        return True

    def _packed_windows(self, start: Place, threads: Threads) -> Iterator[_Packed]:
        """The ranks take turns; but what is read forward is read, or downloaded, by the first alone."""
        packer, corpus = self._packer, self.source.corpus
        if isinstance(corpus, BlockCorpus):
            turns = packer.world_size if packer.on_rank else 1
            mine = corpus.windows(
                start.window + (packer.rank - start.window) % turns, turns, packer.seed, packer.epochs
            )
        else:
            turns, mine = 1, corpus.windows(start.cursor, packer.seed, packer.epochs, threads.stop)
        ahead: deque[Callable[[], _Packed | None]] = deque()
        for number in count(start.window):
            while len(ahead) <= packer.num_workers and (packer.rank < turns or not packer.on_rank):
                ahead.append(threads.start(partial(self._read, mine), self._pack))
            # Only this thread communicates, so all ranks meet every window, and the end, together.
            window = packer.on_rank(number % turns, lambda: ahead.popleft()()) if packer.on_rank else ahead.popleft()()
            if window is None:
                return
            yield window

    def _read(self, windows: Iterator[Window]) -> Window | None:
        with self.source.watch.unchanged():
            return next(windows, None)

    def _pack(self, window: Window | None) -> _Packed | None:
        if window is None:
            return None
        # Finding a line's number reads the file up to it, so stop once there are examples enough.
        tally = Tally.of(window.items, examples=self.tally.examples_wanted)
        return _Packed(pack(window.items, self._packer.tokenizer), tally, window.share, window.cursor)
