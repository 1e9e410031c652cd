import gzip
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm import Config, InputError
from minilm.data import open_corpora, open_corpus, readers
from minilm.data.files import standard_library
from minilm.data.readers import JsonlReader, Piece, Skipped, TextReader
from tests.helpers import documents, write_jsonl

PROPERTY = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TEXTS = ["first\nline", "猫 \u2028 naïve", 'a "quote"']
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read_all(*paths, **settings):
    corpus = open_corpus(Config(data_path=list(paths), **settings), "data_path")
    return list(corpus.read(corpus.blocks))


def in_ranges(reader, size, cuts):
    return [
        item
        for start, stop in pairwise(sorted({0, size, *(cut % size for cut in cuts)}))
        for item in reader.read(start, stop)
    ]


@PROPERTY
@given(texts=st.lists(st.text().filter(str.strip), min_size=1), cuts=st.lists(st.integers(0, 999)))
def test_any_ranges_of_jsonl_give_each_document_once(tmp_path_factory, texts, cuts):
    path = write_jsonl(tmp_path_factory.getbasetemp() / "ranges.jsonl", texts)
    assert [piece.text for piece in in_ranges(JsonlReader(path, None), path.stat().st_size, cuts)] == texts


@PROPERTY
@given(
    parts=st.lists(st.sampled_from(["a", "word", " ", "\n", "\r\n", "猫", "👩"]), max_size=200),
    piece_size=st.integers(10, 40),
    cuts=st.lists(st.integers(0, 999)),
)
def test_any_ranges_of_text_give_the_document_once(tmp_path_factory, parts, piece_size, cuts):
    path, text = tmp_path_factory.getbasetemp() / "ranges.txt", "x" + "".join(parts)
    path.write_bytes(text.encode())
    pieces = in_ranges(TextReader(path, piece_size), path.stat().st_size, cuts)
    assert "".join(piece.text for piece in pieces) == text.replace("\r\n", "\n")
    assert [piece.ends_document for piece in pieces] == [False] * (len(pieces) - 1) + [True]


def test_cutting_a_text_changes_none_of_its_tokens(tmp_path, tokenizer):
    text = "\n\n  ".join(documents(300))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    pieces = read_all(tmp_path / "book.txt")
    assert len(pieces) > 50
    assert [token for piece in pieces for token in tokenizer.encode(piece.text)] == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", "\ufeff" + CLEAN),
        ("crlf.jsonl", CLEAN.replace("\n", "\r\n")),
        ("blank lines.jsonl", "\n" + CLEAN.replace("\n", "\n \n")),
        ("unended.JSONL", CLEAN.rstrip()),
        ("lines.json", CLEAN),
        ("语料.dump", CLEAN),
        ("content.jsonl", CLEAN.replace('"text"', '"id": 1, "Content"')),
    ],
)
def test_jsonl_as_it_is_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [piece.text for piece in read_all(tmp_path / name)] == TEXTS


def test_bad_records_are_skipped_with_their_line(tmp_path):
    bad = [
        b'{"text": null}',
        b'{"text": " "}',
        b'{"text": 5}',
        b'{"text',
        b"[1]",
        b"{}",
        b'"\xff"',
        rb'{"text": "\ud800"}',
    ]
    (tmp_path / "a.jsonl").write_bytes(CLEAN.encode() + b"\n".join(bad))
    items = read_all(tmp_path / "a.jsonl")
    assert [item.text for item in items if isinstance(item, Piece)] == TEXTS
    assert [str(item).split(", ")[-1] for item in items if isinstance(item, Skipped)] == [
        *("line 4: null text", "line 5: empty text", "line 6: text is not a string", "line 7: broken JSON"),
        *("line 8: not a JSON object", "line 9: no field 'text'", "line 10: not UTF-8"),
        "line 11: half of a surrogate pair",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "is empty"),
        ("a.jsonl", b"\n\n", "no usable document"),
        ("a.jsonl", b"plain words\n", "line 1: broken JSON"),
        ("a.jsonl", b'{"body": "x", "id": 1}', r"--text_field one of \['body', 'id'\]"),
        ("a.jsonl", b'{"Text": "x", "content": "y"}', "several"),
        ("a.jsonl", CLEAN.encode() + b'{"text": null}\n' * 10, "over 1%.*line 4"),
        ("a.jsonl", CLEAN.encode("utf-16"), "UTF-16"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.json", b'[\n{"text": "x"}\n]', "JSON array"),
        ("a.txt", "one\n三國".encode("gb18030"), "line 2: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode(), mtime=0), "neither JSONL nor plain text"),
        ("a.csv", b"text\nx\n", "neither JSONL nor plain text"),
    ],
)
def test_unusable_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_all(tmp_path / name)


def test_an_oversized_record_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_BYTES", 1000)
    first, skipped, last = read_all(write_jsonl(tmp_path / "a.jsonl", ["short", "long" * 900, "again"]))
    assert (first.text, last.text) == ("short", "again") and "line 2: longer than" in str(skipped)


def test_a_bad_byte_costs_only_its_piece(tmp_path):
    (tmp_path / "book.txt").write_bytes(b"a line\n" * 5000 + b"caf\xe9\n" + b"a line\n" * 5000)
    items = read_all(tmp_path / "book.txt")
    assert [str(item).split(", ")[-1] for item in items if isinstance(item, Skipped)] == ["line 5001: not UTF-8"]
    assert sum(item.text.count("line") for item in items if isinstance(item, Piece)) > 9800


def test_a_wrong_file_is_refused_before_training_reaches_it(tmp_path, monkeypatch):
    monkeypatch.setattr("minilm.data.corpus.SAMPLE_BYTES", 1)
    write_jsonl(tmp_path / "a.jsonl", documents(500))
    (tmp_path / "stats.json").write_text('{"count": 500}')
    with pytest.raises(InputError, match=r"stats\.json has no field"):
        open_corpus(Config(data_path=tmp_path), "data_path")


def test_a_recursive_glob_leaves_out_run_folders(tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("a.jsonl", "out/metrics.jsonl", "out/run.json"):
        write_jsonl(tmp_path / name, [name])
    assert [piece.text for piece in read_all(tmp_path / "**/*.json*")] == ["a.jsonl"]


def test_folders_and_globs_are_read_in_order_without_strays(tmp_path):
    for name in ("b.txt", "a/z.md", "a/y.txt", ".DS_Store", "._b.txt", "README.md", "x.png", "out/run.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for paths in ([tmp_path], [tmp_path / "a/*.*", tmp_path / "b.txt", tmp_path / "a/y.txt"], [tmp_path / "*"]):
        assert [piece.text for piece in read_all(*paths)] == ["a/y.txt", "a/z.md", "b.txt"]


def test_validation_files_are_taken_out_of_training(tmp_path):
    train, val = (write_jsonl(tmp_path / name, documents(5)) for name in ("train.jsonl", "val.jsonl"))
    assert [corpus.files for corpus in open_corpora(Config(data_path=tmp_path, val_path=val))] == [[train], [val]]
    with pytest.raises(InputError, match="covers all"):
        open_corpora(Config(data_path=val, val_path=val))


def test_the_built_in_corpus_is_the_standard_library():
    files = standard_library()
    assert files == sorted(files)
    assert any(file.match("json/decoder.py") for file in files)
    assert not any(file.match(f"{name}/*") for file in files for name in ("test", "tests", "site-packages/*"))
    assert 5e6 < sum(file.stat().st_size for file in files) < 25e6
