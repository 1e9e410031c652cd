import csv
import gzip
import io
import json
import tarfile
import zipfile
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm import InputError
from minilm.data.encoding import encode_pieces
from minilm.data.formats import open_file
from minilm.data.items import Piece, Reading
from tests.helpers import documents, write_jsonl
from tests.saving import (
    PACKERS,
    RECORD_FORMATS,
    as_text,
    complaints,
    read_all,
    read_documents,
    save,
    sources,
    whole_documents,
)

PROPERTY = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TEXTS = ["first\nline, and; more", "猫 \u2028 naïve", '"a" quote\tand tab', "None"]
JSONL, CSV, TSV, ARRAY = (as_text(TEXTS, suffix) for suffix in (".jsonl", ".csv", ".tsv", ".json"))
CHINESE = ["三國演義第一回", "話說天下大勢，分久必合", "联通"]


def in_ranges(reader, cuts):
    ends = sorted({0, reader.size, *(cut % reader.size for cut in cuts)})
    return [item for start, stop in pairwise(ends) for item in reader.read(start, stop)]


def written(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@PROPERTY
@given(texts=st.lists(st.text().filter(str.strip), min_size=1), cuts=st.lists(st.integers(0, 999)))
def test_any_ranges_of_jsonl_give_each_document_once(tmp_path_factory, texts, cuts):
    path = write_jsonl(tmp_path_factory.getbasetemp() / "ranges.jsonl", texts)
    assert [piece.text for piece in in_ranges(open_file(path, Reading()), cuts)] == texts


@pytest.mark.parametrize("suffix", [*RECORD_FORMATS, ".jsonl.gz"])
@PROPERTY
@given(
    texts=st.lists(
        st.text(st.sampled_from('a ,;"\\\t\n\u2028\x85猫[]{}') | st.characters(min_codepoint=32, codec="utf-8")).filter(
            str.strip
        ),
        min_size=1,
    )
)
def test_any_documents_come_back_exactly(tmp_path_factory, suffix, texts):
    assert read_documents(save(tmp_path_factory.getbasetemp() / f"any{suffix}", texts)) == texts


@PROPERTY
@given(
    parts=st.lists(st.sampled_from(["a", "word", " ", "\n", "\r\n", "猫", "👩", "，"]), max_size=200),
    piece_size=st.integers(10, 40),
    cuts=st.lists(st.integers(0, 999)),
)
def test_any_pieces_of_a_text_give_the_document_once(tmp_path_factory, parts, piece_size, cuts):
    folder, text = tmp_path_factory.getbasetemp(), "x" + "".join(parts)
    seeking = in_ranges(open_file(written(folder, "ranges.txt", text), Reading(piece_size=piece_size)), cuts)
    (part,) = open_file(written(folder, "forward.txt", text.encode("utf-16")), Reading(piece_size=piece_size))
    for pieces in (seeking, list(part.read())):
        assert whole_documents(pieces) == [text.replace("\r\n", "\n")]
        assert max(len(piece.text) for piece in pieces) <= 2 * piece_size


@pytest.mark.parametrize("name", ["book.txt", "book.txt.gz", "book.jsonl"])
def test_cutting_a_long_document_changes_none_of_its_tokens(tmp_path, tokenizer, name, monkeypatch):
    monkeypatch.setattr("minilm.data.encoding._BOOK", 1000)
    monkeypatch.setattr("minilm.data.encoding._LONG_TEXT", 1000)
    monkeypatch.setattr("minilm.data.encoding._CHUNK", 400)
    text, sizes = "\n\n  ".join(documents(300)), []
    content = {"book.txt": text, "book.txt.gz": gzip.compress(text.encode()), "book.jsonl": json.dumps({"text": text})}
    expected, encode_batch = [*tokenizer.encode(text), tokenizer.eos_id], tokenizer.encode_batch
    monkeypatch.setattr(tokenizer, "encode_batch", lambda texts: sizes.extend(map(len, texts)) or encode_batch(texts))
    assert encode_pieces(read_all(written(tmp_path, name, content[name])), tokenizer)[0].tolist() == expected
    assert max(sizes) <= 1000


AS_SAVED = {
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "unended.JSONL": JSONL.rstrip(),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "lines.json": JSONL,
    "语料.dump": JSONL,
    "content.jsonl": JSONL.replace('"text"', '"Content"'),
    "both.jsonl": JSONL.replace('"id"', '"content": "other", "id"'),
    "nested.jsonl": "".join(json.dumps({"id": 1, "doc": {"text": text, "tags": ["x"]}}) + "\n" for text in TEXTS),
    "metadata.jsonl": JSONL.replace('"id"', '"meta": {"text": "no", "deep": {"content": "no"}}, "id"'),
    "strings.jsonl": "".join(json.dumps(text) + "\n" for text in TEXTS),
    "utf-16.jsonl": JSONL.encode("utf-16"),
    "utf-16-be.jsonl": ("\ufeff" + JSONL).encode("utf-16-be"),
    "unmarked utf-16.jsonl": JSONL.encode("utf-16-le"),
    "utf-32.jsonl": JSONL.encode("utf-32"),
    "unpacked already.jsonl.gz": JSONL,
    "packed in secret.jsonl": gzip.compress(JSONL.encode()),
    "UPPER.JSONL.GZ": gzip.compress(JSONL.encode()),
    "array.jsonl": ARRAY,
    "array.data": "\ufeff" + ARRAY.replace("\n", "\r\n"),
    "one line.json": json.dumps([{"Text": text} for text in TEXTS]),
    "strings.json": json.dumps(TEXTS),
    "jq.json": "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS),
    "excel.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "unicode text.TSV": TSV.replace("\n", "\r\n").encode("utf-16"),
    "semicolons.csv": 'id;text\n0;"first\nline, and; more"\n1;猫 \u2028 naïve\n2;"""a"" quote\tand tab"\n3;None',
    "title.csv": "Export of the text, 2024\n\n" + CSV + ",\n\n",
    "sheet.csv": "Text,,\nType,text,\n,,\n"
    + CSV.replace("id,", "id,label,")
    .replace("\n0,", "\n0,text,")
    .replace("\n1,", "\n1,,")
    .replace("\n2,", "\n2,,")
    .replace("\n3,", "\n3,,"),
    "heading.csv": "Content\nMade on 1 May, 2024\n" + CSV,
    "padded.xz": PACKERS[".xz"](JSONL[:30].encode()) + bytes(4) + PACKERS[".xz"](JSONL[30:].encode()) + bytes(8),
    "tabs.csv": TSV,
    "joined.csv": as_text(TEXTS[:2], ".csv") + "\ufeff" + as_text(TEXTS[2:], ".csv"),
    "one column.csv": 'Content\n"first\nline, and; more"\n猫 \u2028 naïve\n"""a"" quote\tand tab"\nNone\n',
    "table.export": CSV,
    **{
        f"a{kind}{suffix}": pack(as_text(TEXTS, kind).encode())
        for suffix, pack in PACKERS.items()
        for kind in (".jsonl", ".json", ".csv")
    },
    **{f"members{suffix}": pack(JSONL[:30].encode()) + pack(JSONL[30:].encode()) for suffix, pack in PACKERS.items()},
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_they_are_saved(tmp_path, name):
    items = read_all(written(tmp_path, name, AS_SAVED[name]))
    assert (whole_documents(items), complaints(items)) == (TEXTS, [])


@pytest.mark.parametrize("name", ["a.MD", "a.txt.xz", "utf-16.txt", "cr.txt", "no extension"])
def test_a_text_file_is_one_document(tmp_path, name):
    text = "# Title, text\n\n" + "\n".join(documents(100)) + "\n"
    content = "\ufeff" + text.replace("\n", "\r" if name == "cr.txt" else "\r\n")
    content = content.encode("utf-16-le" if "16" in name else "utf-8")
    assert read_documents(written(tmp_path, name, PACKERS[".xz"](content) if "xz" in name else content)) == [text]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".feather"])
