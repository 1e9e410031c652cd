"""No document is both trained and validated on, as the model sees it."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from minilm import Config, InputError, Trainer
from tests.data.watching import named, watch
from tests.helpers import assert_same_run, column, fit, metrics, succeed, write_jsonl
from tests.saving import save

A, B = named("a", 300), named("b", 300)


def assert_apart(*runs):
    """Gives the names in each part. What the earlier runs trained on counts too."""
    trained, validated = set().union(*(run.names()[0] for run in runs)), runs[-1].names()[1]
    assert validated and not trained & validated
    return trained, validated


def kept_out(capsys):
    return int(re.search(r"(\d+) record\(s\) or passage\(s\) were kept out", capsys.readouterr().out)[1])


@pytest.fixture
def prepare(minilm, tokenizer_file):
    def run(path):
        assert (
            minilm("prepare", "--data_path", path, "--tokenizer", tokenizer_file, "--out", path.with_suffix(""))[0] == 0
        )
        return path.with_suffix(".bin")

    return run


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt", "ids", "rows"])
def test_a_corpus_that_repeats_itself(tmp_path, epoch, prepare, capsys, name):
    texts, path = [*A, *A[::-1], *(f" {text}\n" for text in A if name != "ids")], tmp_path / name
    if name == "a.txt":
        path.write_text("".join(f"{text}\n<|endoftext|>\n" for text in texts), encoding="utf-8")
    elif name == "ids":
        path = prepare(save(tmp_path / "a.jsonl", texts))
    elif name != "rows":
        save(path, texts)
    trained, validated = assert_apart(watch(epoch(data_path=path), texts if name == "rows" else None))
    assert len(trained | validated) == 300 and 0 < kept_out(capsys) <= 2 * len(validated)


@pytest.mark.parametrize(("training", "validation"), [("text", "text"), ("ids", "text"), ("text", "ids")])
def test_val_path_is_whole_and_training_does_without_it(tmp_path, epoch, prepare, capsys, training, validation):
    paths = {"data_path": save(tmp_path / "all.jsonl", A), "val_path": save(tmp_path / "some.csv", A[::3])}
    for flag, kind in zip(paths, (training, validation), strict=True):
        paths[flag] = prepare(paths[flag]) if kind == "ids" else paths[flag]
    _, validated = assert_apart(watch(epoch(**paths)))
    assert (len(validated), kept_out(capsys)) == (100, 100)


def test_the_end_of_a_text_as_val_path(tmp_path, epoch):
    lines = [f"{text} " * 3 + text for text in A if len(text) > 40]
    for name, own in (("book.txt", lines), ("end.txt", lines[-40:])):
        (tmp_path / name).write_text("\n".join(own), encoding="utf-8")
    config = epoch(data_path=tmp_path / "book.txt", val_path=tmp_path / "end.txt")
    trained, validated = assert_apart(watch(config))
    assert (len(trained), len(validated)) == (len(lines) - 40, 40)


@pytest.mark.parametrize("name", ["valid.txt", "valid.jsonl"])
def test_a_text_with_a_document_on_each_line(tmp_path, epoch, name):
    lines = [f"#n{index}; the cat sees a small house #n{index};" for index in range(2000)]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    (tmp_path / name).write_text("\n".join(lines[::40] if "txt" in name else map(json.dumps, lines[::40])))
    trained, validated = assert_apart(
        watch(epoch(data_path=tmp_path / "train.txt", val_path=tmp_path / name, epochs=2))
    )
    assert (len(trained), len(validated)) == (1950, 50)


def test_arrays_of_ids(tmp_path, epoch, tokenizer, capsys):
    for name, texts in (("train.bin", A), ("val.bin", A[::10])):
        np.array([each for text in texts for each in [*tokenizer.encode(text), 0]], np.uint16).tofile(tmp_path / name)
    assert len(assert_apart(watch(epoch(data_path=tmp_path / "*.bin")))[1]) == kept_out(capsys) == 30


@pytest.mark.parametrize("parses", [None, True, False])
def test_markers_around_a_document_do_not_hide_it(tmp_path, epoch, parses):
    framed = write_jsonl(tmp_path / "a.jsonl", [f"<s>{text}<|endoftext|>" for text in A])
    assert_apart(
        watch(epoch(data_path=framed, val_path=save(tmp_path / "b.jsonl", A[:50]), parse_special_tokens=parses))
    )


def test_documents_that_only_share_a_passage_stay_whole(tmp_path, epoch, capsys):
    licence = "All rights reserved. " * 7 + "\n"
    (tmp_path / "book.txt").write_text(licence + "\n".join(B), encoding="utf-8")
    path = write_jsonl(tmp_path / "a.jsonl", [licence + " ".join(A[at : at + 5]) for at in range(0, 300, 5)])
    seen = watch(epoch(data_path=path, val_path=tmp_path / "book.txt"))
    assert seen.trained.count("reserved") > 300 and "kept out" not in capsys.readouterr().out


def test_the_sources_of_a_mix(tmp_path, epoch):
    paths = [1, save(tmp_path / "a.jsonl", A), 1, save(tmp_path / "b.csv", A[::-1])]
    assert_apart(watch(epoch(data_path=paths, epochs=2)))


def test_a_resume_and_two_ranks_keep_the_same_out(tmp_path, epoch):
    path = save(tmp_path / "a.jsonl", A * 2)
    whole, halves, ranks = (epoch(name, data_path=path, global_batch_size=16) for name in "abc")
    fit(replace(halves, stop_step=3))
    assert_same_run(fit(whole), fit(halves))
    succeed(2, fit, ranks)
    assert column(ranks, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)


def test_a_val_path_that_is_all_the_data_stops(tmp_path, epoch):
    with pytest.raises(InputError, match=r"every document of .* leave out --val_path"):
        Trainer(epoch(data_path=save(tmp_path / "a.jsonl", A), val_path=save(tmp_path / "b.parquet", A)))


def test_a_resume_with_another_val_path_keeps_its_batches(tmp_path, epoch):
    config = epoch(data_path=save(tmp_path / "a.jsonl", A), val_path=save(tmp_path / "b.jsonl", B[:9]))
    first = watch(replace(config, stop_step=9))
    second = watch(replace(config, val_path=save(tmp_path / "c.jsonl", A[:50] + B[9:20])))
    assert len(assert_apart(first, second)[1]) == 11
    assert column(config, "loss") == column(fit(replace(config, out_dir=tmp_path / "whole")), "loss")


# Branches


@pytest.fixture
def parent(tmp_path, epoch, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, texts in {"a.jsonl": A, "b.jsonl": B, "a.csv": A[::-1], "both.jsonl": A + B[:30]}.items():
        save(tmp_path / name, texts)
    return watch(epoch("parent", data_path="a.jsonl"))


def branch(name="branch", parent="parent", **changes):
    return Config(**{"branch_from": parent, "out_dir": name, "epochs": 2} | changes)


@pytest.mark.parametrize("paths", ["a.jsonl b.jsonl", "both.jsonl", "a.csv", "1 a.jsonl 1 both.jsonl", "b.jsonl"])
def test_a_branch_on_other_data(parent, minilm, paths):
    config = branch(data_path=paths.split())
    first, second = watch(replace(config, stop_step=len(metrics(Config(out_dir="parent"))) + 2)), watch(config)
    trained, _ = assert_apart(parent, first, second)
    assert not trained & parent.names()[1]
    loss = json.loads(minilm("eval", "branch", "--json")[1])["loss"]
    assert loss == pytest.approx(metrics(config)[-1]["val_loss"])


def test_a_branch_of_a_branch(parent):
    middle = watch(branch(data_path="b.jsonl"))
    assert_apart(parent, middle, watch(branch("last", "branch", data_path="both.jsonl")))


def test_a_branch_with_a_val_path_that_its_parent_has_partly_trained_on(parent):
    validated = assert_apart(parent, watch(branch(val_path="both.jsonl")))[1]
    assert validated >= parent.names()[1] | {f"b{index}" for index in range(30)}


def test_where_the_parents_data_has_changed_nothing_is_held_out(parent, capsys):
    save(Path("a.jsonl"), A + B)
    assert not watch(branch()).validated
    assert "no validation, since the run may have trained already" in capsys.readouterr().out


def test_nor_is_val_path_then_taken_as_it_is(parent):
    Path("a.jsonl").unlink()
    _, validated = assert_apart(parent, watch(branch(data_path="a.csv", val_path="both.jsonl")))
    assert len(validated) == 30 + len(parent.names()[1])


# Where nothing can be held out


@pytest.mark.parametrize("texts", [[" ".join(A)], [A[0]] * 300, A[:3] * 100], ids=["one", "the same", "three"])
def test_a_run_without_validation_says_why_and_trains_on_all(tmp_path, epoch, minilm, capsys, texts):
    config = epoch(
        data_path=write_jsonl(tmp_path / "a.jsonl", texts), eval_interval=2, sample_prompt=["a"], batch_size=2
    )
    assert watch(config).names()[0] >= set(re.findall(r"#(\w+);", " ".join(texts[:3])[:999]))
    out = capsys.readouterr().out
    assert "no validation, since the data has too few different documents" in out and "sample 'a'" in out
    assert not any("val_loss" in line for line in metrics(config))

    halves = replace(config, out_dir=tmp_path / "halves")
    fit(replace(halves, stop_step=2))
    assert_same_run(config, fit(halves))
    assert minilm("eval", config.out_dir)[::2] == (
        2,
        f"minilm: {config.out_dir} has no validation data; give --data_path\n",
    )
    status, out, _ = minilm("report", config.out_dir, halves.out_dir, "--out", tmp_path / "report.html")
    assert status == 0 and "unfinished" not in out


# Fine-tuning


@pytest.fixture
def tuning(reference_run, tmp_path):
    def make(stage, records, **changes):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        paths = {"init_from": reference_run.out_dir, "data_path": tmp_path / "a.jsonl", "out_dir": tmp_path / "tuned"}
        return Config(**paths | {"stage": stage, "max_seq_len": 128, "epochs": 1, "device": "cpu"} | changes)

    return make


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_in_fine_tuning_the_unit_is_the_prompt(tuning, capsys, stage):
    keys = ["completion"] if stage == "sft" else ["chosen", "rejected"]
    records = [{"prompt": f"#q{n};"} | {key: f"{key} {k}" for key in keys} for k in range(3) for n in range(100)]
    seen = watch(tuning(stage, records, eval_interval=0))
    assert len(set().union(*assert_apart(seen))) == 100 and kept_out(capsys)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_a_prompt_that_every_record_has_is_trained_on(tuning, capsys, stage):
    keys = ["completion"] if stage == "sft" else ["chosen", "rejected"]
    config = tuning(stage, [{"prompt": "A poem"} | {key: f"{key} #p{n};" for key in keys} for n in range(60)])
    assert len(watch(config).names()[0]) == 60 and "val_loss" not in metrics(config)[-1]
    assert "too few different prompts" in capsys.readouterr().out


def test_a_greeting_is_not_the_prompt_and_a_name_does_not_hide_one(tuning, tmp_path, capsys):
    def chat(number, **more):
        texts = ["Hi", "Yes?", f"#q{number};", "So."]
        return {
            "messages": [
                {"role": ("user", "assistant")[at % 2], "content": text} | more for at, text in enumerate(texts)
            ]
        }

    (tmp_path / "b.jsonl").write_text("".join(json.dumps(chat(number, name="x")) + "\n" for number in range(95, 110)))
    trained, _ = assert_apart(watch(tuning("sft", map(chat, range(100)), val_path=tmp_path / "b.jsonl")))
    assert (len(trained), kept_out(capsys)) == (95, 5)


def test_held_out_examples_that_do_not_fit_give_no_val_loss(tuning, capsys):
    records = [{"prompt": f"{n}", "completion": "a cat " * 200} for n in range(9)]
    config = fit(tuning("sft", [{"prompt": "short", "completion": "yes"}, *records], max_bad_records=1))
    assert "val_loss" not in metrics(config)[-1]
    assert "no validation, since what was held out cannot be used" in capsys.readouterr().out
