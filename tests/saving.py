"""Documents in every form that minilm reads, each written by the library that people write it with."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from minilm import Config
from minilm.data.items import Piece, Skipped
from minilm.data.sources import check_samples, open_sources

PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
RECORD_FORMATS = [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"]


def as_text(texts, suffix):
    records = [{"id": index, "text": text} for index, text in enumerate(texts)]
    if suffix == ".jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    if suffix == ".json":
        return json.dumps(records, ensure_ascii=False, indent=1)
    table = io.StringIO()
    writer = csv.DictWriter(table, ["id", "text"], delimiter="," if suffix == ".csv" else "\t", lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return table.getvalue()


def save(path, texts):
    table = pa.table({"id": range(len(texts)), "text": pa.array(texts, pa.string())})
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=70)
    elif path.suffix == ".feather":
        pa.feather.write_feather(table, path, chunksize=70)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix in PACKERS:
        path.write_bytes(PACKERS[path.suffix](as_text(texts, path.suffixes[-2]).encode()))
    else:
        path.write_bytes(as_text(texts, path.suffix).encode())
    return path


def sources(*paths, **settings):
    return open_sources(Config(data_path=list(paths), **settings), "data_path")


def read_all(*paths, **settings):
    (source,) = sources(*paths, **settings)
    check_samples([source], "data_path", 0.01)
    return list(source.corpus.items())


def whole_documents(items):
    found = [""]
    for item in items:
        if isinstance(item, Piece):
            found[-1:] = [found[-1] + item.text, *[""] * item.ends_document]
    assert not found.pop(), "the last document has no end"
    return found


def read_documents(*paths, **settings):
    return whole_documents(read_all(*paths, **settings))


def complaints(items):
    return [item.describe().split(", ", 1)[1] for item in items if isinstance(item, Skipped)]
