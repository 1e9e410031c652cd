"""Facts about devices. They are plain data, so that a dry run can choose as a device that is not here would."""

import re
from dataclasses import dataclass, replace

from minilm.errors import InputError, brief

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
COMMUNICATOR_BYTES = GIB  # what NCCL or HCCL takes of a device: a round allowance, and not measured
_UNITS = {"mib": MIB, "gib": GIB, "tib": GIB << 10, "mb": 10**6, "gb": 10**9, "tb": 10**12}


# The makers' dense TFLOP/s in half precision, summing in float32, by the device's name. The first match counts.
_PEAK_TFLOPS = {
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
    "RTX 5090$": 209.5,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
    "Ascend 910B": 313,
    "Ascend 910C": 353.9,  # of one of its two dies, which is a device to PyTorch
}


def published_peak(name: str) -> float | None:
    """Return the maker's peak FLOP/s for a device's name, or None if it is not known."""
    if "MIG" in name:  # only a slice of the card
        return None
    return next((1e12 * peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(rf"\b({pattern})\b", name)), None)


@dataclass(frozen=True)
class Hardware:
    """What a device can do. The methods take a `dtype` by its name, as in the settings."""

    kind: str  # cpu, cuda, npu or mps
    multiplies_bfloat16: bool = False
    generation: int = 0  # of a CUDA device: its major compute capability
    built_with_flash: bool = True  # some of PyTorch's builds for Windows lack FlashAttention
    multiprocessors: int = 0  # of a CUDA device. Some kernels size their scratch space by them
    threads_each: int = 2048  # how many a multiprocessor runs at once

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    @property
    def has_caching_allocator(self) -> bool:
        return self.kind in ("cuda", "npu")

    @property
    def request_padding(self) -> int:
        """Bytes that the allocator adds to each request."""
        return 32 if self.kind == "npu" else 0

    @property
    def matmul_workspace(self) -> int:
        """Bytes that cuBLAS holds for each thread that multiplies."""
        return 0 if self.kind != "cuda" else 32 << 20 if self.generation == 9 else 8_519_680

    @property
    def fastest_dtype(self) -> str:
        """The fastest dtype: half precision only if the hardware has it, as emulation is tens of times slower."""
        if self.multiplies_bfloat16:
            return "bfloat16"
        return "float16" if self.generation == 7 else "float32"

    @property
    def hides_overflow(self) -> bool:
        """Whether float16 saturates, as on Ascend chips before the 910B, so that loss scaling never sees an inf."""
        return self.kind == "npu" and not self.multiplies_bfloat16

    @property
    def has_fused_adamw(self) -> bool:
        return self.kind != "npu"

    @property
    def has_float32_products(self) -> bool:
        """Whether a matmul in half precision can give its result in float32."""
        return self.generation >= 7

    def has_grouped_matmul(self, dtype: str) -> bool:
        """Tell whether to use `grouped_mm`. On most GPUs it is a loop that waits for the device to learn its sizes."""
        return self.is_host or (self.generation in (9, 10) and dtype == "bfloat16")

    def has_flash_attention(self, dtype: str) -> bool:
        return self.generation >= 8 and dtype != "float32" and self.built_with_flash

    def attends_to_shared_heads(self, dtype: str) -> bool:
        """Tell whether fused attention takes fewer KV heads than query heads. On CUDA only FlashAttention does."""
        return self.is_host or self.has_flash_attention(dtype) or (self.kind == "npu" and dtype == "bfloat16")

    def compiling_repays(self, flops: float) -> bool:
        """Tell whether compiling saves more on this much work for one device than the minute or so that it takes."""
        return flops > {"cpu": 5e13, "cuda": 2e15}.get(self.kind, float("inf"))


