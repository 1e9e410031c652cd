"""JSON: a record on each line, an array of records, or one object that holds them all."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from minilm.data.formats.records import USUAL, Broken, NoTextField, Record, field_of, leaves, to_items
from minilm.data.formats.text import BOM, UNDECODED, TextFile
from minilm.data.items import MAX_RECORD_BYTES, TOO_LONG, Item, Part, RangeReader, Reading
from minilm.errors import InputError

MAX_WHOLE_BYTES = 256 << 20
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is common, and means a tab
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def looks_like_json(head: str) -> bool:
    lines = head.split("\n", 10)[:10]
    mostly_records = 2 * sum(line.startswith('{"') for line in lines) > len(lines)
    return mostly_records or bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:|\s*\[\s*"', head))


def open_json(file: TextFile, head: str, how: Reading, is_jsonl: bool) -> RangeReader | list[Part]:
    """Open a JSON file of any of the three layouts. `is_jsonl` says that its extension is that of JSON Lines."""
    spans_lines = _spans_lines(head.replace("\r", "\n"))
    may_be_one_object = not is_jsonl and "\n" not in head.strip() and head.lstrip().startswith("{")
    read = _whole_records if spans_lines else _line_records
    records = read(file)
    first = list(islice(records, 2)) if spans_lines or may_be_one_object else []
    if may_be_one_object and [value for _, value, _ in first] == [Broken(TOO_LONG)] and not how.as_release_1:
        first = list(islice(_whole_records(file), 2))
    if len(first) == 1 and isinstance(first[0][1], Mapping) and head.lstrip().startswith("{"):
        parts = _open_one_object(file, first[0][1], how)
        if parts:
            return parts
    if file.seeks and not spans_lines:
        return JsonlReader(file, how)
    field = field_of(chain(first, records), file.path, how)
    return file.as_parts(lambda: to_items(read(file), field, file.path, "line"), field.ids)


def _open_one_object(file: TextFile, content: Mapping[str, Any], how: Reading) -> list[Part] | None:
    """Open the records within a file's only object. Return None if that object is itself one record."""
    if not how.text_field and not how.choose:
        _question_lists(file.path, content, how)
    found = None if how.as_release_1 else _records_within(content, how.text_field)
    if found is None:
        return None

    def records() -> Iterator[Record]:
        again = _records_within(next(_whole_records(file))[1], how.text_field)
        return ((number, value, 0) for number, value in enumerate(again[0] if again else [], 1))

    try:
        field = field_of(((0, value, 0) for value in found[0]), file.path, replace(how, text_field=found[1]))
    except NoTextField as error:
        error.is_metadata = not how.text_field
        raise
    return file.as_parts(lambda: to_items(records(), field, file.path, "record"), field.ids)


def _question_lists(path: Path, content: Mapping[str, Any], how: Reading) -> None:
    """Refuse or warn of a list of texts in an object: only the user knows if they are documents or comments on one."""
    own = sum(len(text) for keys, text in leaves(content) if keys[-1].lower() in USUAL and isinstance(text, str))
    for keys, value in leaves(content):
        entries = value if isinstance(value, list) and value and isinstance(value[0], Mapping) else [{}]
        for name in [name for name in entries[0] if name.lower() in USUAL][:1]:
            problem = f"{path} is one object, whose {'.'.join(keys)!r} lists {len(entries):,} text(s)"
            advice = f"give --text_field {'.'.join([*keys, name])} if those are the documents"
            if own:
                advice += ", or name its own text's field if it is one document"
            if sum(len(str(entry.get(name))) for entry in entries if isinstance(entry, Mapping)) > own:
                how.refuse(problem, advice)
            else:
                how.notice("list", f"{problem}, which are not read; {advice}")


