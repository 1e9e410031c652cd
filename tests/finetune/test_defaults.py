"""The length of a row, and the batch, the epochs and the held-out share of a small set."""

import json
import random
import re
from dataclasses import replace

import pytest

from minilm import Config, InputError
from minilm.tools.chat import Chat
from tests.finetune.parts import PLAIN, conversations, pairs, sentence, turns, with_markers, write_records
from tests.foreign import saved_llama
from tests.helpers import assert_same_run, fit, metrics


def long_ones(count, words):
    return [{"messages": turns(f"question {number}", "cat " * words)} for number in range(count)]


def stored(folder):
    return Config.from_args(["--config", f"{folder}/config.yaml"])


@pytest.fixture(scope="module")
def with_context(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("contexts")
    for context in (512, 16384):
        saved_llama(folder / str(context), with_markers(tokenizer.definition), PLAIN, max_position_embeddings=context)
    return lambda context: folder / str(context)


@pytest.mark.parametrize(("words", "row"), [(1, 128), (300, 512), (1500, 2048)])
def test_a_row_fits_the_data(minilm, with_context, tmp_path, words, row):
    path = write_records(tmp_path / "data.jsonl", long_ones(6, words))
    flags = ["--init_from", with_context(16384), "--data_path", path]
    status, out, _ = minilm("sft", *flags, "--out_dir", tmp_path / "run", "--max_steps", 1)
    assert status == 0 and "skipped" not in out and "val_loss" in out
    assert f"sequences x {row}," in minilm("sft", *flags, "--dry_run")[1]
    assert (
        stored(tmp_path / "run").max_seq_len == json.loads(minilm("inspect", *flags, "--json")[1])["max_seq_len"] == row
    )


@pytest.mark.parametrize(("context", "words"), [(512, 600), (16384, 4200)])
def test_leaving_out_over_a_tenth_stops_and_the_advice_works(minilm, with_context, tmp_path, caplog, context, words):
    path = write_records(tmp_path / "data.jsonl", conversations(10) + long_ones(4, words))
    flags = ["--init_from", with_context(context), "--data_path", path]
    status, _, error = minilm("sft", *flags, "--out_dir", tmp_path / "run")
    assert status == 2 and "too long" in error and not (tmp_path / "run").exists()
    length, share = re.findall(r"(--\w+) ([\d.]+)", error)
    assert minilm("inspect", *flags)[0] == 0 and "a run would stop" in caplog.text and " ".join(length) in caplog.text

    assert json.loads(minilm("inspect", *flags, *length, "--json")[1])["skipped"] == {}
    status, out, _ = minilm("sft", *flags, *share, "--out_dir", tmp_path / "run", "--max_steps", 1)
    assert status == 0 and "too long for --max_seq_len" in out


def test_records_that_are_marked_do_not_count_towards_that(tuning, tmp_path):
    records = [{"prompt": f"a {number}", "completion": "cat", "label": number % 2 == 0} for number in range(20)]
    assert metrics(fit(tuning(data_path=write_records(tmp_path / "data.jsonl", records), max_steps=1)))


def test_a_length_that_is_given_is_kept(tuning):
    with pytest.raises(InputError, match="with --max_seq_len 128 they would fit"):
        fit(tuning(max_seq_len=32))


def test_a_small_set_learns_to_stop_and_resumes_by_the_same_command(minilm, bases, tmp_path):
    path = write_records(tmp_path / "data.jsonl", conversations(120))
    flags = ["sft", "--init_from", bases / "tied", "--data_path", path, "--dtype", "float32", "--out_dir"]
    assert minilm(*flags, tmp_path / "whole")[0] == minilm(*flags, tmp_path / "halves", "--stop_step", 5)[0] == 0
    assert minilm(*flags, tmp_path / "halves")[0] == 0
    assert_same_run(stored(tmp_path / "halves"), stored(tmp_path / "whole"))
    steps = len(metrics(stored(tmp_path / "whole")))
    assert 50 <= steps <= 150

    chat, rng = Chat(str(tmp_path / "whole"), "cpu", None, None, False, max_new_tokens=100, seed=0), random.Random(9)
    for _ in range(10):
        chat.history.clear()
        list(chat.answer(sentence(rng)))
        assert not chat.cut_off_by

    assert minilm(*flags, tmp_path / "halves", "--max_steps", steps + 3)[0] == 0  # the default epochs do not end it
    assert len(metrics(stored(tmp_path / "halves"))) == steps + 3


@pytest.mark.parametrize(("records", "least", "most"), [(120, 10, 16), (2000, 45, 60)])
def test_enough_is_held_out(tuning, minilm, tmp_path, records, least, most):
    data = [{"prompt": f"a {number:04}", "chosen": "cat", "rejected": "dog"} for number in range(records)]
    config = tuning("dpo", data_path=write_records(tmp_path / "data.jsonl", data), val_path=(), max_steps=1)
    assert least <= json.loads(minilm("eval", fit(config).out_dir, "--json")[1])["pairs"] <= most


def test_a_batch_that_is_given_gets_one_epoch(tuning):
    assert stored(fit(replace(tuning(global_batch_size=16), max_steps=None)).out_dir).epochs == 1


@pytest.mark.parametrize(("stage", "make"), [("sft", conversations), ("dpo", pairs)])
def test_a_folder_of_splits_is_the_run_on_its_two_files(tuning, tmp_path, stage, make):
    (folder := tmp_path / "splits").mkdir()
    train, validation = (write_records(folder / f"{n}.jsonl", make(20, len(n))) for n in ("train", "validation"))
    (folder / "test.jsonl").write_text("never read")
    named = fit(tuning(stage, name="named", data_path=train, val_path=validation))
    assert_same_run(fit(tuning(stage, data_path=folder, val_path=())), named)
