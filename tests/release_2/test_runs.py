"""Runs that release 2 stopped halfway, and the metrics that it gave when it went on.

They stand for those that users have, so never make them again. Only their folder's path was replaced, by /ROOT.
`base` is the finished run that the branch and the tuned runs began from.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from minilm import Config, InputError, load
from minilm.run.folder import RunFolder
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


@pytest.mark.parametrize("name", ["lora", "dpo"])
def test_its_next_job_keeps_its_base(stored, minilm, name):
    command = RUNS[name]["command"].split()
    assert minilm(*command, "--stop_step", 4)[0] == 0
    shutil.rmtree("base")
    assert minilm(*command)[0] == minilm("eval", name)[0] == 0
    assert_curve(name)


def test_so_does_a_job_with_nothing_left_to_do(stored, minilm):
    assert minilm(*RUNS["lora"]["command"].split(), "--stop_step", 3)[0] == 0
    shutil.rmtree("base")
    assert_logits("lora")


def test_its_base_may_have_moved_with_it_or_alone(stored, minilm, monkeypatch):
    monkeypatch.chdir(stored.rename(stored.with_name("moved")))
    assert_logits("lora")
    Path("base").rename("alone")
    with pytest.raises(InputError, match="needs its base model"):
        load("lora")
    assert minilm(*RUNS["lora"]["command"].replace("--init_from base", "--init_from alone").split())[0] == 0
    assert_curve("lora")


@pytest.mark.parametrize("name", ["folder", "markers"])
def test_it_is_measured_on_its_own_validation_data(stored, minilm, name):
    assert minilm(*RUNS[name]["command"].split())[0] == 0
    loss = json.loads(minilm("eval", name, "--json")[1])["loss"]
    assert loss == pytest.approx(RUNS[name]["metrics"][-1]["val_loss"], rel=1e-4)


def test_a_branch_keeps_its_reading_of_a_source_that_stays_and_reads_a_new_one_rightly(stored, minilm):
    flags = "--branch_from folder --data_path 1 download 1 stories.txt --out_dir next"
    status, out, _ = minilm("pretrain", *flags.split())
    assert status == 0 and "download (5 files)" in out and "download goes on" in out
    assert "stories.txt: reading <|endoftext|> on a line of its own" in out


def test_without_its_config_yaml_it_resumes_by_its_command_but_shows_no_guessed_settings(stored, minilm):
    (stored / "plain/config.yaml").unlink()
    status, _, error = minilm("report", "plain")
    assert status == 2 and "config.yaml is missing" in error
    assert minilm(*RUNS["plain"]["command"].split())[0] == minilm("report", "plain")[0] == 0
    assert_curve("plain")


@pytest.mark.parametrize("name", ["base", *RUNS])
def test_its_record_keeps_all_that_it_held_fixed(stored, name):
    before, now = json.loads((stored / name / "run.json").read_bytes())["fixed"], RunFolder(name).record()
    fixed = now.fixed() | {"_sight": now.vision, "markers": now.trained_tokens}
    assert {key: fixed[key] for key in before} == before


@pytest.mark.parametrize("command", ["pretrain --config plain/config.yaml", RUNS["branch"]["command"]])
def test_its_default_for_special_tokens_never_becomes_a_choice(stored, minilm, command):
    assert minilm(*command.split())[0] == 0
    parent = "plain" if "plain" in command else "branch"
    out = minilm("pretrain", *f"--branch_from {parent} --data_path stories.txt --max_steps 30 --out_dir next".split())[
        1
    ]
    assert "stories.txt: reading <|endoftext|> on a line of its own" in out


def test_a_tuned_run_without_its_config_yaml_names_the_file(stored, minilm):
    (stored / "lora/config.yaml").unlink()
    assert "config.yaml is missing" in minilm(*RUNS["lora"]["command"].split())[2]