def _records_within(content: Mapping[str, Any], text_field: str | None) -> tuple[list[Any], str | None] | None:
    """Return the records that an object holds, and `text_field` as it applies to each; or None if it holds none."""
    names = re.split("[,+]", text_field or "text")
    for keys, value in leaves(content):
        key = ".".join(keys)
        if isinstance(value, list) and names == [key] and value and isinstance(value[0], str):
            return value, None
        if isinstance(value, list) and all(name.strip().startswith(f"{key}.") for name in names):
            return value, re.sub(rf"(^|[,+])\s*{re.escape(key)}\.", r"\1", text_field or "")

    # pandas writes {column: {row: value}} by default, and {row: {column: value}} with orient="index".
    inner = list(content.values())
    if not inner or not all(isinstance(each, Mapping) and each for each in inner):
        return None
    if all(key.isdigit() for key in content):
        return inner, text_field
    rows = dict.fromkeys(row for cells in inner for row in cells)
    is_named = names[0] in content and all(cells.keys() == rows.keys() for cells in inner)
    if is_named or all(row.isdigit() for row in inner[0]):
        return [{column: cells.get(row) for column, cells in content.items()} for row in rows], text_field
    return None


def _spans_lines(head: str) -> bool:
    """Tell whether the text is an array or indented objects, and not JSON Lines with a bad first line."""
    if re.match(r"\s*\[", head):
        return not re.match(r"\s*\[.*\][ \t]*\n\s*\{", head)
    return bool(re.match(r'\s*\{\s*\n\s*"', head))


class JsonlReader:
    def __init__(self, file: TextFile, how: Reading) -> None:
        self.path, self.size, self._file = file.path, file.path.stat().st_size, file
        self._field = field_of(self._records(0, self.size), self.path, how)
        self.tokenised = self._field.ids

    def read(self, start: int, stop: int) -> Iterator[Item]:
        return to_items(self._records(start, stop), self._field, self.path, "byte")

    def _records(self, start: int, stop: int) -> Iterator[Record]:
        with self.path.open("rb") as file:
            if start:
                file.seek(start - 1)
                file.readline(stop - start + 1)  # the rest of a line that began earlier
            while file.tell() < stop:
                offset, line = file.tell(), file.readline(MAX_RECORD_BYTES + 1)
                if not line:
                    return
                if len(line) > MAX_RECORD_BYTES:
                    yield offset, Broken(TOO_LONG), len(line)
                    return  # in the middle of that line, and beyond any range
                try:
                    text = line.removeprefix(BOM_UTF8).decode()
                    if text.strip():
                        yield offset, _parse(text), len(line)
                except UnicodeDecodeError:
                    yield offset, Broken(self._file.undecodable), len(line)


def _line_records(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        try:
            size, text = len(line.encode()), line.removeprefix(BOM)
            if text.strip():
                yield number, _parse(text) if size <= MAX_RECORD_BYTES else Broken(TOO_LONG), size
        except UnicodeEncodeError:
            yield number, Broken(file.undecodable), len(line)


def _parse(line: str) -> Any:
    try:
        return _DECODER.decode(line.rstrip(", \t\r\n"))  # a comma may be left over from an array
    except (ValueError, RecursionError):
        return Broken("broken JSON")


def _whole_records(file: TextFile) -> Iterator[Record]:
    """Yield the elements of an array, or values that simply follow each other, as `jq` prints them."""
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
        value = Broken(file.undecodable) if UNDECODED.search(source) else value
        yield line, value, len(source.encode(errors="replace"))
    if is_array and text[at + 1 :].strip():
        line += text.count(file.newline, counted, _skip(text, at + 1))
        raise InputError(f"{file.path}, line {line}: more follows the JSON array; write one object on each line")


def _load(file: TextFile) -> str:
    if file.path.stat().st_size <= MAX_WHOLE_BYTES:
        with file.open() as opened:
            text = opened.read(MAX_WHOLE_BYTES + 1)
        if len(text) <= MAX_WHOLE_BYTES:
            return text
    raise InputError(
        f"{file.path} is JSON that must be loaded whole, and is over {MAX_WHOLE_BYTES >> 20} MiB; "
        "convert it to JSONL, as `jq -c '.[]'` does"
    )


def _skip(text: str, at: int) -> int:
    match = _BETWEEN_RECORDS.match(text, at)
    return match.end() if match else at
