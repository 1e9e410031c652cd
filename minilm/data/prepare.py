"""Writing text as token files."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from minilm.data.formats.megatron import TokenWriter
from minilm.data.packing import encode
from minilm.data.survey import Pass
from minilm.errors import InputError
from minilm.storage import staged
from minilm.tokenizer import Tokenizer


def prepare(
    chunks: Pass, tokenizer: Tokenizer, ids_path: Path, index_path: Path, max_bad_records: float
) -> tuple[int, int]:
    """The numbers of documents and tokens. The tokenizer uses all cores, while this thread reads and writes."""
    documents = tokens = 0
    with _published(ids_path, index_path) as (ids_file, index_file), ThreadPoolExecutor(2) as pool:
        writer = TokenWriter(ids_file, tokenizer.vocab_size)
        jobs = (
            (pool.submit(encode, pieces, tokenizer), [piece.ends_document for piece in pieces]) for pieces in chunks
        )
        ahead = deque(islice(jobs, 2))
        while ahead:
            encoding, ends = ahead.popleft()
            ahead.extend(islice(jobs, 1))
            ids, lengths = encoding.result()
            writer.add(ids, lengths, ends)
            documents, tokens = documents + sum(ends), tokens + len(ids)
        chunks.check(max_bad_records)
        writer.write_index(index_file)
    return documents, tokens


@contextmanager
def _published(ids_path: Path, index_path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    try:
        with (
            staged(index_path) as stage,
            (stage / ids_path.name).open("wb") as ids_file,
            (stage / index_path.name).open("wb") as index_file,
        ):
            yield ids_file, index_file
    except OSError as error:
        raise InputError(f"cannot write {ids_path}: {error.strerror}; make room, or change --out") from None
