"""Ways to compute the same function. The defaults work on any device."""

from dataclasses import dataclass

from torch import nn

from minilm.hardware import Hardware


@dataclass(frozen=True, kw_only=True)
class Kernels:
    fused_attention: bool = True
    shared_heads: bool = False  # fused attention takes fewer KV heads than query heads
    attention_in_blocks: bool = False
    grouped_experts: bool = False
    logits_at_once: int = 1 << 21  # in a chunk of the loss

    @classmethod
    def fastest(cls, hardware: Hardware, dtype: str, fused_attention: bool = True) -> "Kernels":
        return cls(
            fused_attention=fused_attention,
            shared_heads=hardware.attends_to_shared_heads(dtype),
            attention_in_blocks=hardware.is_host,
            grouped_experts=hardware.has_grouped_matmul(dtype),
            # A CPU wants a chunk that stays in its cache, an accelerator one that is worth a launch.
            logits_at_once=1 << 21 if hardware.is_host else 1 << 26,
        )


def use_kernels(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        if isinstance(getattr(module, "kernels", None), Kernels):
            module.kernels = kernels  # type: ignore[assignment]
