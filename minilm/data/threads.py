"""The background threads of a stream."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Threads:
    """One reads, in order, while `workers` others wait for the tokenizer, which needs no GIL."""

    def __init__(self, workers: int) -> None:
        self.stop = threading.Event()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._pool = ThreadPoolExecutor(workers, "minilm-tokenise") if workers else None
        # A daemon, since a stalled download must not keep the process from ending.
        self._reader = threading.Thread(target=self._read, name="minilm-read", daemon=True)
        self._reader.start()

    def start(self, read: Callable[[], Any], then: Callable[[Any], Any]) -> Callable[[], Any]:
        """Gives a function that waits for `then(read())`."""
        if (pool := self._pool) is None:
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
        while (job := self._jobs.get()) and not self.stop.is_set():
            job()

    def close(self) -> None:
        self.stop.set()
        self._jobs.put(None)
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._reader.join(timeout=2)
