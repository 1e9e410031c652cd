"""Data as other trainers' users have it: with markers, as ids, over several fields, or easy to misread."""

import json
import math
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from minilm import Config, InputError, PackedDataset
from minilm.cli import main
from minilm.data.choices import Choices
from minilm.data.new_tokenizer import train_tokenizer
from minilm.data.packing import Packer, pack, unpack
from minilm.data.sources import open_sources
from minilm.data.tokenizer import Tokenizer
from minilm.data.validation import ValidationSet
from tests.helpers import curve, documents, fit, metrics, write_jsonl
from tests.release_1 import store_as_release_1
from tests.saving import PACKERS, read_all, read_documents, save

START = "<|im_start|>"


@pytest.fixture(scope="module")
def chat_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "tokenizer.json"
    path.write_text(train_tokenizer(documents(100), 300).definition, encoding="utf-8")
    return str(path)


@pytest.fixture
def inspect(capsys, caplog):
    """The figures, and the warnings."""

    def run(*args):
        caplog.clear()
        capsys.readouterr()
        assert main(["inspect", "--json", "--data_path", *map(str, args)]) == 0
        return json.loads(capsys.readouterr().out), caplog.text

    return run


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    path.write_bytes(PACKERS.get(path.suffix, bytes)(text.encode()))
    return path


def test_a_long_text_has_one_start_token(tmp_path, chat_file):
    for name in ("a.txt", "a.txt.gz"):
        items = read_all(written(tmp_path / name, "\n".join(documents(300))))
        ids = unpack(pack(items, Tokenizer.load(chat_file, bos_token=START))).tolist()
        assert len(items) > 10 and (ids[0], ids.count(1), ids.count(0)) == (1, 1, 1)


def save_ids(path, rows):
    ids = np.concatenate(rows)
    kind = path.stem
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"input_ids": rows}), path)
    elif path.suffix == ".jsonl":
        padded = [{"input_ids": [*row, 9, 9], "attention_mask": [1] * len(row) + [0, 0]} for row in rows]
        path.write_text("".join(json.dumps(record) + "\n" for record in padded))
    elif kind == "array":
        np.save(path, ids.astype(">i4")[None])
    elif kind.startswith("llmc"):
        header = np.zeros(256, "<i4")
        header[:3] = (20240520, 1, len(ids)) if kind == "llmc" else (20240801, 7, len(ids))
        path.write_bytes(header.tobytes() + ids.astype("<u2" if kind == "llmc" else "<u4").tobytes())
    else:
        ids.astype(kind).tofile(path)
    return path


ID_FILES = ["uint16.bin", "uint32.bin", "int64.bin", "uint16.npy", "llmc.bin", "llmc3.bin", "array.npy"]


@pytest.mark.parametrize("name", [*ID_FILES, "a.parquet", "a.jsonl"])
def test_ids_are_read_as_they_are(tmp_path, tokenizer, tokenizer_file, make_config, inspect, name):
    rows = [[*tokenizer.encode(text), tokenizer.eos_id] for text in documents(300)]
    path = save_ids(tmp_path / name, rows)
    assert np.concatenate([item.ids for item in read_all(path)]).tolist() == [each for row in rows for each in row]
    figures, warnings = inspect(path, "--tokenizer", tokenizer_file)
    assert (figures["documents"], figures["bytes"], warnings) == (300, len("".join(documents(300)).encode()), "")
    config = make_config(data_path=path, document_mask=True, split="9,1" if name in ID_FILES else None)
    batch = next(iter(PackedDataset(config)))
    after_an_end = batch.positions[:, 1:][batch.tokens[:, :-1] == tokenizer.eos_id]
    assert after_an_end.tolist() and not after_an_end.any()
    assert math.isfinite(metrics(fit(replace(config, max_steps=1)))[0]["val_bpb"])


