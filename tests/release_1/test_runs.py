"""Runs that release 1 stopped at step 3 of 6, and the metrics that it gave when it went on.

They stand for those that users have, so never make them again. Only the paths within them were made relative.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from minilm import Config, load
from minilm.cli import main
from tests.helpers import column, curve, fit, succeed

HERE = Path(__file__).parent
RUNS = json.loads((HERE / "runs.json").read_bytes())


def train_in(folder, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return curve(fit(Config.from_args(flags)))


def assert_curve(folder, name, flags):
    run = RUNS[name]
    lines = succeed(run["ranks"], train_in, folder, flags)[0] if run["ranks"] > 1 else train_in(folder, flags)
    assert lines == [pytest.approx(line, rel=1e-4) for line in run["metrics"]]  # room for another CPU's rounding


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_resumes_a_stored_run(tmp_path, capfd, name):
    folder = shutil.copytree(HERE / "runs", tmp_path / "runs")
    model, tokenizer = load(folder / name)
    logits = model(torch.tensor([tokenizer.encode("the cat sees")]))[0, -1, :8]
    assert logits.tolist() == pytest.approx(RUNS[name]["logits"], abs=1e-4)
    stored = (folder / name / "metrics.jsonl").read_bytes()
    assert_curve(folder, name, RUNS[name]["flags"].split())
    assert (folder / name / "metrics.jsonl").read_bytes().startswith(stored)


def test_a_run_with_an_incident_opens_replays_and_resumes(tmp_path, capsys):
    stored = Path(shutil.copytree(HERE / "incident", tmp_path / "stored"))
    expected = json.loads((stored / "expected.json").read_text())
    model, tokenizer = load(stored / "run")
    logits = model(torch.tensor([tokenizer.encode("the cat sees")]))[0, -1, :8]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)
    assert main(["replay", str(stored / "run/incidents/step-00000003")]) == 0
    assert "no module gives a non-finite value" in capsys.readouterr().out

    config = fit(Config.from_args(["--config", stored / "run/config.yaml", "--data_path", stored / "corpus.jsonl"]))
    assert column(config, "loss")[6:] == pytest.approx(expected["later_losses"], rel=1e-4)


def test_an_extended_run_does_not_warm_up_again_and_a_branch_is_its_trunk(tmp_path):
    stored = Path(shutil.copytree(HERE / "incident", tmp_path / "stored"))
    flags = ["--config", stored / "run/config.yaml", "--data_path", stored / "corpus.jsonl"]
    branch = fit(Config(branch_from=stored / "run", data_path=stored / "corpus.jsonl", out_dir=tmp_path / "branch"))
    trunk = fit(Config.from_args(flags))
    assert curve(branch) == curve(trunk)[6:]
    done = len(curve(trunk))
    rates = column(fit(Config.from_args([*flags, "--max_steps", 4 * done])), "lr")
    assert rates[done] == max(rates) > 10 * rates[done - 1]
