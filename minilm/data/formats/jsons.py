"""JSON: a record on each line, or an array that is loaded whole."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import count
from typing import Any

from minilm.data.formats.fields import Broken, Record, field_of, to_items
from minilm.data.formats.textfile import BOM, UNDECODED, TextFile
from minilm.data.items import MAX_RECORD_BYTES, TOO_LONG, Item, Part, RangeReader
from minilm.errors import InputError

MAX_WHOLE_BYTES = 256 << 20
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is common, and means a tab
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def looks_like_json(head: str) -> bool:
    lines = head.split("\n", 10)[:10]
    mostly_records = 2 * sum(line.startswith('{"') for line in lines) > len(lines)
    return mostly_records or bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:|\s*\[\s*"', head))


def open_json(file: TextFile, head: str, text_field: str | None) -> RangeReader | list[Part]:
    whole = _spans_lines(head.replace("\r", "\n"))
    if file.seeks and not whole:
        return JsonlReader(file, text_field)
    records = _whole_records if whole else _line_records
    field = field_of(records(file), file.path, text_field)
    return [file.as_part(lambda: to_items(records(file), field, file.path, "line"))]


def _spans_lines(head: str) -> bool:
    """An array or indented objects; but not lines of which the first is merely bad."""
    if re.match(r"\s*\[", head):
        return not re.match(r"\s*\[.*\][ \t]*\n\s*\{", head)
    return bool(re.match(r'\s*\{\s*\n\s*"', head))


class JsonlReader:
    def __init__(self, file: TextFile, text_field: str | None) -> None:
        self.path, self.size, self._file = file.path, file.path.stat().st_size, file
        self._field = field_of(self._records(0, self.size), self.path, text_field)

    def read(self, start: int, stop: int) -> Iterator[Item]:
        return to_items(self._records(start, stop), self._field, self.path, "byte")

    def _records(self, start: int, stop: int) -> Iterator[Record]:
        with self.path.open("rb") as file:
            if start:
                file.seek(start - 1)
                file.readline(stop - start + 1)  # the rest of a line that began earlier
            while (offset := file.tell()) < stop and (line := file.readline(MAX_RECORD_BYTES + 1)):
                if len(line) > MAX_RECORD_BYTES:
                    yield offset, Broken(TOO_LONG), len(line)
                    return  # in the middle of that line, and beyond any range
                try:
                    if (text := line.removeprefix(BOM_UTF8).decode()).strip():
                        yield offset, _parse(text), len(line)
                except UnicodeDecodeError:
                    yield offset, Broken(self._file.undecodable), len(line)


def _line_records(file: TextFile) -> Iterator[Record]:
    with file.open() as text:
        for number in count(1):
            if not (line := text.readline(MAX_RECORD_BYTES + 1)):
                return
            try:
                size = len(line.encode())
            except UnicodeEncodeError:
                size, value = len(line), Broken(file.undecodable)
            else:
                if not (line := line.removeprefix(BOM)).strip():
                    continue
                value = _parse(line) if size <= MAX_RECORD_BYTES else Broken(TOO_LONG)
            yield number, value, size
            while size > MAX_RECORD_BYTES and line and not line.endswith(file.newline):
                line = text.readline(MAX_RECORD_BYTES)


def _parse(line: str) -> Any:
    try:
        return _DECODER.decode(line.rstrip(", \t\r\n"))  # the comma is left of an array
    except (ValueError, RecursionError):
        return Broken("broken JSON")


def _whole_records(file: TextFile) -> Iterator[Record]:
    """The elements of an array, or values that simply follow each other, as `jq` prints them."""
    text = _load(file)
    at = _skip(text, int(text.startswith(BOM)))
    is_array = text.startswith("[", at)
    at, line, counted = _skip(text, at + is_array), 1, 0
    while not text.startswith("]", at) if is_array else at < len(text):
        line, counted = line + text.count(file.newline, counted, at), at
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # Without lines, nothing says where the next record starts.
            line += text.count(file.newline, at, getattr(error, "pos", at))
            problem = "the file ends too soon" if at == len(text) else getattr(error, "msg", "too deep or too long")
            raise InputError(f"{file.path}, line {line}: broken JSON ({problem}); mend it, or use JSONL") from None
        end = _skip(text, end)
        source, at = text[at:end], end
        yield (
            line,
            Broken(file.undecodable) if UNDECODED.search(source) else value,
            len(source.encode(errors="replace")),
        )
    if is_array and text[at + 1 :].strip():
        line += text.count(file.newline, counted, _skip(text, at + 1))
        raise InputError(f"{file.path}, line {line}: more follows the JSON array; write one object on each line")


def _load(file: TextFile) -> str:
    if file.path.stat().st_size <= MAX_WHOLE_BYTES:
        with file.open() as opened:
            if len(text := opened.read(MAX_WHOLE_BYTES + 1)) <= MAX_WHOLE_BYTES:
                return text
    raise InputError(
        f"{file.path} is JSON that must be loaded whole, and is over {MAX_WHOLE_BYTES >> 20} MiB; "
        "convert it to JSONL, as `jq -c '.[]'` does"
    )


def _skip(text: str, at: int) -> int:
    match = _BETWEEN_RECORDS.match(text, at)
    return match.end() if match else at
