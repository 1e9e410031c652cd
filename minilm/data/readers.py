"""Readers of a range of bytes. Each gives what *starts* in the range, so adjacent ranges give all once."""

import json
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from minilm.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".md")
SUFFIXES = JSON_SUFFIXES + TEXT_SUFFIXES
MAX_RECORD_BYTES = 32 << 20  # tokenising takes about a hundred times a text's size in memory

UNREAD_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".idx", ".gz", ".zst", ".bz2", ".xz")  # data, but not for us


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool
    size: int  # bytes of its file


class Skipped(NamedTuple):
    reason: str
    path: Path
    offset: int
    size: int

    def __str__(self) -> str:
        if self.offset > 1 << 30:  # too far to count lines for a message
            return f"{self.path}, byte {self.offset}: {self.reason}"
        with self.path.open("rb") as file:
            chunks = (file.read(min(1 << 20, self.offset - at)) for at in range(0, self.offset, 1 << 20))
            line = 1 + sum(chunk.count(b"\n") for chunk in chunks)
        return f"{self.path}, line {line}: {self.reason}"


def open_reader(path: Path, text_field: str | None, piece_size: int) -> "JsonlReader | TextReader":
    with path.open("rb") as file:
        head = file.read(4096).removeprefix(BOM_UTF8)
    suffix = path.suffix.lower()
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise InputError(f"{path} is UTF-16; convert it to UTF-8")
    if b"\0" in head:
        raise InputError(f"{path} is neither JSONL nor plain text in UTF-8; convert it to one of them")
    if suffix not in TEXT_SUFFIXES and re.match(rb'\s*\[\s*[{"]', head) and not re.search(rb"\]\s*\n\{", head):
        raise InputError(f"{path} is a JSON array; convert it to JSONL, with one object on each line")
    if suffix in JSON_SUFFIXES or (suffix not in TEXT_SUFFIXES and re.match(rb'\s*\{ ?"[^"\n]+" ?:', head)):
        return JsonlReader(path, text_field)
    return TextReader(path, piece_size)


class JsonlReader:
    def __init__(self, path: Path, text_field: str | None) -> None:
        self.path = path
        self.field = self._choose_field(text_field)

    def read(self, start: int, stop: int) -> Iterator[Piece | Skipped]:
        for offset, line in self._lines(start, stop):
            try:
                yield Piece(self._text(self._parse(line)), True, len(line))
            except _BadRecord as problem:
                yield Skipped(str(problem), self.path, offset, len(line))

    def _lines(self, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
        with self.path.open("rb") as file:
            if start:
                file.seek(start - 1)
                file.readline(stop - start + 1)  # the rest of a line that began earlier
            while (offset := file.tell()) < stop and (line := file.readline(MAX_RECORD_BYTES + 1)):
                if line.removeprefix(BOM_UTF8).strip():
                    yield offset, line
                if len(line) > MAX_RECORD_BYTES:
                    return  # in the middle of that line, and beyond any range

    def _parse(self, line: bytes) -> dict[str, Any]:
        if len(line) > MAX_RECORD_BYTES:
            raise _BadRecord(f"longer than {MAX_RECORD_BYTES >> 20} MiB, which only a text file may be")
        try:
            record = json.loads(line.removeprefix(BOM_UTF8).decode(), strict=False)
        except UnicodeDecodeError:
            raise _BadRecord("not UTF-8") from None
        except (ValueError, RecursionError):
            raise _BadRecord("broken JSON") from None
        if not isinstance(record, dict):
            raise _BadRecord("not a JSON object")
        return record

    def _text(self, record: dict[str, Any]) -> str:
        if self.field not in record:
            raise _BadRecord(f"no field {self.field!r}")
        text = record[self.field]
        if not isinstance(text, str):
            raise _BadRecord("null text" if text is None else "text is not a string")
        if not text or text.isspace():
            raise _BadRecord("empty text")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise _BadRecord("half of a surrogate pair") from None
        return text

    def _choose_field(self, given: str | None) -> str:
        keys: dict[str, None] = {}
        for _, line in islice(self._lines(0, 1 << 20), 100):
            try:
                keys |= dict.fromkeys(self._parse(line))
            except _BadRecord:
                continue
            if (given or "text") in keys:
                return given or "text"
        if not keys:
            return given or "text"  # reading will report each record
        candidates = [] if given else [key for key in keys if key.strip().lower() in ("text", "content")]
        if not candidates:
            raise InputError(f"{self.path} has no field {given or 'text'!r}; give --text_field one of {list(keys)}")
        if len(candidates) > 1:
            raise InputError(f"{self.path} has several text fields; give --text_field one of {candidates}")
        return candidates[0]


class _BadRecord(Exception):
    pass


class TextReader:
    """A file is one document, cut into pieces of about `piece_size` bytes."""

    def __init__(self, path: Path, piece_size: int) -> None:
        self.path, self.piece_size = path, piece_size
        self.size = path.stat().st_size
        self.count = max(1, self.size // piece_size)

    def read(self, start: int, stop: int) -> Iterator[Piece | Skipped]:
        with self.path.open("rb") as file:
            for index in range(-(-start // self.piece_size), min(self.count, -(-stop // self.piece_size))):
                begin, end = self._cut(file, index), self._cut(file, index + 1)
                file.seek(begin)
                raw = file.read(end - begin)
                try:
                    text = raw.decode("utf-8" if index else "utf-8-sig").replace("\r\n", "\n")
                except UnicodeDecodeError as error:
                    yield Skipped("not UTF-8", self.path, begin + error.start, len(raw))
                    continue
                if self.count == 1 and not text.strip():
                    yield Skipped("empty text", self.path, 0, len(raw))
                else:
                    yield Piece(text, index == self.count - 1, len(raw))

    def _cut(self, file: BinaryIO, index: int) -> int:
        """Where a piece starts: at the end of a line, else of a word, where tokens end too; else of a character."""
        if index in (0, self.count):
            return self.size if index else 0
        file.seek(index * self.piece_size)
        ahead = file.read(self.piece_size // 2)
        for boundary in (rb"(?<=\S)\r?\n", rb"(?<=\S)\s", rb"[^\x80-\xbf\n]", rb"(?<=\n)"):
            if match := re.search(boundary, ahead):
                return index * self.piece_size + match.start()
        return index * self.piece_size
