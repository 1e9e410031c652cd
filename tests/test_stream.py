import hashlib
import json
import threading
from collections import Counter
from itertools import islice, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm import InputError
from minilm.batch import IGNORE
from minilm.data import BatchStream, Corpus, Position, ValidationSet, estimate_tokens
from minilm.tokenizer import Tokenizer
from tests.helpers import documents, write_jsonl

PROPERTY = settings(derandomize=True, deadline=None, database=None, max_examples=25)


def small_windows(*files):
    """A corpus whose windows are as many as a large one's."""
    corpus = Corpus(list(files))
    corpus._window_bytes = 4000
    return corpus


def stream(corpus, tokenizer, **changes):
    return BatchStream(
        corpus=corpus, tokenizer=tokenizer, **{"seq_len": 16, "global_batch_size": 6, "epochs": 1} | changes
    )


def rows(batches):
    return [
        [*batch.tokens[i].tolist(), batch.targets[i, -1].item()]
        for batch, _ in batches
        for i in range(len(batch.tokens))
    ]


def texts(corpus):
    return [piece.text for piece in corpus.read(corpus.blocks)]


@PROPERTY
@given(seq_len=st.integers(2, 300), size=st.integers(1, 9), epochs=st.integers(1, 3), count=st.integers(1, 120))
def test_every_token_is_a_target_once_an_epoch(tmp_path_factory, tokenizer, seq_len, size, epochs, count):
    written = documents(count)
    corpus = small_windows(write_jsonl(tmp_path_factory.getbasetemp() / "once.jsonl", written))
    source = stream(corpus, tokenizer, seq_len=seq_len, global_batch_size=size, epochs=epochs)
    seen = Counter(token for row in rows(source.batches(Position())) for token in row[1:])
    expected = Counter(epochs * [token for text in written for token in [*tokenizer.encode(text), tokenizer.eos_id]])
    assert not seen - expected
    assert (expected - seen).total() == source.unread_tokens < size * seq_len


def test_rows_are_stretches_of_documents_joined_by_the_end_token(corpus, tokenizer):
    written = ["," + ",".join(map(str, tokenizer.encode(text))) + "," for text in documents(400)]
    for batch, _ in islice(stream(small_windows(corpus), tokenizer, seq_len=64).batches(Position()), 10):
        assert torch.equal(batch.tokens[:, 1:], batch.targets[:, :-1])
        for row in batch.targets.tolist():
            first, *others = f",{','.join(map(str, row))},".replace(f",{tokenizer.eos_id},", ",|,").split("|")
            assert any(text.endswith(first) if others else first in text for text in written)
            assert all(whole in written for whole in others[:-1])
            assert not others or any(text.startswith(others[-1]) for text in written)


