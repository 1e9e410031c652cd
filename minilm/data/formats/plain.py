"""A file that is one document, read in pieces of about `piece_size` bytes."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from minilm.data.formats.textfile import BOM, UNDECODED, TextFile
from minilm.data.items import Item, Part, Piece, RangeReader, Skipped

# Where to cut: at the end of a line, else of a word, where tokens end too; else anywhere but within a CRLF.
_WHERE_TOKENS_END = (r"\r(?<=\S\r)\n|\n(?<=\S\n)", r"\s(?<=\S\s)")  # looking behind second is ten times as fast
_IN_TEXT = (*_WHERE_TOKENS_END, r"\W(?<=\w\W)", r"(?<=[^\r])")
_IN_UTF8 = (*(pattern.encode() for pattern in _WHERE_TOKENS_END), rb"[^\x80-\xbf\n]", rb"(?<=\n)")
_END = Piece("", True, 0)  # for a document whose last piece is skipped


def open_plain(file: TextFile, piece_size: int) -> RangeReader | list[Part]:
    return TextReader(file, piece_size) if file.seeks else [file.as_part(lambda: _read_forward(file, piece_size))]


def next_cut(text: str, near: int, reach: int) -> int:
    """The best place to cut `text` from `near` on, within `reach` characters."""
    ahead = text[near : near + reach]
    return near + next((match.start() for pattern in _IN_TEXT if (match := re.search(pattern, ahead))), 0)


class TextReader:
    def __init__(self, file: TextFile, piece_size: int) -> None:
        self.path, self.size, self._file = file.path, file.path.stat().st_size, file
        self._piece_size, self._count = piece_size, max(1, self.size // piece_size)

    def read(self, start: int, stop: int) -> Iterator[Item]:
        with self.path.open("rb") as file:
            for index in range(-(-start // self._piece_size), min(self._count, -(-stop // self._piece_size))):
                begin, end, last = self._cut(file, index), self._cut(file, index + 1), index == self._count - 1
                file.seek(begin)
                raw = file.read(end - begin)
                try:
                    text = raw.decode("utf-8" if index else "utf-8-sig").replace("\r\n", "\n")
                except UnicodeDecodeError as error:
                    yield Skipped(self._file.undecodable, self.path, "byte", begin + error.start, len(raw), large=True)
                    yield from [_END] if last and index else []
                    continue
                if self._count == 1 and not text.strip():
                    yield Skipped("empty text", self.path, "line", 1, len(raw))
                else:
                    yield Piece(text, last, len(raw))

    def _cut(self, file: BinaryIO, index: int) -> int:
        if index in (0, self._count):
            return self.size if index else 0
        near = file.seek(index * self._piece_size)
        ahead = file.read(self._piece_size // 2)
        return near + next((match.start() for pattern in _IN_UTF8 if (match := re.search(pattern, ahead))), 0)


def _read_forward(file: TextFile, piece_size: int) -> Iterator[Item]:
    with file.open() as opened:
        held, line, first, last = opened.read(1).removeprefix(BOM), 1, True, False
        while not last:
            held += opened.read(2 * piece_size - len(held))
            last = len(held) < 2 * piece_size
            cut = len(held) if last else next_cut(held, piece_size, piece_size // 2)
            text, held = held[:cut].replace("\r\n", "\n").replace(file.newline, "\n"), held[cut:]
            if bad := UNDECODED.search(text):
                yield Skipped(
                    file.undecodable, file.path, "line", line + text.count("\n", 0, bad.start()), len(text), large=True
                )
                yield from [_END] if last and not first else []
            elif first and last and not text.strip():
                yield Skipped("empty text", file.path, "line", 1, len(text))
            else:
                yield Piece(text, last, len(text.encode()))
            line, first = line + text.count("\n"), False
