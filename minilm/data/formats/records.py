"""Finding the text or the token ids in a record, for every format that has records."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minilm.data.items import BLANK, MAX_RECORD_BYTES, TOO_LONG, Item, Piece, Reading, Skipped, Tokens
from minilm.errors import InputError
from minilm.leaves import STAGE_FOR_KEYS, load_leaf

Keys = tuple[str, ...]  # the keys that lead to a value; empty where a record is itself the text
Record = tuple[int, Any, int]  # its line or row, its value, and its size or 0 to take the text's

USUAL = ("text", "content")
_RECORDS_TO_CHOOSE_BY = 100
_IDS, _MASK = "input_ids", "attention_mask"


class Field(NamedTuple):
    paths: tuple[Keys, ...]  # several are joined
    ids: bool = False
    lists: bool = True  # whether a path may pass through a list
    convert: Callable[[Record, Path | str, str], Item] | None = None  # takes the whole record, for fine-tuning

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(keys[0] for keys in self.paths)) + ([_MASK] if self.ids else [])


class Broken(NamedTuple):
    """A placeholder for the value of a record that could not be parsed."""

    reason: str


class NoTextField(InputError):
    is_metadata = False  # a lone object, with no list of documents in it
    stage: str | None = None  # a stage that could read these records


def field_of(records: Iterable[Record], source: Path | str, how: Reading) -> Field:
    """Choose the field that holds the text, reading no further than the first record that has the exact name."""
    values, name = [], how.text_field or "text"
    for _, value, _ in islice(records, _RECORDS_TO_CHOOSE_BY):
        if isinstance(value, Mapping) and isinstance(value.get(name), str) and not how.choose:
            return Field(((name,),), lists=not how.as_release_1)
        values.append(value)
    return choose_field(values, source, how)


def choose_field(values: Sequence[Any], source: Path | str, how: Reading) -> Field:
    """Choose the field to read from the first records. In `text_field`, commas separate alternatives and `+` joins."""
    if how.choose:
        return how.choose(values, source)
    text_field, lists = how.text_field, not how.as_release_1
    found = _Fields(values, lists=lists and bool(text_field))  # a list is never entered unasked
    names = found.names
    if not names:  # reading will report each record that is not a string
        return Field(((),) if any(isinstance(value, str) for value in values) else (("text",),), lists=lists)

    wanted = [text_field, *(name.strip() for name in text_field.split(","))] if text_field else ["text"]
    present = [name for name in dict.fromkeys(wanted) if name and name in names]
    joins = [name for name in wanted[1:] if lists and any(part.strip() in names for part in name.split("+"))]
    if joins and text_field not in present and joins[0] not in present:
        parts = [part.strip() for part in joins[0].split("+")]
        for part in sorted(set(parts) - set(names)):
            how.notice("absent", f"{source} has no {part!r} in its first records; use some of {found.choices}")
        return Field(tuple(names.get(part, tuple(part.split("."))) for part in parts))
    if len(present) > 1 and text_field not in present:
        how.notice(
            "alternatives",
            f"of {', '.join(present)}, only {present[0]} is read in {source}, since a comma means the first that a "
            f"file has; --text_field {'+'.join(present)} joins them",
        )
    candidates = present[:1] or _near_misses(found, wanted if text_field else None)
    if not candidates and lists and not text_field and names.get(_IDS) in found.ids:
        candidates = [_IDS]
    if len(candidates) == 1:
        keys = names[candidates[0]]
        return Field((keys,), ids=lists and keys in found.ids, lists=lists)
    if candidates:
        raise InputError(f"{source} has several text fields; give --text_field one of {candidates}")

    choices = _Fields(values, lists=True).choices
    columns = list(dict.fromkeys(keys[0] for keys in names.values()))[:40]
    advice = f"give --text_field one of {choices}" if choices else f"none of {columns} holds a string"
    error = no_text_field(f"{source} has no field {text_field or 'text'!r}; {advice}", columns)
    error.is_metadata = len(values) == 1
    raise error


def no_text_field(message: str, keys: Sequence[str]) -> NoTextField:
    stage = None
    with suppress(InputError):  # this copy of minilm has no fine-tuning to point to
        stage = load_leaf(STAGE_FOR_KEYS)(keys)
    kind = (
        "preference pairs, which `minilm dpo` trains on after `minilm sft`"
        if stage == "dpo"
        else "conversations, which `minilm sft` trains on"
    )
    error = NoTextField(f"{message}. It seems to hold {kind}" if stage else message)
    error.stage = stage
    return error


class _Fields:
    """A summary of what some records hold, by path."""

    def __init__(self, values: Sequence[Any], lists: bool) -> None:
        self.lengths: Counter[Keys] = Counter()
        self.strings: set[Keys] = set()
        self.ids: set[Keys] = set()
        for value in values:
            for keys, leaf in leaves(value, lists) if isinstance(value, Mapping) else ():
                self.lengths[keys] += len(leaf) if isinstance(leaf, str) else 0
                if isinstance(leaf, str):
                    self.strings.add(keys)
                elif _as_ids(leaf) is not None and len(leaf):
                    self.ids.add(keys)
        self.names = {".".join(keys): keys for keys in self.lengths}
        self.choices = [name for name, keys in self.names.items() if keys in self.strings | self.ids][:20]


def _near_misses(found: _Fields, wanted: Sequence[str] | None) -> list[str]:
    alike = {name.lower() for name in wanted} if wanted else USUAL
    candidates = [name for name in found.names if name.strip().lower() in alike]
    if candidates or wanted:
        return candidates
    # A nested one may be mere metadata, unless it holds most of the record's text.
    return [
        name
        for name, keys in found.names.items()
        if keys[-1].lower() in USUAL
        and keys in found.strings
        and (len(found.strings) == 1 or 2 * found.lengths[keys] > found.lengths.total())
    ]


def leaves(record: Mapping[Any, Any], lists: bool = False, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, value in record.items():
        is_entered = lists and isinstance(value, list) and value and isinstance(value[0], str | Mapping)
        for each in value[:_RECORDS_TO_CHOOSE_BY] if is_entered else [value]:
            if isinstance(each, Mapping) and len(keys) < 4:
                yield from leaves(each, lists, (*keys, str(key)))
            else:
                yield (*keys, str(key)), each


def to_items(records: Iterable[Record], field: Field, source: Path | str, unit: str) -> Iterator[Item]:
    return (to_item(record, field, source, unit) for record in records)


def to_item(record: Record, field: Field, source: Path | str, unit: str) -> Item:
    if field.convert:
        return field.convert(record, source, unit)
    place, value, size = record
    content = _ids(value, field) if field.ids else _text(value, field)
    if isinstance(content, np.ndarray):
        return Tokens(content, True, size or 4 * len(content), source, unit, place, unindexed=True)
    if isinstance(content, str):
        try:
            length = len(content.encode())
            size = size or length
            if size <= MAX_RECORD_BYTES:
                return Piece(content, True, size)
            content = Broken(TOO_LONG)
        except UnicodeEncodeError:
            content = Broken("half of a surrogate pair")
    return Skipped(content.reason, source, unit, place, size, large=content.reason == TOO_LONG)


def _text(record: Any, field: Field) -> str | Broken:
    value = _follow(record, field.paths[0], field.lists)
    if isinstance(record, Mapping) and field.lists and (len(field.paths) > 1 or isinstance(value, list)):
        found = list(_gather(record, field.paths))
        if not found and not isinstance(value, list):
            return value if isinstance(value, Broken) else Broken("null text")
        texts = [text for text in map(_as_text, found) if text != Broken(BLANK)]
        broken = [text for text in texts if isinstance(text, Broken)]
        value = broken[0] if broken else "\n".join(map(str, texts))
    return _as_text(value)


def _follow(value: Any, keys: Keys, stop_at_a_list: bool) -> Any:
    if isinstance(value, Broken):
        return value
    if keys and not isinstance(value, Mapping):
        return Broken("not an object")
    for key in keys:
        if stop_at_a_list and isinstance(value, list):
            return value
        if not isinstance(value, Mapping) or key not in value:
            return Broken(f"no field {'.'.join(keys)!r}")
        value = value[key]
    return value


def _gather(value: Any, paths: Sequence[Keys], depth: int = 0) -> Iterator[Any]:
    """Yield the values at `paths`, entry by entry, so that `parts.title+parts.body` keeps each title with its body."""
    if isinstance(value, list) and depth < 20:
        for each in value:
            yield from _gather(each, paths, depth + 1)
    elif isinstance(value, Mapping) and all(paths):
        for key, group in groupby(paths, lambda keys: keys[0]):
            yield from _gather(value.get(key), [keys[1:] for keys in group], depth + 1)
    elif value is not None and not all(paths):
        yield value


def _as_text(value: Any) -> str | Broken:
    if isinstance(value, bytes):  # some writers of Parquet do not mark their strings
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return Broken("not UTF-8")
    if isinstance(value, str):
        return value if value and not value.isspace() else Broken(BLANK)
    return value if isinstance(value, Broken) else Broken("null text" if value is None else "text is not a string")


def _ids(record: Any, field: Field) -> np.ndarray | Broken:
    value = _follow(record, field.paths[0], stop_at_a_list=False)
    ids = _as_ids(value)
    if ids is None:
        return value if isinstance(value, Broken) else Broken("not a list of token ids")
    mask = _as_ids(record.get(_MASK))
    if mask is not None and len(mask) == len(ids):  # padding is not to be learnt
        ids = ids[mask != 0]
    return ids if len(ids) else Broken(BLANK)


def _as_ids(value: Any) -> np.ndarray | None:
    """Convert a list, array or tensor of integers to int32 ids. Return None for anything else."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return None
    try:
        return np.array(value, np.int32)
    except OverflowError:
        return None
