"""Parquet and Arrow, a row group or a few thousand rows at a time. Only the text's column is read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from minilm.data.formats.records import Field, NoTextField, choose_field, to_item
from minilm.data.items import Item, Part
from minilm.errors import InputError, first_line

_PART_ROWS, _BATCH_ROWS = 1000, 256
_SHORT_BYTES = 256 << 20


def open_parquet(path: Path, text_field: str | None) -> list[Part]:
    with _reading(path, "Parquet"), pq.ParquetFile(path) as file:
        field = _choose(file.schema_arrow, lambda: file.iter_batches(100), path, text_field)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]

    def batches(indices: list[int]) -> Iterator[Any]:
        # Buffered, or a row group of gigabytes would be read at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(_BATCH_ROWS, indices, [field[0]], use_threads=False)

    parts = _parts([group.num_rows for group in groups], batches, partial(_items, path, "Parquet", field))
    short = all(group.total_byte_size < _SHORT_BYTES for group in groups)
    return [part._replace(short=short) for part in parts]


def open_arrow(path: Path, text_field: str | None) -> list[Part]:
    """The stream format that `datasets` writes, or the file format, which is also Feather."""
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
        field = _choose(schema, lambda: map(batch, range(len(rows))), path, text_field)
    return _parts(rows, lambda indices: map(batch, indices), partial(_items, path, "Arrow", field))


def _parts(
    rows: list[int], batches: Callable[[list[int]], Iterable[Any]], items: Callable[..., Iterator[Item]]
) -> list[Part]:
    """Neighbouring groups of rows, joined until each is worth opening."""
    parts, indices, first, count = [], [], 1, 0
    for index, size in enumerate(rows):
        indices.append(index)
        count += size
        if count >= _PART_ROWS or index == len(rows) - 1:
            parts.append(Part(partial(items, partial(batches, indices), first), rows=count))
            indices, first, count = [], first + count, 0
    return parts


def _items(path: Path, kind: str, field: Field, batches: Callable[[], Iterable[Any]], row: int) -> Iterator[Item]:
    with _reading(path, kind):
        for batch in batches():
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for value in batch.column(field[0]).slice(start, _BATCH_ROWS).to_pylist():
                    yield to_item((row, {field[0]: value}, 0), field, path, "row")
                    row += 1


def _choose(schema: Any, batches: Callable[[], Iterator[Any]], path: Path, text_field: str | None) -> Field:
    def example(kind: Any) -> Any:
        if pa.types.is_struct(kind):
            return {field.name: example(field.type) for field in kind}
        return "" if "string" in str(kind) and not pa.types.is_nested(kind) else None

    try:
        field = choose_field([example(pa.struct(list(schema)))], path, text_field)
    except NoTextField:  # a nested field is chosen by how much text it holds
        first = next(batches(), None)
        if first is None:
            raise
        field = choose_field(first.slice(0, 100).to_pylist(), path, text_field)
    if schema.names.count(field[0]) > 1:
        raise InputError(f"{path}: several columns are named {field[0]!r}; rename all but one")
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
