"""A plain run on good data prints its header, its progress and its result, and nothing else."""

import json
import re

import pytest

from minilm.cli import main
from minilm.data import order
from tests.helpers import documents, fit
from tests.saving import save

PLAIN = re.compile(
    r"model .*\ndata .*\nbatch .*\nschedule .*\ndevice .*\nfolder .*\n(start .*\n( {9}.*\n)*)?"
    r"(step \d+/\d+ .*\n)+"
    r"(a step peaks at .*\n)?(val_loss began at .*\n)?saved .*; finished at --(epochs|max_steps) \d+\n"
)
SMALL = ["--dim", 32, "--n_layers", 1, "--max_seq_len", 64, "--batch_size", 32, "--dtype", "float32"]


@pytest.fixture
def plainly(capfd, caplog, recwarn):
    """Runs a command, and checks all that it prints, even what libraries write to the file descriptors."""

    def run(*args):
        capfd.readouterr()
        status = main(list(map(str, args)))
        out, err = capfd.readouterr()
        assert (status, err, caplog.messages, [str(each.message) for each in recwarn]) == (0, "", [], [])
        assert PLAIN.fullmatch(out), out
        return out

    return run


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "folder"])
def test_pretraining_and_its_resume(plainly, tmp_path, monkeypatch, name):
    monkeypatch.setattr(order, "BUFFER_BYTES", 10_000)  # so that what cannot seek is unpacked, as real data is
    path, texts = tmp_path / name, documents(300)
    if name == "folder":
        path.mkdir()
        for index, text in enumerate(texts):
            (path / f"{index}.{('txt', 'md')[index % 2]}").write_text(f"{index} {text}", encoding="utf-8")
    else:
        save(path, [f"{index} {text}" for index, text in enumerate(texts)])
    command = ["pretrain", "--data_path", path, "--out_dir", tmp_path / "run", *SMALL]
    assert "(trained on this data)" in plainly(*command)
    assert "start    resuming from step" in plainly(*command, "--epochs", 2)


@pytest.mark.parametrize(("stage", "answers"), [("sft", ["completion"]), ("dpo", ["chosen", "rejected"])])
def test_tuning(plainly, tmp_path, reference_run, stage, answers):
    records = [{"prompt": f"cat {index}", **{name: name for name in answers}} for index in range(100)]
    (path := tmp_path / "a.json").write_text(json.dumps(records))
    plainly(
        stage,
        "--init_from",
        reference_run.out_dir,
        "--data_path",
        path,
        "--out_dir",
        tmp_path / "run",
        "--max_steps",
        3,
    )


def test_a_setting_that_defeats_the_schedule_is_warned_of(make_config, caplog):
    fit(make_config(lr_schedule="cosine", decay_iters=1, max_steps=2))
    assert len(caplog.messages) == 1 and "--decay_iters 1 " in caplog.text
