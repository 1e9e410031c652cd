"""Fake tensors and fake ranks. This file and `memo` hold all that a dry run needs of PyTorch's internals.

It patches PyTorch permanently, so it belongs in a process of its own.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.pipelining import PipelineStage, schedules
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from minilm.config.hardware import Hardware
from minilm.config.layout import Layout
from minilm.runtime.devices import HOST
from minilm.runtime.group import Meshes, Runtime
from minilm.simulate.memo import Memo
from minilm.simulate.scratch import scratch_bytes
from minilm.simulate.tracker import MemoryTracker

aten = torch.ops.aten
# Where this is false, as in PyTorch 2.16, a pipeline allocates each receive buffer when it is needed.
KEEPS_RECEIVE_BUFFERS = find_spec("torch.distributed.pipelining._recv_buffers") is None


class Unsimulated(Exception):
    """An operation that cannot run on fake tensors. The arguments are its name and the reason."""


class FakeRuntime(Runtime):
    """One rank of a job on `hardware`. Its tensors are on the CPU, since a build without CUDA can fake no other."""

    has_values = False

    def __init__(self, hardware: Hardware, rank: int, layout: Layout, routing_margin: float = 1) -> None:
        self.device, self.hardware, self.rank = HOST, hardware, rank
        self.layout, self.world_size, self.routing_margin = layout, layout.world_size, routing_margin
        if self.world_size > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=self.world_size)
        self.meshes = Meshes(layout, HOST.type)

    def require_room(self, size: int) -> None:
        """Do nothing, since fake tensors take no memory."""

    def reduce_and_read(self, values: Tensor) -> list[float]:
        """Return made-up values, so that the loss and the gradient norm pass the guard."""
        return [4.0] * len(values)

    def on_all(self, work: Callable[[], Any]) -> list[Any]:
        return [work()]

    @staticmethod
    def read_counts(counts: Tensor, total: int) -> list[int]:
        return [(total + index) // len(counts) for index in range(len(counts))]


@contextmanager
def faking(tracker: MemoryTracker) -> Iterator[None]:
    """Make new tensors fake, and show their memory to `tracker`. Build the device mesh before entering this."""
    fake_mode, watching = FakeTensorMode(allow_non_fake_inputs=True), _Watching(tracker)

    def muted(original: Any, *args: Any) -> Any:
        before, watching.muted = watching.muted, True
        try:
            return original(*args)
        finally:
            watching.muted = before

    def resize(original: Any, storage: torch.UntypedStorage, size: int) -> Any:
        result = original(storage, size)
        tracker.see(storage)
        tracker.mark_storage(storage, "communication")
        return result

    def generator_state(original: Any) -> Tensor:
        state = original()
        if tracker.hardware.is_host:
            tracker.see(state.untyped_storage())
        return state

    def swap(original: Any, *tensors: Tensor) -> None:
        fake_mode.fake_tensor_converter.meta_converter.tensor_memo.clear()  # its weak references forbid a swap
        original(*tensors)

    _wrap(ShardingPropagator, "_propagate_tensor_meta_non_cached", muted)  # runs each op on whole tensors
    _wrap(torch.UntypedStorage, "resize_", resize)  # how FSDP frees gathered weights
    _wrap(torch, "get_rng_state", generator_state)  # made without an operation
    _wrap(torch.utils, "swap_tensors", swap)  # how a module changes its device or dtype
    _wrap(torch.nn.init, "trunc_normal_", lambda _, tensor, *args, **named: tensor)  # draws until it likes the values
    _wrap(DistributedDataParallel, "__init__", partial(_ddp_without_peers, tracker))
    _wrap(DeviceMesh, "__init__", _with_real_tensors)  # FSDP joins its mesh to that of another axis
    _wrap(torch, "chunk", _chunks_alike)
    _wrap(schedules, "_batch_p2p", _holding_what_is_sent)
    if hasattr(PipelineStage, "_output_slot_is_releasable"):  # which would say no to any subclass of Tensor
        _wrap(PipelineStage, "_output_slot_is_releasable", lambda _, stage, output: (not stage.is_last, ""))
    vars(_fsdp_param)["_chunk_with_empty"] = _Chunks
    if not tracker.hardware.is_host:
        _wrap(torch.nn.functional, "scaled_dot_product_attention", _attention_without_dropout)
    if tracker.hardware.generation:
        _wrap(Tensor, "softmax", _softmax_that_widens)
    with fake_mode, watching:
        yield


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def assure_transformers() -> None:
    """Tell `transformers` that no documents are packed. Unable to read positions, it would build a needless mask."""
    masking = sys.modules.get("transformers.masking_utils")
    if masking:
        vars(masking)["find_packed_sequence_indices"] = lambda _: None


class _Watching(TorchDispatchMode):
    """A dispatch mode that shows the tracker what each operation allocates."""

    def __init__(self, tracker: MemoryTracker) -> None:
        super().__init__()
        self.tracker, self.muted, self.memo = tracker, False, Memo()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):  # asked before most others
            return args[0].fake_device
        if any(kind is not FakeTensor and kind is not Tensor for kind in types):
            return NotImplemented  # a DTensor unwraps itself, and comes back with its local part
        try:
            result = self._call(func, args, kwargs or {})
        except Exception as error:
            if type(error).__module__ == FakeTensor.__module__ or isinstance(error, NotImplementedError):
                raise Unsimulated(str(func), type(error).__name__) from error
            raise
        if not self.muted:
            self._show(func, args, result)
        return result

    def _show(self, func: Any, args: Any, result: Any) -> None:
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device == HOST:
                self.tracker.see(tensor.untyped_storage())
        if func is aten.add.Tensor and _is_called_by_autograd() and not args[0]._is_view():
            self.tracker.see_sum(args[0].untyped_storage(), result.untyped_storage())
        elif "c10d" in func.namespace:
            tensors = [each for each in tree_leaves(args[:2]) if isinstance(each, Tensor)]
            is_transfer = func.__name__.startswith(("send", "recv"))
            self.tracker.mark(tensors, "communication" if is_transfer else "exchanged")
            if self.tracker.hardware.is_host and func.__name__.startswith(("_allgather", "_reduce_scatter")):
                # Gloo works on a copy of the whole.
                self.tracker.see_scratch([max(each.nbytes for each in tensors)], "communication")
        elif func in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            self.tracker.see_matmul()
        else:
            self.tracker.see_scratch(scratch_bytes(func, args, result, self.tracker.hardware))

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_read = func is aten._local_scalar_dense.default
        if is_read and args[0].dtype == torch.int32 and (_is_called_by("_warmup_p2p") or _is_called_by_autograd()):
            return 1  # yes: a pipeline's stages were given their shapes, and under DDP some rank has used a parameter
        if is_read and self.tracker.phase == "optimizer" and args[0].dtype != torch.bool:
            return 1.0  # a step count or a rate, on which no size depends
        if func is aten._grouped_mm.default:  # whose shapes PyTorch works out only for bfloat16
            halves = [torch.empty_strided(each.shape, each.stride(), dtype=torch.bfloat16) for each in args[:2]]
            return args[0].new_empty(self.memo.call(func, (*halves, *args[2:]), kwargs).shape)
        if func in (aten.cat.out, aten.addmm.dtype_out) and kwargs["out"].numel():
            return kwargs["out"]  # which has its size already. PyTorch 2.11 would fail on the second
        if func.namespace == "profiler":
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        if func.namespace in ("aten", "fsdp") and not func._schema.returns:
            return None  # it only changes values
        if func.namespace == "c10d":
            return self.memo.communicate(func, args, kwargs)
        return self.memo.call(func, args, kwargs) if func.namespace == "aten" else func(*args, **kwargs)


def _is_called_by(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_called_by_autograd() -> bool:
    """Tell whether autograd's engine called this operation itself, and not Python code within the backward pass."""
    own = "_is_called_by_autograd", "_show", "_call", "__torch_dispatch__"
    around_every_mode = "_fn", "inner"
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(name for name in callers if name not in own + around_every_mode) == "_engine_run_backward"


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **named: wrapper(original, *args, **named))


