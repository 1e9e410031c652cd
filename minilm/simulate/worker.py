"""The process in which one rank is simulated: the real step, handed a fake runtime and fake batches."""

import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from minilm.batch import Batch, CountedBatch, Counts
from minilm.config.spec import Spec
from minilm.errors import InputError, MinilmError
from minilm.optim.optimizer import Optimizers
from minilm.run.state import OptimizerState, weight_tensors
from minilm.runtime.gauges import MEASURED_STEP
from minilm.runtime.shards import local_part
from minilm.simulate.fakes import KEEPS_RECEIVE_BUFFERS, FakeRuntime, Unsimulated, assure_transformers, faking, is_fake
from minilm.simulate.request import Answer, Request
from minilm.simulate.tracker import MemoryTracker
from minilm.trainer.build import build_state
from minilm.trainer.hooks import Hooks
from minilm.trainer.step import TrainState, train_steps
from minilm.trainer.task import find_task


def serve(file: str) -> None:
    """Read a request from standard input, write its answer to `file`, and end the process."""
    try:
        answer: Answer | MinilmError = simulate(pickle.load(sys.stdin.buffer))
    except MinilmError as error:
        answer = error
    Path(file).write_bytes(pickle.dumps(answer))
    sys.stdout.flush()
    os._exit(0)  # taking the fakes apart would take a second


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
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
        raise InputError("a tensor of this run would have more than 2^63 bytes; lower its sizes") from None


def _simulate(request: Request) -> Answer:
    spec, hardware, hooks = request.spec, request.hardware, Hooks(*request.hooks)
    hooks.check_layout(spec.layout)
    runtime, tracker = FakeRuntime(hardware, request.rank, spec.layout, request.routing_margin), MemoryTracker(hardware)
    # Micro-batches repeat the same allocations from the second on, or once those that filled a pipeline have left it.
    shown = spec.layout.micro_steps_from(max(2, spec.layout.pp + spec.layout.stages - 1))
    with faking(tracker):
        state = build_state(spec, runtime, hooks, timer=tracker)
        parameters = state.model.parameters.values()
        if not all(is_fake(local_part(parameter)) for parameter in parameters):
            raise InputError("model_fn gave weights that existed before it was called; have it build the model")
        assure_transformers()
        if spec.model._vision:
            _stand_in_for_the_tower(state.model.module.vision)
        if not hardware.is_host:
            _use_foreach(state.optimizers)
        buffers = (
            _receive_buffers(spec, request.rank, max(0, spec.micro_steps - shown)) if KEEPS_RECEIVE_BUFFERS else []
        )
        tracker.mark(buffers, "communication")
        tracker.begin(state)
        steps = train_steps(state, _batches(state, shown))
        for _ in islice(steps, MEASURED_STEP):
            pass
        ledger = replace(tracker.ledger, entries=list(tracker.ledger.entries))
        del buffers
        weights = state.model.weights()
        tensors = weight_tensors(weights) | OptimizerState(state.model.parameters, state.optimizers).arrays(weights)
        saved = {name: tensor.numel() * tensor.element_size() for name, tensor in tensors.items()}
    memory = ledger.read(request.rank, hardware, request.capacity, request.expandable)
    by_rows = [tuple(p.shape) for p in parameters if isinstance(p, DTensor) and p.placements[-1].is_shard(0)]
    return Answer(memory, state.model.size, by_rows, saved)


def _batches(state: TrainState, shown: int) -> Iterator[tuple[Batch, None]]:
    """Yield fake batches that take the memory of a whole one, but hold only its first `shown` micro-batches."""
    spec = state.spec
    shape = (spec.micro_steps * spec.batch_size, spec.model.max_seq_len)
    counts = Counts(spec.tokens_per_step, spec.global_batch_size)
    task = find_task(spec.config)
    while True:
        tokens, targets = torch.empty(shape, dtype=torch.long), torch.empty(shape, dtype=torch.long)
        positions = torch.empty(shape, dtype=torch.long) if spec.model.document_mask else None
        batch = CountedBatch(tokens, targets, positions, counts=counts, documents=(shape[1:],) * len(tokens))
        batch = task.largest_batch(batch, spec)
        task.rehearse(state)
        yield batch.split(shown * spec.batch_size)[0], None
        del batch


def _stand_in_for_the_tower(vision: Any) -> None:
    """Replace the vision encoder with a stub. Its work depends on values, and only its output stays in memory."""
    vision.encode = lambda picture, _: torch.empty(vision.depths, len(picture.places), vision.width)


def _receive_buffers(spec: Spec, rank: int, micro_batches: int) -> list[Tensor]:
    """Allocate the receive buffers of the micro-batches that are not simulated.

    PyTorch's pipeline keeps one for each micro-batch and neighbouring stage. With two stages to a rank it also keeps
    what it has sent, until the step ends.
    """
    layout = spec.layout
    stages, size = layout.layers(layout.pp_rank(rank), 0), spec.batch_size * spec.model.max_seq_len * spec.model.dim
    neighbours = [each for stage in stages for each in (stage - 1, stage + 1) if 0 <= each < layout.stages]
    count = len(neighbours) + (len(stages) > 1) * sum(each not in stages for each in neighbours)
    dtype = getattr(torch, spec.dtype)
    return [torch.empty(size // (layout.tp * layout.cp), dtype=dtype) for _ in range(count * micro_batches)]


def _use_foreach(optimizers: Optimizers) -> None:
    """Turn on `foreach`, as PyTorch's optimizers do by themselves on an accelerator, since it needs more memory."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
