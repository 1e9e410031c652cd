"""Choosing a file's reader: by its first bytes, else by its extension, else by how its text begins.

A new format is a file here and a branch in `open_file`. It gives a `RangeReader` if it can seek, else `Part`s.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from minilm.data.formats import arrays, delimited, json_files, megatron, plain, text
from minilm.data.items import Item, Part, RangeReader, Reading, refuse_lfs_pointer
from minilm.errors import InputError
from minilm.files import reading

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_COLUMNAR = (".parquet", ".arrow", ".feather")
RECORDS = (*_JSON, *_TABLES, *_COLUMNAR, ".idx")
PROSE = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".rest", ".adoc", ".asciidoc", ".org", ".tex", ".textile")
SUFFIXES = (*RECORDS, *PROSE)  # the extensions that a folder is searched for
# Source files, which are text however much their first lines look like JSON or a table.
_CODE = """asm bash bat c cc cfg clj cmake cpp cs css cu cxx dart el erl ex f90 go groovy h hpp hs htm html ini java jl
js jsx kt lean lisp lua m ml nim php pl proto ps1 py pyi pyx r rb rs scala scm scss sh sql swift toml ts tsx v vb vue
xml yaml yml zig zsh"""
CODE = frozenset(f".{suffix}" for suffix in _CODE.split())
VALIDATION_SPLITS = ("validation", "valid", "val", "dev")


def usual_splits(flag: str) -> tuple[str, ...]:
    return ("train",) if flag == "data_path" else (*VALIDATION_SPLITS, "test")


def inner_name(path: Path) -> Path:
    """Return a file's name in lower case, without the extension of its compression."""
    name = Path(path.name.lower())
    return Path(name.stem) if name.suffix in text.ARCHIVE_SUFFIXES else name


def partner(path: Path, suffix: str) -> Path | None:
    """Return the file beside `path` that has this suffix, in lower or upper case. Token files come in such pairs."""
    return next(filter(Path.is_file, (path.with_suffix(suffix), path.with_suffix(suffix.upper()))), None)


def open_file(path: Path, how: Reading) -> RangeReader | list[Part]:
    suffix, last_suffix = inner_name(path).suffix, path.suffix.lower()
    with reading(path):
        with path.open("rb") as raw:
            start = raw.read(64 if how.as_release_1 else 1 << 16)
        refuse_lfs_pointer(path, start)
        if not start and last_suffix in (".bin", ".npy", *_COLUMNAR, *text.ARCHIVE_SUFFIXES):
            raise InputError(f"{path} is empty, which such a file never is; download or copy it again")
        index = partner(path, ".idx") if last_suffix == ".bin" else None
        if index:
            return megatron.TokenReader(path, index, how.piece_size)
        is_arrow = start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff"))
        if is_arrow or start.startswith(b"PAR1\x15") or suffix in _COLUMNAR:
            if last_suffix != suffix and not start.startswith(b"PAR1"):
                raise InputError(f"{path} must be unpacked, since its format is read by seeking")
            from minilm.data.formats import columnar  # pyarrow is slow to import

            is_parquet = start.startswith(b"PAR1") or (suffix == ".parquet" and not is_arrow)
            return (columnar.open_parquet if is_parquet else columnar.open_arrow)(path, how)
        if last_suffix == ".npy" or (last_suffix == ".bin" and b"\0" in start and not text.compression_of(start)):
            return arrays.ArrayReader(path, how.piece_size, how.end_id)

        file, head = text.open_text(path, text.compression_of(start), how.encoding)
        unfamiliar = suffix not in (*RECORDS, *(how.text_suffixes or (*PROSE, *CODE)))
        if suffix in _JSON or (unfamiliar and json_files.looks_like_json(head)):
            return json_files.open_json(file, head, how, is_jsonl=suffix in (".jsonl", ".ndjson"))
        if suffix in _TABLES or (unfamiliar and delimited.looks_like_a_table(file, head, how)):
            return delimited.open_delimited(file, head, how)
        return plain.open_plain(file, how)


def as_parts(reader: RangeReader | list[Part], size: int = 4 << 20) -> list[Part]:
    """Return a reader's parts. A file that can seek is cut into parts of `size` bytes."""
    if isinstance(reader, list):
        return reader

    def read(start: int) -> Iterator[Item]:
        with reading(reader.path):
            yield from reader.read(start, min(start + size, reader.size))

    starts = range(0, reader.size, size)
    return [Part(partial(read, at), min(size, reader.size - at), tokenised=reader.tokenised) for at in starts]
