"""A dry run sizes its data as the run does."""

import json
import shlex
from pathlib import Path

import pytest

from minilm import Config
from minilm.config.hardware import TARGETS
from minilm.run.folder import RunFolder
from minilm.simulate.dry_run import without_a_job
from minilm.simulate.estimates import step_seconds
from tests.config.test_defaults import fit_as_on_a_gpu
from tests.helpers import documents, fit, write_jsonl
from tests.simulate.test_dry_run import quickly  # noqa: F401

pytestmark = pytest.mark.usefixtures("quickly")
SMALL = ["--dim", "32", "--n_layers", "1", "--max_seq_len", "16"]


def answer_to(minilm, *words):
    status, out, error = minilm(*words, "--json")
    assert status == 0, error
    return json.loads(out)


def recorded(command, folder, train=fit):
    """Begin the run of a command, and return what it has decided."""
    stage, *flags = map(str, command)
    train(Config.from_args([*flags, "--stage", stage, "--out_dir", folder, "--max_minutes", "1e-9"]))
    record = RunFolder(folder).record()
    steps, batch = record.steps - record.start.step, record.settings["global_batch_size"]
    tokens = steps * batch * record.settings["max_seq_len"]
    return {"steps": steps, "tokens": tokens, "global_batch_size": batch, "vocab_size": record.settings["vocab_size"]}


@pytest.fixture
def chats(tmp_path):
    lines = (json.dumps({"instruction": text[:20], "output": text[20:80] or "no"}) for text in documents(60))
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    return tmp_path / "chats.jsonl"


@pytest.mark.parametrize("target", [[], ["--target", "h100"]], ids=["here", "h100"])
@pytest.mark.parametrize(
    "command",
    [
        "pretrain {new}",
        "pretrain {new} --epochs 3 --batch_size 4",
        "pretrain --branch_from {run} --epochs 2",
        "pretrain --branch_from {run} --data_path {other} --epochs 1",
        "sft --init_from {run} --data_path {chats}",
        "sft --init_from {run} --data_path {chats} --epochs 2 --batch_size 2",
    ],
)
def test_the_sizes_are_the_runs(minilm, reference_run, corpus, chats, tmp_path, command, target):
    other, new = write_jsonl(tmp_path / "other.jsonl", documents(200, seed=1)), [*SMALL, "--data_path", str(corpus)]
    words = shlex.split(command.format(new=shlex.join(new), run=reference_run.out_dir, other=other, chats=chats))
    real = recorded(words, tmp_path / "real", fit_as_on_a_gpu if target else fit)
    answer = answer_to(minilm, *words, "--dry_run", *target)
    assert {name: answer[name] for name in real} == real
    assert (answer["hours"] > 0 and not answer["notes"]) if target else answer["hours"] is None


def test_the_hours_and_cost_are_those_of_the_epochs_steps(minilm, corpus, tmp_path):
    flags = [*SMALL, "--data_path", corpus, "--batch_size", 4]
    steps = recorded(["pretrain", *flags], tmp_path / "real")["steps"]
    flags += ["--dry_run", "--target", "h100", "--price_per_hour", 2]
    planned = without_a_job(Config.from_args(flags))
    hours = steps * step_seconds(planned.resolve(planned.config), TARGETS["h100"]) / 3600
    answer = answer_to(minilm, "pretrain", *flags)
    assert (answer["hours"], answer["cost"]) == pytest.approx((hours, 2 * hours))
    verdict, length, time, *_ = minilm("pretrain", *flags)[1].splitlines()
    assert verdict.startswith("fits: ") and length == f"{steps:,} steps, {64 * steps:,} tokens" and "seconds" in time


@pytest.mark.slow
def test_a_plans_command_takes_the_steps_that_it_says(minilm, reference_run, chats, tmp_path):
    flags = ["--init_from", reference_run.out_dir, "--data_path", chats]
    found = answer_to(minilm, "plan", "--stage", "sft", *flags, "--target", "h100")
    planned = recorded(shlex.split(found["options"][0]["command"])[1:], tmp_path / "planned")
    assert found["hours"] and found["steps"] == planned["steps"]
    assert planned == recorded(["sft", *flags], tmp_path / "plain")


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("absent.jsonl", "absent.jsonl does not exist"),
        ("absent/dataset_info.json:books", "dataset_info.json does not exist"),
        ("hf:some/books", "does not fetch hf:some/books"),
        ("dataset_info.json:books", "does not fetch hf:some/books"),
    ],
)
def test_data_that_is_elsewhere_is_assumed_plentiful(tmp_path, monkeypatch, path, reason):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minilm.data.sources.open_hub", None)
    Path("dataset_info.json").write_text('{"books": {"hf_hub_url": "some/books"}}')
    planned = without_a_job(Config(data_path=path))
    assert planned.epoch_tokens is None and reason in planned.notes[0] and "plentiful" in planned.notes[0]


def test_data_that_the_run_could_not_read_is_refused(minilm, corpus):
    status, out, error = minilm("pretrain", *SMALL, "--data_path", corpus, "--text_field", "body", "--dry_run")
    assert (status, out) == (2, "") and "body" in error


def test_a_sample_of_less_than_a_batch_still_gives_the_memory(minilm, corpus):
    answer = answer_to(minilm, "pretrain", *SMALL, "--data_path", corpus, "--batch_size", 100_000, "--dry_run")
    assert answer["steps"] is None and "fill no batch" in answer["notes"][0] and answer["ranks"]
