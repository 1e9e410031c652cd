"""Sending the metrics to experiment trackers. Each has a thread, so none can hold training up or stop it."""

import json
import math
import os
import queue
import threading
import time
import urllib.error
import urllib.request
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minilm.errors import first_line, log
from minilm.files import write_json
from minilm.run.job import Job

_SECONDS_TO_FINISH, _SECONDS_IN_A_HURRY = 60, 10
_BATCH = 500


Send = Callable[[list[dict[str, float]], list[dict[str, Any]]], None]  # takes some steps' metrics and their samples


class TrackedRun(NamedTuple):
    id: str  # the same after a resume
    project: str
    folder: Path
    settings: dict[str, Any]
    first_step: int  # the first step to send; a killed job may already have sent it and some later ones
    failed: threading.Event


def start_trackers(job: Job, more_to_come: bool) -> list["Tracker"]:
    """Start and return the trackers that have something to send, now or later."""
    config, done = job.spec.config, job.first_step
    settings = job.record.shown_settings()
    run = TrackedRun(job.record.id, config.wandb_project, job.folder.path, settings, done + 1, threading.Event())
    trackers = [Tracker(name, run) for name in job.spec.trackers]
    trackers = [tracker for tracker in trackers if more_to_come or tracker.run.first_step <= done]
    for tracker in trackers:
        first = tracker.run.first_step
        samples = [each for each in job.folder.samples() if first <= each["step"] <= done] if first <= done else []
        tracker.start(job.folder.metrics.read(first, done) if first <= done else [], samples)
    return trackers


def close_trackers(trackers: Sequence["Tracker"], failed: bool, hurry: bool) -> None:
    deadline = time.monotonic() + (_SECONDS_IN_A_HURRY if hurry else _SECONDS_TO_FINISH)
    for tracker in trackers:
        tracker.close(failed)
    for tracker in trackers:
        tracker.wait(deadline)


