"""Showing that a job is busy before its first step."""

import sys
from typing import Any

from tqdm import tqdm

from minilm.errors import printable


def waiting(work: str, shown: bool = True, **style: Any) -> "tqdm[Any]":
    """Return a bar that only a terminal shows, and only while the work lasts. Without a `style` it is just a line."""
    shown = shown and bool(sys.stderr and sys.stderr.isatty())
    return tqdm(desc=printable(work), disable=not shown, leave=False, **(style or {"bar_format": "{desc}..."}))
