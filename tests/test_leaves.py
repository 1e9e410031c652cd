"""The leaves are leaves: the trunk works without them, and a new stage is one file and one line."""

import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from minilm import Config
from tests.helpers import ROOT, as_flags, column, curve, fit
from tests.test_docs import blocks

LEAVES = ("finetune", "pretrained", "vision", "scores", "simulate", "tools")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(ROOT / "minilm", tmp_path / "copy/minilm")


def run(copy, *args):
    """Run a command with the copy in the place of the package, which an editable install would otherwise complete."""
    program = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
    program += f"import minilm.cli; assert minilm.__path__ == [{str(copy)!r}]; sys.exit(minilm.cli.main())"
    environment = os.environ | {"PYTHONPATH": str(copy.parent)}
    command = [sys.executable, "-c", program, *map(str, args)]
    return subprocess.run(command, cwd=copy.parent, env=environment, capture_output=True, text=True)


def test_pretraining_trains_resumes_and_branches_without_the_leaves(copy, make_config, corpus, tmp_path):
    for leaf in LEAVES:
        shutil.rmtree(copy / leaf)
    data = tmp_path / "download"
    data.mkdir()
    shutil.copy(corpus, data)
    (data / "stats.json").write_text('{"rows": 400}')  # which is passed over, with no word about conversations
    settings = {"data_path": data, "tokenizer": None, "vocab_size": 290, "sample_prompt": "the", "keep_checkpoints": 0}
    config, whole = make_config(**settings), fit(make_config("whole", **settings))
    branch = Config(branch_from=f"{config.out_dir}/checkpoints/step-00000005", out_dir=tmp_path / "branch")
    for each in (replace(config, stop_step=5), config, branch):
        done = run(copy, "pretrain", *as_flags(each))
        assert done.returncode == 0, done.stderr
    assert curve(config) == curve(whole) and curve(branch) == curve(whole)[5:]

    refused = run(copy, "pretrain", "--init_from", config.out_dir, "--out_dir", tmp_path / "further")
    assert (refused.returncode, refused.stderr) == (
        2,
        "minilm: this needs minilm.finetune, which this copy of minilm lacks\n",
    )


@pytest.mark.slow
def test_the_tours_new_stage_takes_one_file_and_one_line(copy, make_config, corpus):
    file, line = blocks(ROOT / "docs/architecture.md", "py")
    (copy / "finetune/unbalanced.py").write_text(file)
    table = copy / "leaves.py"
    table.write_text(table.read_text().replace("STAGES = {\n", "STAGES = {\n" + line))

    config = make_config(use_moe=True)
    for each in (replace(config, stop_step=5), config):
        done = run(copy, "unbalanced", *as_flags(each))
        assert done.returncode == 0, done.stderr
    assert column(config, "loss") == column(fit(make_config("plain", use_moe=True, aux_loss_weight=0)), "loss")
    last = curve(config)[-1]
    assert (last["bits"], last["val_bits"]) == pytest.approx(
        (last["loss"] / math.log(2), last["val_loss"] / math.log(2))
    )
    assert f"bits {last['val_bits']:.4f}" in run(copy, "eval", config.out_dir).stdout
    assert " bits " in run(copy, "eval", config.out_dir, "--data_path", corpus).stdout
    assert "--dim" in run(copy, "unbalanced", "--help").stdout
    assert json.loads(run(copy, "unbalanced", "--dry_run", "--json", "--dim", 32).stdout)["parameters"] > 0
