"""The checkpoint with the lowest validation loss, on runs that overfit."""

import json
import re
from dataclasses import replace

import pytest

from minilm import Trainer
from tests.helpers import assert_same_run, checkpoints, documents, fit, metrics, succeed, write_jsonl
from tests.run.test_checkpoints import folder_of


@pytest.fixture
def overfitting(make_config, tmp_path):
    data, held_out = (write_jsonl(tmp_path / f"{seed}.jsonl", documents(8, seed)) for seed in (1, 2))
    settings = {"max_steps": 60, "learning_rate": 0.03, "eval_interval": 3, "save_interval": 20, "keep_checkpoints": 1}
    return lambda name="run", **changes: make_config(name, data_path=data, val_path=held_out, **settings | changes)


def best_of(config):
    loss, step = min((line["val_loss"], line["step"]) for line in metrics(config) if "val_loss" in line)
    return step, loss


def named(output):
    return re.findall(r"the best checkpoint is not the last: val_loss \S+ in (.*)", output)


@pytest.mark.parametrize(
    ("changes", "others"),
    [
        ({}, [40, 60]),
        ({"save_interval": 3}, [57, 60]),
        ({"save_interval": 0}, [60]),
        ({"keep_checkpoints": 0}, [20, 40, 60]),
    ],
)
def test_the_best_step_is_kept_and_named_and_no_earlier_best_is(overfitting, capsys, changes, others):
    config = fit(overfitting(**changes))
    step, _ = best_of(config)
    assert 3 < step < 40 and checkpoints(config) == sorted([step, *others])
    assert named(capsys.readouterr().out) == [str(folder_of(config, step))]
    fit(config)  # with nothing to do
    assert named(capsys.readouterr().out) == [str(folder_of(config, step))]


@pytest.mark.parametrize("layout", [{}, {"parallel": "ddp"}, {"parallel": "fsdp"}, {"pp": 2}], ids=str)
def test_it_outlasts_a_resume_and_has_the_weights_that_were_evaluated(overfitting, minilm, layout):
    config = overfitting(**layout)
    for job in (replace(config, stop_step=41), config):
        succeed(2, fit, job) if layout else fit(job)
    step, loss = best_of(config)
    assert checkpoints(config) == [step, 41, 60]
    figures = json.loads(minilm("eval", folder_of(config, step), "--data_path", *config.val_path, "--json")[1])
    assert figures["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_run_resumes_exactly_from_a_step_that_was_saved_for_being_the_best(overfitting):
    config = overfitting()
    next(stats for stats in Trainer(config).steps() if stats.step == 6)
    assert checkpoints(config)[-1] == 6
    assert_same_run(fit(config), fit(overfitting("undisturbed")))


def test_an_evaluation_that_is_made_up_for_counts(overfitting, monkeypatch):
    step, _ = best_of(fit(overfitting("undisturbed")))
    config = overfitting()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("minilm.trainer.evaluation.evaluate", lambda *_: 1 / 0)
        fit(replace(config, eval_interval=step))
    assert checkpoints(fit(config)) == [step, 40, 60]


def test_a_run_that_improves_to_its_end_keeps_and_says_no_more(make_config, capsys):
    config = fit(make_config(eval_interval=1, save_interval=4, keep_checkpoints=3))
    assert best_of(config)[0] == 12 and not named(capsys.readouterr().out)
    assert checkpoints(config) == [4, 8, 11, 12]  # 11 is the newest proven
