"""Finding the text in a record, for every format that has records."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minilm.data.items import MAX_RECORD_BYTES, TOO_LONG, Piece, Skipped
from minilm.errors import InputError

Field = tuple[str, ...]  # the keys that lead to the text; none where a record is itself the text
Record = tuple[int, Any, int]  # its line or row, its value, and its size or 0 to take the text's

_RECORDS_TO_CHOOSE_BY = 100
_USUAL = ("text", "content")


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
    if exact := next((name for name in wanted if name in names), None):
        return names[exact]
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
            if (size := size or length) <= MAX_RECORD_BYTES:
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
