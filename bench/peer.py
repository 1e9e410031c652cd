"""The peer: `transformers`' Qwen3 or Qwen3-MoE in a plain PyTorch loop."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from minilm import Config
from minilm.batch import Batch
from minilm.config.hardware import Hardware
from minilm.config.model import model_config
from minilm.pretrained.huggingface import to_config


@dataclass(frozen=True)
class Style:
    dtype: str = "float32"
    compiled: bool = False
    fused_adamw: bool = False
    experts: str | None = None  # None leaves the choice to `transformers`
    batch_size: int | None = None  # of its micro-batches, where it has no room for a whole one

    def __str__(self) -> str:
        extras = ["fused AdamW"] * self.fused_adamw + [f"{self.experts} experts"] * bool(self.experts)
        extras += [f"micro-batches of {self.batch_size}"] * bool(self.batch_size)
        return ", ".join([self.dtype, "compiled" if self.compiled else "eager", *extras])


def fast_styles(config: Config, hardware: Hardware) -> list[Style]:
    """What may be its best. `batched_mm` is left out, since it copies an expert's weights for every token."""
    ways = [(True, "grouped_mm"), (False, "grouped_mm"), (False, "eager")] if config.use_moe else [(True, None)]
    return [Style(config.dtype, compiled, hardware.has_fused_adamw, experts) for compiled, experts in ways]


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)


def _remove_handicaps(model: nn.Module, style: Style) -> None:
    if style.compiled:  # it could not see that no sequence is packed, and would lose the causal kernel to a mask
        vars(sys.modules[type(model).__module__])["create_causal_mask"] = lambda **_: None
    if style.experts == "grouped_mm" and style.dtype != "float32":  # which autocast would leave in float32
        for experts in [module for name, module in model.named_modules() if name.endswith(".experts")]:
            for name in ("gate_up_proj", "down_proj"):
                register_parametrization(experts, name, _Cast(getattr(torch, style.dtype)), unsafe=True)


class Peer:
    """It is spared data loading, logging, a guard and the experts' balancing loss."""

    def __init__(self, config: Config, style: Style, device: torch.device) -> None:
        settings: dict[str, Any] = to_config(model_config(config)) | {"use_cache": False}
        if style.experts:
            settings["experts_implementation"] = style.experts
        torch.manual_seed(config.seed)
        family = transformers.AutoConfig.for_model(**settings)
        with device:
            self.model: Any = transformers.AutoModelForCausalLM.from_config(family).train()
        _remove_handicaps(self.model, style)
        self.style, self.device = style, device
        self._forward = torch.compile(self.loss, dynamic=False) if style.compiled else self.loss
        groups = [
            {"params": [p for p in self.model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
            for decays in (True, False)
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=style.fused_adamw or None)
        self._scaler = torch.amp.GradScaler(device.type, enabled=style.dtype == "float16")

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        dtype = getattr(torch, self.style.dtype)
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            return self.model(tokens, labels=targets, shift_labels=targets).loss

    def step(self, batch: Batch, lr: float = 3e-4) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        parts = batch.split(self.style.batch_size or len(batch.tokens))
        for part in parts:
            loss = self._forward(part.tokens, part.targets)
            self._scaler.scale(loss / len(parts)).backward()
        self._scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def held_tensors(self) -> Iterator[Tensor]:
        yield from self.model.parameters()
        yield from (value for state in self.optimizer.state.values() for value in state.values())