def test_a_columnar_file_is_known_by_its_content(tmp_path, suffix):
    assert read_documents(save(tmp_path / f"a{suffix}", TEXTS).rename(tmp_path / "part-0000")) == TEXTS


@pytest.mark.parametrize(
    "column",
    [
        pa.array(TEXTS, pa.large_string()),
        pa.array(TEXTS).dictionary_encode(),
        pa.array(TEXTS).cast(pa.binary()),
        pa.array([{"text": text, "url": "x"} for text in TEXTS]),
    ],
)
def test_kinds_of_column(tmp_path, column):
    pq.write_table(pa.table({"Content": column}), tmp_path / "a.parquet")
    assert read_documents(tmp_path / "a.parquet") == TEXTS


@pytest.mark.parametrize("columns", [1, 2])
def test_prose_in_a_cell_is_not_taken_for_the_header(tmp_path, columns):
    texts = ["It reads\nimages, text, sound\nand;text;more", "Text, content, and so on", "one", "two", "three"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([text, "x"][:columns] for text in ["text", *texts])
    assert read_documents(tmp_path / "a.csv") == texts


def test_two_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([TEXTS, TEXTS], names=["text", "text"]), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="several columns"):
        read_all(tmp_path / "a.parquet")


def test_a_little_gb18030_is_not_taken_for_utf8(tmp_path):
    assert read_documents(written(tmp_path, "a.txt", "目录".encode("gb18030")), encoding="gb18030") == ["目录"]


