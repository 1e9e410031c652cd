"""A trace of a device's operators, and what each of them costs."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from minilm.runtime.gauges import marker


class Operator(NamedTuple):
    name: str
    ms: float  # self time, without the operators that it calls
    calls: int


@contextmanager
def tracing(device: torch.device, trace: Path, snapshot: Path) -> Iterator[list[Operator]]:
    """Write a Chrome trace and, on CUDA, the allocator's snapshot. Yield a list that gets the operators on exit."""
    api = sys.modules["torch_npu"].profiler if device.type == "npu" else torch.profiler
    kinds = ["CPU", device.type.upper()] if device.type in ("cuda", "npu") else ["CPU"]
    operators: list[Operator] = []
    if device.type == "cuda":
        torch.cuda.memory._record_memory_history(max_entries=1_000_000)
    try:
        with api.profile(activities=[getattr(api.ProfilerActivity, kind) for kind in kinds]) as profile:
            yield operators
            marker(device)().synchronize()
        if device.type == "cuda":
            torch.cuda.memory._dump_snapshot(str(snapshot))
    finally:
        if device.type == "cuda":
            torch.cuda.memory._record_memory_history(enabled=None)
    profile.export_chrome_trace(str(trace))
    if device.type == "npu":  # its profiler keeps no table
        operators += ascend_kernels(json.loads(trace.read_bytes()))
        return
    for each in profile.key_averages():
        # On CUDA an operator's own time is that of its kernels, which are listed again by themselves.
        if not each.is_user_annotation and each.device_type == torch.autograd.DeviceType.CPU:
            microseconds = each.self_device_time_total if device.type == "cuda" else each.self_cpu_time_total
            operators.append(Operator(each.key, microseconds / 1000, each.count))


def ascend_kernels(events: list[dict[str, Any]]) -> list[Operator]:
    hardware = {each["pid"] for each in events if each.get("args", {}).get("name") == "Ascend Hardware"}
    kernels = [each for each in events if each.get("ph") == "X" and each["pid"] in hardware]
    ms: dict[str, float] = {}
    for kernel in kernels:
        ms[kernel["name"]] = ms.get(kernel["name"], 0) + float(kernel["dur"]) / 1000
    return [Operator(name, ms[name], calls) for name, calls in Counter(each["name"] for each in kernels).items()]
