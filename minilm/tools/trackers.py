"""Sending the metrics to experiment trackers. Each has a thread, so none can hold training up or stop it."""

import json
import math
import os
import queue
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minilm.errors import Interrupted, first_line, log
from minilm.files import write_json
from minilm.run.job import Job

_SECONDS_TO_FINISH, _SECONDS_IN_A_HURRY = 60, 10
_BATCH = 500


class Step(NamedTuple):
    number: int
    metrics: dict[str, float]
    samples: str  # as one text, which is empty at most steps


Send = Callable[[list[Step]], None]


class TrackedRun(NamedTuple):
    id: str  # the same after a resume
    project: str
    folder: Path
    settings: dict[str, Any]
    first_step: int  # the first step to send; a killed job may already have sent it and some later ones
    failed: threading.Event


def _step(record: dict[str, Any], samples: Sequence[dict[str, Any]]) -> Step:
    metrics = {name: math.nan if value is None else +value for name, value in record.items()}
    texts = [f"⟦{each['prompt']}⟧{each['text']}" for each in samples]
    return Step(int(record["step"]), metrics, "\n\n".join(texts))


class Trackers:
    """A job's trackers. Each notes its last step in the run folder, so that a later job can send it the rest."""

    def __init__(self, job: Job, more_to_come: bool) -> None:
        self._job = job
        self._closing, self._failed = threading.Event(), threading.Event()
        self._feeds: list[tuple[str, threading.Thread, queue.SimpleQueue[Step]]] = []
        for name in job.spec.trackers:
            sent = min(self._last_sent(name), job.first_step)
            if more_to_come or sent < job.first_step:
                self._start(name, sent)

    def log(self, record: dict[str, Any], samples: Sequence[dict[str, Any]]) -> None:
        for _, thread, steps in self._feeds:
            if thread.is_alive():
                steps.put(_step(record, samples))

    def close(self, ended_by: type[BaseException] | None) -> None:
        if ended_by not in (None, GeneratorExit, Interrupted):
            self._failed.set()
        self._closing.set()
        seconds = _SECONDS_IN_A_HURRY if ended_by in (Interrupted, KeyboardInterrupt) else _SECONDS_TO_FINISH
        deadline = time.monotonic() + seconds
        for name, thread, _ in self._feeds:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning("%s does not answer, and may lack steps; metrics.jsonl has them all", name)

    def _note(self, name: str) -> Path:
        return self._job.folder.path / f".sent-to-{name}"

    def _last_sent(self, name: str) -> int:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return int(json.loads(self._note(name).read_bytes())[self._job.record.id])
        return 0

    def _start(self, name: str, sent: int) -> None:
        job, folder, record = self._job, self._job.folder, self._job.record
        project = job.spec.config.wandb_project
        run = TrackedRun(record.id, project, folder.path, record.shown_settings(), sent + 1, self._failed)
        backlog: Iterator[Step] = iter([])
        if sent < job.first_step:
            samples: dict[int, list[dict[str, Any]]] = {}
            for sample in folder.samples():
                samples.setdefault(sample["step"], []).append(sample)
            records = folder.metrics.read(sent + 1, job.first_step)
            backlog = (_step(each, samples.get(each["step"], ())) for each in records)
        steps: queue.SimpleQueue[Step] = queue.SimpleQueue()
        thread = threading.Thread(target=self._feed, args=[name, run, backlog, steps], name="minilm-track", daemon=True)
        self._feeds.append((name, thread, steps))
        thread.start()

    def _feed(self, name: str, run: TrackedRun, backlog: Iterator[Step], steps: queue.SimpleQueue[Step]) -> None:
        try:
            with OPENERS[name](run) as send:
                self._send(name, send, backlog)
                closing = False
                while not closing:
                    closing = self._closing.wait(1)
                    self._send(name, send, (steps.get() for _ in range(steps.qsize())))
        except ImportError as error:
            advice = f"to have it, pip install 'minilm[{name}]' and repeat the command"
            log.warning("going on without %s, which is not installed (%s); %s", name, first_line(error), advice)
        except Exception as error:
            log.warning("going on without %s, which failed: %s", name, first_line(error))

    def _send(self, name: str, send: Send, steps: Iterator[Step]) -> None:
        while batch := list(islice(steps, _BATCH)):
            send(batch)
            write_json(self._note(name), {self._job.record.id: batch[-1].number})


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

    def send(steps: list[Step]) -> None:
        for step, metrics, samples in steps:
            if step >= known:
                shown = {"samples": wandb.Html(f"<pre>{escape(samples)}</pre>")} if samples else {}
                client.log(metrics | shown, step=step, commit=True)

    try:
        yield send
    finally:
        client.finish(exit_code=int(run.failed.is_set()))


@contextmanager
def _tensorboard(run: TrackedRun) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(steps: list[Step]) -> None:
        for step, metrics, samples in steps:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            if samples:
                writer.add_text("samples", _verbatim(samples.splitlines()), step)
        writer.flush()

    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.first_step) as writer:
        settings = [f"{name}: {value!r}" for name, value in run.settings.items()]
        writer.add_text("config", _verbatim(settings), run.first_step)
        yield send


def _verbatim(lines: list[str]) -> str:
    """Indent the lines, or TensorBoard would read them as Markdown."""
    return "\n".join(f"    {line}" for line in lines)


@contextmanager
def _swanlab(run: TrackedRun) -> Iterator[Send]:
    import swanlab

    def send(steps: list[Step]) -> None:
        for step, metrics, samples in steps:
            client.log(metrics | ({"samples": swanlab.Text(samples)} if samples else {}), step=step)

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

    def send(steps: list[Step]) -> None:
        now = int(1000 * time.time())
        client.log_batch(run_id, [Metric(*item, now, each.number) for each in steps for item in each.metrics.items()])
        for step, _, samples in steps:
            if samples:
                client.log_text(run_id, samples, f"samples/step-{step:08d}.txt")

    yield send
    client.set_terminated(run_id, "FAILED" if run.failed.is_set() else "FINISHED")


OPENERS: dict[str, Callable[[TrackedRun], AbstractContextManager[Send]]] = {
    "wandb": _wandb,
    "tensorboard": _tensorboard,
    "swanlab": _swanlab,
    "mlflow": _mlflow,
}