def test_ids_from_python_and_in_a_folder(tmp_path, make_config):
    rows = [{"input_ids": np.arange(index % 50 + 1)} for index in range(200)]
    assert next(iter(PackedDataset(make_config(), data=rows))).tokens.max() < 50
    for name in ID_FILES:
        save_ids(tmp_path / name, [[1, 2, 3]])
    written(tmp_path / "a.txt", "text")
    assert read_documents(tmp_path) == ["text"] and len(read_all(tmp_path / "*.bin")) == 5


@pytest.mark.parametrize(
    ("name", "message"), [("llmc.bin", "promises 3 ids"), ("uint16.bin", "odd number"), ("array.npy", "truncated")]
)
def test_ids_that_are_cut_short(tmp_path, name, message):
    path = save_ids(tmp_path / name, [[1, 2, 3]])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=message):
        read_all(path)


ENTRIES = [
    {"title": "A", "summary": "", "parts": [{"head": "h1", "body": "b1"}, {"head": None, "body": "b2"}], "tags": ["x"]},
    {"title": "B", "summary": "s", "parts": [], "tags": ["y", "z"]},
]


@pytest.mark.parametrize("field", ["title+text", "title+text+title", "title+text.part"])
def test_a_join_takes_each_of_a_tables_cells_once_and_whole(tmp_path, field):
    assert read_documents(written(tmp_path / "a.csv", "title,text\nT,body\n"), text_field=field) == ["T\nbody"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_fields_and_lists_are_joined(tmp_path, inspect, name):
    path = written(tmp_path / name, ENTRIES if name == "a.json" else "\n".join(map(json.dumps, ENTRIES)))
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(ENTRIES), path)
    assert read_documents(path, text_field="title+summary+parts.head+parts.body") == ["A\nh1\nb1\nb2", "B\ns"]
    assert read_documents(path, text_field="parts.body") == ["b1\nb2"]
    assert read_documents(path, text_field="tags") == ["x", "y\nz"]
    assert "--text_field title+summary+parts.body" in inspect(path, "--text_field", "title,summary,parts.body")[1]
    assert "no 'sumary'" in inspect(path, "--text_field", "title+sumary")[1]


def test_columns_are_joined_and_a_name_may_have_a_plus(tmp_path):
    path = written(tmp_path / "a.csv", "q,a,c++\nwhy,because,x\n,alone,y\n")
    assert read_documents(path, text_field="q+a") == ["why\nbecause", "alone"]
    assert read_documents(path, text_field="c++") == ["x", "y"]


def test_blank_rows_are_counted_and_hide_no_damage(tmp_path, inspect):
    texts = [each for text in documents(120) for each in ("", text, text)]
    figures, warnings = inspect(save(tmp_path / "a.parquet", texts))
    assert (figures["documents"], figures["skipped"], warnings) == (240, {"empty text": 120}, "")
    with pytest.raises(InputError, match=r"such as .* row 361: null text"):
        read_all(save(tmp_path / "b.parquet", texts + [None] * 10))


def test_dates_beyond_pythons_years_are_not_read(tmp_path):
    when = pa.array([2**60], pa.timestamp("us"))
    pq.write_table(
        pa.table({"page": pa.StructArray.from_arrays([when, ["kept"]], ["at", "text"])}), tmp_path / "a.parquet"
    )
    assert read_documents(tmp_path / "a.parquet") == ["kept"]
    pq.write_table(pa.table({"at": when, "n": [1]}), tmp_path / "b.parquet")
    with pytest.raises(InputError, match=r"none of \['at', 'n'\]"):
        read_all(tmp_path / "b.parquet")


DIALOGUE = ['"I never went back, and', "Second.", 'he said goodbye."', "Fourth."]
UNQUOTED = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(DIALOGUE))
RECORDS = [{"id": 1, "text": "first one"}, {"id": 2, "text": "second one"}]
BOTH = ["first one", "second one"]


