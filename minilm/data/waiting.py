"""Showing that a job is busy before its first step."""

import shutil
import sys
from typing import Any

from tqdm import tqdm

from minilm.errors import printable


def waiting(work: str, shown: bool = True, **style: Any) -> "tqdm[Any]":
    """Return a bar that only a terminal shows, and only while the work lasts. Without a `style` it is just a line."""
    shown = shown and bool(sys.stderr and sys.stderr.isatty())
    columns, lines = shutil.get_terminal_size()  # tqdm shows nothing where the size is unknown
    style = style or {"bar_format": "{desc}..."}
    return tqdm(desc=printable(work), disable=not shown, leave=False, ncols=columns - 1, nrows=lines, **style)