def test_each_epoch_and_seed_has_its_own_order_of_the_same_documents(corpus):
    source = small_windows(corpus)
    count = source.windows_per_epoch
    orders = [
        [piece.text for number in range(epoch * count, (epoch + 1) * count) for piece in source.window(number, seed)]
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    assert count > 5 and len(set(map(tuple, orders))) == 3
    for order in orders:
        assert sorted(order) == sorted(documents(400))
        places = [documents(400).index(text) for text in order[:40]]
        assert max(places) - min(places) > 200
        assert sum(b == a + 1 for a, b in pairwise(places)) < 8


@PROPERTY
@given(stop=st.integers(1, 400), workers=st.integers(0, 3))
def test_any_stop_resumes_exactly(corpus, tokenizer, stop, workers):
    whole = list(stream(small_windows(corpus), tokenizer, epochs=2).batches(Position()))
    stop = stop % len(whole) + 1
    position = Position.from_json(json.loads(json.dumps(whole[stop - 1][1].to_json())))
    resumed = stream(small_windows(corpus), tokenizer, epochs=2, num_workers=workers).batches(position)
    assert rows(resumed) == rows(whole[stop:])


@pytest.mark.parametrize("world_size", [2, 3, 6])
def test_ranks_slice_the_same_global_batches(corpus, tokenizer, world_size):
    ranks = [
        stream(small_windows(corpus), tokenizer, rank=rank, world_size=world_size).batches(Position())
        for rank in range(world_size)
    ]
    together = [part for step in zip(*ranks, strict=True) for part in step]
    assert rows(together) == rows(stream(small_windows(corpus), tokenizer).batches(Position()))


def test_the_first_batch_needs_only_a_part_of_the_corpus_and_closing_ends_the_threads(corpus, tokenizer):
    source, asked = small_windows(corpus), []
    source.window = lambda number, seed, window=source.window: asked.append(number) or window(number, seed)
    batches = stream(source, tokenizer).batches(Position(window=4))
    next(batches)
    batches.close()
    assert set(asked) <= {4, 5}
    assert not [thread for thread in threading.enumerate() if "minilm" in thread.name]


def test_positions_restart_after_each_end_token(corpus, tokenizer):
    batch, _ = next(stream(Corpus([corpus]), tokenizer, seq_len=128, document_mask=True).batches(Position()))
    ends = batch.tokens[:, :-1] == tokenizer.eos_id
    assert ends.any() and not batch.positions[:, 0].any()
    assert torch.equal(batch.positions[:, 1:], torch.where(ends, 0, batch.positions[:, :-1] + 1))


@pytest.mark.parametrize("count", [2, 30, 3000])
def test_held_out_documents_are_few_and_never_trained_on(tmp_path, count):
    written = [text * 8 for text in documents(count)]
    training, validation = Corpus([write_jsonl(tmp_path / "a.jsonl", written)]).hold_out()
    trained = [piece.text for number in range(training.windows_per_epoch) for piece in training.window(number, 0)]
    assert sorted(trained + texts(validation)) == sorted(written)
    assert 1 <= len(texts(validation)) <= 2 + 0.02 * count


def test_a_document_that_is_most_of_the_corpus_is_not_held_out(tmp_path):
    for place in range(20):
        written = documents(20)
        written.insert(place, "long " * 20_000)
        assert max(map(len, texts(Corpus([write_jsonl(tmp_path / "a.jsonl", written)]).hold_out()[1]))) < 1000


def test_one_large_text_file_is_shuffled_and_held_out_in_pieces(tmp_path):
    lines = documents(2000)
    (tmp_path / "book.txt").write_text("\n".join(lines), encoding="utf-8")
    training, validation = Corpus([tmp_path / "book.txt"]).hold_out()
    trained = [line for piece in training.window(0, 0) for line in piece.text.split("\n") if line]
    held_out = [line for text in texts(validation) for line in text.split("\n") if line]
    assert sorted(trained + held_out) == sorted(lines)
    assert 0 < len(held_out) < 80
    assert trained != sorted(trained, key=lines.index)


def test_bad_records_are_counted_once_and_too_many_stop_the_stream(tmp_path, tokenizer):
    few = stream(small_windows(write_jsonl(tmp_path / "a.jsonl", documents(1500) + [None] * 12)), tokenizer, epochs=2)
    list(few.batches(Position()))
    assert (few.tally.records, few.tally.skipped) == (1512, {"null text": 12})
    many = stream(small_windows(write_jsonl(tmp_path / "b.jsonl", documents(300) + [None] * 12)), tokenizer)
    with pytest.raises(InputError, match="over 1%"):
        list(many.batches(Position()))


@pytest.mark.parametrize("world_size", [1, 3])
def test_validation_has_every_token_once_and_as_many_batches_on_each_rank(corpus, tokenizer, world_size):
    data = ValidationSet(small_windows(corpus), tokenizer)
    ranks = [data.batches(50, 7, False, rank, world_size) for rank in range(world_size)]
    targets = torch.cat([batch.targets.flatten() for step in zip(*ranks, strict=True) for batch in step])
    expected = [token for text in documents(400) for token in [*tokenizer.encode(text), tokenizer.eos_id]]
    assert targets[targets != IGNORE].tolist() == expected
    assert (data.tokens, data.bytes) == (len(expected), len("".join(documents(400)).encode()))


def test_a_limit_on_validation_counts_only_the_bytes_read(corpus, tokenizer):
    first, second = documents(2)
    data = ValidationSet(Corpus([corpus]), tokenizer, len(tokenizer.encode(first)) + 1 + len(tokenizer.encode("doc")))
    assert second.startswith("doc") and data.bytes == len(first.encode()) + 3


def test_the_length_of_real_text_is_estimated_from_a_sample(real_text):
    corpus, tokenizer = (
        Corpus([real_text / "zh.train.jsonl"]),
        Tokenizer.load(str(real_text / "en-6400.tokenizer.json")),
    )
    assert estimate_tokens(corpus, tokenizer) == pytest.approx(ValidationSet(corpus, tokenizer).tokens, rel=0.03)


def test_a_large_corpus_keeps_the_order_that_stored_runs_count_on(tmp_path):
    """Positions in format 1 point into this order. If it changes, those runs no longer resume exactly."""
    lines = [f"line {index} " * (index % 50 + 1) for index in range(80_000)]
    (tmp_path / "b.txt").write_bytes("\n".join(lines).encode())
    (tmp_path / "a.jsonl").write_bytes("\n".join(json.dumps({"text": line}) for line in lines).encode())
    training, validation = Corpus([tmp_path / "a.jsonl", tmp_path / "b.txt"], seq_len=256).hold_out()
    order = repr([texts(validation), [piece.text for piece in training.window(13, seed=3)]])
    assert hashlib.sha256(order.encode()).hexdigest()[:16] == "2df38bb501ab6dec"
