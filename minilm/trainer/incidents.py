"""The record of a skipped step: enough to see what happened, and to run it again."""

import json
import math
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from minilm.batch import IGNORE, Batch, CountedBatch, Counts, counted, has_targets
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, MinilmError
from minilm.files import writing
from minilm.run import checkpoint
from minilm.run.job import Job
from minilm.run.state import weight_tensors
from minilm.runtime.group import Runtime
from minilm.runtime.shards import local_part
from minilm.trainer.step import FinishedStep, TrainState

_KEPT = 5  # each holds a copy of the weights
_RECORDED_IN_A_ROW = 3  # so that a long streak does not push out its own first step


@dataclass(kw_only=True)
class Incident:
    step: int
    reason: str
    loss: str  # these two as text, since JSON has no NaN
    grad_norm: str
    loss_scale: float
    world_size: int  # the data-parallel degree
    config: dict[str, Any]
    hooks: list[str] = field(default_factory=list)  # the names of the hooks that the trainer was given
    sees: bool = False

    @classmethod
    def read(cls, folder: Path) -> tuple["Incident", Batch]:
        if not (folder / "incident.json").is_file():
            raise InputError(f"{folder} is not an incident; give a folder such as RUN/incidents/step-00000012")
        problem = checkpoint.find_damage(folder)
        if problem:
            raise InputError(f"{folder} is damaged: {problem}")
        record, rows = (json.loads((folder / name).read_bytes()) for name in ("incident.json", "batch.json"))
        incident = cls(**{name: record[name] for name in cls.__dataclass_fields__.keys() & record.keys()})
        names = rows[0].keys() & CountedBatch.__dataclass_fields__.keys()
        tensors: dict[str, Any] = {name: torch.tensor([row[name] for row in rows]) for name in names}
        count = tensors["pairs"].amax(dim=1).sum() if "pairs" in tensors else (tensors["targets"] != IGNORE).sum()
        batch = CountedBatch(**tensors, counts=Counts(0, 0))
        return incident, counted(batch, Counts(int(count), int(has_targets(batch).sum())))


def record_incident(job: Job, state: TrainState, step: FinishedStep, hooks: list[str]) -> str:
    """Record a skipped step before its gradients are cleared, and return a message. Every rank must call this."""
    runtime, manager, result = state.runtime, job.folder.incidents, step.result
    message = f"step {state.step} skipped: {result.verdict.value}"
    if state.guard.failures_in_a_row > _RECORDED_IN_A_ROW:
        return message
    incident = Incident(
        step=state.step,
        reason=result.verdict.value,
        loss=str(result.totals["loss"]),
        grad_norm=str(result.grad_norm),
        loss_scale=result.loss_scale,
        world_size=runtime.layout.dp,
        config=job.record.settings,
        hooks=hooks,
        sees=bool(state.spec.model._vision),
    )
    documents = {
        "incident.json": json.dumps(_findings(state, result.local_loss.item()) | asdict(incident), indent=1),
        "batch.json": _global_batch(step.skipped_batch, job.tokenizer, runtime),
    }
    folder = manager.path(state.step)

    def make_room() -> None:
        with writing(folder):
            checkpoint.remove_unfinished(manager.root)
            # By age, not by step: a run that went back to a checkpoint meets lower steps again.
            others = sorted({*map(manager.path, manager.steps())} - {folder}, key=lambda path: path.stat().st_mtime)
            for old in [*others[: 1 - _KEPT], *filter(Path.exists, [folder])]:
                manager.prune(old)

    def write() -> None:
        if runtime.rank < runtime.writers:
            tensors = weight_tensors(state.model.weights_to_save())
            part = checkpoint.HostCopy.of(tensors, documents if runtime.is_main else {}, runtime.rank, runtime.writers)
            with writing(folder):
                checkpoint.write(folder, part)

    try:
        runtime.on_rank(0, make_room)
        runtime.on_all(write)
    except MinilmError as error:  # losing the record is no reason to lose the run
        return f"{message}; it was not recorded: {error}"
    return f"{message}; see {folder}"


def _findings(state: TrainState, local_loss: float) -> dict[str, Any]:
    parameters = state.model.parameters
    broken = [name for name, p in parameters.items() if p.grad is not None and not local_part(p.grad).isfinite().all()]
    losses, held, broken_by_rank = zip(
        *state.runtime.on_all(lambda: (local_loss, list(parameters), broken)), strict=True
    )
    # Averaging spreads one rank's bad gradient to all, so a bad loss shows better which rank is at fault.
    with_bad_loss = [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]
    with_bad_gradient = [rank for rank, names in enumerate(broken_by_rank) if names]
    anywhere = set(chain(*broken_by_rank))
    return {
        "ranks": with_bad_loss or with_bad_gradient or list(range(len(losses))),
        "non_finite_gradients": [name for name in dict.fromkeys(chain(*held)) if name in anywhere],
    }


def _global_batch(batch: Batch | None, tokenizer: Tokenizer, runtime: Runtime) -> str:
    """Gather the global batch as JSON, with a sequence on each line. Every rank must call this."""
    assert batch is not None
    columns = {name: tensor.tolist() for name, tensor in batch.tensors().items()}
    rows = [
        {"rank": runtime.dp_rank, "text": tokenizer.decode(ids)} | {name: columns[name][index] for name in columns}
        for index, ids in enumerate(columns["tokens"])
    ]
    is_first_with_them = runtime.rank == runtime.dp_rank * runtime.layout.tp * runtime.layout.cp
    all_rows = chain(*runtime.on_all(lambda: rows if is_first_with_them else []))
    return "[\n" + ",\n".join(json.dumps(row, ensure_ascii=False) for row in all_rows) + "\n]"
