import json
import struct
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm import Config, InputError, Trainer
from minilm.cli import main
from minilm.data.formats.megatron import TokenReader, TokenWriter
from minilm.data.held_out import open_data
from tests.helpers import assert_same_run, column, documents, fit, metrics, write_jsonl
from tests.saving import read_all, save, sources


def write_pair(prefix, sequences, boundaries=None, code=8):
    """From the format's description, without minilm's writer."""
    letter, lengths = {8: "H", 4: "i"}[code], [len(each) for each in sequences]
    boundaries = boundaries or range(len(sequences) + 1)
    offsets = [struct.calcsize(letter) * at for at in accumulate([0, *lengths[:-1]])]
    layout = f"<QBQQ{len(lengths)}i{len(lengths)}q{len(boundaries)}q"
    numbers = (1, code, len(lengths), len(boundaries), *lengths, *offsets, *boundaries)
    prefix.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + struct.pack(layout, *numbers))
    prefix.with_suffix(".bin").write_bytes(struct.pack(f"<{sum(lengths)}{letter}", *sum(sequences, [])))  # noqa: RUF017
    return prefix


def ids(source):
    return [piece.ids.tolist() for piece in source.corpus.items()]


def run(capsys, *args):
    status = main(list(map(str, args)))
    return status, *capsys.readouterr()


def test_megatrons_own_files_are_read_and_written_alike(real_text, tmp_path):
    prefix = real_text.parent / "fixtures/megatron"
    assert ids(*sources(prefix)) == [[1, 2, 3], [4, 5]]
    with (tmp_path / "a.bin").open("wb") as file, (tmp_path / "a.idx").open("wb") as index:
        writer = TokenWriter(file, vocab_size=6)
        writer.add(np.arange(1, 6), [1, 2, 2], [False, True, True])
        writer.write_index(index)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"a{suffix}").read_bytes() == prefix.with_suffix(suffix).read_bytes()


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1).filter(sum),
    code=st.sampled_from([4, 8]),
    piece_size=st.integers(4, 40),
    cuts=st.lists(st.integers(0, 999)),
    share=st.floats(0, 1),
)
def test_any_ranges_give_each_token_once(tmp_path_factory, lengths, code, piece_size, cuts, share):
    sequences = [list(range(start, stop)) for start, stop in pairwise(accumulate([0, *lengths]))]
    prefix = write_pair(tmp_path_factory.mktemp("ranges") / "a", sequences, code=code)
    whole, pieces = TokenReader(prefix.with_suffix(".bin"), prefix.with_suffix(".idx"), piece_size), []
    for reader in (whole.part(0, share), whole.part(share, 1)):
        ends = sorted({0, reader.size, *(cut % (reader.size + 1) for cut in cuts)})
        pieces += [piece for start, stop in pairwise(ends) for piece in reader.read(start, stop)]
    assert [token for piece in pieces for token in piece.ids] == list(range(sum(lengths)))
    assert [piece.ids[-1] for piece in pieces if piece.ends_document] == [each[-1] for each in sequences if each]


def test_a_pair_is_named_by_prefix_file_folder_or_glob(tmp_path):
    write_pair(tmp_path / "a", [[1], [2, 3], [4]], boundaries=[0, 2, 3])
    for name in ("a", "a.bin", "a.idx", ".", "a.*", "*"):
        assert [(piece.ids.tolist(), piece.ends_document) for piece in read_all(tmp_path / name)] == [
            ([1], False),
            ([2, 3], True),
            ([4], True),
        ]
    write_jsonl(tmp_path / "a.jsonl", ["the same again"])
    with pytest.raises(InputError, match="both token files"):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("split", "count", "ends"),
    [("949,50,1", 1000, (949, 999)), ("949,50,1", 30, (28, 30)), ("1,1,2", 10, (2, 5)), ("9,1", 20, (18, 20))],
)
def test_split_cuts_sequences_in_file_order(tmp_path, split, count, ends):
    sequences = [[index] * (1 + index % 7) for index in range(count)]
    (training,), (validation,), _ = open_data(Config(data_path=write_pair(tmp_path / "a", sequences), split=split))
    assert (ids(training), ids(validation)) == (sequences[: ends[0]], sequences[ends[0] : ends[1]])


