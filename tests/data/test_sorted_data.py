"""Data that can only be read forward, and is sorted by topic. The buffer is a twentieth of it."""

import json
import re
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from minilm import InputError, PackedDataset, Trainer
from minilm.data import order
from tests.data.watching import named, watch
from tests.helpers import assert_same_run, column, fit, metrics, succeed
from tests.saving import save

TEXTS = [text for topic in "wxyz" for text in named(topic, 1000)]


def shrink(patch):
    patch.setattr(order, "BUFFER_BYTES", 25_000)
    patch.setattr(order, "WINDOW_BYTES", 10_000)


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch, tmp_path):
    shrink(monkeypatch)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv", "a.json", "a.parquet", "beside small files"])
def test_every_topic_is_in_the_first_steps_and_in_validation(tmp_path, epoch, name):
    path = tmp_path / name
    if name == "a.parquet":
        pq.write_table(pa.table({"text": TEXTS}), path)
    elif "." in name:
        save(path, TEXTS)
    else:
        path.mkdir()
        save(path / "large.jsonl.zst", TEXTS)
        for index in range(40):
            save(path / f"{index}.jsonl", [f"note {index}"])
    for names in watch(epoch(data_path=path, max_steps=10, eval_tokens=2000)).names():
        topics = Counter(name[0] for name in names)
        assert len(topics) == 4 and max(topics.values()) < 0.55 * topics.total()
    assert not list((tmp_path / "scratch").iterdir())


def test_an_epoch_has_each_document_once(tmp_path, epoch):
    dataset = PackedDataset(epoch(data_path=save(tmp_path / "a.jsonl.gz", TEXTS), batch_size=1))
    ends = [int((batch.targets == dataset.tokenizer.eos_id).sum()) for batch in [*dataset, *dataset.validation()]]
    assert 4000 - 5 < sum(ends) <= 4000


def fit_with_a_small_buffer(config):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        fit(config)


def test_it_resumes_exactly_on_any_ranks_and_evaluates_alike(tmp_path, epoch, minilm):
    path = save(tmp_path / "a.jsonl.gz", TEXTS)
    whole, halves, ranks = (epoch(name, data_path=path, max_steps=20, global_batch_size=16) for name in "abc")
    fit(replace(halves, stop_step=13))
    assert_same_run(fit(whole), fit(halves))
    succeed(2, fit_with_a_small_buffer, ranks)
    assert column(ranks, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)
    assert json.loads(minilm("eval", whole.out_dir, "--json")[1])["loss"] == pytest.approx(
        metrics(whole)[-1]["val_loss"]
    )


def test_a_new_tokenizer_learns_from_all_of_it(tmp_path, minilm):
    path = save(tmp_path / "a.jsonl.gz", [f"{word} " * 20 for word in ("north", "south") for _ in range(2000)])
    assert minilm("tokenizer", "--data_path", path, "--out_dir", tmp_path)[0] == 0
    assert {"north", "south"} <= set(re.findall(r"\w+", (tmp_path / "tokenizer.json").read_text(encoding="utf-8")))


def test_many_shards_and_very_large_data_are_streamed(tmp_path, epoch, caplog, monkeypatch):
    (tmp_path / "scratch").rmdir()  # so that unpacking would fail
    shards = [save(tmp_path / f"{index}.jsonl.gz", TEXTS[index::50]) for index in range(50)]
    fit(epoch("shards", data_path=shards, max_steps=1))
    assert not caplog.text
    monkeypatch.setattr(order, "MAX_PASS_BYTES", 10_000)
    fit(epoch("large", data_path=save(tmp_path / "a.jsonl.gz", TEXTS), max_steps=1))
    assert "minilm prepare" in caplog.text


def test_no_room_to_unpack_names_the_way_out(tmp_path, epoch):
    (tmp_path / "scratch").rmdir()
    with pytest.raises(InputError, match=r"cannot unpack .* set TMPDIR"):
        Trainer(epoch(data_path=save(tmp_path / "a.jsonl.gz", TEXTS)))
