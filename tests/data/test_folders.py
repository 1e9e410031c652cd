"""A folder as it was downloaded: with splits, with copies, and with files of many kinds."""

import gzip
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import pytest

from minilm import InputError, Trainer
from tests.data.watching import named, watch
from tests.helpers import assert_same_run, documents, fit, metrics
from tests.saving import read_documents, save


def lay_out(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if re.search(r"\.(jsonl?|csv|parquet)", name):
            save(folder / name, [name])
        else:
            (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("Train.csv extra.csv", "DEV.csv", "Test.csv eval.csv"),
        ("data/train-0-of-2-a1b2.parquet data/train-1-of-2-c3d4.parquet", "data/valid-0-of-1-e5.parquet", ""),
        ("en/train/0.jsonl zh/train/0.jsonl", "en/val/0.jsonl zh/val/0.jsonl", "en/test/0.jsonl"),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", ""),
        ("train/00.jsonl.zst train/test_cases.jsonl", "val.jsonl.zst", "test.jsonl.zst"),
        ("train_sft.jsonl", "validation_matched.jsonl", "test_gen.jsonl"),
        ("Stories-train.txt test_tube.txt", "Stories-valid.txt", "Stories-test.txt"),
        ("train/pos/1.txt train/neg/1.txt", "", "test/pos/1.txt"),
        ("corpus.jsonl", "val.jsonl", "test.jsonl"),
        ("corpus.jsonl", "corpus_valid.jsonl", "corpus_test.jsonl"),
        ("corpus.txt", "valid.txt", "test.txt"),
        ("train.txt", "val_set.txt", "test_set.txt"),
        ("trainData.jsonl", "devset.jsonl", "testData.jsonl test-dev.jsonl"),
        (
            "training_data/wiki_train.jsonl other/a.jsonl",
            "training_data/wiki_val.jsonl",
            "training_data/wiki_test.jsonl",
        ),
        ("train/a.md train/b.md", "dev/a.md", "test/a.md"),
        ("index.md training.md testing.md evaluation.md dev/setup.md forms/validation.rst", "", ""),
        (" ".join(f"{word}.txt" for word in [*"ABCDEFGHIJKLMNO", "Train", "Test", "Val"]), "", ""),
        ("interval.jsonl contest.jsonl test_tube.jsonl", "", ""),
        ("dev/setup.md test/notes.md index.md", "", ""),
        ("train_timetable.txt driving-test.txt", "", ""),
        ("test-0.jsonl test-1.jsonl", "", ""),
    ],
)
def test_only_the_training_split_is_read(tmp_path, dump, minilm, training, validation, test):
    folder = lay_out(tmp_path / "test" / "set", f"{training} {validation} {test}".split())
    assert sorted(dump(folder)) == sorted(dump(folder / "**/*.*")) == sorted(training.split())
    shown = minilm("inspect", "--data_path", folder)[1]
    assert shown.count("as the validation split") == len(validation.split())
    assert shown.count("as the test split") == len(test.split())


def test_a_file_that_is_named_is_read_and_a_glob_is_one_even_if_the_shell_expands_it(tmp_path, dump, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, ["test.jsonl", "train.jsonl", "validation.jsonl"]))
    for names in (
        "test.jsonl",
        "train.jsonl test.jsonl",
        "train.jsonl validation.jsonl",
        "train.jsonl validation.jsonl test.jsonl",
    ):
        assert dump(*names.split()) == names.split()
    assert dump(".", "test.jsonl") == ["test.jsonl", "train.jsonl"]
    assert dump("*.jsonl") == dump(*sorted(Path().glob("*.jsonl"))) == ["train.jsonl"]
    Path("train.jsonl").unlink()
    assert dump(*sorted(lay_out(tmp_path, ["train/0.jsonl"]).iterdir())) == ["train/0.jsonl"]


