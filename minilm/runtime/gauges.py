"""Measuring a device: its time, its memory and its peak rate."""

import re
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from minilm.runtime.devices import HOST

# The makers' dense TFLOP/s in half precision, summing in float32. The first match counts.
_PEAKS = {
    "B200": 2250,
    "H100 NVL|H200 NVL": 835,
    "H100 PCIe|H800 PCIe": 756,
    "H100|H200|H800|GH200": 989,
    "H20": 148,
    "A100|A800": 312,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100-SXM2": 125,
    "T4": 65,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
}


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
    """Gives a function that marks the end of the work queued so far."""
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


def memory(device: torch.device) -> dict[str, int]:
    """In bytes. An allocator tells of tensors; the host only of the whole process."""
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


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Per second, and where the figure comes from."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if dtype != torch.float32 and (published := published_peak(name)):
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


def published_peak(name: str) -> float | None:
    if "MIG" in name:  # only a slice of the card
        return None
    return next((1e12 * peak for pattern, peak in _PEAKS.items() if re.search(rf"\b({pattern})\b", name)), None)


def _seconds_to_square(matrix: torch.Tensor) -> float:
    mark = marker(matrix.device)
    before, _, after = mark(), matrix @ matrix, mark()
    after.synchronize()
    return before.elapsed_time(after) / 1000
