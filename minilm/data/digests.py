"""Knowing a held-out document again by its digest, wherever else it occurs.

A long text file is cut into pieces, and elsewhere the same text may be cut in other places. So where there are such
pieces, passages of a few lines get digests too. Theirs are negative.
"""

import base64
import json
import re
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from minilm.data.items import Item, Parsed, Piece, Skipped, Tokens

_PASSAGE = 128  # characters at least; shorter runs of lines recur by chance


def content(item: Item) -> bytes:
    """What makes it the document that it is. In fine-tuning that is the prompt."""
    if isinstance(item, Parsed):
        messages, tools, trained = item.value[0]
        before = messages[: trained[0]] if trained else messages
        prompt = [each | {"content": str(each["content"]).strip()} for each in before]
        return json.dumps([prompt, tools], sort_keys=True, default=repr).encode()
    if isinstance(item, Tokens):
        return item.ids.astype("<i4").tobytes()
    return item.text.encode() if isinstance(item, Piece) else b""


def is_a_part(item: Item) -> bool:
    return isinstance(item, Piece) and not (item.starts_document and item.ends_document)


def digest_of(item: Item) -> int:
    return _digest(content(item).strip() if isinstance(item, Piece) else content(item))


def _digest(data: bytes) -> int:
    """Every document that is trained on gets one, so it must be fast. The length makes a false match rare enough."""
    return len(data) << 32 | zlib.crc32(data)


def passages(text: str) -> Iterator[tuple[int, int, int]]:
    """From each line on, the fewest lines that make a passage: its digest, start and end."""
    lines = [line.span() for line in re.finditer(r"\S(?:.*\S)?", text)]
    ends = [end for _, end in lines]
    for start, _ in lines:
        last = bisect_left(ends, start + _PASSAGE)
        if last < len(ends):
            yield -_digest(text[start : ends[last]].encode()), start, ends[last]


class Digests(frozenset[int]):
    @classmethod
    def from_text(cls, stored: str) -> "Digests":
        return cls(np.frombuffer(base64.b64decode(stored), "<i8").tolist())

    def to_text(self) -> str:
        return base64.b64encode(np.array(sorted(self), "<i8").tobytes()).decode()

    @cached_property
    def has_passages(self) -> bool:
        return min(self, default=0) < 0

    def found_in(self, items: Iterable[Item]) -> Iterator[tuple[int, int]]:
        """Each time that one of them occurs: the digest, and the bytes that it stands for."""
        for item in items:
            if (digest := digest_of(item)) in self:
                yield digest, item.size
            if self.has_passages and isinstance(item, Piece):
                yield from ((digest, end - start) for digest, start, end in passages(item.text) if digest in self)

    def remove_from(self, items: list[Item]) -> tuple[list[Item], int]:
        """What is left of the items, and how many were removed or shortened."""
        if not self:
            return items, 0
        left = list(map(self._rest, items))
        changed = sum(new is not old for new, old in zip(left, items, strict=True))
        return [item for item in left if item is not None], changed

    def _rest(self, item: Item) -> Item | None:
        if not isinstance(item, Skipped) and digest_of(item) in self:
            return None
        if not (self.has_passages and isinstance(item, Piece)):
            return item
        rest, at = "", 0
        for digest, start, end in passages(item.text):
            if digest in self:
                rest, at = rest + item.text[at:start], end
        rest += item.text[at:]
        if at and is_a_part(item):
            return item._replace(text=rest, marks=()) if rest.strip() else None
        return item if 2 * len(rest) >= len(item.text) else None  # a whole document may share a licence, say