def test_splits_are_judged_over_all_the_globs_and_a_folder_that_is_named_is_read(tmp_path, dump):
    lay_out(tmp_path, ["set_10M/a.train", "set_dev/a.dev", "set_test/a.test", "more/test/a.jsonl", "b/a.jsonl"])
    assert dump(*(tmp_path / f"**/*.{kind}" for kind in ("train", "dev", "test"))) == ["set_10M/a.train"]
    assert dump(tmp_path / "more/test", tmp_path / "b") == ["more/test/a.jsonl", "b/a.jsonl"]


def test_source_files_are_in_no_split(tmp_path, dump):
    names = ["eval.py", "test/helpers.py", "test_parser.py", "train.py"]
    assert dump(lay_out(tmp_path, names) / "**/*.py") == dump(*(tmp_path / name for name in names)) == names


def test_a_folder_without_training_data_stops(tmp_path, minilm):
    status, _, message = minilm("inspect", "--data_path", lay_out(tmp_path, ["dev.jsonl", "test.jsonl"]))
    assert status == 2 and "no training data" in message


@pytest.fixture
def splits(tmp_path):
    (tmp_path / "set").mkdir()
    for name, count in (("train", 150), ("validation", 20), ("test", 20)):
        save(tmp_path / "set" / f"{name}.jsonl", named(name, count))
    return tmp_path / "set"


@pytest.mark.parametrize("kind", ["folder", "saved", "hub"])
def test_a_run_validates_on_the_validation_split(splits, epoch, minilm, capsys, monkeypatch, kind):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", splits.parent / ".cache")
    path = {"folder": splits, "saved": splits.parent / "saved", "hub": f"hf:{splits}"}[kind]
    if kind == "saved":
        rows = {file.stem: datasets.Dataset.from_dict({"text": read_documents(file)}) for file in splits.iterdir()}
        datasets.DatasetDict(rows).save_to_disk(path)
    config = epoch(data_path=path, max_steps=20, epochs=None)
    trained, validated = watch(config).names()
    assert trained == {f"train{index}" for index in range(150)}
    assert validated == {f"validation{index}" for index in range(20)}
    assert "of the validation split" in capsys.readouterr().out
    loss = json.loads(minilm("eval", config.out_dir, "--json")[1])["loss"]
    assert loss == pytest.approx(metrics(config)[-1]["val_loss"])


def test_a_folder_of_splits_is_the_run_on_its_two_files_and_needs_no_test_file(splits, epoch, capsys):
    (splits / "test.jsonl").write_bytes(b"\0 never opened")
    config = fit(epoch(data_path=splits, stop_step=3))
    assert "passed over 1 file(s) as the test split" in capsys.readouterr().out
    (splits / "test.jsonl").unlink()
    with pytest.raises(InputError, match="different run"):
        Trainer(replace(config, data_path=splits / "train.jsonl"))
    by_name = epoch("named", data_path=splits / "train.jsonl", val_path=splits / "validation.jsonl")
    assert_same_run(fit(replace(config, stop_step=None)), fit(by_name))
    assert_same_run(by_name, fit(epoch("both", data_path=splits, val_path=splits)))


def test_a_validation_split_that_is_empty_or_broken(splits, epoch, capsys):
    (splits / "validation.jsonl").write_text('{"text": "a"}\n{"te\n' * 20)
    with pytest.raises(InputError, match="broken JSON"):
        Trainer(epoch(data_path=splits))
    (splits / "validation.jsonl").write_text("")
    assert "val_loss" in metrics(fit(epoch(data_path=splits)))[-1] and "held out" in capsys.readouterr().out


