"""A researcher's own model or loss, made to look like ours."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.batch import IGNORE, Batch
from minilm.errors import InputError
from minilm.model.decoder import Decoder
from minilm.model.loss import Losses

LossFn = Callable[[Tensor, Batch], Tensor]


def cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), ignore_index=IGNORE, reduction="sum")


def _summed(loss_fn: LossFn, logits: Tensor, batch: Batch) -> Tensor:
    if not isinstance(logits, Tensor) or logits.shape[:-1] != batch.tokens.shape:
        raise InputError("the model must give logits of shape [sequences, time, vocabulary]")
    if not isinstance(loss := loss_fn(logits, batch), Tensor) or loss.ndim:
        raise InputError("loss_fn must give a tensor with no dimensions: the sum over the batch's targets")
    return loss.float()


class WholeLogits(nn.Module):
    """Stands in for a Decoder's chunked loss. Evaluation stays plain cross-entropy, so that runs can be compared."""

    def __init__(self, loss_fn: LossFn) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch) -> Tensor:
        logits = F.linear(hidden, weight.to(hidden.dtype))
        return _summed(self.loss_fn if self.training else cross_entropy, logits, batch)


class Scored(nn.Module):
    """Gives the `Losses` of any module from tokens to logits."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, loss_fn: LossFn | None) -> None:
        super().__init__()
        self.model, self.dtype, self.loss_fn = model, dtype, loss_fn or cross_entropy
        self.autocast = dtype != torch.float32 and any(p.dtype != dtype for p in model.parameters())
        settings: Any = getattr(model, "config", None)
        if hasattr(settings, "use_cache"):
            settings.use_cache = False  # `transformers` would fill a KV cache, and twice under recomputation

    def forward(self, tokens: Tensor, targets: Tensor) -> Losses:
        with torch.autocast(tokens.device.type, self.dtype, enabled=self.autocast):
            output = self.model(tokens)
        logits = output[0] if type(output) is tuple else getattr(output, "logits", output)
        loss = _summed(self.loss_fn if self.model.training else cross_entropy, logits, Batch(tokens, targets))
        return Losses(loss, loss.new_zeros(()), tokens.new_empty(0, 0))


def autocast_foreign_layers(model: Decoder, device: torch.device, dtype: torch.dtype) -> None:
    """Our layers cast their own weights, and a researcher's do not."""
    plain = (nn.Identity, nn.ModuleDict)
    layers = [each for each in model.layers.modules() if not isinstance(each, plain)]
    if dtype != torch.float32 and any(not type(each).__module__.startswith("minilm.") for each in layers):
        model.run_blocks = torch.autocast(device.type, dtype)(model.run_blocks)  # type: ignore[method-assign]


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the container of layers that holds the most parameters."""
    if isinstance(model, Decoder):
        return list(model.layers.values())
    containers = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.ModuleDict | nn.Sequential)]
    alike = [each for each in containers if len({type(child) for child in each.children()}) == 1]
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]  # whose members may differ
    largest = max(lists + alike, key=lambda each: sum(p.numel() for p in each.parameters()), default=None)
    return [] if largest is None else _callable_members(largest)


def _callable_members(container: nn.Module) -> list[nn.Module]:
    nested = (_callable_members(each) if isinstance(each, nn.ModuleList) else [each] for each in container.children())
    return [member for members in nested for member in members]
