"""Runs that release 2 stopped halfway, and the metrics that it gave when it went on.

They stand for those that users have, so never make them again. Only their folder's path was replaced, by /ROOT.
`base` is the finished run that the branch and the tuned runs began from.
"""

import json
from pathlib import Path

import pytest
import torch

from minilm import Config, load
from tests.helpers import curve

RUNS = json.loads(Path(__file__).with_name("runs.json").read_bytes())


def assert_logits(name):
    model, tokenizer = load(name)
    logits = model(torch.tensor([tokenizer.encode("the cat sees")]))[0, -1, :8]
    assert logits.tolist() == pytest.approx(RUNS[name]["logits"], abs=1e-4)


def assert_curve(name):
    expected = [pytest.approx(line, rel=1e-4, abs=1e-6) for line in RUNS[name]["metrics"]]  # another CPU's rounding
    assert curve(Config(out_dir=name)) == expected


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_resumes_a_stored_run(stored, minilm, name):
    assert_logits(name)
    before = (stored / name / "metrics.jsonl").read_bytes()
    assert minilm(*RUNS[name]["command"].split())[0] == 0
    assert_curve(name)
    assert (stored / name / "metrics.jsonl").read_bytes().startswith(before)


@pytest.mark.parametrize("name", RUNS)
def test_its_own_settings_resume_it_too(stored, minilm, name):
    assert minilm(RUNS[name]["command"].split()[0], "--config", f"{name}/config.yaml")[0] == 0
    assert_curve(name)
