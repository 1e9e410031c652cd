"""`minilm eval`, `--eval_tasks` and `val_loss_before`, as a user meets them."""

import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from minilm import Config, InputError, Interrupted, Trainer, evaluate, load, score
from minilm.pretrained.model import Pretrained
from minilm.scores.during_a_run import Scorer
from tests.foreign import byte_fallback_tokenizer, saved_llama
from tests.helpers import (
    as_flags,
    assert_same_run,
    assert_same_weights,
    curve,
    documents,
    fit,
    fit_from_random_weights,
    succeed,
    write_jsonl,
)
from tests.scores.parts import quiz_rows, write_rows

SCORES = ("score/quiz", "score_bpb/quiz")


@pytest.fixture
def quiz(tmp_path):
    return write_rows(tmp_path / "quiz.jsonl", quiz_rows(30))


def test_one_table_has_models_of_different_tokenizers_on_files_and_tasks(minilm, reference_run, quiz, tmp_path):
    saved_llama(tmp_path / "llama", byte_fallback_tokenizer())
    models = [reference_run.out_dir, str(tmp_path / "llama")]
    files = [write_jsonl(tmp_path / f"{name}.jsonl", documents(size, size)) for name, size in (("x", 5), ("y", 9))]
    command = "eval", *models, "--data_path", *files, "--tasks", quiz, "--limit", 20
    found, table = json.loads(minilm(*command, "--json")[1])["models"], minilm(*command)[1].splitlines()

    assert table[0].split() == ["x", "y", "quiz"] and "% of 20" in table[1]
    for name, figures, line in zip(models, found, table[2:], strict=False):
        model, tokenizer = load(name)
        x, y = (evaluate(model, tokenizer, file) for file in files)
        scores = score(model, tokenizer, [quiz], limit=20)
        assert (figures["model"], figures["by_source"], figures["scores"]) == (name, {"x": x, "y": y}, scores)
        assert figures["bpb"] == pytest.approx((x["bpb"] * x["bytes"] + y["bpb"] * y["bytes"]) / figures["bytes"])
        assert figures["loss"] == pytest.approx((x["loss"] * x["tokens"] + y["loss"] * y["tokens"]) / figures["tokens"])
        accuracy, stderr = (f"{100 * scores['quiz'][key]:.1f}" for key in ("accuracy", "stderr"))
        assert line.split()[2:7] == [f"{x['bpb']:.4f}", f"{y['bpb']:.4f}", accuracy, "+-", stderr]
    assert table[4].split() == ["chance", f"{100 * scores['quiz']['chance']:.1f}"]
    assert table[5].endswith(f"{found[0]['scores']['quiz']['truncated']} of quiz") and len(table) == 6


def test_a_model_is_read_once_for_its_text_and_its_tasks(minilm, reference_run, corpus, quiz, monkeypatch):
    read, original = [], Pretrained.read_all
    monkeypatch.setattr(Pretrained, "read_all", lambda *args: read.append(original(*args)))
    assert minilm("eval", reference_run.out_dir, "--data_path", corpus, "--tasks", quiz)[0] == 0 and len(read) == 1


def test_runs_on_their_own_validation_data_are_said_not_to_compare(minilm, reference_run, make_config, tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", documents(9, seed)) for seed, name in enumerate("xy", 1)]
    other = fit(make_config(val_path=files, max_steps=1))
    found, last = json.loads(minilm("eval", other.out_dir, "--json")[1]), curve(other)[-1]
    assert {name: each["loss"] for name, each in found["by_source"].items()} == pytest.approx(
        {"x": last["val_loss/x"], "y": last["val_loss/y"]}
    )
    assert "do not compare" in minilm("eval", reference_run.out_dir, other.out_dir)[1]


@pytest.mark.parametrize(
    ("flags", "message"), [(["--limit", 3], "give --tasks"), (["missing", "--tasks", "x.csv"], "missing")]
)
def test_bad_input_is_refused_before_anything_is_measured(minilm, reference_run, flags, message):
    status, out, error = minilm("eval", reference_run.out_dir, *flags)
    assert (status, out) == (2, "") and message in error


def without_scores(config):
    return [{name: value for name, value in line.items() if name not in SCORES} for line in curve(config)]


@pytest.mark.parametrize("changes", [{}, {"use_moe": True, "dtype": "bfloat16", "document_mask": True}])
def test_a_run_logs_its_scores_and_trains_as_without_them(make_config, quiz, changes, capsys):
    plain = fit(make_config("plain", eval_interval=5, **changes))
    scored = fit(make_config(eval_interval=5, eval_tasks=quiz, **changes))
    assert without_scores(scored) == curve(plain)
    assert_same_weights(scored, plain)
    assert [line["step"] for line in curve(scored) if "score/quiz" in line] == [5, 10, 12]
    last, expected = curve(scored)[-1], score(*load(scored.out_dir), quiz)["quiz"]
    assert last["score_bpb/quiz"] == pytest.approx(expected["bpb"], rel=1e-2 if changes else 1e-6)
    assert changes or last["score/quiz"] == expected["accuracy"]
    assert f"score/quiz {last['score/quiz']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("has_validation", [True, False])
def test_scores_that_a_job_did_not_reach_are_made_up_for(make_config, quiz, tmp_path, monkeypatch, has_validation):
    data = {} if has_validation else {"data_path": write_jsonl(tmp_path / "one.jsonl", [" ".join(documents(50))] * 3)}
    whole, config = (make_config(name, eval_tasks=quiz, eval_interval=4, save_interval=4, **data) for name in "ab")
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Scorer, "__call__", lambda *_: 1 / 0)
        fit(config)
    with pytest.raises(Interrupted):
        for stats in Trainer(config).steps():
            if stats.step == 7:
                signal.raise_signal(signal.SIGTERM)
    assert_same_run(fit(config), fit(whole))
    assert ("val_loss" in curve(whole)[-1]) == has_validation


