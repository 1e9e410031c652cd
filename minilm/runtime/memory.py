"""The peak memory of a real training step, in the terms of a dry run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from minilm.runtime.group import Runtime
from minilm.runtime.shards import local_part

MEASURED_STEP = 3  # the optimizer's state appears in the first, and fragmentation has settled by the third


class PeakMeter:
    """Fills `peak` in the third of a job's steps that are not skipped."""

    def __init__(self, runtime: Runtime) -> None:
        self.peak: dict[str, int] = {}
        self._runtime, self._updates, self.just_measured = runtime, 0, False

    @contextmanager
    def step(self, held: Callable[[], Iterable[Tensor]], release: Callable[[], None]) -> Iterator[None]:
        """`held` gives the tensors that outlast a step, and `release` drops those that the next one would."""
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
        """After each step. A skipped one has shown nothing of the optimizer's memory."""
        self._updates += updated
        self.just_measured = updated and self._updates == MEASURED_STEP

    def _can_watch_the_host(self) -> bool:
        """Not with several processes, since what gloo's threads free goes unseen; nor beside another profiler."""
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
    """The list gets the most that tensors rose by, in bytes. The public profiler would print, and record every op."""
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
