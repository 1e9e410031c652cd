"""Finding a device, asking it what it is, and setting the process up for it."""

import ctypes
import os
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from minilm.config.hardware import Hardware
from minilm.errors import InputError, first_line

HOST = torch.device("cpu")
BACKENDS = {"cuda": "nccl", "npu": "hccl", "mps": None, "cpu": "gloo"}  # in the order that `auto` tries


def find_device(name: str, local_rank: int | None = None, world_size: int = 1) -> torch.device:
    """Return the device that `--device` names. A launcher's `local_rank` replaces its index."""
    match = re.fullmatch(rf"(auto|{'|'.join(BACKENDS)})(?::(\d{{1,9}}))?", name.lower())
    if not match:
        raise InputError(f"unknown device {name!r}; use auto, {', '.join(BACKENDS)}, or an index as in cuda:1")
    present = [kind for kind in BACKENDS if _count(kind) and (BACKENDS[kind] or world_size == 1)]
    kind, index = match[1], int(match[2] or 0) if local_rank is None else local_rank
    if kind == "auto":
        kind = present[0]
    if kind not in present:
        hint = " (Ascend needs the torch_npu package)" if kind == "npu" else ""
        raise InputError(f"device {kind} is not available to this job{hint}; use --device {' or '.join(present)}")
    if kind == "cpu":
        return HOST
    if index >= _count(kind):
        raise InputError(
            f"device {kind}:{index} is not available: there are {_count(kind)}; "
            "lower the index or the number of processes per node"
        )
    return torch.device(kind, index)


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)  # torch_npu adds torch.npu by itself, where it is installed
    return module.device_count() if module is not None and module.is_available() else 0


def describe(device: torch.device) -> Hardware:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return Hardware(
            "cuda",
            multiplies_bfloat16=card.major >= 8,
            generation=card.major,
            built_with_flash=torch.backends.cuda.is_flash_attention_available(),
            multiprocessors=card.multi_processor_count,
            threads_each=card.max_threads_per_multi_processor,
        )
    if device.type == "npu":
        return Hardware("npu", torch.get_device_module(device).is_bf16_supported())
    return Hardware(device.type, device == HOST and torch.cpu._is_avx512_bf16_supported())


def compiler_problem(device: torch.device) -> str | None:
    """Try `torch.compile` on the device, and return why it fails, or None if it works."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        return first_line(error)
    return None


def start_copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Start copying a tensor to the host. A GPU's goes to pinned memory, for speed, and needs `wait_for_copies`."""
    return tensor.to(HOST, copy=True, non_blocking=tensor.device.type == "cuda")


def wait_for_copies(originals: Iterable[torch.Tensor]) -> None:
    for device in {tensor.device for tensor in originals if tensor.device.type == "cuda"}:
        torch.cuda.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU and MPS allocators raise plain RuntimeErrors.
    signs = "can't allocate memory|not enough memory|out of memory"
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw random numbers from `seed` inside, and leave the caller's generators as they were."""
    accelerators = [] if device == HOST else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield


def tune_process() -> None:
    """Allow TF32 and tune malloc. Both affect the whole process, so the commands call this and the library does not."""
    torch.backends.cuda.matmul.allow_tf32 = True  # NVIDIA_TF32_OVERRIDE=0 overrules this
    # By default glibc returns each large tensor to the system, and faults it in again in the next step.
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
