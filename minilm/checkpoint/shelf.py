"""Which checkpoints a run has, which of them can be trusted, and which may go."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from minilm.checkpoint import format
from minilm.errors import InputError, log
from minilm.storage import locked, reading, sync

# Finite weights can be ruined already. This empty file says that a later step from them passed the guard.
_PROVEN = "proven"


class _Pruned(Exception):
    """A checkpoint went between being listed and being read."""


class Shelf:
    """The `step-NNNNNNNN` folders in `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def folders(self) -> list[Path]:
        """Those that are set aside too."""
        with reading(self.root):
            found = sorted(self.root.iterdir()) if self.root.exists() else []
        return [folder for folder in found if re.fullmatch(format.FOLDER_NAME, folder.name)]

    def steps(self) -> list[int]:
        names = [folder.name for folder in self.folders()]
        return sorted(int(name.removeprefix("step-")) for name in names if name.startswith("step-"))

    @contextmanager
    def holding_newest(self) -> Iterator[Path | None]:
        """The newest sound checkpoint, which a job that is training will not prune meanwhile."""
        with ExitStack() as holds:

            def hold_and_check(path: Path) -> str | None:
                try:
                    holds.enter_context(locked(path / format.MANIFEST, "being pruned", shared=True))
                except InputError:
                    raise _Pruned from None
                except OSError:
                    pass  # what is wrong is found next
                problem = format.find_damage(path)
                if not os.path.lexists(path):
                    raise _Pruned
                return problem

            while True:
                try:
                    step = self.newest_sound(hold_and_check)
                    break
                except _Pruned:  # so there is a newer one
                    continue
            yield self.path(step) if step else None

    def newest_sound(self, find_damage: Callable[[Path], str | None] = format.find_damage, warn: bool = True) -> int:
        """Its step, or 0 if there are none at all. Changes nothing."""
        damaged = []
        for step in reversed(self.steps()):
            if problem := find_damage(self.path(step)):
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

    def tidy(self, proven: int, keep: int) -> None:
        """Mark step `proven` as such; then keep the newest `keep` (0 for all) and the newest proven one."""
        if proven > self.newest_proven() and self.path(proven).exists():
            (self.path(proven) / _PROVEN).touch()
            sync(self.path(proven))
        for step in set(self.steps()[:-keep]) - {self.newest_proven()}:
            self.prune(self.path(step))

    def prune(self, folder: Path) -> None:
        """One that somebody is reading stays until the next time, and one with somebody's files for good."""
        with suppress(InputError, PermissionError), ExitStack() as lock:
            if (folder / format.MANIFEST).exists() and sys.platform != "win32":  # where a reader blocks the renaming
                lock.enter_context(locked(folder / format.MANIFEST, "being read"))
            format.remove(folder)

    def set_aside(self, after: int, label: str) -> None:
        """Rename the checkpoints later than `after`, so that nothing resumes from them and nothing is lost."""
        for path in [self.path(step) for step in self.steps() if step > after]:
            target = path.with_name(f"{label}-{path.name}")
            while os.path.lexists(target) and not format.remove(target):
                target = target.with_name(f"{label}-{target.name}")
            path.rename(target)
            sync(self.root)

    def clear(self) -> None:
        format.remove_unfinished(self.root)
        for folder in self.folders():
            format.remove(folder)
