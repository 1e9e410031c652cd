import json
import threading
from collections import Counter
from itertools import chain, islice, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm import Config, InputError
from minilm.batch import IGNORE
from minilm.data import order
from minilm.data.formats import records
from minilm.data.held_out import open_data
from minilm.data.new_tokenizer import train_tokenizer
from minilm.data.order import BlockCorpus
from minilm.data.packing import Packer
from minilm.data.stream import BatchStream, Position
from minilm.data.validation import ValidationSet
from tests.helpers import documents, write_jsonl
from tests.saving import save, sources

PROPERTY = settings(derandomize=True, deadline=None, database=None, max_examples=25)


KINDS = ["a.jsonl", "a.jsonl.gz", "shards", "mix"]


@pytest.fixture(autouse=True, scope="module")
def small_windows():
    """As many windows, buffers and parts as large data has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "WINDOW_BYTES", 4000)
        patch.setattr(order, "BUFFER_BYTES", 12_000)
        patch.setattr(order, "OPEN_PARTS", 3)
        patch.setattr(BlockCorpus, "windows_per_epoch", property(lambda self: max(1, self.size // 4000)))
        patch.setattr("minilm.data.formats.columnar._PART_ROWS", 50)
        yield


def saved(folder, kind, texts):
    if kind in KINDS[:2]:
        return sources(save(folder / kind, texts))
    suffixes = [".parquet", ".jsonl", ".csv", ".jsonl.zst", ".arrow"][: len(texts)]
    files = [save(folder / f"{index}{suffix}", texts[index::5]) for index, suffix in enumerate(suffixes)]
    return sources(*files) if kind == "shards" else sources(1, files[0], 2, files[1], 3.5, *files[2:])


@pytest.fixture(scope="module", params=KINDS)
def data(request, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("data"), request.param, documents(200))


@pytest.fixture(scope="module")
def whole(data, tokenizer):
    return list(stream(data, tokenizer, epochs=2, seq_len=50).batches(Position()))


def stream(data, tokenizer, seq_len=16, document_mask=False, **changes):
    packer = Packer(tokenizer, seq_len, document_mask)
    return BatchStream(sources=data, packer=packer, **{"global_batch_size": 6, "epochs": 1} | changes)


def windows(corpus, seed=0, epochs=1):
    found = (
        corpus.windows(0, 1, seed, epochs) if isinstance(corpus, BlockCorpus) else corpus.windows(None, seed, epochs)
    )
    return [[piece.text for piece in window.items] for window in found]


def epoch(corpus):
    return list(chain(*windows(corpus)))


def rows(batches):
    return [row for batch, _ in batches for row in torch.cat([batch.tokens, batch.targets[:, -1:]], dim=1).tolist()]


def texts(corpus):
    return [piece.text for piece in corpus.items()]


@pytest.mark.parametrize("kind", KINDS[:3])
@PROPERTY
@given(seq_len=st.integers(2, 300), size=st.integers(1, 9), epochs=st.integers(1, 3), count=st.integers(1, 220))
def test_every_token_is_a_target_once_an_epoch(tmp_path_factory, tokenizer, kind, seq_len, size, epochs, count):
    written = documents(count)
    corpus = saved(tmp_path_factory.mktemp("once"), kind, written)
    source = stream(corpus, tokenizer, seq_len=seq_len, global_batch_size=size, epochs=epochs)
    seen = Counter(token for row in rows(source.batches(Position())) for token in row[1:])
    expected = Counter(epochs * [token for text in written for token in [*tokenizer.encode(text), tokenizer.eos_id]])
    assert not seen - expected
    assert (expected - seen).total() < size * seq_len


def test_rows_are_stretches_of_documents_joined_by_the_end_token(corpus, tokenizer):
    written = ["," + ",".join(map(str, tokenizer.encode(text))) + "," for text in documents(400)]
    for batch, _ in islice(stream(sources(corpus), tokenizer, seq_len=64).batches(Position()), 10):
        assert torch.equal(batch.tokens[:, 1:], batch.targets[:, :-1])
        for row in batch.targets.tolist():
            first, *others = f",{','.join(map(str, row))},".replace(f",{tokenizer.eos_id},", ",|,").split("|")
            assert any(text.endswith(first) if others else first in text for text in written)
            assert all(whole in written for whole in others[:-1])
            assert not others or any(text.startswith(others[-1]) for text in written)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_each_epoch_and_seed_has_its_own_order_of_the_same_documents(tmp_path, kind):
    texts = documents(400)
    corpus = saved(tmp_path, kind, texts)[0].corpus
    twice, other = list(chain(*windows(corpus, epochs=2))), list(chain(*windows(corpus, seed=1)))
    orders = [twice[:400], twice[400:], other]
    assert len(windows(corpus)) > 5 and len(set(map(tuple, orders))) == 3
    for each in orders:
        assert sorted(each) == sorted(texts)
        places = [texts.index(text) for text in each[:40]]
        assert max(places) - min(places) > (200 if kind == "a.jsonl" else 50)
        assert sum(b == a + 1 for a, b in pairwise(places)) < 8


@PROPERTY
@given(stop=st.integers(1, 800), workers=st.integers(0, 3))
def test_any_stop_resumes_exactly(data, whole, tokenizer, stop, workers):
    stop = stop % len(whole) + 1
    position = Position.from_json(json.loads(json.dumps(whole[stop - 1][1].to_json())))
    resumed = list(stream(data, tokenizer, num_workers=workers, epochs=2, seq_len=50).batches(position))
    assert rows(resumed) == rows(whole[stop:])
    assert [json.dumps(each.to_json()) for _, each in resumed] == [
        json.dumps(each.to_json()) for _, each in whole[stop:]
    ]


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_slice_the_same_global_batches(data, tokenizer, world_size):
    ranks = [stream(data, tokenizer, dp_rank=rank, dp=world_size).batches(Position()) for rank in range(world_size)]
    together = [part for step in zip(*ranks, strict=True) for part in step]
    assert rows(together) == rows(stream(data, tokenizer).batches(Position()))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_late_resume_reads_little_and_closing_ends_the_threads(tmp_path, tokenizer, monkeypatch, name):
    data, read = sources(save(tmp_path / name, documents(3000))), []
    late = list(stream(data, tokenizer, seq_len=512).batches(Position()))[-20][1]
    monkeypatch.setattr(records, "_text", lambda *args, text=records._text: read.append(1) or text(*args))
    batches = stream(data, tokenizer, seq_len=512).batches(late)
    next(batches)
    batches.close()
    assert 0 < len(read) < 500
    assert not [thread for thread in threading.enumerate() if "minilm" in thread.name]


@PROPERTY
@given(weights=st.lists(st.floats(0.05, 9), min_size=2, max_size=3), size=st.integers(1, 9), epochs=st.integers(1, 2))
def test_a_mix_keeps_its_shares_and_ends_with_its_first_source(tmp_path_factory, tokenizer, weights, size, epochs):
    folder, letters = tmp_path_factory.getbasetemp(), "XYZ"[: len(weights)]
    files = [write_jsonl(folder / f"{letter}.jsonl", [letter * 30] * 20) for letter in letters]
    data = sources(*chain(*zip(weights, files, strict=True)))
    source, got = stream(data, tokenizer, global_batch_size=size, epochs=epochs), Counter()
    for row in rows(source.batches(Position())):
        (letter,) = set(tokenizer.decode(row)) & set(letters)
        got[letter] += 1
    assert all(abs(got[letter] - each.weight * got.total()) < 1.5 for letter, each in zip(letters, data, strict=True))
    assert 0 <= epochs * 20 * 31 - got[letters[data.index(source.ended_by)]] * 16 < size * 16
    assert min(map(Packer(tokenizer, 31).epoch_tokens, data)) == round(20 * 31 * sum(weights) / max(weights))


def test_data_that_is_gone_in_the_second_epoch_does_not_hang(tmp_path, tokenizer):
    class Once:
        rows = documents(50)

        def __iter__(self):
            return iter(self.rows)

    batches = stream(open_data(Config(), Once())[0], tokenizer, epochs=None, num_workers=0).batches(Position())
    next(batches)
    Once.rows = []
    with pytest.raises(InputError, match="no rows"):
        list(batches)


def test_a_stalled_source_does_not_hold_up_the_end(tokenizer):
    class Stalling:
        patient, stalled, released = True, threading.Event(), threading.Event()

        def __iter__(self):
            for index, text in enumerate(documents(400)):
                if index == 100 and not self.patient:
                    self.stalled.set()
                    assert self.released.wait(60), "the stream waited for its reader"
                yield text

    training, _, _ = open_data(Config(), rows := Stalling())
    rows.patient = False
    batches = stream(training, tokenizer, num_workers=3).batches(Position())
    next(batches)
    assert rows.stalled.wait(60)
    batches.close()
    (reader,) = [thread for thread in threading.enumerate() if thread.name == "minilm-read"]
    assert reader.daemon
    rows.released.set()
    reader.join()


def test_positions_restart_after_each_end_token(corpus, tokenizer):
    batch, _ = next(stream(sources(corpus), tokenizer, seq_len=128, document_mask=True).batches(Position()))
    ends = batch.tokens[:, :-1] == tokenizer.eos_id
    assert ends.any() and not batch.positions[:, 0].any()
    assert torch.equal(batch.positions[:, 1:], torch.where(ends, 0, batch.positions[:, :-1] + 1))


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("count", [2, 30, 3000])
def test_held_out_documents_are_few_and_never_trained_on(tmp_path, kind, count):
    written = [text * 8 for text in documents(count)]
    training, validation = saved(tmp_path, kind, written)[0].corpus.hold_out()
    assert sorted(epoch(training) + texts(validation)) == sorted(written)
    assert 1 <= len(texts(validation)) <= 2 + 0.02 * count


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_document_that_is_most_of_the_corpus_is_not_held_out(tmp_path, kind):
    for place in range(20):
        written = documents(20)
        written.insert(place, "long " * 2000)
        assert max(map(len, texts(saved(tmp_path, kind, written)[0].corpus.hold_out()[1]))) < 1000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_one_large_text_file_is_shuffled_and_held_out_in_pieces(tmp_path, encoding):
    lines = documents(2000)
    (tmp_path / "book.txt").write_text("\n".join(lines), encoding=encoding)
    training, validation = sources(tmp_path / "book.txt")[0].corpus.hold_out()
    trained = [line for text in epoch(training) for line in text.split("\n") if line]
    held_out = [line for text in texts(validation) for line in text.split("\n") if line]
    assert sorted(trained + held_out) == sorted(lines)
    assert 0 < len(held_out) < 80
    assert trained != sorted(trained, key=lines.index)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_bad_records_are_counted_once_and_too_many_stop_the_stream(tmp_path, tokenizer, kind):
    few = stream(saved(tmp_path, kind, [None] * 12 + documents(1500)), tokenizer, epochs=2)
    list(few.batches(Position()))
    assert (few.tally.records, few.tally.skipped) == (1512, {"null text": 12})
    many = stream(saved(tmp_path, kind, documents(300) + [None] * 12), tokenizer)
    with pytest.raises(InputError, match="over 1%"):
        list(many.batches(Position()))


@pytest.mark.parametrize("world_size", [1, 3])
def test_validation_has_every_token_once_and_as_many_batches_on_each_rank(corpus, tokenizer, world_size):
    data = ValidationSet(sources(corpus), Packer(tokenizer, 50))
    ranks = [data.batches(7, rank, world_size) for rank in range(world_size)]
    targets = torch.cat([batch.targets.flatten() for step in zip(*ranks, strict=True) for batch in step])
    expected = [token for text in documents(400) for token in [*tokenizer.encode(text), tokenizer.eos_id]]
    assert targets[targets != IGNORE].tolist() == expected
    assert (data.tokens, data.bytes) == (len(expected), len("".join(documents(400)).encode()))


def test_a_limit_on_validation_counts_only_the_bytes_read(corpus, tokenizer):
    first, second = documents(2)
    data = ValidationSet(
        sources(corpus), Packer(tokenizer, 50), len(tokenizer.encode(first)) + 1 + len(tokenizer.encode("doc"))
    )
    assert second.startswith("doc") and data.bytes == len(first.encode()) + 3


def test_validation_of_a_mix_follows_its_weights(tmp_path, tokenizer):
    files = [write_jsonl(tmp_path / f"{letter}.jsonl", [letter * 99] * 20) for letter in "xy"]
    (batch,) = ValidationSet(sources(3, files[0], 1, files[1]), Packer(tokenizer, 400), 400).batches(1)
    assert [
        tokenizer.decode(batch.targets[0].tolist()).count("x" * 99),
        batch.targets[0].tolist().count(*tokenizer.encode("y")),
    ] == [3, 99]


class Whole(Packer):
    """Another way to pack: a row is one document, as text."""

    def encode(self, items):
        return [item.text for item in items]

    def cut(self, carry, encoded):
        return encoded, carry

    def batch(self, rows, own, may_narrow):
        return rows[own]


def test_another_packer_gets_the_same_order_and_resuming(corpus):
    other = BatchStream(
        sources=sources(corpus), packer=Whole(train_tokenizer([""], 257), 1), global_batch_size=8, epochs=1
    )
    batches, positions = zip(*other.batches(Position()), strict=True)
    assert sorted(chain(*batches)) == sorted(documents(400)) != list(chain(*batches))
    assert tuple(batch for batch, _ in other.batches(positions[19])) == batches[20:]
