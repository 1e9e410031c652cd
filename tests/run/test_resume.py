import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from minilm import Config, InputError, Trainer, load
from minilm.data.new_tokenizer import train_tokenizer
from tests.helpers import (
    assert_same_run,
    assert_same_weights,
    at_steps,
    checkpoints,
    column,
    documents,
    fit,
    metrics,
    optimizers_of,
    scale_gradient,
    snapshot,
    spawn,
    succeed,
    write_jsonl,
)


def fit_in_legs(config, stops):
    """With dropout, a spike and (in float16) overflows, so that every kind of state matters."""
    for stop in [*stops, None]:
        torch.manual_seed(stop or 0)
        trainer = Trainer(replace(config, stop_step=stop))
        at_steps(trainer, range(99), "layers.0.post_attention_layernorm", lambda x: torch.dropout(x, 0.1, True))
        at_steps(trainer, [2, 10], "norm", scale_gradient(1e3) if config.dtype == "float16" else lambda x: x)
        at_steps(trainer, [9], "norm", scale_gradient(1e3)).fit()


@pytest.mark.parametrize(
    ("world_size", "changes"),
    [
        (1, {}),
        (1, {"optimizer": "adamw", "dtype": "float16"}),
        (1, {"use_moe": True, "dtype": "bfloat16", "document_mask": True, "tokenizer": None, "vocab_size": 280}),
        (2, {}),
        (3, {}),  # here the order of a sum matters
        (2, {"parallel": "fsdp", "use_moe": True, "tie_embeddings": False}),
    ],
    ids=str,
)
def test_resuming_is_bit_identical_across_epochs(make_config, tmp_path, world_size, changes):
    data = write_jsonl(tmp_path / "small.jsonl", documents(40))
    settings = {"data_path": data, "epochs": 4, "max_steps": None, "batch_size": 2, "global_batch_size": 12} | changes
    whole, legs = make_config("whole", **settings), make_config("legs", **settings)
    succeed(world_size, fit_in_legs, whole, [])
    succeed(world_size, fit_in_legs, legs, [1, 4, 8])
    assert len(metrics(whole)) > 10 and metrics(whole)[8]["skipped"]
    assert_same_run(whole, legs)


@pytest.mark.parametrize("kind", [{}, {"use_moe": True, "optimizer": "adamw"}], ids=["dense", "moe"])
def test_the_runs_own_config_resumes_it_under_any_layout(make_config, tmp_path, kind):
    whole = fit(make_config("whole", batch_size=6, **kind))
    moved = replace(fit(make_config(batch_size=6, stop_step=2, **kind)), out_dir=tmp_path / "moved here")
    shutil.move(tmp_path / "run", moved.out_dir)
    for world_size, parallel, stop in [(2, "fsdp", 4), (3, "fsdp", 6), (2, "ddp", 9), (1, "ddp", 12)]:
        flags = ["--config", Path(moved.out_dir, "config.yaml"), "--parallel", parallel, "--stop_step", stop]
        succeed(world_size, fit, Config.from_args(flags))
    for name in ("step", "loss", "grad_norm", "lr"):
        assert column(moved, name) == pytest.approx(column(whole, name), rel=1e-4)


def test_intervals_and_workers_never_change_the_weights(make_config):
    busy = make_config("busy", log_interval=1, eval_interval=1, save_interval=1, num_workers=3, eval_tokens=10)
    assert_same_weights(fit(busy), fit(make_config(log_interval=0, eval_interval=0, save_interval=0, num_workers=0)))


@pytest.mark.parametrize("length", [{}, {"max_steps": None, "batch_size": 64}, {"stop_step": 3}], ids=str)
def test_running_a_finished_run_again_changes_nothing(make_config, capsys, length):
    config = fit(make_config(**length))
    before = snapshot(config.out_dir)
    fit(config)
    assert snapshot(config.out_dir) == before and "nothing to do" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["max_steps", "epochs"])
def test_a_longer_run_goes_on_under_the_new_schedule(make_config, capsys, name):
    short, long = (
        {"max_steps": None, "batch_size": 64, name: count * (1 if name == "epochs" else 6)} for count in (1, 3)
    )
    done = len(metrics(fit(make_config(**short))))
    extended, fresh = fit(make_config(**long)), fit(make_config("fresh", **long))
    assert f"extending the run from {done} to {len(metrics(fresh))} steps" in capsys.readouterr().out
    assert column(extended, "step") == column(fresh, "step")
    warm = done + 4  # until then it warms up again
    assert column(extended, "lr")[warm:] == column(fresh, "lr")[warm:] != []


def test_max_minutes_saves_and_stops_on_the_same_schedule(make_config):
    config = fit(make_config(max_minutes=1e-9))
    assert checkpoints(config) == [1]
    assert_same_run(fit(replace(config, max_minutes=None)), fit(make_config("whole")))


