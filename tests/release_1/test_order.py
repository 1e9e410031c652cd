"""At the real sizes of blocks, buffers and windows."""

import gzip
import hashlib
import json
from itertools import islice

import pytest

from minilm.data.packing import Packer
from minilm.data.tokenizer import Tokenizer
from minilm.data.validation import ValidationSet
from tests.saving import read_documents, save, sources

pytestmark = pytest.mark.slow
LINES = [f"line {index} " * (index % 50 + 1) for index in range(80_000)]


def digest(validation, window):
    order = repr([[piece.text for piece in validation.items()], [piece.text for piece in window.items]])
    return hashlib.sha256(order.encode()).hexdigest()[:16]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    (folder / "b.txt").write_bytes("\n".join(LINES).encode())
    (folder / "a.jsonl").write_bytes("\n".join(json.dumps({"text": line}) for line in LINES).encode())
    (folder / "c.txt.gz").write_bytes(gzip.compress((folder / "b.txt").read_bytes(), 0))
    save(folder / "d.arrow", LINES[:5000])
    return folder


def test_files_that_seek_keep_the_order_that_stored_runs_count_on(folder):
    """Positions in format 1 point into this order. If it changes, those runs no longer resume exactly."""
    training, validation = sources(folder / "[ab].*")[0].corpus.hold_out()
    assert digest(validation, next(training.windows(13, 1, 3, None))) == "2df38bb501ab6dec"


def test_files_that_are_read_forward_keep_it_too(folder):
    training, validation = sources(folder)[0].corpus.hold_out()
    assert digest(validation, next(islice(training.windows(None, 3, None), 9, None))) == "f8188d1841c061f7"


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.zst", ".csv", ".parquet"])
def test_the_length_of_real_text_is_estimated_from_a_sample(real_text, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("minilm.data.order.BUFFER_BYTES", 1 << 20)
    tokenizer = Tokenizer.load(str(real_text / "en-6400.tokenizer.json"))
    data = sources(save(tmp_path / f"a{suffix}", read_documents(real_text / "en.train.jsonl")[:1200]))
    packer = Packer(tokenizer, 32)
    assert packer.epoch_tokens(data[0]) == pytest.approx(ValidationSet(data, packer).tokens, rel=0.05)
