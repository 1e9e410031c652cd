"""The training batches.

There is one stream of rows, whatever the number of processes. It is made a window at a time: a window's
documents are tokenised, packed behind what the window before left over, cut into rows, and the rows are
shuffled. A global batch is the next so many rows, and a rank keeps its slice of them.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from minilm.batch import Batch
from minilm.data.corpus import SAMPLE_BYTES, Corpus, permutation
from minilm.data.packing import cut_rows, pack, to_batch
from minilm.data.tally import Tally
from minilm.tokenizer import Tokenizer

Window = tuple[np.ndarray, Tally]


@dataclass(frozen=True)
class Position:
    """A place in the stream. Returning to it costs one window, however late it is."""

    window: int = 0
    row: int = 0  # rows of that window already used
    carry: list[int] = field(default_factory=list)  # packed tokens that the windows before it left over
    tally: Tally = field(default_factory=Tally)  # of the windows before it

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"tally": asdict(self.tally)}

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> "Position":
        return cls(state["window"], state["row"], state["carry"], Tally(**state["tally"]))


@dataclass(kw_only=True)
class BatchStream:
    corpus: Corpus
    tokenizer: Tokenizer
    seq_len: int
    global_batch_size: int
    seed: int = 0
    epochs: int | None = None  # None repeats for ever
    document_mask: bool = False
    max_bad_records: float = 0.01
    num_workers: int = 1
    rank: int = 0
    world_size: int = 1
    # Runs a function on one rank and hands its result to all. With it the ranks take turns to tokenise;
    # without it each does all the work.
    on_rank: Callable[[int, Callable[[], Window]], Window] | None = None

    tally: Tally = field(init=False, default_factory=Tally)
    unread_tokens: int | None = field(init=False, default=None)  # set at the end; less than a global batch

    def batches(self, start: Position) -> Generator[tuple[Batch, Position], None, None]:
        """This rank's part of each global batch, with the position just after it."""
        share = self.global_batch_size // self.world_size
        carry = np.array(start.carry or [self.tokenizer.eos_id], dtype=np.int32)
        used, self.tally = start.row, start.tally
        waiting = np.empty((0, self.seq_len + 1), dtype=np.int32)
        for number, (packed, tally) in enumerate(self._windows(start.window), start.window):
            position = partial(Position, number, carry=carry.tolist(), tally=self.tally)
            self._count(number, tally)
            rows, carry = cut_rows(np.concatenate([carry, packed]), self.seq_len)
            rows = rows[permutation(len(rows), self.seed, number, -1)]
            while used < len(rows):
                taken = rows[used : used + self.global_batch_size - len(waiting)]
                waiting, used = np.concatenate([waiting, taken]), used + len(taken)
                if len(waiting) == self.global_batch_size:
                    mine, waiting = waiting[self.rank * share :][:share], waiting[:0]
                    yield to_batch(mine, self.document_mask), position(used)
            used = 0
        self.unread_tokens = len(waiting) * self.seq_len + len(carry) - 1

    def _windows(self, first: int) -> Iterator[Window]:
        last = self.epochs * self.corpus.windows_per_epoch if self.epochs else None
        turns, my_turn = (self.world_size, self.rank) if self.on_rank else (1, 0)
        mine = (number for number in count(first) if number % turns == my_turn)
        ahead: deque[Callable[[], Window]] = deque()
        pool = ThreadPoolExecutor(self.num_workers or 1, thread_name_prefix="minilm-data")
        try:
            for number in count(first) if last is None else range(first, last):
                while len(ahead) <= self.num_workers:
                    work = partial(self._prepare, next(mine))
                    wanted = self.num_workers and (last is None or work.args[0] < last)
                    ahead.append(pool.submit(work).result if wanted else work)
                # Only this thread communicates, so all ranks meet every window, and the end, together.
                yield (self.on_rank(number % turns, lambda: ahead.popleft()()) if self.on_rank else ahead.popleft()())
        finally:
            pool.shutdown(cancel_futures=True)

    def _prepare(self, number: int) -> Window:
        items = self.corpus.window(number, self.seed)
        # Finding a line's number reads the file up to it, so stop once there are examples enough.
        return pack(items, self.tokenizer), Tally.of(items, examples=self.tally.examples_wanted)

    def _count(self, number: int, tally: Tally) -> None:
        if number < self.corpus.windows_per_epoch:  # later epochs meet the same records again
            known, self.tally = len(self.tally.examples), self.tally + tally
            self.tally.check(self.max_bad_records, share_read=(number + 1) / self.corpus.windows_per_epoch)
            if self.rank == 0:
                self.tally.warn(already=known)


def estimate_tokens(corpus: Corpus, tokenizer: Tokenizer) -> int:
    """Tokens in an epoch, from a fixed sample. For a corpus no larger than the sample it is exact."""
    items = list(corpus.sample(SAMPLE_BYTES))
    tokens, size = len(pack(items, tokenizer)), sum(item.size for item in items)
    return tokens if size < SAMPLE_BYTES else round(tokens * corpus.size / size)
