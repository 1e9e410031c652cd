"""Plain text. A file is one document, which is cut into pieces that can be shuffled."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from minilm.data.formats.text import BOM, UNDECODED, TextFile
from minilm.data.items import BLANK, Item, Part, Piece, RangeReader, Reading, Skipped

# Where to cut: at the end of a line, else of a word, where tokens end too; else anywhere but within a CRLF.
_WHERE_TOKENS_END = (r"\r(?<=\S\r)\n|\n(?<=\S\n)", r"\s(?<=\S\s)")  # looking behind second is ten times as fast
_IN_TEXT = (r"\W(?<=\w\W)", r"(?<=[^\r])")
_IN_UTF8 = (r"[^\x80-\xbf\n]", r"(?<=\n)")
# Never cut within a special token's spelling: cut at the start of one, or too far from the last for it to reach.
_OUTSIDE_SPECIAL_TOKENS = (r"[<\[]", r"(?s)(?<=.{48})[^\x80-\xbf\n]")
_END = Piece("", True, 0, starts_document=False)  # for a document whose last piece is skipped


def open_plain(file: TextFile, how: Reading) -> RangeReader | list[Part]:
    return TextReader(file, how) if file.seeks else file.as_parts(lambda: _read_forward(file, how))


def next_cut(
    text: str, near: int, reach: int, keep_special_tokens: bool = False, document_ends: Iterable[str] = ()
) -> int:
    """Return the best place to cut `text` from `near` on, within `reach` characters."""
    return near + _first_match([*_best_cuts(keep_special_tokens, document_ends), *_IN_TEXT], text[near : near + reach])


def _best_cuts(keep_special_tokens: bool, document_ends: Iterable[str]) -> list[str]:
    return [*document_ends, *_WHERE_TOKENS_END, *(_OUTSIDE_SPECIAL_TOKENS if keep_special_tokens else ())]


def _first_match(patterns: Sequence[Any], ahead: str | bytes) -> int:
    matches = (re.search(pattern, ahead) for pattern in patterns)
    return next((match.start(match.lastindex or 0) for match in matches if match), 0)


class TextReader:
    """A reader that yields a text file as one document, in pieces of about `piece_size` bytes."""

    tokenised = False

    def __init__(self, file: TextFile, how: Reading) -> None:
        self.path, self.size, self._file = file.path, file.path.stat().st_size, file
        self._piece_size, self._count = how.piece_size, max(1, self.size // how.piece_size)
        self._end_tokens = tuple(token.encode() for token in how.end_tokens)
        self._cuts = [cut.encode() for cut in (*_best_cuts(bool(how.end_tokens), how.end_tokens.values()), *_IN_UTF8)]

    def read(self, start: int, stop: int) -> Iterator[Item]:
        with self.path.open("rb") as file:
            for index in range(-(-start // self._piece_size), min(self._count, -(-stop // self._piece_size))):
                begin, end, last = self._cut(file, index), self._cut(file, index + 1), index == self._count - 1
                file.seek(max(0, begin - 256))
                is_start = file.read(min(begin, 256)).endswith(self._end_tokens) or not index
                raw = file.read(end - begin)
                try:
                    text = raw.decode("utf-8" if index else "utf-8-sig").replace("\r\n", "\n")
                except UnicodeDecodeError as error:
                    yield Skipped(self._file.undecodable, self.path, "byte", begin + error.start, len(raw), large=True)
                    yield from [_END] if last and index else []
                    continue
                if self._count == 1 and not text.strip():
                    yield Skipped(BLANK, self.path, "line", 1, len(raw))
                else:
                    yield Piece(text, last, len(raw), is_start)

    def _cut(self, file: BinaryIO, index: int) -> int:
        if index in (0, self._count):
            return self.size if index else 0
        near = file.seek(index * self._piece_size)
        return near + _first_match(self._cuts, file.read(self._piece_size // 2))


def _read_forward(file: TextFile, how: Reading) -> Iterator[Item]:
    size, end_tokens = how.piece_size, tuple(how.end_tokens)
    with file.open() as opened:
        held, line, first, last, is_start = opened.read(1).removeprefix(BOM), 1, True, False, True
        while not last:
            held += opened.read(2 * size - len(held))
            last = len(held) < 2 * size
            cut = len(held) if last else next_cut(held, size, size // 2, bool(end_tokens), how.end_tokens.values())
            text, held = held[:cut].replace("\r\n", "\n").replace(file.newline, "\n"), held[cut:]
            bad = UNDECODED.search(text)
            if bad:
                yield Skipped(
                    file.undecodable, file.path, "line", line + text.count("\n", 0, bad.start()), len(text), large=True
                )
                yield from [_END] if last and not first else []
            elif first and last and not text.strip():
                yield Skipped(BLANK, file.path, "line", 1, len(text))
            else:
                yield Piece(text, last, len(text.encode()), is_start)
            line, first, is_start = line + text.count("\n"), False, text.endswith(end_tokens)