def test_every_command_reads_a_folder_alike(splits, tmp_path, minilm, tokenizer_file, reference_run):
    shutil.copy(splits / "train.jsonl", splits / "train copy.jsonl")

    def results(path, out):
        flags = ["--data_path", path]
        assert minilm("tokenizer", *flags, "--vocab_size", 280, "--out_dir", out)[0] == 0
        assert minilm("prepare", *flags, "--tokenizer", tokenizer_file, "--out", out / "ids")[0] == 0
        measured = minilm("eval", reference_run.out_dir, *flags)[1]
        return [(out / name).read_bytes() for name in ("tokenizer.json", "ids.bin")], measured

    assert results(splits, tmp_path / "a") == results(splits / "train.jsonl", tmp_path / "b")


@pytest.mark.parametrize(
    "other",
    [
        "c.jsonl.gz",
        "c.jsonl.zst",
        "c.parquet",
        "c.csv",
        "c (1).jsonl",
        "c copy.jsonl",
        "other.jsonl",
        "old/c.jsonl",
        "old/c.jsonl.gz",
        "c copy.jsonl.gz",
    ],
)
def test_a_copy_is_read_once_and_anything_else_is_read(tmp_path, dump, other):
    texts = documents(1500)  # beyond the start, which is compared first
    (tmp_path / "old").mkdir()
    paths = [save(tmp_path / name, texts) for name in ("c.jsonl", other)]
    assert dump(tmp_path) == dump(*paths) == texts
    save(tmp_path / other, [*texts[:-1], texts[-1][::-1]])
    assert len(dump(tmp_path)) == 3000


def test_a_text_and_its_archive_are_one_but_numbered_pages_are_not(tmp_path, dump):
    book = "\n".join(documents(300))
    (tmp_path / "book.txt.gz").write_bytes(gzip.compress(book.encode()))
    for name, text in {"book.txt": book, "book - Copy.txt": book, "page1.md": "blank", "page2.md": "blank"}.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert dump(tmp_path) == [book, "blank", "blank"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "text, label = load()\nx, y = split(text)\nprint(x, y)\n"),
        ("a.SQL", "select id, text, day\nfrom a, b, c\n"),
        ("a.js", '["use strict"].forEach(run)\n'),
        ("a.rst", "text | more\n---- | ----\none | two\n"),
        ("a.text", '{"text": "quoted"}\nand so on\n'),
    ],
)
def test_a_source_file_or_prose_is_one_document(tmp_path, dump, name, text):
    (tmp_path / name).write_text(text)
    assert dump(tmp_path / name) == [text]


def test_the_header_counts_what_was_passed_over(tmp_path, epoch, capsys):
    folder = lay_out(tmp_path / "notes", ["a.rst", "b.text", "c.adoc", "d.org", "e.tex", "f.py", "g.html"])
    (folder / "long.txt").write_text("\n".join(documents(100)), encoding="utf-8")
    for name in ("picture.png", "weights.pt", "paper.pdf"):  # which are no text, however large
        (folder / name).write_bytes(b"%PDF" * 9999 if "pdf" in name else bytes(99_999))
    fit(epoch(data_path=folder, max_steps=1))
    assert re.search(r"\(6 files\).*\n.*passed over 5 file", capsys.readouterr().out)


@pytest.mark.parametrize("others", [["src/a.py", "b.py", "c.html"], ["AA/wiki_00", "AB/wiki_01"], ["one", "two"]])
def test_reading_under_half_of_the_text_stops_with_advice_that_works(tmp_path, minilm, dump, others):
    folder = lay_out(tmp_path / "my [notes]", others)
    status, _, message = minilm("pretrain", "--data_path", folder, "--out_dir", tmp_path / "run")
    assert status == 2 and sorted(dump(*shlex.split(message.partition("give --data_path ")[2]))) == sorted(others)

    (folder / "a.txt").write_text("a")
    status, _, message = minilm("pretrain", "--data_path", folder, "--out_dir", tmp_path / "run")
    more, less = (shlex.split(each) for each in re.findall(r"give --data_path ([^;]*)", message))
    assert status == 2 and not (tmp_path / "run").exists()
    assert (sorted(dump(*more)), dump(*less)) == (sorted(["a", *others]), ["a"])
