"""Cutting data that can only be read forward into short parts, by way of a temporary file.

Short parts can be read in any order, so even one archive that is sorted by topic is mixed from the first step.
"""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from functools import partial

from minilm.data import order
from minilm.data.items import Item, Part, in_chunks
from minilm.data.waiting import waiting
from minilm.errors import InputError

_FEW_PARTS = 32
_PARTS_IN_A_BUFFER = 256


def is_worth_unpacking(part_sizes: Sequence[float]) -> bool:
    """Tell whether one part is much of the data and a pass takes only minutes. Many shards mix well as they are."""
    return _FEW_PARTS * max(part_sizes, default=0) > sum(part_sizes) and sum(part_sizes) <= order.MAX_PASS_BYTES


def unpack(corpus: order.StreamedCorpus, name: str) -> list[Part]:
    """Copy a corpus into short parts, in a fixed random order so that even the first held-out items are mixed."""
    folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)  # /tmp may be memory
    parts = []
    try:
        file = _File(folder)
        with waiting(f"unpacking {name}", total=corpus.size, unit="B", unit_scale=True) as bar:
            for items in in_chunks(corpus.items(), order.BUFFER_BYTES // _PARTS_IN_A_BUFFER):
                parts.append(Part(partial(file.read, file.append(items)), sum(item.size for item in items)))
                bar.update(parts[-1].size)
    except OSError as error:
        raise InputError(
            f"cannot unpack {name} in {folder or tempfile.gettempdir()}, to shuffle it: {error.strerror}; "
            "set TMPDIR to a folder with room for it"
        ) from None
    return [parts[place] for place in order.permutation(len(parts)).tolist()]


class _File:
    """A temporary file without a name, so that no program can change it and it is removed however the job ends."""

    def __init__(self, folder: str | None) -> None:
        self._file, self._lock = tempfile.TemporaryFile(dir=folder), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, items: list[Item]) -> int:
        offset = self._file.tell()
        pickle.dump(items, self._file)
        self._file.flush()
        return offset

    def read(self, offset: int) -> Iterator[Item]:
        with self._lock:
            self._file.seek(offset)
            return iter(pickle.load(self._file))
