"""The batches that release 1 gave, and its positions in the data. Stored runs resume exactly only while these hold.

`batches.json` was written by that release. Never write it again.
"""

import gzip
import hashlib
import json
from pathlib import Path

import pytest

from minilm import Config, PackedDataset
from minilm.cli import main
from minilm.data.held_out import open_data
from minilm.run.migrate import data_of_position
from tests.helpers import documents
from tests.saving import as_text, save

HERE = Path(__file__).parent
TOKENIZER = str(HERE / "incident/run/tokenizer.json")
TEXTS = documents(1500)
RECORDS = ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.arrow", "a.feather"]
ARCHIVES = ["a.jsonl.gz", "a.jsonl.zst", "a.csv.bz2", "a.json.xz"]
CASES = {
    **{
        name: {"data_path": name}
        for name in [*RECORDS, *ARCHIVES, "a.txt", "a.txt.gz", "utf-16.txt", "excel.csv", "ids"]
    },
    "gb18030": {"data_path": "gb18030.jsonl", "encoding": "gb18030"},
    "bad records": {"data_path": "bad.jsonl"},
    "split": {"data_path": "ids", "split": "8,1,1"},
    "val_path": {"data_path": "a.jsonl", "val_path": "a.parquet", "eval_tokens": 3000},
    "files that seek": {"data_path": ["a.jsonl", "a.txt"], "document_mask": True, "seed": 7},
    "files of both kinds": {"data_path": ["a.jsonl", "a.txt", "a.csv"], "epochs": 1},
    "mix": {"data_path": [3, "a.jsonl", 1, "a.jsonl.gz", "a.arrow", 2, "ids"], "document_mask": True},
    "rows": {},
}


def write_files(folder):
    book = "\n".join(TEXTS)
    for name in RECORDS + ARCHIVES:
        save(folder / name, TEXTS)
    save(folder / "bad.jsonl", [None, *TEXTS[:700], "", *TEXTS[700:]])
    for name, content in {
        "a.txt": book.encode(),
        "a.txt.gz": gzip.compress(book.encode(), 0),  # its size sets that of a piece, and must not depend on zlib's
        "utf-16.txt": book.replace("\n", "\r\n").encode("utf-16"),
        "excel.csv": ("A title\n\n" + as_text(TEXTS, ".csv")).replace("\n", "\r\n").encode("utf-8-sig"),
        "gb18030.jsonl": as_text(TEXTS, ".jsonl").encode("gb18030"),
    }.items():
        (folder / name).write_bytes(content)
    main(["prepare", "--data_path", str(folder / "a.jsonl"), "--tokenizer", TOKENIZER, "--out", str(folder / "ids")])
    return folder


def digest(case, small_windows, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        as_stored = data_of_position({})
        patch.setattr("minilm.trainer.dataset.open_data", lambda *args: open_data(*args[:3], as_stored))
        if small_windows:  # as many windows and buffers as large data has
            patch.setattr("minilm.data.order.WINDOW_BYTES", 8000)
            patch.setattr("minilm.data.order.BUFFER_BYTES", 60_000)
            patch.setattr("minilm.data.order.BLOCK_BYTES", 256)
        config = Config(**{"tokenizer": TOKENIZER, "max_seq_len": 64, "batch_size": 48, "epochs": 2} | CASES[case])
        dataset, seen = PackedDataset(config, data=TEXTS if case == "rows" else None), []
        dataset.load_state_dict({"step": 0, "data": []})
        for batch in dataset:
            seen.append([[each.tolist() for each in batch.tensors().values()], dataset.state_dict()])
        seen += [[each.tolist() for each in batch.tensors().values()] for batch in dataset.validation()]
    text = json.dumps(seen, sort_keys=True).replace(str(folder), "")
    return f"{len(seen)} batches, {hashlib.sha256(text.encode()).hexdigest()[:16]}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("formats"))


@pytest.mark.parametrize("case", CASES)
def test_batches_and_positions_are_release_1s(folder, case):
    expected = json.loads((HERE / "batches.json").read_bytes())[case]
    assert [digest(case, small_windows, folder) for small_windows in (False, True)] == expected


def test_a_position_that_a_loop_has_saved_keeps_its_order(folder, monkeypatch):
    monkeypatch.setattr("minilm.data.order.BUFFER_BYTES", 60_000)
    config = Config(data_path=folder / "a.jsonl.gz", tokenizer=TOKENIZER, max_seq_len=64, max_steps=2)
    new, old, again = (PackedDataset(config) for _ in range(3))
    old.load_state_dict({"step": 0, "data": []})
    batches = iter(old)
    assert not next(batches).tokens.equal(next(iter(new)).tokens)
    again.load_state_dict(old.state_dict())
    assert next(iter(again)).tokens.equal(next(batches).tokens)
