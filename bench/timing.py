"""What the speed benchmarks share."""

import io
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import replace
from itertools import islice
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from minilm import Config
from minilm.batch import Batch
from minilm.data.stream import Position
from minilm.run.job import Job
from minilm.run.metrics import StepStats
from minilm.runtime import gauges
from minilm.runtime.gauges import host_allocations, storage_sizes
from minilm.runtime.group import Runtime
from minilm.simulate.fit import largest_micro_batch
from minilm.trainer.hooks import Hooks
from minilm.trainer.loop import TrainingLoop


def seconds(work: Callable[[], object], device: torch.device) -> float:
    gauges.marker(device)().synchronize()
    began = time.perf_counter()
    work()
    gauges.marker(device)().synchronize()
    return time.perf_counter() - began


def peak_bytes(step: Callable[[], object], held: Iterable[Tensor], runtime: Runtime) -> int | None:
    """Of tensors, in one step, and without those of the other contestants."""
    own = sum(storage_sizes(held).values())
    if runtime.hardware.is_host:
        with host_allocations() as rise:
            step()
        return own + rise[0]
    if not runtime.hardware.has_caching_allocator:
        return None
    module = torch.get_device_module(runtime.device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    step()
    return own + module.max_memory_allocated() - before


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def show(figure: dict[str, float], style: str = ".2f") -> str:
    return f"{figure['median']:{style}} ({figure['least']:{style}} to {figure['most']:{style}})"


class _Unsaved(TrainingLoop):
    def save_after_failure(self, all_ranks: bool) -> None:
        """Leaving the loop would otherwise write gigabytes."""


@contextmanager
def endless_run(*flags: str, **settings: Any) -> Iterator[tuple[TrainingLoop, Callable[[], StepStats]]]:
    """A real run, and a function that has it take one step. It neither evaluates nor saves.

    With `flags` it chooses its batch as the command does on plentiful data, for which `max_tokens` stands.
    """
    quiet: dict[str, Any] = {"max_steps": 10**6, "max_tokens": 10**15}
    quiet |= {"eval_interval": 0, "save_interval": 0, "eval_tokens": 1}
    with TemporaryDirectory() as folder:
        quiet["out_dir"] = folder
        config = replace(Config.from_args(flags), **quiet) if flags else Config(**quiet | settings)
        loop = _Unsaved(config, Hooks(), choose_micro_batch=largest_micro_batch)
        with closing(loop.start()) as steps:

            def step() -> StepStats:
                with redirect_stdout(io.StringIO()):
                    return next(steps)

            yield loop, step


def batches_of(job: Job, count: int, size: int) -> list[Batch]:
    """A run's own first sequences, on its device, in batches of `size`."""
    with closing(replace(job.batch_stream(), global_batch_size=size, padding=0).batches(Position())) as batches:
        return [batch.map(job.runtime.to_device) for batch, _ in islice(batches, count)]
