"""This process's device, and its place among the others."""

import atexit
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from minilm.config.hardware import COMMUNICATOR_BYTES, show_bytes
from minilm.config.layout import Layout
from minilm.errors import Diverged, InputError, Interrupted, MinilmError
from minilm.runtime import launcher
from minilm.runtime.devices import BACKENDS, HOST, describe, find_device, seeded
from minilm.runtime.network import keep_gloo_off_loopback

T = TypeVar("T")


class Runtime:
    """This process's device, and its way to the other ranks.

    Every rank must call `sum_over_ranks`, `on_rank` and `on_all`, in the same order.
    """

    routing_margin: float = 1  # a dry run sets it
    has_values = True  # a dry run's tensors have only shapes

    def __init__(self, device: str = "auto", timeout: float = 1800, layout: Layout | None = None) -> None:
        patience = timedelta(seconds=min(timeout, 1e9))  # 30 years; much more would overflow PyTorch's clock
        self.layout = layout or Layout(job_size())
        self.world_size = self.layout.world_size
        self.device = find_device(device, launcher.local_rank(), self.world_size)
        self.hardware = describe(self.device)
        self.rank = 0
        if self.device != HOST:
            torch.accelerator.set_device_index(self.device.index)
        if self.world_size > 1:
            self._host_group = _connect(self.device.type, patience)
            self.rank = dist.get_rank()
        self.meshes = _meshes(self.layout, self.device.type, patience)

    @classmethod
    def alone(cls, device: torch.device) -> "Runtime":
        """Return a runtime for work that this process does by itself, even within a job of several."""
        runtime = cls.__new__(cls)
        runtime.layout, runtime.world_size, runtime.rank = Layout(), 1, 0
        runtime.device, runtime.hardware, runtime.meshes = device, describe(device), Meshes(Layout(), device.type)
        return runtime

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def dp_rank(self) -> int:
        return self.layout.dp_rank(self.rank)

    @property
    def writers(self) -> int:
        """The number of ranks that write a part of each checkpoint."""
        return self.world_size if self.layout.divides_weights else 1

    def seeded(self, seed: int, step: int) -> AbstractContextManager[None]:
        """Seed a step's random numbers, as for dropout, from seed, step and `dp_rank`, so no generator needs saving."""
        return seeded(self.device, zlib.crc32(f"{seed} {step} {self.dp_rank}".encode()))

    def require_room(self, size: int) -> None:
        """Raise a MemoryError if the host lacks `size` bytes. Only the host would grant them, and be killed later."""
        if self.device == HOST and size > psutil.virtual_memory().total + psutil.swap_memory().total:
            raise MemoryError(f"the weights alone take {show_bytes(size)}, which is more than this machine has")

    def usable_bytes(self) -> int:
        """Return the bytes of the accelerator that this process's tensors may take, beside whatever else runs on it."""
        module = torch.get_device_module(self.device)
        available = module.mem_get_info(self.device)[0] + module.memory_reserved(self.device)
        return available - (COMMUNICATOR_BYTES if self.world_size > 1 else 0)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to the device. Only a copy from pinned memory leaves the host free to queue more work."""
        can_pin = self.device != HOST and self.hardware.has_caching_allocator
        pinned = tensor.pin_memory() if can_pin else tensor
        return pinned.to(self.device, non_blocking=pinned is not tensor)

    def sum_over_ranks(self, tensors: Mapping[str, Tensor], events: Mapping[str, bool] | None = None) -> dict[str, Any]:
        """Sum each tensor over the ranks into a float or a list, with one collective and one wait for the device.

        For each of `events`, the result has the number of ranks on which it is true.
        """
        on_device = self.to_device(torch.tensor(list((events or {}).values()), dtype=torch.float32))
        values = iter(self.reduce_and_read(torch.cat([*(each.flatten() for each in tensors.values()), on_device])))
        totals = {
            name: np.reshape(list(islice(values, each.numel())), each.shape).tolist() for name, each in tensors.items()
        }
        return totals | dict(zip(events or {}, values, strict=True))

    def reduce_and_read(self, values: Tensor) -> list[float]:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values.tolist()

    @staticmethod
    def read_counts(counts: Tensor, total: int) -> list[int]:
        """Read from the device how `total` tokens divide among the experts. A dry run makes the counts up."""
        return counts.tolist()

    def on_rank(self, rank: int, work: Callable[[], T]) -> T:
        """Do `work` on one rank. Every rank gets its result, or raises its MinilmError."""
        if self.world_size == 1:
            return work()
        box: list[Any] = [_attempt(work) if rank == self.rank else None]
        dist.broadcast_object_list(box, src=rank, group=self._host_group())
        if isinstance(box[0], MinilmError):
            raise box[0]
        return box[0]

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank. Each gets all the results, or raises the first MinilmError."""
        if self.world_size == 1:
            return [work()]
        results: list[Any] = [None] * self.world_size
        dist.all_gather_object(results, _attempt(work), group=self._host_group())
        for result in results:
            if isinstance(result, MinilmError):
                raise result
        return results

    @contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        """Skip the shutdown of an accelerator's group if this rank alone fails, since it would wait for stuck ranks."""
        try:
            yield
        except (InputError, Diverged, Interrupted, GeneratorExit):  # these reach every rank
            raise
        except BaseException:
            if self.device != HOST:
                atexit.unregister(_disconnect)
            raise


