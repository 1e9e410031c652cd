"""Measuring a device: the time in each phase of a step, the peak rate, and the memory."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import record_function

from minilm.config.hardware import published_peak
from minilm.runtime.devices import HOST
from minilm.runtime.group import Runtime
from minilm.runtime.shards import local_part

PHASES = ("data", "forward", "backward", "optimizer")
MEASURED_STEP = 3  # for memory: the optimizer's state appears in step 1, and fragmentation has settled by step 3


class Mark(Protocol):
    """A moment on the device's own timeline: the part of a timing event that is used here."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: Any) -> float: ...


class _Clock:
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_Clock") -> float:
        return 1000 * (later.seconds - self.seconds)


def marker(device: torch.device) -> Callable[[], Mark]:
    """Return a function that marks the end of the work queued so far."""
    if device == HOST:
        return _Clock
    module = torch.get_device_module(device)

    def after_waiting() -> Mark:
        module.synchronize()
        return _Clock()

    def event() -> Mark:
        mark = module.Event(enable_timing=True)
        mark.record()
        return mark

    return event if device.type in ("cuda", "npu") else after_waiting


class Timer:
    """A timer of a step's phases. Each lasts until the next is entered. Without `mark` the timer does nothing."""

    def __init__(self, mark: Callable[[], Mark] | None = None) -> None:
        self._mark = mark
        self._step: list[tuple[Mark, str, bool]] = []  # from each mark on: the phase, and whether it is waiting
        self._ended: deque[list[tuple[Mark, str, bool]]] = deque()
        self.labelling = False  # whether phases also show in a trace, which costs more than their marks
        self._label = ExitStack()

    def enter(self, phase: str) -> None:
        """Begin a phase. `data` begins a step, and work outside a step, such as an evaluation, is not timed."""
        if self._mark and (self._step or phase == "data"):
            self._step.append((self._mark(), phase, False))
            if self.labelling:
                self._label.close()
                self._label.enter_context(record_function(phase))

    @contextmanager
    def backward_within_forward(self) -> Iterator[None]:
        self.enter("backward")
        yield
        self.enter("forward")

    def waiting(self, is_waiting: bool) -> None:
        """Record whether the current phase is now waiting for other ranks."""
        if self._mark and self._step and self._step[-1][2] != is_waiting:
            self._step.append((self._mark(), self._step[-1][1], is_waiting))

    def end_step(self) -> None:
        if self._mark:
            self._ended.append([*self._step, (self._mark(), "", False)])
            self.abandon_step()

    def abandon_step(self) -> None:
        self._label.close()
        self._step = []

    def read(self, wait: bool) -> Iterator[dict[str, float]]:
        """Yield each finished step's ms in each phase, and under `waiting` how many of them were spent waiting."""
        while self._ended and (wait or self._ended[0][-1][0].query()):
            marks = self._ended.popleft()
            if wait:
                marks[-1][0].synchronize()
            ms = dict.fromkeys([*PHASES, "waiting"], 0.0)
            for (start, phase, is_waiting), (end, _, _) in pairwise(marks):
                elapsed = start.elapsed_time(end)
                ms[phase] += elapsed
                if is_waiting:
                    ms["waiting"] += elapsed
            yield ms


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Return the device's peak FLOP/s, and a phrase that says whether it is published or measured."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    published = published_peak(name)
    if published and dtype != torch.float32:
        return published, f"published for the {name}"
    size, generator = 256, torch.Generator().manual_seed(0)
    while True:
        matrix = torch.randn(size, size, generator=generator).to(device, dtype)
        seconds = min(_seconds_to_square(matrix) for _ in range(5))
        if seconds > 0.01 or size == 8192:
            break
        size *= 2
    del matrix
    if device.type in ("cuda", "npu"):  # this is no part of the run's memory
        torch.get_device_module(device).empty_cache()
        torch.get_device_module(device).reset_peak_memory_stats(device)
    return 2 * size**3 / seconds, f"measured on a matmul of size {size}"


def _seconds_to_square(matrix: torch.Tensor) -> float:
    mark = marker(matrix.device)
    before, _, after = mark(), matrix @ matrix, mark()
    after.synchronize()
    return before.elapsed_time(after) / 1000


def memory(device: torch.device) -> dict[str, int]:
    """Return the memory in use, in bytes: that of tensors on CUDA and NPU, and elsewhere the process's peak."""
    if device.type in ("cuda", "npu"):
        module = torch.get_device_module(device)
        return {
            "allocated_bytes": module.memory_allocated(device),
            "peak_allocated_bytes": module.max_memory_allocated(device),
            "peak_reserved_bytes": module.max_memory_reserved(device),
        }
    if sys.platform == "win32":
        return {}
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return {"peak_resident_bytes": unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


class PeakMeter:
    """A meter of the peak memory that a dry run predicts. It fills `peak` in a job's third step that is not skipped."""

    def __init__(self, runtime: Runtime) -> None:
        self.peak: dict[str, int] = {}
        self._runtime, self._updates = runtime, 0

    @contextmanager
    def step(self, held: Callable[[], Iterable[Tensor]], release: Callable[[], None]) -> Iterator[None]:
        """Wrap a step. `held` returns the tensors that outlast one, and `release` drops those that the next would."""
        device, hardware, number = self._runtime.device, self._runtime.hardware, self._updates + 1
        if hardware.has_caching_allocator:
            module = torch.get_device_module(device)
            if number == 1:  # what the set-up left behind is no part of a step
                module.empty_cache()
                module.reset_peak_memory_stats(device)
            yield
            if number == MEASURED_STEP:
                self._note(module.max_memory_allocated(device), module.max_memory_reserved(device))
        elif number == MEASURED_STEP and self._can_watch_the_host():
            sizes = storage_sizes(held())
            release()
            before = sum(size for storage, size in sizes.items() if not storage.expired())
            with host_allocations() as rise:
                yield
            self._note(before + rise[0], before + rise[0])
        else:
            yield

    def count(self, updated: bool) -> None:
        """Count a finished step, unless it was skipped and so showed nothing of the optimizer's memory."""
        self._updates += updated

    def _can_watch_the_host(self) -> bool:
        """Tell whether host allocations can be tracked: not under gloo, whose frees go unseen, or another profiler."""
        return (
            self._runtime.hardware.is_host and self._runtime.world_size == 1 and not torch.autograd._profiler_enabled()
        )

    def _note(self, allocated: int, reserved: int) -> None:
        self.peak = {"step_peak_allocated_bytes": allocated, "step_peak_reserved_bytes": reserved}


def storage_sizes(tensors: Iterable[Tensor]) -> dict[StorageWeakRef, int]:
    storages = (local_part(tensor.detach()).untyped_storage() for tensor in tensors)
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


@contextmanager
def host_allocations() -> Iterator[list[int]]:
    """Yield a list that gets the peak rise in tensors' bytes. The public profiler would print, and record every op."""
    rise: list[int] = []
    api, defaults = torch._C._autograd, torch._C._profiler._ExperimentalConfig()
    state = torch._C._profiler.ProfilerState.CPU
    api._enable_profiler_legacy(torch._C._profiler.ProfilerConfig(state, False, True, False, False, False, defaults))
    api._enable_record_function(False)
    try:
        yield rise
    finally:
        api._enable_record_function(True)
        events = [event for thread in api._disable_profiler_legacy() for event in thread]
    rise.append(max(accumulate((event.cpu_memory_usage() for event in events), initial=0)))
