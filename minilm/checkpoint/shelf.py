"""Which checkpoints a run has, which of them can be trusted, and which may go."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from minilm.checkpoint import format
from minilm.errors import InputError
from minilm.storage import sync

log = logging.getLogger(__name__)

# Finite weights can be ruined already. This empty file says that a later step from them passed the guard.
_PROVEN = "proven"


class Shelf:
    """The `step-NNNNNNNN` folders in `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", folder.name) for folder in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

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
            advice = "Restore one from a copy, or start again with --overwrite"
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
            format.remove(self.path(step))

    def set_aside(self, after: int, label: str) -> None:
        """Rename the checkpoints later than `after`, so that nothing resumes from them and nothing is lost."""
        for path in [self.path(step) for step in self.steps() if step > after]:
            target = path.with_name(f"{label}-{path.name}")
            if target.exists():
                format.remove(target)
            path.rename(target)
            sync(self.root)

    def clear(self) -> None:
        format.remove_unfinished(self.root)
        for folder in sorted(self.root.glob("*step-*")):
            if re.fullmatch(r"(damaged-|diverged-)?step-\d{8,}", folder.name):
                format.remove(folder)