def test_lines_after_the_checkpoint_and_torn_lines_are_dropped(make_config):
    config = fit(make_config(stop_step=6, save_interval=4))
    shutil.rmtree(Path(config.out_dir, "checkpoints/step-00000006"))
    with Path(config.out_dir, "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert_same_run(fit(make_config()), fit(make_config("whole")))


def test_rates_may_change_and_auto_values_are_kept(make_config, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    config = fit(make_config(dtype="auto", stop_step=2))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    trainer = Trainer(replace(config, stop_step=4, learning_rate=1e-4, weight_decay=0.5))
    trainer.fit()
    stored = yaml.safe_load(Path(config.out_dir, "config.yaml").read_text())
    assert (stored["dtype"], stored["learning_rate"], column(config, "lr")[2]) == ("bfloat16", 1e-4, 1e-4)
    assert optimizers_of(trainer)[0].param_groups[0]["weight_decay"] == 0.5
    assert not stored.keys() & {"overwrite", "stop_step", "max_minutes"}


def test_a_different_run_is_refused_by_name(make_config, corpus, tmp_path):
    config = fit(make_config(stop_step=2))
    before = snapshot(config.out_dir)
    (tmp_path / "edited.jsonl").write_bytes(corpus.read_bytes().replace(b"0-217", b"0-712"))
    (tmp_path / "other.json").write_text(train_tokenizer(documents(9), 300).definition, encoding="utf-8")
    for changes, named in [
        ({"dim": 64}, "dim was 32 and is now 64"),
        ({"max_seq_len": 16}, "max_seq_len"),
        ({"use_moe": True}, "use_moe"),
        ({"vocab_size": 280}, "vocab_size was 300"),
        ({"tokenizer": tmp_path / "other.json"}, "tokenizer was"),
        ({"data_path": tmp_path / "edited.jsonl"}, "data_path was"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"accumulation_steps": 2}, "global_batch_size was 4 and is now 8"),
        ({"optimizer": "adamw"}, "optimizer"),
    ]:
        with pytest.raises(InputError, match=named):
            Trainer(replace(config, **changes))
    assert snapshot(config.out_dir) == before


def test_data_and_tokenizer_may_move(make_config, corpus, tokenizer_file, tmp_path):
    tokenizer = Path(shutil.copy(tokenizer_file, tmp_path))
    fit(make_config(stop_step=5, tokenizer=tokenizer))
    tokenizer.unlink()
    moved = make_config(data_path=shutil.copy(corpus, tmp_path / "renamed.jsonl"), tokenizer=tokenizer)
    assert_same_run(fit(moved), fit(make_config("whole")))


def test_a_folder_in_use_is_refused(make_config):
    config = make_config()
    late, steps = Trainer(config), Trainer(config).steps()
    next(steps)
    before = snapshot(config.out_dir)
    for error in spawn(2, fit, replace(config, overwrite=True)):
        assert isinstance(error, InputError) and "in use" in str(error)
    assert snapshot(config.out_dir) == before
    list(steps)
    with pytest.raises(InputError, match="another job has used"):
        late.fit()
    assert checkpoints(config) == [12]


def test_overwrite_removes_only_what_minilm_wrote(make_config):
    config = fit(make_config(save_interval=6))
    theirs = [Path(config.out_dir, name) for name in ("notes.txt", "checkpoints/best/weights", "incidents/why.md")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    fit(make_config(overwrite=True, dim=16, max_steps=2, tokenizer=None, vocab_size=270))
    assert all(path.read_text() == "mine" for path in theirs)
    assert checkpoints(config) == [2] and column(config, "step") == [1, 2]
    assert load(config.out_dir)[1].vocab_size == 270


@pytest.mark.parametrize("variable", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_overwrite_is_ignored_on_an_automatic_restart(make_config, monkeypatch, variable):
    fit(make_config(stop_step=3, overwrite=True))
    monkeypatch.setenv(variable, "1")
    assert [stats.step for stats in itertools.islice(Trainer(make_config(overwrite=True)).steps(), 1)] == [4]


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "tokenizer.json"])
def test_a_users_file_in_out_dir_is_never_replaced(make_config, tmp_path, name):
    content = train_tokenizer(documents(9), 260).definition.encode()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="in the way"):
        fit(make_config(out_dir=tmp_path, overwrite=True))
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, content)]


def test_a_users_tokenizer_may_share_the_folder_and_stays_theirs(make_config, tokenizer_file, tmp_path):
    shutil.copy(tokenizer_file, tmp_path)
    config = fit(make_config(out_dir=tmp_path, tokenizer=tmp_path))
    with pytest.raises(InputError, match="in the way"):
        fit(replace(config, tokenizer=None, vocab_size=260, overwrite=True))


def test_too_many_bad_records_save_the_run_and_a_higher_limit_resumes_it(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr("minilm.data.order.SAMPLE_BYTES", 1000)
    monkeypatch.setattr("minilm.data.order.BlockCorpus.windows_per_epoch", 10)
    data = write_jsonl(
        tmp_path / "a.jsonl", [None if index % 20 == 0 else text for index, text in enumerate(documents(400))]
    )
    config = make_config(data_path=data, max_steps=100)
    with pytest.raises(InputError, match="--max_bad_records"):
        fit(config)
    assert checkpoints(config) == [len(metrics(config))]
    assert column(fit(replace(config, max_bad_records=0.1)), "step") == list(range(1, 101))


def leave_and_come_back(config):
    for _ in range(6):
        for _ in Trainer(config).steps():
            break
        load(config.out_dir)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_after_leaving_early_every_rank_finds_the_checkpoint(make_config, parallel):
    config = make_config(parallel=parallel)
    succeed(2, leave_and_come_back, config)
    assert checkpoints(config) == [5, 6]
