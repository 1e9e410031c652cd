"""Which reader a file gets: by its first bytes, else by its extension, else by how its text begins.

A new format is a file here and a branch in `open_file`. It gives a `RangeReader` if it can seek, else `Part`s.
"""

from pathlib import Path

from minilm.data.formats import records, text
from minilm.data.items import Part, RangeReader, refuse_lfs_pointer
from minilm.errors import InputError
from minilm.files import reading

_JSON, _TABLES, _TEXT = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md", ".markdown")
_COLUMNAR = (".parquet", ".arrow", ".feather")
SUFFIXES = (*_JSON, *_TEXT, *_TABLES, *_COLUMNAR, ".idx")
USUAL_SPLITS = {"data_path": ("train",), "val_path": ("validation", "valid", "val", "dev", "test")}


def inner_name(path: Path) -> Path:
    """In lower case, and without the extension of a compression."""
    name = Path(path.name.lower())
    return Path(name.stem) if name.suffix in text.ARCHIVE_SUFFIXES else name


def partner(path: Path, suffix: str) -> Path | None:
    """Of a pair of token files, the one with this suffix, in either case."""
    return next(filter(Path.is_file, (path.with_suffix(suffix), path.with_suffix(suffix.upper()))), None)


def open_file(path: Path, text_field: str | None, encoding: str | None, piece_size: int) -> RangeReader | list[Part]:
    suffix = inner_name(path).suffix
    with reading(path):
        with path.open("rb") as raw:
            start = raw.read(64)
        refuse_lfs_pointer(path, start)
        if not start and path.suffix.lower() in (".bin", *_COLUMNAR, *text.ARCHIVE_SUFFIXES):
            raise InputError(f"{path} is empty, which such a file never is; download or copy it again")
        if path.suffix.lower() == ".bin" and (partner(path, ".idx") or b"\0" in start):
            from minilm.data.formats.megatron import TokenReader

            return TokenReader(path, piece_size)
        is_arrow = start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff"))
        if is_arrow or start.startswith(b"PAR1\x15") or suffix in _COLUMNAR:
            if path.suffix.lower() != suffix and not start.startswith(b"PAR1"):
                raise InputError(f"{path} must be unpacked, since its format is read by seeking")
            from minilm.data.formats import columnar

            is_parquet = start.startswith(b"PAR1") or (suffix == ".parquet" and not is_arrow)
            return (columnar.open_parquet if is_parquet else columnar.open_arrow)(path, text_field)

        file, head = text.open_text(path, encoding)
        unfamiliar = suffix not in SUFFIXES
        if suffix in _JSON or (unfamiliar and records.looks_like_json(head)):
            return records.open_json(file, head, text_field)
        if suffix in _TABLES or unfamiliar:
            from minilm.data.formats import delimited

            if suffix in _TABLES or delimited.looks_like_a_table(file, head, text_field):
                return delimited.open_delimited(file, head, text_field)
        return text.open_plain(file, piece_size)
