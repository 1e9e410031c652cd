"""This process's device, and its place among the others."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from minilm import launcher
from minilm.config.layout import Layout
from minilm.errors import Diverged, InputError, Interrupted, MinilmError
from minilm.runtime.devices import BACKENDS, HOST, describe, find_device
from minilm.runtime.meshes import Meshes
from minilm.units import show_bytes

T = TypeVar("T")


class Runtime:
    """`read_sum`, `on_rank` and `on_all` are collective: all ranks call it, in the same order."""

    def __init__(self, device: str = "auto", timeout: float = 1800, layout: Layout | None = None) -> None:
        self.layout = layout or Layout(job_size())
        self.world_size = self.layout.world_size
        self.device = find_device(device, launcher.local_rank(), self.world_size)
        self.hardware = describe(self.device)
        self.rank = 0
        if self.device != HOST:
            torch.accelerator.set_device_index(self.device.index)
        if self.world_size > 1:
            self._host_group = _connect(self.device.type, timedelta(seconds=timeout))
            self.rank = dist.get_rank()
        self.meshes = _meshes(self.layout, self.device.type, timedelta(seconds=timeout))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        return self.layout.data_rank(self.rank)

    @property
    def writers(self) -> int:
        """The ranks that a checkpoint needs."""
        return self.world_size if self.layout.cuts_weights else 1

    def send(self, tensor: Tensor) -> Tensor:
        """From the host. Only a copy from pinned memory leaves the host free to queue more work."""
        can_pin = self.device != HOST and self.hardware.has_caching_allocator
        pinned = tensor.pin_memory() if can_pin else tensor
        return pinned.to(self.device, non_blocking=pinned is not tensor)

    def require_room(self, size: int) -> None:
        """An accelerator refuses what it lacks at once. The host grants it, and is killed when it is filled."""
        if self.device == HOST and size > psutil.virtual_memory().total + psutil.swap_memory().total:
            raise MemoryError(f"the weights alone take {show_bytes(size)}, which is more than this machine has")

    def read_sum(self, values: Tensor) -> list[float]:
        """Add `values` over the ranks and wait for the result. A step does this once."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def read_counts(self, counts: Tensor, total: int) -> list[int]:
        """How `total` tokens divide among the experts."""
        return counts.tolist()

    def on_rank(self, rank: int, work: Callable[[], T]) -> T:
        """Do `work` on one rank. Every rank gets its result, or raises its MinilmError."""
        if self.world_size == 1:
            return work()
        box: list[Any] = [_attempt(work) if rank == self.rank else None]
        dist.broadcast_object_list(box, src=rank, group=self._host_group)
        if isinstance(box[0], MinilmError):
            raise box[0]
        return box[0]

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank. Each gets all the results, or raises the first MinilmError."""
        if self.world_size == 1:
            return [work()]
        results: list[Any] = [None] * self.world_size
        dist.all_gather_object(results, _attempt(work), group=self._host_group)
        for result in results:
            if isinstance(result, MinilmError):
                raise result
        return results

    @contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        """Leaving an accelerator's group in good order would wait for ranks that are stuck without this one."""
        try:
            yield
        except (InputError, Diverged, Interrupted, GeneratorExit):  # these reach every rank
            raise
        except BaseException:
            if self.device != HOST:
                atexit.unregister(_disconnect)
            raise


def job_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else launcher.world_size()


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw random numbers from `seed` inside, and leave the caller's generators as they were."""
    accelerators = [] if device == HOST else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield


def _attempt(work: Callable[[], T]) -> T | MinilmError:
    try:
        return work()
    except MinilmError as error:
        return error


@cache
def _connect(kind: str, timeout: timedelta) -> dist.ProcessGroup:
    """Join the job, and return a group for Python objects that does not wait on the device."""
    if not dist.is_initialized():
        try:
            store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        except ValueError as error:
            raise InputError(f"WORLD_SIZE is set, but {error}; start the job with torchrun") from None
        # torchrun's store outlives a restart, and still holds the addresses of the dead processes.
        store = dist.PrefixStore(f"attempt-{launcher.restarts()}", store)
        dist.init_process_group(BACKENDS[kind], store=store, rank=rank, world_size=world_size, timeout=timeout)
        atexit.register(_disconnect)
    return dist.new_group(backend="gloo", timeout=timeout)


_meshes = cache(Meshes)  # a second trainer in this process needs no new groups


def _disconnect() -> None:
    _meshes.cache_clear()
    _connect.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
