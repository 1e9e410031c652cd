"""A run's checkpoints: saving them in the background, choosing the one to read, and pruning the old ones."""

import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torch import Tensor

from minilm.errors import InputError, MinilmError, log
from minilm.files import locked, reading, sync, writing
from minilm.run import checkpoint
from minilm.runtime.group import Runtime

Contents = tuple[dict[str, Tensor], Mapping[str, str]]  # tensors, and JSON documents by file name
_PATIENCE_SECONDS = 60  # how long `save_alone` waits for the other ranks' parts

# Weights can be finite and yet ruined. This empty file marks a checkpoint from which a later step passed the guard.
_PROVEN = "proven"


class _Pruned(InputError):
    """A checkpoint was removed between being listed and being read."""


class CheckpointManager:
    """Lists, checks and prunes the `step-NNNNNNNN` folders in `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def folders(self) -> list[Path]:
        """List the checkpoint folders, including those set aside as damaged or diverged."""
        with reading(self.root):
            found = sorted(self.root.iterdir()) if self.root.exists() else []
        return [folder for folder in found if re.fullmatch(checkpoint.FOLDER_NAME, folder.name)]

    def steps(self) -> list[int]:
        names = [folder.name for folder in self.folders()]
        return sorted(int(name.removeprefix("step-")) for name in names if name.startswith("step-"))

    @contextmanager
    def holding(self, path: Path | None = None) -> Iterator[Path]:
        """Yield the checkpoint at `path`, or else the newest sound one. Its run will not prune it meanwhile."""
        with ExitStack() as locks:

            def hold_and_check(folder: Path) -> str | None:
                try:
                    locks.enter_context(locked(folder / checkpoint.MANIFEST, "being pruned", shared=True))
                except InputError:
                    raise _Pruned(f"{folder} is being removed by its run") from None
                except OSError:
                    pass  # `find_damage` reports the cause below
                problem = checkpoint.find_damage(folder)
                if not os.path.lexists(folder):
                    raise _Pruned(f"{folder} has been removed; restore it, or give another checkpoint")
                return problem

            if path and (problem := hold_and_check(path)):
                raise InputError(f"{path} is damaged: {problem}; restore it, or give another checkpoint")
            yield path or self._newest(hold_and_check)

    def _newest(self, hold_and_check: Callable[[Path], str | None]) -> Path:
        while True:
            with suppress(_Pruned):  # then there is a newer one
                if step := self.newest_sound(hold_and_check):
                    return self.path(step)
                raise InputError(f"{self.root.parent} has no checkpoint yet; let it train until its first save")

    def newest_sound(self, find_damage: Callable[[Path], str | None], warn: bool = True) -> int:
        """Return the newest undamaged checkpoint's step, or 0 if there are no checkpoints. This changes nothing."""
        damaged = []
        for step in reversed(self.steps()):
            problem = find_damage(self.path(step))
            if problem:
                damaged.append(f"{self.path(step)} is damaged: {problem}")
                continue
            for report in damaged if warn else []:
                log.warning("%s; using step %d instead", report, step)
            return step
        if damaged:
            advice = "Restore one from a copy, or start again in another --out_dir"
            raise InputError(f"no checkpoint is sound. {'. '.join(damaged)}. {advice}")
        return 0

    def newest_proven(self) -> int:
        return max((step for step in self.steps() if (self.path(step) / _PROVEN).exists()), default=0)

    def keep_newest(self, proven: int, keep: int, best: int, extra: Collection[int]) -> None:
        """Mark the checkpoint of step `proven`, and prune all but the newest proven, the `best` and the newest `keep`.

        A `keep` of 0 keeps all. It does not count or keep the `extra` ones, which were saved only for being the best.
        """
        if proven > self.newest_proven() and self.path(proven).exists():
            (self.path(proven) / _PROVEN).touch()
            sync(self.path(proven))
        steps = self.steps()
        newest = [step for step in steps if step not in extra][-keep:]
        for step in set(steps) - {*newest, self.newest_proven(), best}:
            self.prune(self.path(step))

    def prune(self, folder: Path) -> None:
        """Remove a checkpoint, unless it is being read or holds a user's files."""
        with suppress(InputError, PermissionError), ExitStack() as lock:
            manifest = folder / checkpoint.MANIFEST
            if manifest.exists() and sys.platform != "win32":  # where a reader blocks the renaming
                lock.enter_context(locked(manifest, "being read"))
            checkpoint.remove(folder)

    def set_aside(self, after: int, label: str) -> None:
        """Rename the checkpoints later than `after`, so that nothing resumes from them and nothing is lost."""
        for path in [self.path(step) for step in self.steps() if step > after]:
            target = path.with_name(f"{label}-{path.name}")
            while os.path.lexists(target) and not checkpoint.remove(target):
                target = target.with_name(f"{label}-{target.name}")
            path.rename(target)
            sync(self.root)

    def clear(self) -> None:
        checkpoint.remove_unfinished(self.root)
        for folder in self.folders():
            checkpoint.remove(folder)


