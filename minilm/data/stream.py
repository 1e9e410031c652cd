"""The training batches. There is one stream of rows, whatever the number of processes, and a rank keeps its slice.

A source's rows are made a window at a time: its documents are encoded, packed behind what the window before left over,
and cut into rows, and the rows are shuffled.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from minilm.batch import Batch
from minilm.data.items import Tally
from minilm.data.order import BlockCorpus, Window, permutation
from minilm.data.packing import AnyPacker, cut_rows
from minilm.data.source import Source


@dataclass(frozen=True)
class SourcePosition:
    """A source's place in the stream. Checkpoints store it, and a resume tokenises only this window again."""

    window: int = 0
    row: int = 0  # rows of that window already used
    carry: list[int] = field(default_factory=list)  # packed tokens that the windows before it left over
    tally: Tally = field(default_factory=Tally)  # of the windows before it
    cursor: Any = None  # the window's cursor, if the data cannot seek
    taken: int = 0  # rows used in all
    # Where a branch has changed the context within this window: each earlier length, and the rows used at it.
    earlier_cuts: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class Position:
    sources: tuple[SourcePosition, ...] = ()  # none at the start

    def to_json(self) -> Any:
        entries = [vars(each) | {"tally": asdict(each.tally)} for each in self.sources]
        for entry in entries:
            if not entry["earlier_cuts"]:
                del entry["earlier_cuts"]
            if not entry["tally"]["kept_out"]:
                del entry["tally"]["kept_out"]
        return entries[0] if len(entries) == 1 else entries

    @classmethod
    def from_json(cls, stored: Any) -> "Position":
        entries = stored if isinstance(stored, list) else [stored]
        return cls(tuple(SourcePosition(**each | {"tally": Tally(**each["tally"])}) for each in entries))


def _alone(_rank: int, work: Callable[[], Any]) -> Any:
    return work()


