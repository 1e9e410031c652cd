"""Data that changes under a run makes it save and exit 2."""

import os
import shutil
from pathlib import Path

import pytest

from minilm import InputError, PackedDataset, Trainer
from minilm.cli import main
from tests.helpers import assert_same_run, checkpoints, column, documents, fit, rank, spawn
from tests.saving import save


def edit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-40] + content[-40:][::-1])


def swap(path):
    edit(Path(shutil.copy(path, f"{path}.new")))
    Path(f"{path}.new").replace(path)


CHANGES = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 4),
    "grown": lambda path: path.write_bytes(2 * path.read_bytes()),
    "edited": edit,
    "replaced": swap,
    "removed": Path.unlink,
}


def change_at_step_3(config, path, change):
    for stats in Trainer(config).steps():
        if stats.step == 3 and rank() == 0:
            change(path)


@pytest.fixture
def data(request, tmp_path, tokenizer_file):
    name = getattr(request, "param", "a.jsonl")
    if name not in ("a.bin", "a.idx"):
        return save(tmp_path / name, documents(400))
    text = save(tmp_path / "text.jsonl", documents(400))
    main(["prepare", "--data_path", str(text), "--tokenizer", str(tokenizer_file), "--out", str(tmp_path / "a")])
    return tmp_path / name


@pytest.mark.parametrize(
    ("data", "change"),
    [
        *(("a.jsonl", each) for each in CHANGES),
        *((name, "cut") for name in ("a.jsonl.gz", "a.parquet", "a.bin", "a.idx")),
    ],
    indirect=["data"],
)
def test_the_run_saves_names_the_file_and_resumes_once_it_is_restored(make_config, capsys, data, change):
    # An index is mapped, and cutting it short while a thread reads ahead in it would kill the process.
    config, content = make_config(data_path=data, num_workers=int(data.suffix != ".idx")), data.read_bytes()
    with pytest.raises(InputError, match=f"{data.name} changed"):
        change_at_step_3(config, data, CHANGES[change])
    assert checkpoints(config) == column(config, "step")[-1:] and "finished" not in capsys.readouterr().out
    data.write_bytes(content)
    assert_same_run(fit(config), fit(make_config("whole", data_path=data)))


def test_all_ranks_stop_together(make_config, data):
    config = make_config(data_path=data, parallel="fsdp")
    for error in spawn(2, change_at_step_3, config, data, edit):
        assert isinstance(error, InputError) and "a.jsonl changed" in str(error)
    assert checkpoints(config) == column(config, "step")[-1:]


@pytest.mark.parametrize("change", CHANGES)
def test_no_batch_comes_from_changed_data(make_config, data, monkeypatch, change):
    monkeypatch.setattr("minilm.data.order.BlockCorpus.windows_per_epoch", 10)
    config = make_config(data_path=data, max_steps=None, num_workers=0)
    expected, batches = list(PackedDataset(config)), iter(PackedDataset(config))
    got = [next(batches)]
    CHANGES[change](data)
    with pytest.raises(InputError, match=r"a\.jsonl changed"):
        got.extend(batches)
    assert all(ours.tokens.equal(theirs.tokens) for ours, theirs in zip(got, expected, strict=False))


def test_a_file_that_is_only_touched_stops_nothing(make_config, data):
    config = make_config(data_path=data, num_workers=0)
    change_at_step_3(config, data, lambda path: os.utime(path, (1, 1)))
    assert checkpoints(config) == [12]


def test_a_local_data_set_of_the_datasets_library_is_watched(make_config, tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "set").mkdir()
    file = save(tmp_path / "set" / "train.jsonl", documents(400))
    with pytest.raises(InputError, match=r"train\.jsonl changed"):
        change_at_step_3(make_config(data_path=f"hf:{file.parent}"), file, CHANGES["cut"])
