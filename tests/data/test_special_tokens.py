"""Special tokens that the data spells out."""

import json
import re
from dataclasses import replace

import pytest
import tokenizers

from minilm import InputError, PackedDataset, Trainer
from minilm.data.new_tokenizer import train_tokenizer
from minilm.data.tokenizer import Tokenizer
from tests.helpers import assert_same_run, documents, fit, write_jsonl
from tests.saving import PACKERS

EOT, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
STORIES = [f"Story {text}." for text in documents(300)]


@pytest.fixture(scope="module")
def chat_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "tokenizer.json"
    path.write_text(train_tokenizer(documents(100), 300).definition, encoding="utf-8")
    return path


@pytest.fixture
def ids(minilm, tmp_path, chat_file):
    """Those that `prepare` writes."""

    def run(path, *flags):
        out = ["--out", tmp_path / "ids", "--overwrite"]
        status, _, message = minilm("prepare", "--data_path", path, "--tokenizer", chat_file, *out, *flags)
        assert status == 0, message
        return memoryview((tmp_path / "ids.bin").read_bytes()).cast("H").tolist()

    return run


def saved(path, texts):
    """Five to a record, or all in one file."""
    if path.suffix == ".jsonl":
        return write_jsonl(path, ["".join(texts[at : at + 5]).strip() for at in range(0, len(texts), 5)])
    path.write_bytes(PACKERS.get(path.suffix, bytes)("".join(texts).encode()))
    return path


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl"])
@pytest.mark.parametrize(
    ("form", "end_token"),
    [
        *((form.replace("$", EOT), EOT) for form in ("{}\n$\n", "{}\r\n$\r\n", "{}$\n", "{}$", "{} $ ")),
        *((f"{START}{{}}{END}{between}", END) for between in (" ", "\n", "")),
    ],
)
def test_markers_that_part_or_frame_documents_are_tokens(tmp_path, chat_file, dump, ids, name, form, end_token):
    path = saved(tmp_path / name, [form.format(text) for text in STORIES])
    assert [text.strip() for text in dump(path)] == STORIES
    flags = ["--eos_token", end_token, *(["--bos_token", START] if end_token == END else [])]
    found = ids(path, *flags)
    assert found == ids(path, *flags, "--parse_special_tokens")
    text = tokenizers.Tokenizer.from_file(str(chat_file)).decode(found, skip_special_tokens=True)
    assert "<" not in text
    assert [each for each in found if each < 3] == ([0] if end_token == EOT else [1, 2]) * 300
    assert ids(path, "--parse_special_tokens", "false").count(0) == (60 if name == "a.jsonl" else 1)


MENTIONS = [f"It ends with {EOT} as a rule.", f'Write "{END}" and `{START}` there.', f"用{END}结束，{EOT}也行。"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("form", [f"{{}}\n{EOT}\n", f"{START}{{}}{END} "])
def test_a_mention_stays_text_beside_true_markers(tmp_path, dump, name, form):
    texts = [MENTIONS[index % 3] + text if index % 5 == 0 else text for index, text in enumerate(STORIES)]
    assert [text.strip() for text in dump(saved(tmp_path / name, [form.format(text) for text in texts]))] == texts


@pytest.mark.parametrize("closing", ["", EOT])
def test_no_document_can_forge_a_marker(tmp_path, dump, ids, closing):
    texts = [
        *STORIES,
        f"a\n{EOT}\n" * 500 + "b",
        f"{START}framed{END}",
        f"{EOT} comes first",
        f"<b>{EOT}</b>",
        *MENTIONS,
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [text + closing for text in texts])
    assert dump(path) == texts
    assert [each for each in ids(path) if each < 3] == [0] * len(texts)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_text_that_is_all_about_markers_has_none(tmp_path, ids, name):
    path = saved(tmp_path / name, [f"{text} {MENTIONS[index % 3]}\n" for index, text in enumerate(STORIES)])
    assert ids(path) == ids(path, "--parse_special_tokens", "false")


@pytest.mark.parametrize(
    ("texts", "between"),
    [
        ([f"print({index})" for index in range(300)], EOT),
        ([f"the cat {index} sat ." for index in range(300)], f" {EOT} "),
        (["One.", "Two."], f"\n{EOT}\n"),
        (["A line of a book.\n" * 80_000] * 3, f"\n{EOT}\n"),
    ],
    ids=["code", "lower case", "two", "books"],
)
def test_documents_that_are_joined_by_a_marker(tmp_path, dump, texts, between):
    assert [text.strip() for text in dump(saved(tmp_path / "a.txt", [between.join(texts)]))] == [
        t.strip() for t in texts
    ]


def test_a_text_with_separators_beside_records(tmp_path, dump):
    saved(tmp_path / "a.txt", [f"{text}\n{EOT}\n" for text in STORIES])
    write_jsonl(tmp_path / "b.jsonl", documents(900))
    assert len(dump(tmp_path)) == 1200


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("a.jsonl", [f"<p>Was <s>${index}</s>Now less</p>" for index in range(300)]),
        ("a.txt", [f"<p>Was <s>${index}</s>Now less</p>\n" for index in range(300)]),
        ("a.md", [f"The token {EOT} parts them:\n\none\n{EOT}\ntwo\n{EOT}\n"]),
        ("a.py", [f"run()  # stop at {EOT}\n" + "go()\n" * 99] * 2),
    ],
)
def test_what_only_looks_like_a_marker(tmp_path, dump, name, texts):
    path = saved(tmp_path / name, texts)
    assert dump(path) == dump(path, "--parse_special_tokens", "false")


