"""The record of a skipped step: enough to see what happened, and to run it again."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minilm.batch import Batch
from minilm.checkpoint import Shelf, format
from minilm.checkpoint.state import weight_tensors
from minilm.errors import InputError
from minilm.runtime import Runtime
from minilm.runtime.shards import local_part
from minilm.storage import writing
from minilm.tokenizer import Tokenizer

KEPT = 5  # each holds a copy of the weights
RECORDED_IN_A_ROW = 3  # so that a long streak does not push out its own first step


@dataclass(kw_only=True)
class Incident:
    step: int
    reason: str
    loss: str  # these two as text, since JSON has no NaN
    grad_norm: str
    loss_scale: float
    world_size: int  # the shares of the batch
    config: dict[str, Any]
    hooks: list[str] = field(default_factory=list)  # the names of those that the trainer was given

    @classmethod
    def read(cls, folder: Path) -> tuple["Incident", Batch]:
        if not (folder / "incident.json").is_file():
            raise InputError(f"{folder} is not an incident; give a folder such as RUN/incidents/step-00000012")
        if problem := format.find_damage(folder):
            raise InputError(f"{folder} is damaged: {problem}")
        record, rows = (json.loads((folder / name).read_bytes()) for name in ("incident.json", "batch.json"))
        incident = cls(**{name: record[name] for name in cls.__dataclass_fields__.keys() & record.keys()})
        names = rows[0].keys() & Batch.__dataclass_fields__.keys()
        return incident, Batch(**{name: torch.tensor([row[name] for row in rows]) for name in names})


def record_incident(
    shelf: Shelf,
    incident: Incident,
    batch: Batch,
    local_loss: float,
    parameters: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    runtime: Runtime,
) -> Path:
    """Collective. The gradients must still be on the `parameters`. `weights` are what this rank would save."""
    columns = {name: tensor.tolist() for name, tensor in batch.tensors().items()}
    rows = [
        {"rank": runtime.data_rank, "text": tokenizer.decode(ids)} | {name: columns[name][index] for name in columns}
        for index, ids in enumerate(columns["tokens"])
    ]
    broken = [n for n, p in parameters.items() if p.grad is not None and not local_part(p.grad).isfinite().all()]
    if runtime.rank != runtime.data_rank * runtime.layout.tp * runtime.layout.cp:
        rows = []  # an earlier rank has the same
    found = runtime.on_all(lambda: (local_loss, list(parameters), broken, rows))
    losses, held, brokens, all_rows = zip(*found, strict=True)
    # Averaging spreads one rank's bad gradient to all, so a bad loss is the better witness.
    ranks = [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]
    anywhere = set(chain(*brokens))
    findings = {
        "ranks": ranks or [rank for rank, names in enumerate(brokens) if names] or list(range(len(losses))),
        "non_finite_gradients": [name for name in dict.fromkeys(chain(*held)) if name in anywhere],
    }
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for rows in all_rows for row in rows)
    documents = {
        "incident.json": json.dumps(findings | asdict(incident), indent=1),
        "batch.json": f"[\n{lines}\n]",
    }

    folder, writers = shelf.path(incident.step), runtime.writers

    def make_room() -> None:
        with writing(folder):
            format.remove_unfinished(shelf.root)
            # By age, not by step: a run that went back to a checkpoint meets lower steps again.
            others = sorted({*map(shelf.path, shelf.steps())} - {folder}, key=lambda path: path.stat().st_mtime)
            for old in [*others[: 1 - KEPT], *filter(Path.exists, [folder])]:
                shelf.prune(old)

    def write() -> None:
        if runtime.rank < writers:
            part = format.Part.copy_of(
                weight_tensors(weights), {} if runtime.rank else documents, runtime.rank, writers
            )
            with writing(folder):
                format.write(folder, part)

    runtime.on_rank(0, make_room)
    runtime.on_all(write)
    return folder