class _Chunks:
    """A parameter's chunks, cut on demand. FSDP cuts all and uses two, which takes minutes at 1,024 ranks."""

    def __init__(self, tensor: Tensor, count: int, dim: int) -> None:
        self._tensor, self._dim, self._size = tensor, dim, -(-tensor.shape[dim] // count)

    def __getitem__(self, rank: int) -> Tensor:
        start = rank * self._size
        left = self._tensor.shape[self._dim] - start
        if left <= 0:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(self._size, left))


def _chunks_alike(original: Any, input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Return one chunk in the place of all, which is enough without values. FSDP cuts experts for every rank."""
    if input.requires_grad or input.shape[dim] % chunks:
        return original(input, chunks, dim)
    return (input.narrow(dim, 0, input.shape[dim] // chunks),) * chunks


def _attention_without_dropout(original: Any, *args: Any, **named: Any) -> Tensor:
    """Attend without dropout, which costs an accelerator's kernel no memory but makes the CPU's keep every score."""
    named |= dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False))
    return original(*args[:3], **named | {"dropout_p": 0.0})


def _softmax_that_widens(original: Any, x: Tensor, *args: Any, **named: Any) -> Tensor:
    """Take a softmax from float16 to float32 directly, as CUDA's kernel does. The CPU's would make a copy first."""
    if x.dtype == torch.float16 and named.get("dtype") == torch.float32:
        return torch._softmax(x, named["dim"] if "dim" in named else args[0], True)
    return original(x, *args, **named)


def _with_real_tensors(original: Any, *args: Any, **named: Any) -> Any:
    with _disable_current_modes():
        return original(*args, **named)


def _holding_what_is_sent(original: Any, transfers: list[Any], **named: Any) -> list[Any]:
    """Start transfers whose handles keep their tensors alive, as real ones do."""
    return [SimpleNamespace(wait=work.wait, transfers=transfers) for work in original(transfers, **named)]


def _ddp_without_peers(tracker: MemoryTracker, original: Any, ddp: Any, *args: Any, **named: Any) -> None:
    """Set up DDP so that only the tracker regroups the gradients after the first pass. DDP's way reads values."""
    first_buckets: list[Tensor] = []
    ready: dict[Tensor, int] = {}  # the gradients' bytes, in the order in which they come
    has_regrouped = False

    def done(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        first_buckets.append(bucket.buffer())
        future: torch.futures.Future[Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def note(parameter: Tensor) -> None:
        ready.setdefault(parameter, parameter.nbytes)

    def regroup(_reducer: object) -> bool:
        nonlocal has_regrouped
        if first_buckets and not has_regrouped and not ddp.find_unused_parameters:
            sizes = [0]
            for size in ready.values():
                if sizes[-1] >= (ddp.bucket_bytes_cap if sizes[1:] else dist._DEFAULT_FIRST_BUCKET_BYTES):
                    sizes.append(0)
                sizes[-1] += size
            tracker.regroup(first_buckets, sizes)
            has_regrouped = True
        return False

    original(ddp, *args, **named)
    ddp.register_comm_hook(None, done)
    for parameter in ddp.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(note)
    type(ddp.reducer)._rebuild_buckets = regroup