def test_a_tokenizer_with_other_tokens_gets_its_own_end(tmp_path, chat_file, ids):
    path = write_jsonl(
        tmp_path / "a.jsonl", [f"<s>{a}</s><s>{b}</s>" for a, b in zip(STORIES[::2], STORIES[1::2], strict=True)]
    )
    assert ids(path) == ids(write_jsonl(tmp_path / "clean.jsonl", STORIES))


def test_a_conversation_stays_one_document(tmp_path, ids):
    path = write_jsonl(
        tmp_path / "a.jsonl", [f"{START}user\n{text}{END}\n{START}assistant\nYes.{END}" for text in STORIES]
    )
    assert [each for each in ids(path) if each < 3] == [1, 2, 1, 2, 0] * 300


def test_markers_in_some_of_the_records_stop_with_flags_that_work(tmp_path, minilm, dump):
    path = write_jsonl(tmp_path / "a.jsonl", [text + EOT * (index % 4 == 0) for index, text in enumerate(STORIES)])
    status, _, message = minilm("pretrain", "--data_path", path, "--out_dir", tmp_path / "run")
    parsing, spelling = (dump(path, *flags.split()) for flags in re.findall(r"--parse_special_tokens \w+", message))
    assert (status, parsing, spelling[0]) == (2, STORIES, STORIES[0] + EOT)


def test_each_source_has_its_own_decision_which_the_run_shows_and_keeps(tmp_path, epoch, capsys, monkeypatch):
    stories = saved(tmp_path / "a.txt", [f"{text}\n{EOT}\n" for text in STORIES])
    about = write_jsonl(tmp_path / "b.jsonl", [f"{text} {MENTIONS[0]}" for text in documents(300)])
    whole, halves = (epoch(name, data_path=[1, stories, 1, about], tokenizer=None, vocab_size=300) for name in "ab")
    fit(whole)
    out = capsys.readouterr().out
    assert f"a.txt: reading {EOT} on a line of its own" in out and f"b.jsonl: reading {EOT} as text" in out
    fit(replace(halves, stop_step=4))
    with pytest.raises(InputError, match="parse_special_tokens was"):
        Trainer(replace(halves, parse_special_tokens=False))
    monkeypatch.setattr("minilm.data.sources.find_places", None)
    assert_same_run(whole, fit(halves))


def test_a_new_tokenizer_and_the_batches_are_as_with_the_flag(tmp_path, epoch, minilm):
    path = saved(tmp_path / "a.txt", [f"{text}\n{EOT}\n" for text in STORIES])
    config = epoch(data_path=path, tokenizer=None, vocab_size=300)
    found, forced = PackedDataset(config), PackedDataset(replace(config, parse_special_tokens=True))
    assert isinstance(found.tokenizer, Tokenizer) and "endoftext" not in found.tokenizer.entries()
    assert [batch.tokens.tolist() for batch in found] == [batch.tokens.tolist() for batch in forced]
    measured = json.loads(minilm("eval", fit(config).out_dir, "--data_path", path, "--json")[1])
    assert measured["bytes"] == len("\n\n".join(STORIES).encode()) + 1
