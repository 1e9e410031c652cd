"""Adapters that let a custom model, layer or loss be trained like ours.

Custom layers declare no `Role`, so their names decide. Users' scripts and stored runs rely on these rules.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.batch import IGNORE, Batch
from minilm.config.settings import Config
from minilm.errors import InputError
from minilm.model.attention import without_cudnn
from minilm.model.decoder import Decoder, Sums
from minilm.model.layers import declared_roles

LossFn = Callable[[Tensor, Batch], Tensor]

_OUTPUT_NAMES = re.compile(r"\b(o|down)_proj(\.weight|$)")


def optimizer_groups(model: nn.Module) -> dict[Tensor, str]:
    """Return each parameter's `Role.group`. Only matrices within blocks are projections, whatever a layer declares."""
    roles = declared_roles(model)
    in_blocks = {parameter for block in find_blocks(model) for parameter in block.parameters()}
    groups: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim < 2:
            groups[parameter] = "vectors"
        elif parameter not in in_blocks:
            groups[parameter] = "embeddings"
        elif name in roles:
            groups[parameter] = roles[name].group
        elif parameter.ndim > 3 or name.endswith((".gate.weight", ".shared_expert_gate.weight")):
            groups[parameter] = "routers"
        else:
            groups[parameter] = "outputs" if _OUTPUT_NAMES.search(name) else "projections"
    return groups


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return a model's blocks: in a custom model, the members of the container that holds the most parameters."""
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


def find_embedding(model: nn.Module, vocab_size: int) -> str | None:
    """Return the name of the token embedding's weight, or None if the model has none."""
    if isinstance(model, Decoder):
        return "embed_tokens.weight"
    tables = ((name, each) for name, each in model.named_modules() if isinstance(each, nn.Embedding))
    return next((f"{name}.weight" for name, table in tables if table.num_embeddings >= vocab_size), None)


def adapt(model: nn.Module, dtype: torch.dtype, loss_fn: LossFn | None) -> nn.Module:
    """Return a module that takes a `Batch` and returns its `Sums`: `model` itself, or a wrapper."""
    if not isinstance(model, Decoder):
        return _FromLogits(model, dtype, loss_fn)
    model.compute_dtype = dtype
    layers = [each for each in model.layers.modules() if not isinstance(each, nn.Identity | nn.ModuleDict)]
    has_custom_layers = any(not type(each).__module__.startswith("minilm.") for each in layers)
    model.autocast_blocks = has_custom_layers and dtype != torch.float32
    if loss_fn:
        model.loss = _WholeLogits(loss_fn)
    if getattr(model.forward, "__func__", None) is Decoder.forward:
        return model
    if _takes_targets(model):
        return _FromForward(model, loss_fn)
    if model.config.document_mask:
        raise InputError("your forward takes only tokens, so it cannot mask documents; give it targets and positions")
    return _FromLogits(model, dtype, loss_fn)


def _takes_targets(model: nn.Module) -> bool:
    parameters = signature(model.forward).parameters.values()
    return any(each.name == "targets" or each.kind is each.VAR_KEYWORD for each in parameters)


def logits_in(output: Any) -> Tensor:
    """Return the logits in a model's output. They may come alone, first in a tuple, or as `.logits`."""
    logits = (
        output[0] if isinstance(output, tuple) and not hasattr(output, "logits") else getattr(output, "logits", output)
    )
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise InputError("the model must give logits of shape [sequences, time, vocabulary]")
    return logits


def cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), ignore_index=IGNORE, reduction="sum")


def _summed(loss_fn: LossFn, logits: Tensor, batch: Batch) -> Tensor:
    if logits.shape[:-1] != batch.tokens.shape:
        raise InputError("the model must give logits of shape [sequences, time, vocabulary]")
    loss = loss_fn(logits, Batch(**batch.tensors()))
    if not isinstance(loss, Tensor) or loss.ndim:
        raise InputError("loss_fn must give a tensor with no dimensions: the sum over the batch's targets")
    return loss.float()


class _WholeLogits(nn.Module):
    """A custom loss in place of a Decoder's chunked one. Evaluation stays cross-entropy, to keep runs comparable."""

    def __init__(self, loss_fn: LossFn) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch) -> Tensor:
        logits = F.linear(hidden, weight.to(hidden.dtype))
        return _summed(self.loss_fn if self.training else cross_entropy, logits, batch)


