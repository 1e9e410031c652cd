import json
import re
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT

# The machines that it is meant for may lack these.
PROGRAM = """
import runpy, sys
sys.modules.update(wandb=None, datasets=None)
runpy.run_module("bench.gpu_check", run_name="__main__")
"""


def gpu_check(*flags):
    return subprocess.run([sys.executable, "-c", PROGRAM, *map(str, flags)], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_the_rehearsal_passes_every_check(tmp_path):
    flags = "--device", "cpu", "--out", tmp_path / "result.json"
    assert gpu_check(*flags, "--only", "empty_expert").returncode == 0
    assert not json.loads((tmp_path / "result.json").read_text())["passed"]
    done = gpu_check(*flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("values_") and re.findall(r"(\w+) +passed earlier", done.stdout) == ["empty_expert"]
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["passed"] and len(result["checks"]) == 19
    assert result["checks"]["preset_tiny"]["figures"]["speed_over_peer"] > 0
    for name in ("dense", "moe"):
        figures = result["checks"][f"benchmark_{name}"]["figures"]["workloads"][name]
        assert figures["speed_over"].keys() == {"best", "stock"} and min(figures["peak_bytes"].values()) > 0
        assert not [trial for trial in figures["peer_trial_seconds"].values() if isinstance(trial, str)]


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_without_an_accelerator_it_fails(tmp_path):
    done = gpu_check("--out", tmp_path / "result.json")
    assert (done.returncode, done.stdout) == (1, "") and "no accelerator" in done.stderr
    assert not list(tmp_path.iterdir())