@dataclass(frozen=True)
class Target:
    """A device that a dry run can stand in for."""

    name: str
    hardware: Hardware
    capacity: float | None  # bytes, as PyTorch reports them: the card's less the driver's own. None if not known
    flops: float  # per second, in half precision
    link: float  # bytes a second in each direction between the devices of a node

    @property
    def has_published_speed(self) -> bool:
        """Whether `flops` is the maker's figure. Otherwise it is a round one, which only serves to rank settings."""
        return self.name in TARGETS and not self.hardware.is_host

    def driver_bytes(self, world_size: int) -> int:
        """Return the bytes that a process takes outside PyTorch's allocator: a round allowance, not a measurement."""
        has_communicators = world_size > 1 and self.hardware.has_caching_allocator
        return GIB // 2 + (COMMUNICATOR_BYTES if has_communicators else 0)


def _card(name: str, hardware: Hardware, gib: float, model: str, link: float) -> Target:
    return Target(name, hardware, gib * GIB, published_peak(model) or 0, link)


_A100, _HOPPER = Hardware("cuda", True, 8, multiprocessors=108), Hardware("cuda", True, 9, multiprocessors=132)
_ANY_GPU = Target("a CUDA GPU", _A100, None, 100e12, 16e9)
# Sizes are from users' logs. Rates are NVIDIA's data sheets' as others quote them, and the 910C's is from msmodeling.
TARGETS = {
    target.name: target
    for target in (
        Target("cpu", Hardware("cpu"), None, 0.1e12, 1e9),  # the memory and the dtype are this machine's
        _card("t4", Hardware("cuda", False, 7, multiprocessors=40, threads_each=1024), 14.6, "T4", 16e9),
        _card("rtx3090", replace(_A100, multiprocessors=82, threads_each=1536), 23.6, "RTX 3090", 16e9),
        _card("rtx4090", replace(_A100, multiprocessors=128, threads_each=1536), 23.6, "RTX 4090", 16e9),
        _card("rtx5090", Hardware("cuda", True, 12, multiprocessors=170, threads_each=1536), 31.4, "RTX 5090", 64e9),
        _card("l40s", replace(_A100, multiprocessors=142, threads_each=1536), 44.5, "L40S", 32e9),
        _card("a100-40", _A100, 39.4, "A100", 300e9),
        _card("a100-80", _A100, 79.1, "A100", 300e9),
        _card("h100", _HOPPER, 79.1, "H100", 450e9),
        _card("h200", _HOPPER, 139.8, "H200", 450e9),
        _card("b200", Hardware("cuda", True, 10, multiprocessors=148), 178.3, "B200", 900e9),
        _card("ascend910b", Hardware("npu", True), 60.9, "Ascend 910B", 196e9),
        _card("ascend910c", Hardware("npu", True), 61.2, "Ascend 910C", 196e9),
    )
}


def find_target(name: str) -> Target:
    size = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", name.strip().lower())
    if size and float(size[1]):
        return replace(_ANY_GPU, name=f"a CUDA GPU of {name}", capacity=round(float(size[1]) * _UNITS[size[2]]))
    if name.lower() not in TARGETS:
        raise InputError(f"unknown target {brief(name)}; choose one of {', '.join(TARGETS)}, or a size such as 24GiB")
    return TARGETS[name.lower()]


def target_for_device(device: str) -> Target:
    """Return the target that a dry run assumes for a `--device` when no `--target` is given."""
    apple = replace(TARGETS["cpu"], name="an Apple GPU", hardware=Hardware("mps"))
    by_kind = {"auto": _ANY_GPU, "cuda": _ANY_GPU, "npu": TARGETS["ascend910b"], "mps": apple, "cpu": TARGETS["cpu"]}
    kind = device.lower().partition(":")[0]
    if kind not in by_kind:
        raise InputError(f"unknown device {device!r}; use {', '.join(by_kind)}")
    return by_kind[kind]


def show_bytes(size: float) -> str:
    name, unit = ("GiB", GIB) if abs(size) >= GIB else ("MiB", MIB) if abs(size) >= MIB else ("KiB", KIB)
    return f"{size / unit:,.2f} {name}"
