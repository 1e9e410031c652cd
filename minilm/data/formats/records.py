"""Finding the text in a record, for every format that has records; and JSON, as lines or as an array."""

import json
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minilm.data.formats.text import BOM, UNDECODED, TextFile
from minilm.data.items import MAX_RECORD_BYTES, TOO_LONG, Item, Part, Piece, RangeReader, Skipped
from minilm.errors import InputError

Field = tuple[str, ...]  # the keys that lead to the text; none where a record is itself the text
Record = tuple[int, Any, int]  # its line or row, its value, and its size or 0 to take the text's

_RECORDS_TO_CHOOSE_BY = 100
_USUAL = ("text", "content")


MAX_WHOLE_BYTES = 256 << 20
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is common, and means a tab
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


class Broken(NamedTuple):
    """Stands for the value of a record that could not be parsed."""

    reason: str


class NoTextField(InputError):
    is_metadata = False  # a lone object, with no list of documents in it


def choose_field(values: Sequence[Any], source: Path | str, text_field: str | None) -> Field:
    """By the first records. `text_field` is names with commas between, of which the first present is taken."""
    lengths: Counter[Field] = Counter()
    strings: set[Field] = set()
    for value in values:
        for field, leaf in _leaves(value) if isinstance(value, Mapping) else ():
            lengths[field] += len(leaf) if isinstance(leaf, str) else 0
            strings |= {field} if isinstance(leaf, str) else set()
    if not lengths:  # reading will report each record that is not a string
        return () if any(isinstance(value, str) for value in values) else ("text",)

    names = {".".join(field): field for field in lengths}
    wanted = [text_field, *(name.strip() for name in text_field.split(","))] if text_field else ["text"]
    for name in wanted:
        if name and name in names:
            return names[name]
    alike = {name.lower() for name in wanted} if text_field else _USUAL
    candidates = [name for name in names if name.strip().lower() in alike]
    if not candidates and not text_field:
        # A nested one may be mere metadata, unless it holds most of the record's text.
        nested = [name for name, field in names.items() if field[-1].lower() in _USUAL and field in strings]
        candidates = [name for name in nested if len(strings) == 1 or 2 * lengths[names[name]] > lengths.total()]
    if len(candidates) == 1:
        return names[candidates[0]]
    if candidates:
        raise InputError(f"{source} has several text fields; give --text_field one of {candidates}")
    choices = [name for name, field in names.items() if field in strings]
    advice = f"give --text_field one of {choices[:20]}" if choices else f"none of {list(names)[:20]} holds a string"
    wrapped = (
        [".".join(field) for field, leaf in _leaves(values[0]) if _lists_documents(leaf)] if len(values) == 1 else []
    )
    if wrapped:
        advice = f"if its {wrapped[0]!r} lists the documents, make those JSONL, as `jq -c '.KEY[]'` does"
    error = NoTextField(f"{source} has no field {text_field or 'text'!r}; {advice}")
    error.is_metadata = len(values) == 1 and not wrapped
    raise error


def _lists_documents(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and any(str(key).lower() in _USUAL for key in first)


def _leaves(record: Mapping[Any, Any], keys: Field = ()) -> Iterator[tuple[Field, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and len(keys) < 4:
            yield from _leaves(value, (*keys, str(key)))
        else:
            yield (*keys, str(key)), value


def to_item(record: Record, field: Field, source: Path | str, unit: str) -> Piece | Skipped:
    place, value, size = record
    text = _text(value, field)
    if isinstance(text, str):
        try:
            length = len(text.encode())
            size = size or length
            if size <= MAX_RECORD_BYTES:
                return Piece(text, True, size)
            text = Broken(TOO_LONG)
        except UnicodeEncodeError:
            text = Broken("half of a surrogate pair")
    return Skipped(text.reason, source, unit, place, size, large=text.reason == TOO_LONG)


def _text(value: Any, field: Field) -> str | Broken:
    if isinstance(value, Broken):
        return value
    if field and not isinstance(value, Mapping):
        return Broken("not an object")
    for key in field:
        if not isinstance(value, Mapping) or key not in value:
            return Broken(f"no field {'.'.join(field)!r}")
        value = value[key]
    if isinstance(value, bytes):  # some writers of Parquet do not mark their strings
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return Broken("not UTF-8")
    if not isinstance(value, str):
        return Broken("null text" if value is None else "text is not a string")
    return value if value and not value.isspace() else Broken("empty text")


def field_of(records: Iterable[Record], source: Path | str, text_field: str | None) -> Field:
    """Reads no further than it must: the first record with the very name settles it."""
    values, name = [], text_field or "text"
    for _, value, _ in islice(records, _RECORDS_TO_CHOOSE_BY):
        if isinstance(value, Mapping) and isinstance(value.get(name), str):
            return (name,)
        values.append(value)
    return choose_field(values, source, text_field)


def to_items(records: Iterable[Record], field: Field, source: Path | str, unit: str) -> Iterator[Piece | Skipped]:
    return (to_item(record, field, source, unit) for record in records)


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
    tokenised = False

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
    with file.open() as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1):
            try:
                size = len(line.encode())
            except UnicodeEncodeError:
                size, value = len(line), Broken(file.undecodable)
            else:
                line = line.removeprefix(BOM)
                if not line.strip():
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
