import subprocess
import sys
from dataclasses import replace

import pytest

from tests.helpers import ROOT, as_flags, column, metrics

pytestmark = pytest.mark.slow


def run(name, config):
    command = [sys.executable, ROOT / f"train/examples/{name}.py", *as_flags(config)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_attention_variant_learns(make_config):
    run("attention_variant", config := make_config(max_seq_len=96, dtype="bfloat16"))
    assert column(config, "loss")[-1] < column(config, "loss")[0] - 1


def test_the_extra_loss_is_the_sum_of_its_logged_terms(make_config):
    run("extra_loss", config := make_config(accumulation_steps=2))
    for line in metrics(config):
        assert line["loss"] == pytest.approx(line["cross_entropy"] + 1e-4 * line["z_loss"]) and line["z_share"] > 0


def test_the_sweep_names_the_best_rate(make_config):
    output = run("rate_sweep", config := make_config())
    losses = {
        rate: metrics(replace(config, out_dir=f"{config.out_dir}/{rate}"))[-1]["val_loss"]
        for rate in (0.003, 0.01, 0.03)
    }
    assert f"{min(losses.values()):.4f}  best" in output and len(set(losses.values())) == 3


def test_the_memory_comparison_falls_from_row_to_row(make_config):
    output = run("memory_comparison", make_config(dim=512, max_seq_len=1024, n_layers=3, batch_size=2))
    sizes = [float(line[24:].split()[0]) for line in output.splitlines()[1:]]
    assert sizes[0] > sizes[1] > sizes[2]


def test_the_hidden_loss_is_the_sum_of_its_logged_terms(make_config):
    run("hidden_loss", config := make_config(accumulation_steps=2))
    for line in metrics(config):
        assert line["loss"] == pytest.approx(line["cross_entropy"] + 0.1 * line["penalty"]) and line["penalty"] > 0
