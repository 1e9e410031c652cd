"""Data sets of the `datasets` library, by name or as objects; and any other rows given from Python."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minilm.data.formats import VALIDATION_SPLITS, usual_splits
from minilm.data.formats.records import Record, field_of, to_items
from minilm.data.items import Parsed, Part, Piece, Reading, Tokens
from minilm.errors import InputError, MinilmError

_PART_ROWS, _MAX_PARTS = 1000, 1 << 16


class Rows(NamedTuple):
    parts: list[Part]
    total: int | None
    fingerprint: str
    files: Sequence[Path] = ()  # those that are known to lie on this machine
    validation: str | None = None  # the name of the split to validate on, where none was asked for


class _Shard(NamedTuple):
    rows: Callable[[], Iterable[Any]]
    name: str
    first: int = 1


def open_hub(name: str, flag: str, how: Reading) -> Rows:
    """Stream `hf:NAME[@REVISION][:CONFIGURATION[:SPLIT]]`. `datasets` itself retries a broken connection."""
    _, repository, configuration, split, *rest = *name.split(":"), "", ""
    if not repository or any(rest):
        raise InputError(
            f"--{flag} {name} is not of the form hf:NAME, hf:NAME:CONFIGURATION or hf:NAME:[CONFIGURATION]:SPLIT"
        )
    with reading_the_hub(name):
        import datasets

        path, _, revision = (repository, "", "") if Path(repository).is_dir() else repository.partition("@")
        if any(Path(path, file).exists() for file in ("state.json", "dataset_dict.json")):
            raise InputError(f"--{flag} {name} is a `save_to_disk` folder; give it without hf:")
        splits = datasets.load_dataset(path, configuration or None, revision=revision or None, streaming=True)
    validation = next((usual for usual in VALIDATION_SPLITS if usual in splits and len(splits) > 1 and not split), None)
    split = split or next((usual for usual in usual_splits(flag) if usual in splits), "")
    if not split and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        raise InputError(f"--{flag} {name}: give hf:{repository}:{configuration}:SPLIT, with one of {list(splits)}")
    dataset = splits[split]
    count = getattr((dataset.info.splits or {}).get(split), "num_examples", None) or None
    shards = [
        _Shard(partial(dataset.shard, dataset.num_shards, index), f"{name}, shard {index}")
        for index in range(dataset.num_shards)
    ]
    rows = _open(shards, name, count, how)
    rows = rows._replace(
        fingerprint=f"split {split} in {len(shards)} shard(s), {rows.fingerprint}",
        validation=validation and f"hf:{repository}:{configuration}:{validation}",
    )
    if not Path(repository).is_dir():
        return rows
    with reading_the_hub(name):
        files = datasets.load_dataset_builder(path, configuration or None).config.data_files[split]
    return rows._replace(files=[file for file in map(Path, files) if file.is_file()])


def open_rows(data: Any, how: Reading) -> Rows:
    """Open a `Dataset`, an `IterableDataset`, a list, or whatever gives the same strings or mappings each time."""
    name = "the given data"
    if isinstance(data, Mapping):
        raise InputError(f"data must be rows, not a mapping; give one of its values: {list(data)[:10]}")
    if isinstance(data, Iterator):
        raise InputError("data can be read only once; give a list, or `IterableDataset.from_generator(function)`")
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if isinstance(data, str | bytes) or not (indexed or isinstance(data, Iterable)):
        raise InputError(
            f"data must be a data set or a list of rows, not {type(data).__name__}; a path goes in data_path"
        )
    count = len(data) if isinstance(data, Sized) else None
    if not indexed or any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__):
        return _open([_Shard(lambda: data, name)], name, count, how)
    size = max(_PART_ROWS, len(data) // _MAX_PARTS)
    shards = [
        _Shard(partial(_slice, data, range(start, min(start + size, len(data)))), name, start + 1)
        for start in range(0, len(data), size)
    ]
    return _open(shards, name, count, how)


def _slice(data: Any, rows: range) -> Iterable[Any]:
    if hasattr(data, "__getitems__"):  # many rows at once, as a DataLoader would ask for them
        return (row for at in range(0, len(rows), 256) for row in data.__getitems__(list(rows[at : at + 256])))
    return (data[row] for row in rows)


def _open(shards: Sequence[_Shard], name: str, count: int | None, how: Reading) -> Rows:
    head = list(islice((record for shard in shards for record in _records(shard)), 100))
    field = field_of(head, name, how)
    items = list(to_items(head, field, name, "row"))
    texts = [item.text for item in items if isinstance(item, Piece)]
    texts += [str(item.ids.tolist()) for item in items if isinstance(item, Tokens)]
    texts += [repr(item.value) for item in items if isinstance(item, Parsed)]
    digest = hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]

    def part(shard: _Shard) -> Part:
        rows = (count or 0) / len(shards)
        return Part(lambda: to_items(_records(shard), field, shard.name, "row"), rows=rows, tokenised=field.ids)

    return Rows(list(map(part, shards)), count, f"{'uncounted' if count is None else count} rows that begin {digest}")


def _records(shard: _Shard) -> Iterator[Record]:
    with reading_the_hub(shard.name):
        for number, row in enumerate(shard.rows(), shard.first):
            yield number, row, 0


@contextmanager
def reading_the_hub(name: str) -> Iterator[None]:
    """Turn any failure into an `InputError`, which every rank is told of. Its cause stays attached."""
    try:
        yield
    except MinilmError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {name}: {type(error).__name__}: {' '.join(str(error).split())[:500]}") from error
