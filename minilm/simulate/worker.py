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
from minilm.config.layout import layout_of, micro_steps
from minilm.data.stream import Position
from minilm.errors import InputError
from minilm.runtime.memory import MEASURED_STEP
from minilm.runtime.shards import local_part
from minilm.simulate.fakes import KEEPS_RECEIVE_BUFFERS, FakeRuntime, Unsimulated, assure_transformers, faking, is_fake
from minilm.simulate.request import Answer, Request
from minilm.simulate.tracker import Tracker
from minilm.trainer.build import Hooks
from minilm.trainer.loop import Loop
from minilm.trainer.progress import Progress
from minilm.trainer.step import Learner


def simulate(request: Request) -> Answer:
    try:
        return _simulate(request)
    except (Unsimulated, RuntimeError) as raised:
        error = raised if isinstance(raised, Unsimulated) else raised.__cause__  # a pipeline's stage wraps it
        if not isinstance(error, Unsimulated):
            raise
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
    config, hardware, layout = request.config, request.hardware, layout_of(request.config, request.world_size)
    (hooks := Hooks(*request.hooks)).check(layout)
    runtime, tracker = FakeRuntime(hardware, request.rank, layout), Tracker(hardware)
    # From the second on, or once those that filled a pipeline have left it, micro-batches repeat themselves.
    shown = min(max(2, 2 * layout.pp - 1), total := micro_steps(config, layout))
    with faking(tracker):
        learner = Learner(config, runtime, hooks, initialise=False)
        if not all(is_fake(local_part(parameter)) for parameter in learner.parameters.values()):
            raise InputError("model_fn gave weights that existed before it was called; have it build the model")
        assure_transformers()
        if not hardware.is_host:
            _use_foreach(learner)
        tracker.mark(
            buffers := _receive_buffers(config, runtime, (total - shown) * KEEPS_RECEIVE_BUFFERS), "communication"
        )
        tracker.begin(learner)
        steps = Loop(learner, Progress(), config.max_steps or 1000).run(_batches(config, total, shown))
        for _ in islice(steps, MEASURED_STEP):
            pass
        ledger = replace(tracker.ledger, entries=list(tracker.ledger.entries))
        del buffers
    memory = ledger.read(request.rank, hardware, request.capacity, request.expandable)
    sharded = [tuple(p.shape) for p in learner.parameters.values() if isinstance(p, DTensor)]
    return Answer(memory, learner.size, sharded)


def _batches(config: Config, micro_batches: int, shown: int) -> Iterator[tuple[Batch, Position]]:
    """Each takes the room of a whole one, and shows only its first micro-batches."""
    shape = (micro_batches * config.batch_size, config.max_seq_len)
    while True:
        tensors = [torch.empty(shape, dtype=torch.long) for _ in range(2 + config.document_mask)]
        yield Batch(*tensors).split(shown * config.batch_size)[0], Position()


def _receive_buffers(config: Config, runtime: FakeRuntime, micro_batches: int) -> list[torch.Tensor]:
    """PyTorch's pipeline keeps one for each micro-batch and neighbouring stage. These are for those not shown."""
    layout, stage = runtime.layout, runtime.layout.stage(runtime.rank)
    size = config.batch_size * config.max_seq_len // (layout.tp * layout.cp) * config.dim
    neighbours = (stage > 0) + (stage < layout.pp - 1)
    return [torch.empty(size, dtype=getattr(torch, config.dtype)) for _ in range(neighbours * micro_batches)]


def _use_foreach(learner: Learner) -> None:
    """PyTorch's optimizers choose so by themselves on an accelerator, and it needs more memory."""
    for group in (group for optimizer in learner.optimizers for group in optimizer.param_groups):
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