@dataclass(kw_only=True)
class BatchStream:
    sources: Sequence[Source]
    packer: AnyPacker
    global_batch_size: int
    seed: int = 0
    epochs: int | None = None  # None repeats for ever
    max_bad_records: float = 0.01
    num_workers: int = 1
    warns: bool = True  # whether to warn of the records that are skipped
    may_narrow: bool = False  # whether batches may differ in width

    dp_rank: int = 0  # which of the `dp` slices of each batch this process keeps
    dp: int = 1
    padding: int = 0  # rows that count for nothing, and make the batch divide among the ranks
    # With `on_rank`, which runs a function on one rank and hands its result to all, the ranks take turns to encode.
    rank: int = 0
    world_size: int = 1
    on_rank: Callable[[int, Callable[[], Any]], Any] = _alone
    # This runs a function on every rank, and hands a failure to all.
    on_all: Callable[[Callable[[], None]], Any] = lambda work: work()

    ended_by: Source | None = field(init=False, default=None)  # the source that ran out
    _readers: list["_RowReader"] = field(init=False, default_factory=list)

    @property
    def tally(self) -> Tally:
        return sum((reader.tally for reader in self._readers), Tally())

    def batches(self, start: Position) -> Generator[tuple[Batch, Position], None, None]:
        """Yield this rank's part of each global batch, with the position just after it."""
        size = (self.global_batch_size + self.padding) // self.dp
        own = slice(self.dp_rank * size, (self.dp_rank + 1) * size)
        starts = start.sources or [SourcePosition()] * len(self.sources)
        with closing(_Threads(self.num_workers)) as threads:
            self._readers = [_RowReader(self, *each, threads) for each in zip(self.sources, starts, strict=True)]
            for rows in iter(self._next_rows, None):
                position = Position(tuple(reader.position for reader in self._readers))
                yield self._batch(rows, own), position

    def _batch(self, rows: list[Any], own: slice) -> Batch:
        if not self.packer.reads_files:
            return self.packer.batch(rows, own, self.may_narrow)
        made: list[Batch] = []  # a result of `on_all` would be sent to every rank
        self.on_all(lambda: made.append(self.packer.batch(rows, own, self.may_narrow)))
        return made.pop()

    def _next_rows(self) -> list[Any] | None:
        # Interleave the sources by weight, so that 2:1 gives A B A. Row n of a source is due at the time n / weight,
        # and the batch takes the rows that are due first.
        size = self.global_batch_size
        due = np.concatenate(
            [(reader.taken + 0.5 + np.arange(size)) / reader.source.weight for reader in self._readers]
        )
        source_of_row = (due.argsort(kind="stable")[:size] // size).tolist()
        taken = []
        for index, reader in enumerate(self._readers):
            rows = reader.take(source_of_row.count(index))
            if len(rows) < source_of_row.count(index) and not (rows and self.packer.keeps_last_rows):
                self.ended_by = reader.source
                return None
            taken.append(iter(rows))
        return [row for index in source_of_row for row in islice(taken[index], 1)]


class _EncodedWindow(NamedTuple):
    encoded: Any
    tally: Tally
    progress: float | None
    cursor: Any


class _RowReader:
    """A reader of one source's rows, which keeps track of its position."""

    def __init__(self, stream: BatchStream, source: Source, start: SourcePosition, threads: "_Threads") -> None:
        self.source, self.taken, self.tally = source, start.taken, start.tally
        self.carry = start.carry or stream.packer.first_carry()
        self._stream, self._window_start, self._used = stream, start, start.row
        self._rows: list[Any] | None = None  # of the present window
        self._windows = self._encoded_windows(start, threads)

    @property
    def position(self) -> SourcePosition:
        return replace(self._window_start, row=self._used, taken=self.taken)

    def take(self, wanted: int) -> list[Any]:
        """Return the next `wanted` rows, or fewer at the end of the data."""
        rows: list[Any] = []
        while len(rows) < wanted:
            more = (self._rows or [])[self._used : self._used + wanted - len(rows)]
            if not more and not self._next_window():
                break
            rows += more
            self._used += len(more)
            self.taken += len(more)
        return rows

    def _next_window(self) -> bool:
        stream = self._stream
        number, window = next(self._windows, (0, None))
        if window is None:
            return False
        cuts = self._window_start.earlier_cuts if self._rows is None else []
        self._window_start = SourcePosition(number, 0, self.carry, self.tally, window.cursor, earlier_cuts=cuts)
        if window.progress is not None:  # later epochs meet the same records again
            reported = len(self.tally.examples)
            self.tally += window.tally
            self.tally.check(stream.max_bad_records, window.progress)
            if stream.rank == 0 and stream.warns:
                self.tally.warn(already=reported)
        if self._rows is not None:  # a resume goes on from the middle of its first window
            self._used = 0
        encoded = window.encoded
        key = stream.seed, number, -1  # -1 tells this key from those that shuffle documents
        for seq_len, used in cuts:  # the rows that were not used are joined again, to be cut anew
            old, rest = cut_rows(np.concatenate([np.array(self.carry, np.int32), encoded]), seq_len)
            unused = old[np.sort(permutation(len(old), *key)[used:])]
            self.carry = [int(unused[0, 0] if len(unused) else rest[0])]
            encoded = np.concatenate([unused[:, 1:].ravel(), rest[1:]])
        rows, self.carry = stream.packer.cut(self.carry, encoded)
        self._rows = [rows[index] for index in permutation(len(rows), *key).tolist()]
        return True

    def _encoded_windows(self, start: SourcePosition, threads: "_Threads") -> Iterator[tuple[int, _EncodedWindow]]:
        """Yield the encoded windows by number. Ranks take turns, but the first alone reads data that cannot seek."""
        stream, corpus = self._stream, self.source.corpus
        if isinstance(corpus, BlockCorpus):
            readers = stream.world_size
            first_own = start.window + (stream.rank - start.window) % readers
            own_windows = corpus.windows(first_own, readers, stream.seed, stream.epochs)
        else:
            readers = 1
            own_windows = corpus.windows(start.cursor, stream.seed, stream.epochs, threads.stop)
        ahead: deque[Callable[[], _EncodedWindow | None]] = deque()  # each waits for a window that is being encoded

        def wait_for_next() -> _EncodedWindow | None:
            wait = ahead.popleft()
            return wait()

        for number in count(start.window):
            while stream.rank < readers and len(ahead) <= stream.num_workers:
                ahead.append(threads.start(partial(self._read, own_windows), self._encode))
            # Only this thread communicates, so all ranks meet every window, and the end, together.
            window = stream.on_rank(number % readers, wait_for_next)
            if window is None:
                return
            yield number, window

    def _read(self, windows: Iterator[Window]) -> Window | None:
        with self.source.watch.unchanged():
            return next(windows, None)

    def _encode(self, window: Window | None) -> _EncodedWindow | None:
        if window is None:
            return None
        items, kept_out = self.source.without.remove_from(self.source.split(window.items))
        with self.source.pictures.unchanged():
            screened = self._stream.packer.screen(items)
        # Finding a line's number reads the file up to it, so stop once there are examples enough.
        tally = replace(Tally.of(screened, examples=self.tally.examples_wanted), kept_out=kept_out)
        return _EncodedWindow(self._stream.packer.encode(screened), tally, window.progress, window.cursor)


class _Threads:
    """A thread that reads in order, and `workers` others that run the tokenizer, which needs no GIL."""

    def __init__(self, workers: int) -> None:
        self.stop = threading.Event()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._pool = ThreadPoolExecutor(workers, "minilm-tokenise") if workers else None
        # A daemon, since a stalled download must not keep the process from ending.
        self._reader = threading.Thread(target=self._read, name="minilm-read", daemon=True)
        self._reader.start()

    def start(self, read: Callable[[], Any], then: Callable[[Any], Any]) -> Callable[[], Any]:
        """Start `then(read())`, and return a function that waits for the result. Without workers, that runs it."""
        pool = self._pool
        if pool is None:
            return lambda: then(read())
        handed_on: Future[Future[Any]] = Future()

        def job() -> None:
            try:
                handed_on.set_result(pool.submit(then, read()))
            except BaseException as error:
                handed_on.set_exception(error)

        self._jobs.put(job)
        return lambda: handed_on.result().result()

    def _read(self) -> None:
        for job in iter(self._jobs.get, None):
            if self.stop.is_set():
                return
            job()

    def close(self) -> None:
        self.stop.set()
        self._jobs.put(None)
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._reader.join(timeout=2)
