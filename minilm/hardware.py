"""What a kind of device can do. Plain facts, so that a dry run can choose as a device that is not here would."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """A `dtype` is a name, as in the settings."""

    kind: str  # cpu, cuda, npu or mps
    multiplies_bfloat16: bool = False
    generation: int = 0  # of a CUDA device: its major compute capability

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
        """Half precision only where the hardware multiplies it: emulated, it is tens of times slower."""
        if self.multiplies_bfloat16:
            return "bfloat16"
        return "float16" if self.kind == "npu" or self.generation == 7 else "float32"

    @property
    def has_fused_adamw(self) -> bool:
        return self.kind != "npu"

    def has_grouped_matmul(self, dtype: str) -> bool:
        return self.is_host or (self.generation >= 8 and dtype == "bfloat16")

    def attends_to_shared_heads(self, dtype: str) -> bool:
        """On CUDA that takes FlashAttention: the kernel for float32 and older GPUs needs the heads repeated."""
        return self.is_host or (self.generation >= 8 and dtype != "float32")

    def compiling_repays(self, flops: float) -> bool:
        """Whether this much work on one device saves more by compilation than the minute or so it takes."""
        return flops > {"cpu": 5e13, "cuda": 2e15}.get(self.kind, float("inf"))