@pytest.mark.parametrize("layout", [{}, {"parallel": "fsdp"}, {"parallel": "fsdp", "use_moe": True, "ep": 2}])
def test_ranks_share_the_scoring(make_config, tmp_path, layout):
    quiz = write_rows(tmp_path / "quiz.jsonl", quiz_rows(30))
    lone = write_rows(tmp_path / "lone.jsonl", quiz_rows(1))  # which leaves one rank nothing to do
    config = make_config(eval_tasks=[quiz, lone], max_steps=2, eval_interval=1, **layout)
    succeed(2, fit_from_random_weights, config)
    last = curve(config)[-1]
    for name, expected in score(*load(config.out_dir), [quiz, lone]).items():
        found = last[f"score/{name}"], last[f"score_bpb/{name}"]
        assert found == pytest.approx((expected["accuracy"], expected["bpb"]), rel=1e-5)


def test_a_bad_task_or_layout_is_refused_before_the_first_step(make_config, quiz, minilm):
    with pytest.raises(InputError, match="--eval_tasks 'blim' is neither"):
        Trainer(config := make_config(eval_tasks="blim"))
    assert not Path(config.out_dir).exists()
    for axis in ("--tp", "--cp", "--pp"):
        status, _, error = minilm(
            "pretrain", "--dim", 256, "--dry_run", "--world_size", 2, axis, 2, "--eval_tasks", quiz
        )
        assert status == 2 and "--eval_tasks" in error and axis in error


def test_a_runs_settings_find_its_task_from_another_folder(make_config, quiz, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = fit(make_config(eval_tasks=quiz.name, stop_step=3))
    monkeypatch.chdir(config.out_dir)
    fit(Config.from_args(["--config", "config.yaml", "--out_dir", "."]))
    assert set(SCORES) <= curve(config)[-1].keys()


def test_a_sweep_is_ranked_by_a_score(make_config, quiz, minilm, tmp_path):
    runs = [fit(make_config(f"sweep/{rate}", eval_tasks=quiz, learning_rate=rate)) for rate in (1e-5, 3e-3, 3e-2)]
    for metric, sign in zip(SCORES, (-1, 1), strict=True):
        groups = json.loads(minilm("report", tmp_path / "sweep", "--rank_by", metric, "--json")[1])["groups"]
        expected = sorted((curve(run)[-1][metric] for run in runs), key=lambda value: sign * value)
        assert [group[metric] for group in groups] == expected and len(set(expected)) > 1
    page = (tmp_path / "sweep/report.html").read_text(encoding="utf-8")
    assert '<img alt="score/quiz"' in page and "<th>score_bpb/quiz</th>" in page
    assert "score/quiz, score_bpb/quiz, not 'quiz'" in minilm("report", tmp_path / "sweep", "--rank_by", "quiz")[2]


def test_a_run_from_a_model_says_where_it_began_and_ended(minilm, reference_run, make_config, tmp_path):
    held_out = write_jsonl(tmp_path / "val.jsonl", documents(20, seed=3))
    config = make_config(init_from=reference_run.out_dir, val_path=held_out)
    before = evaluate(*load(reference_run.out_dir), held_out)["loss"]
    fit(replace(config, stop_step=1))
    out, (first, *others) = minilm("pretrain", *as_flags(config))[1], curve(config)
    assert first["val_loss_before"] == pytest.approx(before, rel=1e-6)
    assert not any("val_loss_before" in line for line in others + curve(reference_run))
    assert f"began at {before:.4f} and ended at {others[-1]['val_loss']:.4f}" in out
