"""Saving beside the training loop, which waits only for the copy to the host."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from minilm.checkpoint import format
from minilm.checkpoint.shelf import Shelf
from minilm.errors import MinilmError
from minilm.runtime import Runtime
from minilm.storage import writing

Contents = tuple[dict[str, Tensor], Mapping[str, str]]  # tensors, and JSON documents by file name
_PATIENCE_SECONDS = 60  # for another rank to finish a save that cannot be asked about


class Saver:
    """One save is in flight at a time. Where ranks hold the same tensors, one of them writes."""

    def __init__(self, shelf: Shelf, runtime: Runtime, keep: int, saved: int, first: Callable[[], None]) -> None:
        """`saved` is the step that the run starts from, and `first` is done ahead of each write."""
        self.shelf, self.runtime, self.keep, self.first = shelf, runtime, keep, first
        self.writers = runtime.writers
        self.saved, self.proven = saved, 0
        self._tidied = (saved, 0)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="minilm-save")
        self._jobs: list[Future[None]] = []
        self._failed_somewhere = False

    @property
    def failed(self) -> bool:
        return self._failed_somewhere or any(job.done() and job.exception() for job in self._jobs)

    def start(self, step: int, contents: Contents) -> None:
        """Collective."""
        self.wait()
        if self.runtime.rank < self.writers:
            part = format.Part.copy_of(*contents, self.runtime.rank, self.writers)
            self._jobs = [self._thread.submit(self._write, step, part)]
        self.saved = step

    def wait(self) -> None:
        """Collective. Afterwards the last save is on the disk, or every rank has raised its failure."""
        try:
            self.runtime.on_all(self._join)
            if self.saved:
                self.runtime.on_rank(0, self._confirm)
        except MinilmError:
            self._failed_somewhere = True
            raise

    def prove(self) -> None:
        """A step has shown that the weights saved before it work."""
        self.proven = self.saved
        if self._can_tidy():
            self._jobs.append(self._thread.submit(self._tidy, self.proven))

    def salvage(self, step: int, contents: Contents, all_ranks: bool) -> bool:
        """Save without communicating; `all_ranks` if the others do so too. Says whether the step is on disk."""
        self._join()
        folder = self.shelf.path(step)
        # Of ranks that hold the same tensors, the first one here writes them.
        if step > self.saved and (self.writers > 1 or format.claim(folder)):
            self._write(step, format.Part.copy_of(*contents, self.runtime.rank % self.writers, self.writers))
        self.saved = step
        # After a failure the others may be dead, or stuck until this rank has gone, so do not wait for them.
        deadline = time.monotonic() + (_PATIENCE_SECONDS if all_ranks else 0)
        while not folder.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._can_tidy():
            self._tidy(self.proven)
        return folder.exists()

    def close(self) -> None:
        self._thread.shutdown()

    def _join(self) -> None:
        for job in self._jobs:
            job.result()

    def _write(self, step: int, part: format.Part) -> None:
        folder = self.shelf.path(step)
        with writing(folder):
            self.first()
            format.write(folder, part)

    def _confirm(self) -> None:
        folder = self.shelf.path(self.saved)
        with writing(folder):
            format.publish(folder, self.writers)  # a network file system may have hidden a receipt till now
        if not folder.exists():
            raise MinilmError(f"{folder} lacks some ranks' shards; out_dir must be shared by all nodes")
        if self._can_tidy():
            self._tidy(self.proven)
        self._join()

    def _can_tidy(self) -> bool:
        """True once for each new state of affairs, and never before the newest checkpoint has appeared."""
        now = (self.saved, self.proven)
        if not self.runtime.is_main or now == self._tidied or not self.shelf.path(self.saved).exists():
            return False
        self._tidied = now
        return True

    def _tidy(self, proven: int) -> None:
        with writing(self.shelf.root):
            self.shelf.tidy(proven, self.keep)