def test_text_field_names_nested_fields_and_alternatives(tmp_path):
    written(tmp_path, "a.jsonl", '{"text": "no", "page": {"body": "one"}}')
    written(tmp_path, "b.csv", "text,CODE\nno,two\n")
    assert read_documents(tmp_path, text_field="page.body,code") == ["one", "two"]


def test_a_cell_keeps_its_own_crlf_and_may_be_long(tmp_path):
    texts, limit = ["a\r\nb\nc", "long " * 100_000], csv.field_size_limit()
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *zip(texts)])
    assert read_documents(tmp_path / "a.csv") == texts
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".txt"])
@pytest.mark.parametrize(("encoding", "texts"), [("gb18030", CHINESE), ("cp1252", ["café", "plain", "naïve “so”"])])
def test_a_legacy_encoding_needs_its_flag(tmp_path, suffix, encoding, texts):
    texts = ["\n".join(texts)] if suffix == ".txt" else texts
    content = texts[0] if suffix == ".txt" else as_text(texts, suffix)
    path = written(tmp_path, f"a{suffix}", content.encode(encoding))
    with pytest.raises(InputError, match=r"a\.\w+, line \d+: not UTF-8.*--encoding"):
        read_all(path)
    written(tmp_path, f"b{suffix}", content)  # the flag must not garble what is UTF-8
    assert read_documents(tmp_path, encoding=encoding) == 2 * texts


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_bad_lines_are_skipped_with_their_number(tmp_path, name):
    bad = [
        b'{"text": null}',
        b'{"text": " "}',
        b"",
        b'{"text": 5}',
        b'{"text',
        b"[1]",
        b"{}",
        b'"\xff"',
        rb'{"text": "\ud800"}',
    ]
    content = JSONL.encode() + b"\n".join(bad)
    items = read_all(written(tmp_path, name, gzip.compress(content) if "gz" in name else content))
    assert whole_documents(items) == TEXTS
    assert complaints(items) == [
        *("line 5: null text", "line 6: empty text", "line 8: text is not a string", "line 9: broken JSON"),
        *("line 10: not an object", "line 11: no field 'text'", "line 12: not UTF-8 (give --encoding, such as cp1252)"),
        "line 13: half of a surrogate pair",
    ]


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("a.json", "line 4802"),
        ("a.csv", "line 1202"),
        ("a.parquet", "row 1201"),
        ("a.arrow", "row 1201"),
        ("a.feather", "row 1201"),
    ],
)
def test_a_null_is_skipped_with_its_place(tmp_path, name, place):
    items = read_all(save(tmp_path / name, [*documents(1200), None, "last"]))
    assert whole_documents(items) == [*documents(1200), "last"]
    assert complaints(items) == [f"{place}: {'empty' if name == 'a.csv' else 'null'} text"]


def test_a_bad_row_costs_only_itself(tmp_path):
    rows = [
        "id,text",
        '1,"two\nlines"',
        '2,"never closed',
        "3,kept",
        "4,stray, comma",
        "5",
        '6,"kept too"',
        '7,"nor this',
        "8,last",
    ]
    items = read_all(written(tmp_path, "a.csv", "\n".join(rows)))
    assert whole_documents(items) == ["two\nlines", "kept", "kept too", "last"]
    assert complaints(items) == [
        *(
            "line 4: broken quoting",
            "line 6: more cells than the header has",
            "line 7: too few cells",
            "line 9: broken quoting",
        )
    ]


