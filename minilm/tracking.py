"""Sending the metrics to experiment trackers. Each has a thread, so none can hold training up or stop it."""

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

Send = Callable[[list[dict[str, float]]], None]
_SECONDS_TO_FINISH = 60


class Run(NamedTuple):
    id: str  # the same after a resume
    project: str
    folder: Path
    settings: dict[str, Any]
    first_step: int  # of this job; a killed one may have sent some of the steps from it on


@contextmanager
def _wandb(run: Run) -> Iterator[Send]:
    import wandb

    def start(online: bool) -> Any:
        folder = os.environ.get("WANDB_DIR", run.folder)
        options: dict[str, Any] = {"resume": "allow"} if online else {"mode": "offline"}
        # Capturing the console would replace sys.stdout under the training thread.
        options["settings"] = wandb.Settings(console="off", init_timeout=30)
        return wandb.init(
            project=run.project, name=run.folder.name, id=run.id, dir=folder, reinit="create_new", **options
        )

    if (mode := wandb.setup().settings.mode) == "disabled":
        yield lambda _: None
        return
    try:
        online = mode not in ("offline", "dryrun")
        if online and not wandb.login(prompt=False, verify=False):
            raise ConnectionError("nobody is logged in")
        client = start(online)
    except Exception as error:
        log.warning("wandb: %s; logging offline, for `wandb sync`", _first_line(error))
        client = start(online=False)
    client.config.update(run.settings, allow_val_change=True)
    known = client.step  # the server takes no step twice

    def send(records: list[dict[str, float]]) -> None:
        for record in records:
            if record["step"] >= known:
                client.log(record, step=int(record["step"]), commit=True)

    try:
        yield send
    finally:
        client.finish()


@contextmanager
def _tensorboard(run: Run) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(records: list[dict[str, float]]) -> None:
        for record in records:
            for name, value in record.items():
                writer.add_scalar(name, value, record["step"])
        writer.flush()

    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.first_step) as writer:
        writer.add_text(
            "config", "\n".join(f"    {name}: {value!r}" for name, value in run.settings.items()), run.first_step
        )
        yield send


@contextmanager
def _swanlab(run: Run) -> Iterator[Send]:
    import swanlab

    def send(records: list[dict[str, float]]) -> None:
        for record in records:
            client.log(record, step=int(record["step"]))

    settings = swanlab.Settings(interactive=False, terminal=swanlab.Settings.Terminal(proxy_type="none"))
    if settings.mode == "online" and not settings.api_key:
        log.warning("swanlab: nobody is logged in; logging offline, for `swanlab sync`")
        settings.merge_settings({"mode": "offline"})
    folder = os.environ.get("SWANLAB_LOG_DIR", str(run.folder / "swanlog"))
    names: dict[str, Any] = {"project": run.project, "name": run.folder.name, "id": run.id, "resume": "allow"}
    with swanlab.init(**names, log_dir=folder, config=run.settings, settings=settings) as client:
        yield send


@contextmanager
def _mlflow(run: Run) -> Iterator[Send]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI", f"sqlite:///{run.folder / 'mlflow.db'}"))
    experiment = client.get_experiment_by_name(run.project)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(run.project)
    if earlier := client.search_runs([experiment_id], f"tags.minilm_run = '{run.id}'"):
        client.update_run(run_id := earlier[0].info.run_id, "RUNNING")
    else:
        run_id = client.create_run(experiment_id, tags={"minilm_run": run.id}, run_name=run.folder.name).info.run_id
        client.log_batch(run_id, params=[Param(name, str(value)) for name, value in run.settings.items()])

    def send(records: list[dict[str, float]]) -> None:
        now = int(1000 * time.time())
        client.log_batch(run_id, [Metric(*item, now, int(each["step"])) for each in records for item in each.items()])

    yield send
    client.set_terminated(run_id)


_OPENERS: dict[str, Callable[[Run], AbstractContextManager[Send]]] = {
    "wandb": _wandb,
    "tensorboard": _tensorboard,
    "swanlab": _swanlab,
    "mlflow": _mlflow,
}


class Tracker:
    def __init__(self, name: str, run: Run) -> None:
        self._name = name
        self._records: queue.SimpleQueue[dict[str, float]] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, args=[run], name=f"minilm-{name}", daemon=True)
        self._thread.start()

    def log(self, record: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._records.put({name: math.nan if value is None else +value for name, value in record.items()})

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            log.warning("%s does not answer, and may lack the last steps; metrics.jsonl has them all", self._name)

    def _work(self, run: Run) -> None:
        try:
            with _OPENERS[self._name](run) as send:
                closing = False
                while not closing:
                    closing = self._closing.wait(1)
                    if records := [self._records.get() for _ in range(self._records.qsize())]:
                        send(records)
        except ImportError as error:
            log.warning("going on without %s, which is not installed: %s", self._name, _first_line(error))
        except Exception as error:
            log.warning("going on without %s, which failed: %s", self._name, _first_line(error))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
