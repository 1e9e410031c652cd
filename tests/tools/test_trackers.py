"""Each tracker's real client writes to the disk, and the values are read back."""

import json
import math
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from minilm import Config, InputError, Interrupted, Trainer
from minilm.tools import trackers
from tests.helpers import as_flags, at_steps, column, fit, metrics, succeed


@pytest.fixture(autouse=True)
def nobody_logged_in(tmp_path, monkeypatch):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_DIR", "SWANLAB_API_KEY", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    settings = {"HOME": tmp_path, "NETRC": tmp_path / "netrc", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)


def leveldb_records(path):
    """The log format that wandb uses: blocks of 32 KiB, with a header of seven bytes before each fragment."""
    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 :][:length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def from_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    ids, settings, points = set(), {}, []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, leveldb_records(file)):
            ids |= {record.run.run_id} - {""}
            settings |= {each.key: json.loads(each.value_json) for each in record.config.update if each.key}
            row = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in record.history.item}
            points += [(row["_step"], name, value) for name, value in row.items() if not name.startswith("_")]
    assert len(ids) == 1 and settings["dim"] == 32 and settings["extra"] in ({}, {"gain": 0.5})
    assert bool(settings["extra"]) == ("mine" in {name for _, name, _ in points})
    return points


def from_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return [(each.step, name, each.value) for name in events.Tags()["scalars"] for each in events.Scalars(name)]


def from_swanlab(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    points = []
    for file in sorted(folder.glob("swanlog/*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(file)
        records = [Record.FromString(each) for each in iter(reader.scan, None)]
        reader.close()
        points += [
            (each.scalar.step, each.scalar.key, each.scalar.value.number) for each in records if each.HasField("scalar")
        ]
    return points


def from_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("minilm").experiment_id])
    assert (run.data.params["dim"], run.info.status) == ("32", "FINISHED")
    assert run.data.params["extra.gain"] == "0.5"
    return [
        (each.step, name, each.value)
        for name in run.data.metrics
        for each in client.get_metric_history(run.info.run_id, name)
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["wandb", "tensorboard", "swanlab", "mlflow"])
def test_every_metric_arrives_once_across_a_resume(make_config, name, caplog):
    tracked = {"use_wandb": True} if name == "wandb" else {"report_to": name}
    config = make_config(max_steps=8, profile=True, use_moe=True, extra={"gain": 0.5}, **tracked)
    at_steps(Trainer(replace(config, stop_step=5)), [3], "layers.0.self_attn", lambda output: output * math.nan).fit()
    for stats in (trainer := Trainer(config)).steps():
        trainer.log(mine=stats.step / 4)
    assert "going on without" not in caplog.text and metrics(config)[-1]["mine"] == 2
    points = globals()[f"from_{name}"](Path(config.out_dir))
    expected = {
        (line["step"], key): math.nan if value is None else +value
        for line in metrics(config)
        for key, value in line.items()
    }
    assert len(points) == len(expected) and math.isnan(expected[3, "loss"])
    assert {(step, key): value for step, key, value in points} == pytest.approx(expected, nan_ok=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["wandb", "tensorboard", "swanlab", "mlflow"])
def test_samples_arrive(make_config, name, caplog, tmp_path):
    folder = Path(fit(make_config(max_steps=2, report_to=name, sample_prompt="once upon")).out_dir)
    its_files = [file for file in folder.glob("*/**/*") if file.is_file()]
    assert "going on without" not in caplog.text and list(tmp_path.glob("mlruns")) == []
    assert any("⟦once upon⟧".encode() in file.read_bytes() for file in its_files)


@pytest.mark.slow
def test_wandb_goes_offline_where_its_server_cannot_be_reached(make_config):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {"WANDB_API_KEY": "a" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        config = make_config(max_steps=3, use_wandb=True)
        subprocess.run(
            [sys.executable, "-m", "minilm", "pretrain", *as_flags(config)],
            env=os.environ | settings,
            check=True,
            timeout=120,
        )
    assert [value for _, key, value in from_wandb(Path(config.out_dir)) if key == "loss"] == column(config, "loss")


@pytest.mark.parametrize("stop", [3, 4, 6])
def test_a_resume_sends_what_a_tracker_lacks_and_nothing_twice(make_config, monkeypatch, stop):
    got = []

    @contextmanager
    def recording(_run):
        yield got.extend

    monkeypatch.setitem(trackers.OPENERS, "wandb", recording)
    config = make_config(max_steps=6, eval_interval=3, use_wandb=True, sample_prompt="a")
    fit(replace(config, stop_step=2, use_wandb=False))  # as if it was killed before the tracker had started
    with pytest.raises(Interrupted):
        at_steps(Trainer(config), [stop], "norm", lambda _: signal.raise_signal(signal.SIGTERM)).fit()
    fit(fit(config))
    assert [each.metrics for each in got] == metrics(config) and "val_loss" in got[-1].metrics
    assert [each.number for each in got if each.samples] == [3, 6]


def test_only_the_first_rank_tracks(make_config):
    config = make_config(max_steps=3, report_to="tensorboard")
    succeed(2, fit, config)
    assert len(list(Path(config.out_dir, "tensorboard").iterdir())) == 1
    assert [value for _, key, value in from_tensorboard(Path(config.out_dir)) if key == "loss"] == pytest.approx(
        column(config, "loss")
    )


@pytest.mark.parametrize("fault", ["missing", "start", "send", "hang"])
def test_a_trackers_failure_does_not_stop_training(make_config, monkeypatch, caplog, fault):
    over = threading.Event()

    @contextmanager
    def broken(_run):
        if fault == "start":
            raise ConnectionError("no route")
        yield (lambda *_: over.wait()) if fault == "hang" else (lambda *_: 1 / 0)

    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0.1 if fault == "hang" else 60)
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "wandb", None)
    else:
        monkeypatch.setitem(trackers.OPENERS, "wandb", broken)
    assert column(fit(make_config(use_wandb=True, max_steps=3)), "step") == [1, 2, 3]
    over.set()
    assert caplog.text.count("wandb") >= 1 and len(caplog.records) == 1


def test_a_new_run_in_the_same_folder_is_a_new_run_to_trackers(make_config, monkeypatch):
    ids = []
    monkeypatch.setitem(trackers.OPENERS, "wandb", lambda run: ids.append(run.id) or nullcontext(list))
    for steps, overwrite in [(1, False), (2, False), (2, True)]:
        fit(make_config(use_wandb=True, max_steps=steps, overwrite=overwrite))
    assert ids[0] == ids[1] != ids[2]


def test_trackers_are_named_with_spaces_or_commas():
    assert Config.from_args(["--report_to", "TensorBoard,mlflow", "swanlab"]).report_to == [
        "tensorboard",
        "mlflow",
        "swanlab",
    ]
    with pytest.raises(InputError, match="one of wandb, tensorboard"):
        Config(report_to="comet")