class Meshes:
    """A layout's device meshes, with None for an axis that is not in use. Every rank must construct this.

    The ranks of `data` compute with the same weights, and those of `expert_data` with the same experts.
    Each has a dimension `replica`, `shard` or both.
    """

    def __init__(self, layout: Layout, kind: str, timeout: timedelta | None = None) -> None:
        def grid(**sizes: int) -> DeviceMesh | None:
            # FSDP takes the experts even where expert parallelism has left it nothing to divide.
            kept = {
                name: size for name, size in sizes.items() if size > 1 or (name == "shard" and layout.shard_size > 1)
            }
            if not kept:
                return None
            mesh = init_device_mesh(kind, tuple(kept.values()), mesh_dim_names=tuple(kept))
            if timeout:  # its groups do not inherit the job's
                for group in mesh.get_all_groups():
                    group.set_timeout(timeout)
            return mesh

        tp, cp, ep, pp, shards = layout.tp, layout.cp, layout.ep, layout.pp, layout.shard_size
        weights = grid(pp=pp, replica=layout.dp_cp // shards, shard=shards, tp=tp)
        holders = layout.expert_shards
        experts = grid(pp=pp, replica=layout.stage_ranks // holders, shard=holders // ep, ep=ep) if ep > 1 else None
        context = grid(others=layout.world_size // (cp * tp), cp=cp, tp=tp) if cp > 1 else None
        self.data, self.expert_data = _part(weights, "replica", "shard"), _part(experts, "replica", "shard")
        self.tp, self.pp = _part(weights, "tp"), _part(weights, "pp")
        self.ep, self.cp = _part(experts, "ep"), _part(context, "cp")


def _part(mesh: DeviceMesh | None, *names: str) -> DeviceMesh | None:
    present = tuple(name for name in names if mesh is not None and name in (mesh.mesh_dim_names or ()))
    return mesh[present] if mesh is not None and present else None


def job_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else launcher.world_size()


def _attempt(work: Callable[[], T]) -> T | MinilmError:
    try:
        return work()
    except MinilmError as error:
        return error


@cache
def _connect(kind: str, timeout: timedelta) -> weakref.ref[dist.ProcessGroup]:
    """Join the job, and return a group for Python objects that does not wait on the device."""
    if not dist.is_initialized():
        try:
            store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        except ValueError as error:
            raise InputError(f"WORLD_SIZE is set, but {error}; start the job with torchrun") from None
        # torchrun's store outlives a restart, and still holds the addresses of the dead processes.
        store = dist.PrefixStore(f"attempt-{launcher.restarts()}", store)
        keep_gloo_off_loopback(store, is_last_rank=rank == world_size - 1)
        dist.init_process_group(BACKENDS[kind], store=store, rank=rank, world_size=world_size, timeout=timeout)
        atexit.register(_disconnect)
    # A weak reference lets `destroy_process_group` free the group, which waits for its threads. A thread that is still
    # releasing the run's last message when Python shuts down would abort the process.
    return weakref.ref(dist.new_group(backend="gloo", timeout=timeout))


_meshes = cache(Meshes)  # a second trainer in this process needs no new groups


def _disconnect() -> None:
    _meshes.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
