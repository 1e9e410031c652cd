"""The process in which one rank is simulated: the real loop, handed a fake runtime and fake batches."""

import os
import traceback
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from minilm.batch import Batch
from minilm.config import Config
from minilm.data.stream import Position
from minilm.errors import InputError
from minilm.runtime.group import local_part
from minilm.runtime.memory import MEASURED_STEP
from minilm.simulate.fakes import FakeRuntime, Unsimulated, assure_transformers, faking, is_fake
from minilm.simulate.request import Answer, Request
from minilm.simulate.tracker import Tracker
from minilm.trainer.build import Hooks
from minilm.trainer.loop import Loop
from minilm.trainer.progress import Progress
from minilm.trainer.step import Learner

_MICRO_BATCHES = 2  # from the second on, each finds the gradients there already


def simulate(request: Request) -> Answer:
    try:
        return _simulate(request)
    except Unsimulated as error:
        operation, reason = error.args
        why = "it depends on values" if reason.startswith(("Data", "Dynamic")) else "PyTorch has no rule for it"
        libraries = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)
        ]
        place = f", called at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise InputError(
            f"cannot simulate {operation}{place}: {why}, and a dry run's tensors have only shapes"
        ) from None


def _simulate(request: Request) -> Answer:
    config, hardware = request.config, request.hardware
    runtime, tracker = FakeRuntime(hardware, request.rank, request.world_size), Tracker(hardware)
    with faking(tracker):
        learner = Learner(config, runtime, Hooks(*request.hooks), initialise=False)
        if not all(is_fake(local_part(parameter)) for parameter in learner.parameters.values()):
            raise InputError("model_fn gave weights that existed before it was called; have it build the model")
        assure_transformers()
        if not hardware.is_host:
            _use_foreach(learner)
        tracker.begin(learner)
        steps = Loop(learner, Progress(), config.max_steps or 1000).run(_batches(config, request.world_size))
        for _ in islice(steps, MEASURED_STEP):
            pass
        ledger = replace(tracker.ledger, entries=list(tracker.ledger.entries))
    memory = ledger.read(request.rank, hardware, request.capacity, request.expandable)
    sharded = [tuple(p.shape) for p in learner.parameters.values() if isinstance(p, DTensor)]
    return Answer(memory, learner.size, sharded)


def _batches(config: Config, world_size: int) -> Iterator[tuple[Batch, Position]]:
    """Each takes the room of a whole one, and shows only its first micro-batches."""
    shape = ((config.global_batch_size or 0) // world_size, config.max_seq_len)
    while True:
        tensors = [torch.empty(shape, dtype=torch.long) for _ in range(2 + config.document_mask)]
        yield Batch(*tensors).split(_MICRO_BATCHES * config.batch_size)[0], Position()


def _use_foreach(learner: Learner) -> None:
    """PyTorch's optimizers choose so by themselves on an accelerator, and it needs more memory."""
    for group in (group for optimizer in learner.optimizers for group in optimizer.param_groups):
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