class Tracker:
    """Feeds one tracker from a thread. It notes its last step in the run folder, so a later job can send the rest."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._note = name, run.folder / f".sent-to-{name}"
        sent = 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            sent = int(json.loads(self._note.read_bytes())[run.id])
        self.run = run._replace(first_step=min(run.first_step, sent + 1))
        self._records: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._closing = threading.Event()

    def start(self, backlog: Iterable[dict[str, Any]], samples: Sequence[dict[str, Any]] = ()) -> None:
        self._samples = deque(samples)
        self._thread = threading.Thread(target=self._work, args=[backlog], name=f"minilm-{self._name}", daemon=True)
        self._thread.start()

    def log(self, record: dict[str, Any], samples: Sequence[dict[str, Any]] = ()) -> None:
        if self._thread.is_alive():
            self._samples.extend(samples)
            self._records.put(record)

    def close(self, failed: bool) -> None:
        if failed:
            self.run.failed.set()
        self._closing.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            log.warning("%s does not answer, and may lack steps; metrics.jsonl has them all", self._name)

    def _work(self, backlog: Iterable[dict[str, Any]]) -> None:
        try:
            with OPENERS[self._name](self.run) as send:
                self._send(send, iter(backlog))
                closing = False
                while not closing:
                    closing = self._closing.wait(1)
                    self._send(send, (self._records.get() for _ in range(self._records.qsize())))
        except ImportError as error:
            advice = f"to have it, pip install 'minilm[{self._name}]' and repeat the command"
            log.warning("going on without %s, which is not installed (%s); %s", self._name, first_line(error), advice)
        except Exception as error:
            log.warning("going on without %s, which failed: %s", self._name, first_line(error))

    def _send(self, send: Send, records: Iterator[dict[str, Any]]) -> None:
        for batch in iter(lambda: list(islice(records, _BATCH)), []):
            samples = []
            while self._samples and self._samples[0]["step"] <= batch[-1]["step"]:
                samples.append(self._samples.popleft())
            send(
                [{name: math.nan if value is None else +value for name, value in each.items()} for each in batch],
                samples,
            )
            write_json(self._note, {self.run.id: batch[-1]["step"]})


def _text_at(step: float, samples: list[dict[str, Any]]) -> str:
    return "\n\n".join(f"⟦{each['prompt']}⟧{each['text']}" for each in samples if each["step"] == step)


@contextmanager
def _wandb(run: TrackedRun) -> Iterator[Send]:
    import wandb

    def start(id: str, **options: Any) -> Any:
        # Capturing the console would replace sys.stdout under the training thread.
        options |= {"settings": wandb.Settings(console="off", init_timeout=30), "reinit": "create_new"}
        folder = os.environ.get("WANDB_DIR", run.folder)
        return wandb.init(project=run.project, name=run.folder.name, id=id, dir=folder, **options)

    settings, client, offline_id = wandb.setup().settings, None, run.id
    if settings.mode not in ("offline", "dryrun", "disabled"):
        try:
            if not wandb.login(prompt=False, verify=False):
                raise ConnectionError("nobody is logged in")
            with suppress(urllib.error.HTTPError):  # any answer will do, and `init` is slow to give up
                urllib.request.urlopen(settings.base_url, timeout=5).close()
            offline_id = f"{run.id}-offline"  # an attempt that fails keeps its id in use
            client = start(run.id, resume="allow")
        except Exception as error:
            log.warning("wandb: %s; logging offline, for `wandb sync`", first_line(error))
    client = client or start(offline_id, mode="disabled" if settings.mode == "disabled" else "offline")
    client.config.update(run.settings, allow_val_change=True)
    known = client.step  # the server takes no step twice

    def send(records: list[dict[str, float]], samples: list[dict[str, Any]]) -> None:
        for record in records:
            if record["step"] >= known:
                text = _text_at(record["step"], samples)
                shown = {"samples": wandb.Html(f"<pre>{escape(text)}</pre>")} if text else {}
                client.log(record | shown, step=int(record["step"]), commit=True)

    try:
        yield send
    finally:
        client.finish(exit_code=int(run.failed.is_set()))


@contextmanager
def _tensorboard(run: TrackedRun) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(records: list[dict[str, float]], samples: list[dict[str, Any]]) -> None:
        for record in records:
            for name, value in record.items():
                writer.add_scalar(name, value, record["step"])
            if text := _text_at(record["step"], samples):  # indented, or it would be read as Markdown
                writer.add_text("samples", "\n".join(f"    {line}" for line in text.splitlines()), record["step"])
        writer.flush()

    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.first_step) as writer:
        writer.add_text(
            "config", "\n".join(f"    {name}: {value!r}" for name, value in run.settings.items()), run.first_step
        )
        yield send


@contextmanager
def _swanlab(run: TrackedRun) -> Iterator[Send]:
    import swanlab

    def send(records: list[dict[str, float]], samples: list[dict[str, Any]]) -> None:
        for record in records:
            text = _text_at(record["step"], samples)
            client.log(record | ({"samples": swanlab.Text(text)} if text else {}), step=int(record["step"]))

    settings = swanlab.Settings(interactive=False, terminal=swanlab.Settings.Terminal(proxy_type="none"))
    if settings.mode == "online" and not settings.api_key:
        log.warning("swanlab: nobody is logged in; logging offline, for `swanlab sync`")
        settings.merge_settings({"mode": "offline"})
    folder = os.environ.get("SWANLAB_LOG_DIR", str(run.folder / "swanlog"))
    names: dict[str, Any] = {"project": run.project, "name": run.folder.name, "id": run.id, "resume": "allow"}
    client = swanlab.init(**names, log_dir=folder, config=run.settings, settings=settings)
    try:
        yield send
    finally:
        client.finish("crashed" if run.failed.is_set() else "success")


@contextmanager
def _mlflow(run: TrackedRun) -> Iterator[Send]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI", f"sqlite:///{run.folder / 'mlflow.db'}"))
    experiment = client.get_experiment_by_name(run.project)
    files = None if "MLFLOW_TRACKING_URI" in os.environ else (run.folder / "mlflow").as_uri()  # not in ./mlruns
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(run.project, files)
    earlier = client.search_runs([experiment_id], f"tags.minilm_run = '{run.id}'")
    if earlier:
        run_id = earlier[0].info.run_id
        client.update_run(run_id, "RUNNING")
    else:
        run_id = client.create_run(experiment_id, tags={"minilm_run": run.id}, run_name=run.folder.name).info.run_id
        flat = run.settings | {f"extra.{name}": value for name, value in run.settings["extra"].items()}
        client.log_batch(run_id, params=[Param(name, str(value)) for name, value in flat.items() if name != "extra"])

    def send(records: list[dict[str, float]], samples: list[dict[str, Any]]) -> None:
        now = int(1000 * time.time())
        client.log_batch(run_id, [Metric(*item, now, int(each["step"])) for each in records for item in each.items()])
        for step in {each["step"] for each in samples}:
            client.log_text(run_id, _text_at(step, samples), f"samples/step-{step:08d}.txt")

    yield send
    client.set_terminated(run_id, "FAILED" if run.failed.is_set() else "FINISHED")


OPENERS: dict[str, Callable[[TrackedRun], AbstractContextManager[Send]]] = {
    "wandb": _wandb,
    "tensorboard": _tensorboard,
    "swanlab": _swanlab,
    "mlflow": _mlflow,
}