@pytest.mark.parametrize(
    ("name", "content", "advice", "expected"),
    [
        ("a.tsv", UNQUOTED, {"quoting": "none"}, DIALOGUE),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', {"quoting": "csv"}, ["a\n2\tb"]),
        ("a.json", {"text": "About", "data": RECORDS}, {"text_field": "data.text"}, BOTH),
        ("a.json.gz", json.dumps({"set": {"rows": RECORDS}}), {"text_field": "set.rows.text"}, BOTH),
        ("a.json", {"id": {"0": 1, "1": 2}, "text": dict(zip("01", BOTH, strict=True))}, {}, BOTH),
        ("a.json", json.dumps({"body": dict(zip("01", BOTH, strict=True))}), {"text_field": "body"}, BOTH),
        ("a.json", dict(enumerate(RECORDS)), {}, BOTH),
        ("a.json", {"id": [1, 2], "text": BOTH}, {}, BOTH),
        ("a.csv", "id,text\n1,a\nText,ID\nb,2\nid,kind,text\n3,x,c\n", {}, ["a", "b", "c"]),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_file_is_read_rightly_or_gives_advice_that_works(tmp_path, name, content, advice, expected):
    path = written(tmp_path / name, content)
    for flag, value in advice.items():
        with pytest.raises(InputError, match=f"--{flag} .*{value}"):
            read_all(path)
    assert read_documents(path, **advice) == expected


def test_a_stored_run_keeps_its_reading_under_a_warning(tmp_path, make_config, caplog, monkeypatch):
    rows = "".join(f"{index}\t{text}\n" for index, text in enumerate(documents(200)))
    swapped = "".join(f"{text}\t{index}\n" for index, text in enumerate(documents(200, seed=1)))
    path = written(tmp_path / "a.tsv", f"id\ttext\n{rows}text\tid\n{swapped}")
    with monkeypatch.context() as patch:
        patch.setattr("minilm.data.sources.Choices", partial(Choices, as_release_1=True))
        at_once = fit(make_config("a", data_path=path, max_steps=4))
        store_as_release_1(fit(make_config("b", data_path=path, max_steps=4, stop_step=2)))
        assert read_documents(written(tmp_path / "b.tsv", UNQUOTED))[1:] == ["Fourth."]
    caplog.clear()
    resumed = curve(fit(make_config("b", data_path=path, max_steps=4)))
    assert "line 202: the columns change" in caplog.text
    assert resumed == curve(at_once) != curve(fit(make_config("new", data_path=path, max_steps=4)))


@pytest.mark.parametrize("last", ["c.jsonl", "c.jsonl.gz"])
def test_every_validation_file_has_its_share(tmp_path, tokenizer, last):
    paths = [
        save(tmp_path / name, [word] * count)
        for name, word, count in (("a.jsonl", "A", 900), ("b.jsonl", "B", 10), (last, "C", 900))
    ]
    sources = open_sources(Config(val_path=paths), "val_path")
    for limit, expected in ((420, [100, 10, 100]), (10**6, [900, 10, 900])):
        data = ValidationSet(sources, Packer(tokenizer, 16), limit)
        seen = Counter(each for batch in data.batches(4) for each in batch.targets.flatten().tolist())
        assert [seen[tokenizer.encode(word)[0]] for word in "ABC"] == expected and data.bytes == sum(expected)


@pytest.mark.parametrize("eval_tokens", [0, 50])
def test_lost_text_is_named_and_does_not_flatter_bits_per_byte(tmp_path, make_config, caplog, eval_tokens):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "</s>": 1, "a": 2}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<unk>", "</s>"])
    words.save(str(tmp_path / "words.json"))
    path = write_jsonl(tmp_path / "a.jsonl", ["a 話說天下大勢"] * 4000)
    other = write_jsonl(tmp_path / "b.jsonl", ["a 天下大勢話說"] * 40)
    config = fit(
        make_config(data_path=path, val_path=other, tokenizer=tmp_path / "words.json", eval_tokens=eval_tokens)
    )
    assert "loses 95.0% of the bytes" in caplog.text  # the 18 of the Chinese, and the space
    assert 8 * 19 / 20 < metrics(config)[-1]["val_bpb"] < 8
