"""The devices that a dry run can stand in for."""

from dataclasses import dataclass, replace

from minilm.errors import InputError, brief
from minilm.hardware import Hardware
from minilm.units import GIB, read_bytes

# Round allowances for what a process takes outside PyTorch's allocator. Neither has been measured.
_CONTEXT, _COMMUNICATORS = GIB // 2, GIB


@dataclass(frozen=True)
class Target:
    name: str
    hardware: Hardware
    capacity: float | None  # bytes, as PyTorch reports them: the card's less the driver's own. None if not known
    flops: float  # a second, in half precision
    link: float  # bytes a second in each direction between the devices of a node

    def driver_share(self, world_size: int) -> int:
        return _CONTEXT + _COMMUNICATORS * (world_size > 1 and self.hardware.has_caching_allocator)


_AMPERE, _HOPPER = Hardware("cuda", True, 8), Hardware("cuda", True, 9)
ANY_GPU = Target("a CUDA GPU", _AMPERE, None, 100e12, 16e9)
TARGETS = {
    target.name: target
    for target in (
        Target("cpu", Hardware("cpu"), None, 0.1e12, 1e9),  # the memory and the dtype are this machine's
        Target("rtx3090", _AMPERE, 23.6 * GIB, 71e12, 16e9),
        Target("rtx4090", _AMPERE, 23.6 * GIB, 165e12, 16e9),
        Target("a100-40", _AMPERE, 39.4 * GIB, 312e12, 300e9),
        Target("a100-80", _AMPERE, 79.1 * GIB, 312e12, 300e9),
        Target("h100", _HOPPER, 79.1 * GIB, 989e12, 450e9),
        Target("h200", _HOPPER, 139.8 * GIB, 989e12, 450e9),
        Target("ascend910b", Hardware("npu", True), 60.9 * GIB, 313e12, 196e9),
    )
}


def find_target(name: str) -> Target:
    if size := read_bytes(name):
        return replace(ANY_GPU, name=f"a CUDA GPU of {name}", capacity=size)
    if name.lower() not in TARGETS:
        raise InputError(f"unknown target {brief(name)}; choose one of {', '.join(TARGETS)}, or a size such as 24GiB")
    return TARGETS[name.lower()]


def standing_in_for(device: str) -> Target:
    """For a `--device` without a `--target`."""
    apple = replace(TARGETS["cpu"], name="an Apple GPU", hardware=Hardware("mps"))
    by_kind = {"auto": ANY_GPU, "cuda": ANY_GPU, "npu": TARGETS["ascend910b"], "mps": apple, "cpu": TARGETS["cpu"]}
    if (kind := device.lower().partition(":")[0]) not in by_kind:
        raise InputError(f"unknown device {device!r}; use {', '.join(by_kind)}")
    return by_kind[kind]