def test_a_split_that_cannot_be_made_is_refused(tmp_path, corpus):
    for path, split, message in [
        (write_pair(tmp_path / "a", [[1], [2]]), "949,50,1", "none of the 2 sequences.*validation"),
        (corpus, "949,50,1", "cuts token files"),
        *[(corpus, split, "such as 949,50,1") for split in ("0,1", "a,b", "1,1,1,1", "1,-1", "nan")],
    ]:
        with pytest.raises(InputError, match=message):
            open_data(Config(data_path=path, split=split))


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-2], "a.idx disagrees with a.bin: it describes 10 bytes, and there are 8"),
        (".bin", lambda data: data + data, "disagrees"),
        (".bin", None, "has no a.bin"),
        (".idx", lambda data: data[:-3], "truncated"),
        (".idx", lambda data: data[:20], "not a Megatron index"),
        (".idx", lambda data: data[:17] + b"\4" + data[18:], "sequence 1 does not follow"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "type 7"),
        (".idx", lambda data: data[:-8] + bytes(8), "documents do not end"),
        (".idx", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_pair_is_named(tmp_path, suffix, change, message):
    path = write_pair(tmp_path / "a", [[1, 2, 3], [4, 5]]).with_suffix(suffix)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=message):
        read_all(tmp_path / "a")


@pytest.mark.parametrize("wrong", [300, -1])
def test_ids_need_their_own_tokenizer(make_config, tmp_path, wrong):
    config = make_config(data_path=write_pair(tmp_path / "a", [[5] * 20] * 50 + [[1, wrong]], code=4))
    with pytest.raises(InputError, match=f"a.bin, sequence 50: id {wrong} is beyond the tokenizer's vocabulary of 300"):
        Trainer(config)
    with pytest.raises(InputError, match="give --tokenizer"):
        Trainer(replace(config, tokenizer=None))


def test_documents_without_the_end_token_get_a_warning(make_config, tmp_path, caplog):
    Trainer(make_config(data_path=write_pair(tmp_path / "a", [[5] * 20] * 50)))
    assert "ends with <|endoftext|>" in caplog.text


def test_prepare_writes_what_training_on_the_text_would_read(make_config, tmp_path, tokenizer, tokenizer_file, capsys):
    texts, prefix = [*documents(200), "猫" * 3000], tmp_path / "new folder/语料"
    save(tmp_path / "a.jsonl.gz", [None, *texts[:-1]])
    (tmp_path / "b.txt").write_text(texts[-1], encoding="utf-8")
    flags = ["--data_path", tmp_path / "[ab].*", "--tokenizer", tokenizer_file]
    status, out, err = run(capsys, "prepare", *flags, "--out", prefix)
    assert status == 0 and "1 null text" in out and "100%" in err
    expected = write_pair(tmp_path / "expected", [[*tokenizer.encode(text), tokenizer.eos_id] for text in texts])
    assert {file.suffix: file.read_bytes() for file in prefix.parent.iterdir()} == {
        suffix: expected.with_suffix(suffix).read_bytes() for suffix in (".bin", ".idx")
    }

    counts = [
        json.loads(run(capsys, "inspect", "--data_path", path, *flags[2:], "--json")[1]) for path in (flags[1], prefix)
    ]
    assert len({(each["documents"], each["bytes"], each["tokens"]) for each in counts}) == 1
    assert (
        list(map(json.loads, run(capsys, "inspect", "--data_path", prefix, *flags[2:], "--dump")[1].splitlines()))
        == texts
    )

    whole, stopped = (make_config(name, data_path=prefix, split="8,1,1") for name in ("whole", "stopped"))
    fit(replace(stopped, stop_step=5))
    assert_same_run(fit(whole), fit(stopped))
    capsys.readouterr()
    result = json.loads(run(capsys, "eval", whole.out_dir, "--json")[1])
    assert result["bytes"] == len("".join(texts[161:181]).encode())
    assert result["bpb"] == pytest.approx(metrics(whole)[-1]["val_bpb"]) and column(whole, "loss")[-1] < 5


def test_a_large_vocabulary_takes_int32(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file, (tmp_path / "a.idx").open("wb") as index:
        writer = TokenWriter(file, vocab_size=65_500)
        writer.add(np.array([65_499, 1]), [2], [True])
        writer.write_index(index)
    assert (tmp_path / "a.idx").read_bytes() == write_pair(tmp_path / "b", [[65_499, 1]], code=4).with_suffix(
        ".idx"
    ).read_bytes()
    assert ids(*sources(tmp_path / "a")) == [[65_499, 1]]


def test_a_failed_prepare_leaves_what_was_there(tmp_path, tokenizer_file, capsys, monkeypatch):
    monkeypatch.setattr("minilm.data.order.SAMPLE_BYTES", 1)  # so that the failure comes while writing
    data = write_jsonl(tmp_path / "a.jsonl", [*documents(300), *[None] * 10])
    flags = ["prepare", "--data_path", data, "--tokenizer", tokenizer_file, "--out", write_pair(tmp_path / "a", [[1]])]
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for more, message in [([], "--overwrite"), (["--overwrite"], "over 1%")]:
        status, _, err = run(capsys, *flags, *more)
        assert status == 2 and message in err
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
