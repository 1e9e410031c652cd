"""How each tracker's own client is opened, sent to and closed."""

import os
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from minilm.errors import first_line, log

Send = Callable[[list[dict[str, float]]], None]


class Run(NamedTuple):
    id: str  # the same after a resume
    project: str
    folder: Path
    settings: dict[str, Any]
    first_step: int  # to be sent; a killed job may have sent some of the steps from it on
    failed: threading.Event


@contextmanager
def _wandb(run: Run) -> Iterator[Send]:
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

    def send(records: list[dict[str, float]]) -> None:
        for record in records:
            if record["step"] >= known:
                client.log(record, step=int(record["step"]), commit=True)

    try:
        yield send
    finally:
        client.finish(exit_code=int(run.failed.is_set()))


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
    client = swanlab.init(**names, log_dir=folder, config=run.settings, settings=settings)
    try:
        yield send
    finally:
        client.finish("crashed" if run.failed.is_set() else "success")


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
    client.set_terminated(run_id, "FAILED" if run.failed.is_set() else "FINISHED")


OPENERS: dict[str, Callable[[Run], AbstractContextManager[Send]]] = {
    "wandb": _wandb,
    "tensorboard": _tensorboard,
    "swanlab": _swanlab,
    "mlflow": _mlflow,
}