def bundle(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("a.jsonl", JSONL)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            archive.addfile(tarfile.TarInfo("a.jsonl"))
    return buffer.getvalue()


POINTER = "version https://git-lfs.github.com/spec/v1\n"
LONG = as_text(documents(3000), ".jsonl").encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.jsonl", "\n\n", "no usable document"),
        ("a.jsonl.gz", gzip.compress(b""), "no usable document"),
        ("a.csv", "text\n", "no usable document"),
        ("a.json", "[]", "no usable document"),
        ("a.jsonl", "plain words\n", "line 1: broken JSON"),
        ("a.jsonl", '{"body": "x", "url": "y", "id": 1}', r"--text_field one of \['body', 'url'\]"),
        ("a.jsonl", '{"body": "the article", "meta": {"content": "html"}}', r"\['body', 'meta.content'\]"),
        ("a.jsonl", '{"messages": [{"content": "x"}]}\n' * 2, r"one of \['messages.content'\]"),
        ("a.jsonl", '{"Text": "x", "content": "y"}', r"several.*\['Text', 'content'\]"),
        ("a.csv", "Text;content\nx;y", r"several.*\['Text', 'content'\]"),
        ("a.csv", "id,type,body\n1,text,a\n2,image,b\n3,text,c", r"one of \['id', 'type', 'body'\]"),
        ("a.json", '{"data": [{"text": "x"}]}', "--text_field data.text if those are the documents"),
        ("a.txt", "你好世界这是一个测试".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.txt", b"plain words\n" * 50 + "三國".encode("gb18030"), "line 51: not UTF-8"),
        *[
            (f"a{suffix}", pack(JSONL.encode()) + b"?" + pack(JSONL.encode()), "damaged")
            for suffix, pack in PACKERS.items()
        ],
        ("a.csv", "text,text\nx,y", "several columns"),
        ("a.csv", "Title\nid,body\n1,x", r"one of \['id', 'body'\]"),
        ("a.jsonl", JSONL + '{"text": null}\n' * 10, "over 1%.*line 5"),
        ("a.json", ARRAY[:-2], "line 17: broken JSON"),
        ("a.json", ARRAY.replace('"None"', "None"), "line 16: broken JSON"),
        ("a.json", ARRAY + "\n" + ARRAY, "line 19: more follows"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "truncated"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", "binary"),
        ("a.zip", bundle("zip"), "unpack it"),
        ("a.tar.gz", bundle("tar"), "unpack it"),
        ("a.parquet", b"PAR1\x15 and no more", "truncated or damaged Parquet"),
        ("a.arrow", b"\xff\xff\xff\xff\x80\0\0\0", "truncated or damaged Arrow"),
        *[(name, POINTER, "Git LFS") for name in ("a.jsonl", "a.jsonl.zst", "a.parquet", "a.bin")],
        *[
            (f"a.jsonl{suffix}", pack(LONG)[:-9], rf"a\.jsonl\{suffix} is a truncated")
            for suffix, pack in PACKERS.items()
        ],
        *[
            (f"a.jsonl{suffix}", PACKERS[suffix](LONG)[:9000] + bytes(99) + PACKERS[suffix](LONG)[9099:], "damaged")
            for suffix in (".gz", ".bz2", ".xz")
        ],
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_unusable_files(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_all(written(tmp_path, name, content))


@pytest.mark.parametrize(("name", "line"), [("a.jsonl", 2), ("a.jsonl.gz", 2), ("a.csv", 3), ("a.parquet", 2)])
def test_an_oversized_record_is_refused_unless_skipping_is_allowed(tmp_path, monkeypatch, name, line):
    for module in ("formats.records", "formats.text", "formats.json_files", "formats.delimited"):
        monkeypatch.setattr(f"minilm.data.{module}.MAX_RECORD_BYTES", 1000)
    path = save(tmp_path / name, ["short", "long" * 900, "again"])
    with pytest.raises(InputError, match=f" {line}: longer than 32 MiB"):
        read_all(path)
    opened = open_file(path, Reading())
    assert whole_documents(
        opened[0].read() if isinstance(opened, list) else in_ranges(opened, range(0, 9999, 256))
    ) == ["short", "again"]


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_a_json_array_has_a_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr("minilm.data.formats.json_files.MAX_WHOLE_BYTES", 1000)
    with pytest.raises(InputError, match="convert it to JSONL"):
        read_all(save(tmp_path / name, ["word " * 1000]))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("after", [5000, 0])
def test_a_bad_byte_costs_only_its_piece(tmp_path, pack, after):
    path = written(tmp_path, "book.txt", pack(b"a line\n" * 5000 + b"caf\xe9\n" + b"a line\n" * after))
    items = list(sources(path)[0].corpus.items())
    assert complaints(items) == ["line 5001: not UTF-8 (give --encoding, such as cp1252)"]
    assert whole_documents(items)[0].count("line") > 0.96 * (5000 + after)
    assert all(item.size < 2500 for item in items if isinstance(item, Piece))
