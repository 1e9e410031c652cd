"""Digests, by which a held-out document is recognised wherever else it occurs.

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
from itertools import accumulate

import numpy as np

from minilm.data.items import Item, Parsed, Piece, Tokens

_PASSAGE = 128  # the fewest characters in a passage, since shorter runs of lines recur by chance
_LINE = 32  # a line of this many bytes is a passage by itself, unless it is code; some files have a document on each
_CALL = re.compile(r"\((?<=\w\()")  # looking behind second is much faster
_ID = np.dtype("<i4")
_FRAME = re.compile(rb"<[^<>\s]+>")


def is_a_part(item: Item) -> bool:
    return isinstance(item, Piece) and not (item.starts_document and item.ends_document)


def digests_of(item: Item) -> list[int]:
    """Return a document's digest; or for a conversation, one for the whole prompt before each answer to learn."""
    if isinstance(item, Tokens):
        return [_digest(item.ids.astype(_ID).tobytes())]
    if isinstance(item, Piece):
        data = item.text.strip().encode()
        return [_digest(_FRAME.sub(b"", data).strip() if data[:1] == b"<" or data[-1:] == b">" else data)]
    if not isinstance(item, Parsed):
        return []
    messages, tools, trained = item.value[0]
    prompts = [_digest(json.dumps(tools, sort_keys=True, default=str).encode()) if tools else 0]  # up to each message
    for message in messages:
        said = "" if message["role"] == "assistant" else str(message["content"]).strip()
        prompts.append(_digest(said.encode(), prompts[-1]))
    return [prompts[at] for at in trained]


def _digest(data: bytes, before: int = 0) -> int:
    """Hash with CRC-32, which is fast enough for every document. Adding the length makes false matches rare."""
    return ((before >> 32) + len(data)) << 32 | zlib.crc32(data, before & 0xFFFFFFFF)


def passages(text: str) -> Iterator[tuple[int, int, int]]:
    """Yield the digest, start and end of the shortest passage that begins at each line."""
    lines = text.split("\n")
    ends = list(accumulate((len(line) + 1 for line in lines), initial=-1))[1:]
    for line, end in zip(lines, ends, strict=True):
        start, passage = end - len(line), line.strip().encode()
        if len(passage) < _LINE or _is_code(line):
            last = bisect_left(ends, start + _PASSAGE)
            if not passage or last == len(ends):
                continue
            end = ends[last]
            passage = text[start:end].strip().encode()
        yield -_digest(passage), start, end


def _is_code(line: str) -> bool:
    has_a_call = "(" in line and bool(_CALL.search(line))
    return has_a_call or line.startswith(("  ", "\t")) or "=" in line or "import " in line


class Digests(frozenset[int]):
    @classmethod
    def from_text(cls, stored: str) -> "Digests":
        return cls(np.frombuffer(base64.b64decode(stored), "<i8").tolist())

    def to_text(self) -> str:
        return base64.b64encode(np.array(sorted(self), "<i8").tobytes()).decode()

    @cached_property
    def has_passages(self) -> bool:
        return min(self, default=0) < 0

    @cached_property
    def _id_counts(self) -> set[int]:
        return {(digest >> 32) // 4 for digest in self}

    def found_in(self, items: Iterable[Item]) -> Iterator[tuple[int, int]]:
        """Yield each occurrence of one of these digests in the items, with the size of the text that it covers."""
        for item in items:
            for digest in self.intersection(digests_of(item)):
                yield digest, item.size
            if self.has_passages and isinstance(item, Piece):
                yield from ((digest, end - start) for digest, start, end in passages(item.text) if digest in self)

    def remove_from(self, items: list[Item]) -> tuple[list[Item], int]:
        """Remove what has one of these digests. Return the rest, and how many items were removed or shortened."""
        if not self:
            return items, 0
        left: list[Item] = []
        changed, counts, has_passages = 0, self._id_counts, self.has_passages
        for item in items:
            # Ids are read so fast that hashing every document would slow it, and the length alone rules out most.
            if isinstance(item, Tokens) and len(item.ids) not in counts:
                left.append(item)
            elif not self.isdisjoint(digests_of(item)):
                changed += 1
            elif has_passages and isinstance(item, Piece) and (rest := self._without_passages(item)) is not item:
                changed += 1
                left += [rest] if rest else []
            else:
                left.append(item)
        return left, changed

    def _without_passages(self, item: Piece) -> Piece | None:
        rest, at = "", 0
        for digest, start, end in passages(item.text):
            if digest in self:
                rest, at = rest + item.text[at:start], max(at, end + item.text.startswith("\n", end))
        rest += item.text[at:]
        if at and is_a_part(item):
            return item._replace(text=rest, marks=()) if rest.strip() else None
        return item if 2 * len(rest) >= len(item.text) else None  # a whole document may share a licence, say