class _FromLogits(nn.Module):
    """A wrapper that computes the `Sums` of any module that maps tokens to logits."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, loss_fn: LossFn | None) -> None:
        super().__init__()
        self.model, self.dtype, self.loss_fn = model, dtype, loss_fn or cross_entropy
        self.autocast = dtype != torch.float32 and any(p.dtype != dtype for p in model.parameters())
        settings: Any = getattr(model, "config", None)
        if hasattr(settings, "use_cache"):
            settings.use_cache = False  # `transformers` would fill a KV cache, and twice under recomputation

    def forward(self, batch: Batch) -> Sums:
        with torch.autocast(batch.tokens.device.type, self.dtype, enabled=self.autocast):
            output = self.model(batch.tokens)
        loss = _summed(self.loss_fn if self.model.training else cross_entropy, logits_in(output), batch)
        return {"cross_entropy": loss, "imbalance": loss.new_zeros(())}


class _FromForward(nn.Module):
    """A wrapper for a `Decoder` whose custom `forward` takes a batch's tensors, and returns `Sums` or logits."""

    def __init__(self, model: Decoder, loss_fn: LossFn | None) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn or cross_entropy

    def forward(self, batch: Batch) -> Sums:
        output = self.model(**batch.tensors())
        sums = output[0] if type(output) is tuple else output
        if isinstance(sums, dict) and "cross_entropy" in sums:
            return sums
        loss = _summed(self.loss_fn if self.model.training else cross_entropy, logits_in(output), batch)
        return {"cross_entropy": loss, "imbalance": loss.new_zeros(())}


def in_full_precision(model: nn.Module) -> None:
    """Cast a model to float32 if it has half-precision weights to train, which would lose small updates."""
    if any(p.requires_grad and p.element_size() < 4 for p in model.parameters()):
        model.float()


def class_of(module: nn.Module) -> type:
    """Return a module's class as it was before FSDP, which gives a module that it shards a new one."""
    return next(kind for kind in type(module).__mro__ if not _is_fsdps(kind))


def describe_classes(model: nn.Module) -> str:
    """Describe a model by its class and its counts of custom layers, with a digest of where those layers are."""
    found = {
        name: class_of(module).__name__
        for name, module in model.named_modules()
        if name and not class_of(module).__module__.startswith("minilm.")
        if not isinstance(module, nn.Identity | nn.ModuleDict | nn.ModuleList | nn.Sequential)
    }
    if not found:
        return class_of(model).__name__
    counts = ", ".join(f"{count} {name}" for name, count in Counter(found.values()).items())
    return f"{class_of(model).__name__} with {counts} ({zlib.crc32(repr(found).encode()):08x})"


def _is_fsdps(kind: type) -> bool:
    """Tell whether FSDP made this class. The test is by name, since `model/` may not import `torch.distributed`."""
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def is_all_ours(model: nn.Module) -> bool:
    """Tell whether every module but the vision encoder is ours, and has no custom hook."""
    modules = [each for name, each in model.named_modules() if name.partition(".")[0] != "vision"]
    modules = [each for each in modules if not isinstance(each, nn.Identity | nn.ModuleDict)]
    return all(class_of(each).__module__.startswith("minilm.") and not _has_custom_hooks(each) for each in modules)


def is_divided(model: nn.Module) -> bool:
    """Tell whether other ranks hold parts of the model's weights."""
    return _is_fsdps(type(model)) or any(type(each).__name__ == "DTensor" for each in model.parameters())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode without compilation, and afterwards restore each module's mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        # Compiling a second graph would cost more than it saves.
        with torch.compiler.set_stance("force_eager"), without_cudnn():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        reshard(model)


def reshard(model: nn.Module) -> None:
    """Free the weights that FSDP keeps gathered after a forward pass, where no backward pass will follow."""
    for module in model.modules():
        if _is_fsdps(type(module)):
            cast(Any, module).reshard()


class GenerationConfig(NamedTuple):
    """What `generate` and `evaluate` need to know beyond the weights. `load` and the trainer attach it to a model."""

    context: int
    document_mask: bool = False  # whether the model was pretrained with one
    stops: Sequence[int] = ()  # tokens that end generation, beside the tokenizer's end token

    def attach_to(self, model: nn.Module) -> None:
        vars(model)["_minilm_generation_config"] = tuple(self)


def generation_config_of(model: nn.Module) -> GenerationConfig:
    if "_minilm_generation_config" in vars(model):
        return GenerationConfig(*vars(model)["_minilm_generation_config"])
    if isinstance(model, Decoder):
        return GenerationConfig(model.config.max_seq_len, model.config.document_mask)
    return GenerationConfig(getattr(getattr(model, "config", None), "max_position_embeddings", Config.max_seq_len))


def _has_custom_hooks(model: nn.Module) -> bool:
    hooks = [*model._forward_pre_hooks.values(), *model._forward_hooks.values()]
    return any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "minilm.")) for hook in hooks)
