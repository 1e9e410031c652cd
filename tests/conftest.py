import os
import shutil
from pathlib import Path

import pytest
import torch

from minilm import Config
from minilm.cli import main
from minilm.data.new_tokenizer import train_tokenizer
from tests.helpers import TINY, documents, fit, write_jsonl

# Results are bit-identical only at the same thread count, and child processes must match this one.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, a thread of gloo's that wakes would push the holder of its lock aside, and spin.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    """loss.png takes as long as a tiny run does, so only the tests that look at it have it drawn."""
    if not request.node.get_closest_marker("plot"):
        monkeypatch.setattr("minilm.tools.plots.save_loss", lambda *_: None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "corpus.jsonl", documents(400))


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(documents(400), 300, reserved=())


@pytest.fixture(scope="session")
def tokenizer_file(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_text(tokenizer.definition, encoding="utf-8")
    return path


@pytest.fixture
def make_config(corpus, tokenizer_file, tmp_path):
    """Settings for a run of a few milliseconds a step, in the folder `name`."""

    def make(name="run", **changes):
        paths = {"data_path": corpus, "tokenizer": tokenizer_file, "out_dir": tmp_path / name}
        return Config(**TINY | paths | changes)

    return make


@pytest.fixture(scope="session")
def reference_run(corpus, tokenizer_file, tmp_path_factory):
    """The run that `make_config()` describes, trained once. Do not change it."""
    return fit(Config(**TINY, data_path=corpus, tokenizer=tokenizer_file, out_dir=tmp_path_factory.mktemp("reference")))


@pytest.fixture
def finished_run(reference_run, make_config):
    """A copy of it, to do with as a test likes."""
    config = make_config()
    shutil.copytree(reference_run.out_dir, config.out_dir)
    return config


@pytest.fixture(scope="session")
def real_text():
    if not os.environ.get("MINILM_TEST_DATA"):
        pytest.skip("MINILM_TEST_DATA does not name a folder with the English and Chinese corpora")
    return Path(os.environ["MINILM_TEST_DATA"]) / "corpus"


@pytest.fixture
def minilm(capsys):
    def run(*args):
        capsys.readouterr()
        return main([str(arg) for arg in args]), *capsys.readouterr()

    return run
