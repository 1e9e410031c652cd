"""Parquet and Arrow, a row group or a few thousand rows at a time. Only the text's columns are read."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from minilm.data.formats.records import Field, NoTextField, choose_field, to_item
from minilm.data.items import Item, Part, Reading
from minilm.errors import InputError, first_line

_JSON = "arrow.json"
_PART_ROWS, _BATCH_ROWS = 1000, 256
_BATCH_BYTES = 1 << 20


def open_parquet(path: Path, how: Reading) -> list[Part]:
    with _reading(path, "Parquet"), pq.ParquetFile(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        rows_at_once = _rows_at_once(file.metadata.num_rows, sum(group.total_byte_size for group in groups))
        field = _choose(file.schema_arrow, lambda: file.iter_batches(min(100, rows_at_once)), path, how)
        columns = _columns(field, file.schema_arrow)

    def batches(indices: list[int]) -> Iterator[Any]:
        # Buffered, or a row group of gigabytes would be read at once.
        try:
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield from file.iter_batches(rows_at_once, indices, columns, use_threads=False)
        finally:
            pa.default_memory_pool().release_unused()  # a page may have hundreds of MB, which Arrow would keep

    return _parts(path, "Parquet", field, [group.num_rows for group in groups], batches)


def open_arrow(path: Path, how: Reading) -> list[Part]:
    """Open Arrow's stream format, which `datasets` writes, or its file format, which is also Feather."""
    with _reading(path, "Arrow"):
        mapped = pa.memory_map(str(path))
        if mapped.read_at(6, 0) == b"ARROW1":
            file = pa.ipc.open_file(mapped)  # its batches may be compressed, so they are not kept
            schema, batch = file.schema, file.get_batch
            rows = [batch(index).num_rows for index in range(file.num_record_batches)]
        else:
            table = pa.ipc.open_stream(mapped).read_all()
            stored = table.to_batches(_PART_ROWS)
            schema, batch, rows = table.schema, stored.__getitem__, [each.num_rows for each in stored]
        field = _choose(schema, lambda: map(batch, range(len(rows))), path, how)
    return _parts(path, "Arrow", field, rows, partial(map, batch))


def _rows_at_once(rows: int, size: int) -> int:
    """Return how many rows to read at once, going by their mean size, since a row may be a word or a book."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(size, 1)))


def _parts(path: Path, kind: str, field: Field, rows: list[int], batches: Callable[..., Iterable[Any]]) -> list[Part]:
    """Join neighbouring groups of `rows` into parts that are worth opening. `batches` reads groups by their indices."""

    def read(indices: list[int], row: int) -> Iterator[Item]:
        with _reading(path, kind):
            for batch in batches(indices):
                batch = batch.select(_columns(field, batch.schema))
                step = _rows_at_once(batch.num_rows, batch.nbytes)
                for start in range(0, batch.num_rows, step):
                    for record in _to_python(batch.slice(start, step), is_whole=bool(field.convert)):
                        yield to_item((row, record, 0), field, path, "row")
                        row += 1

    parts, indices, first, count = [], [], 1, 0
    for index, size in enumerate(rows):
        indices.append(index)
        count += size
        if count >= _PART_ROWS or index == len(rows) - 1:
            parts.append(Part(partial(read, indices, first), rows=count, tokenised=field.ids))
            indices, first, count = [], first + count, 0
    return parts


def _columns(field: Field, schema: Any) -> list[str]:
    """Return the columns to read. Fine-tuning reads them all, to tell whether any holds text that it would lose."""
    return [name for name in dict.fromkeys(schema.names) if field.convert or name in field.columns]


def _to_python(batch: Any, is_whole: bool = False) -> list[dict[str, Any]]:
    """Convert a batch to dicts. Dates may exceed Python's years, so drop them, or if `is_whole` make them text."""

    def readable(kind: Any) -> Any:
        if pa.types.is_struct(kind):
            fields = [field for field in kind if is_whole or not pa.types.is_temporal(field.type)]
            return pa.struct([field.with_type(readable(field.type)) for field in fields])
        if is_whole and pa.types.is_temporal(kind):
            return pa.string()
        return pa.list_(readable(kind.value_type)) if pa.types.is_list(kind) else kind

    rows = batch.to_struct_array()
    kind = readable(rows.type)
    records = (rows if kind == rows.type else rows.cast(kind)).to_pylist()
    return [_with_json_read(each, kind) for each in records] if is_whole and _JSON in str(kind) else records


def _with_json_read(value: Any, kind: Any) -> Any:
    """Parse the JSON within a value. `datasets` stores JSON where rows' keys differ, and Arrow returns it as text."""
    if isinstance(value, dict):
        return {field.name: _with_json_read(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_read(each, kind.value_type) for each in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _choose(schema: Any, batches: Callable[[], Iterator[Any]], path: Path, how: Reading) -> Field:
    def example(kind: Any) -> Any:
        if pa.types.is_struct(kind):
            return {field.name: example(field.type) for field in kind}
        if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            return [0 if pa.types.is_integer(kind.value_type) else example(kind.value_type)]
        return "" if "string" in str(kind) and not pa.types.is_nested(kind) else None

    try:
        field = choose_field([example(pa.struct(list(schema)))], path, how)
    except NoTextField as refusal:  # a nested field is chosen by how much text it holds
        try:
            field = choose_field(_to_python(next(batches()).slice(0, 100)), path, how)
        except (NoTextField, StopIteration, OverflowError):
            raise refusal from None
    for name in field.columns:
        if schema.names.count(name) > 1:
            raise InputError(f"{path}: several columns are named {name!r}; rename all but one")
    return field


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = first_line(error)
        raise InputError(
            f"{path} is a truncated or damaged {kind} file; download or copy it again ({reason})"
        ) from None