class AsyncSaver:
    """Saves checkpoints in a thread, so that the training loop waits only for the copy to the host.

    One save is in flight at a time. Where ranks hold the same tensors, one of them writes.
    """

    def __init__(
        self, manager: CheckpointManager, runtime: Runtime, keep: int, saved: int, before_write: Callable[[], None]
    ) -> None:
        """Start from a run last saved at step `saved`, or 0. `before_write` is called before each write."""
        self.manager, self.runtime, self.keep, self.before_write = manager, runtime, keep, before_write
        self.writers = runtime.writers
        self.saved, self.proven = saved, 0
        self.best = 0  # the step whose checkpoint is never pruned
        self._extra: set[int] = set()
        self._pruned_at = (saved, 0)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="minilm-save")
        self._jobs: list[Future[None]] = []
        self._failed_somewhere = False

    @property
    def failed(self) -> bool:
        return self._failed_somewhere or any(job.done() and job.exception() for job in self._jobs)

    def start(self, step: int, contents: Contents) -> None:
        """Wait for the previous save, and begin saving `step` in the background. Every rank must call this."""
        self.wait()
        if self.runtime.rank < self.writers:
            part = checkpoint.HostCopy.of(*contents, self.runtime.rank, self.writers)
            self._jobs = [self._thread.submit(self._write, step, part)]
        self.saved = step

    def keep_as_best(self, step: int, contents: Callable[[], Contents]) -> None:
        """Keep the current step in place of the earlier best, and save it if need be. Every rank must call this."""
        if step != self.saved:
            self.start(step, contents())
            self._extra.add(step)
        self.best = step  # only now, since `start` prunes before this step is on disk

    def wait(self) -> None:
        """Wait until the last save is on disk, or raise its failure on all ranks. Every rank must call this."""
        try:
            self.runtime.on_all(self._join)
            if self.saved:
                self.runtime.on_rank(0, self._confirm)
        except MinilmError:
            self._failed_somewhere = True
            raise

    def mark_proven(self) -> None:
        """Note that a later step has shown the last saved weights to work, so that older checkpoints may be pruned."""
        self.proven = self.saved
        if self._can_prune():
            self._jobs.append(self._thread.submit(self._prune, self.proven))

    def save_alone(self, step: int, contents: Contents, all_ranks: bool) -> bool:
        """Save without communicating, and tell whether the step is on disk. Set `all_ranks` if the others save too."""
        self._join()
        folder = self.manager.path(step)
        # Of ranks that hold the same tensors, the first one here writes them.
        if step > self.saved and (self.writers > 1 or checkpoint.claim(folder)):
            self._write(step, checkpoint.HostCopy.of(*contents, self.runtime.rank % self.writers, self.writers))
        self.saved = step
        # After a failure the others may be dead, or stuck until this rank has gone, so do not wait for them.
        deadline = time.monotonic() + (_PATIENCE_SECONDS if all_ranks else 0)
        while not folder.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._can_prune():
            self._prune(self.proven)
        return folder.exists()

    def close(self) -> None:
        self._thread.shutdown()

    def _join(self) -> None:
        for job in self._jobs:
            job.result()

    def _write(self, step: int, part: checkpoint.HostCopy) -> None:
        folder = self.manager.path(step)
        with writing(folder):
            self.before_write()
            checkpoint.write(folder, part)

    def _confirm(self) -> None:
        folder = self.manager.path(self.saved)
        with writing(folder):
            checkpoint.publish(folder, self.writers)  # a network file system may have hidden a receipt till now
        if not folder.exists():
            raise MinilmError(f"{folder} lacks some ranks' shards; out_dir must be shared by all nodes")
        if self._can_prune():
            self._prune(self.proven)
        self._join()

    def _can_prune(self) -> bool:
        """Tell whether to prune now: on the main rank, once per new save or proof, and after the save is on disk."""
        now = (self.saved, self.proven)
        if not self.runtime.is_main or now == self._pruned_at or not self.manager.path(self.saved).exists():
            return False
        self._pruned_at = now
        return True

    def _prune(self, proven: int) -> None:
        with writing(self.manager.root):
            self.manager.keep_newest(proven, self.keep, self.best, self._extra)
