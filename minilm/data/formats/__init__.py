"""Which reader a file gets: by its first bytes, else by its extension, else by how its text begins."""

from pathlib import Path

from minilm.data.formats import compression, delimited, jsons, megatron, plain, textfile
from minilm.data.items import Part, RangeReader, refuse_a_pointer
from minilm.errors import InputError
from minilm.storage import reading

_JSON, _TABLES, _TEXT = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md", ".markdown")
_COLUMNAR = (".parquet", ".arrow", ".feather")
SUFFIXES = (*_JSON, *_TEXT, *_TABLES, *_COLUMNAR, ".idx")


def inner_name(path: Path) -> Path:
    """In lower case, and without the extension of a compression."""
    name = Path(path.name.lower())
    return Path(name.stem) if name.suffix in compression.SUFFIXES else name


def open_file(path: Path, text_field: str | None, encoding: str | None, piece_size: int) -> RangeReader | list[Part]:
    suffix = inner_name(path).suffix
    with reading(path):
        with path.open("rb") as raw:
            start = raw.read(64)
        refuse_a_pointer(path, start)
        if not start and path.suffix.lower() in (".bin", *_COLUMNAR, *compression.SUFFIXES):
            raise InputError(f"{path} is empty, which such a file never is; download or copy it again")
        if path.suffix.lower() == ".bin" and (megatron.partner(path, ".idx") or b"\0" in start):
            return megatron.TokenReader(path, piece_size)
        is_arrow = start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff"))
        if is_arrow or start.startswith(b"PAR1\x15") or suffix in _COLUMNAR:
            if path.suffix.lower() != suffix and not start.startswith(b"PAR1"):
                raise InputError(f"{path} must be unpacked, since its format is read by seeking")
            from minilm.data.formats import columnar  # pyarrow takes a while to import

            is_parquet = start.startswith(b"PAR1") or (suffix == ".parquet" and not is_arrow)
            return (columnar.open_parquet if is_parquet else columnar.open_arrow)(path, text_field)

        file, head = textfile.open_text(path, encoding)
        unfamiliar = suffix not in SUFFIXES
        if suffix in _JSON or (unfamiliar and jsons.looks_like_json(head)):
            return jsons.open_json(file, head, text_field)
        if suffix in _TABLES or (unfamiliar and delimited.looks_like_a_table(file, head, text_field)):
            return delimited.open_delimited(file, head, text_field)
        return plain.open_plain(file, piece_size)
