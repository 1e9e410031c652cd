"""A researcher's own model, layers or loss, made to look like ours.

Their layers declare no `Role`, so names decide. These are release 1's rules, which programs and stored runs count on.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.batch import IGNORE, Batch
from minilm.config.settings import Config
from minilm.config.spec import NEW_RUNS
from minilm.errors import InputError
from minilm.model.attention import without_cudnn
from minilm.model.decoder import Decoder, Sums
from minilm.model.layers import declared_roles, initial_value

LossFn = Callable[[Tensor, Batch], Tensor]

_OUR_NAMES = re.compile(
    r"\b(embed_tokens|lm_head|([qkvo]|gate|up|down)_proj|mlp\.gate|shared_expert_gate)(\.weight|\.bias|$)"
)
_OUTPUT_NAMES = re.compile(r"\b(o|down)_proj(\.weight|$)")


@torch.no_grad()
def initialise_in_place(model: Decoder, seed: int) -> None:
    """A parameter that is named like one of ours starts as ours does. Any other keeps what its layer gave it."""
    roles = declared_roles(model)
    for name, parameter in model.named_parameters():
        if name in roles and roles[name].init != "ones":  # a norm has set its own, and a subclass may have changed it
            parameter.copy_(initial_value(name, parameter.shape, roles[name].init, seed, NEW_RUNS))
        elif name not in roles and _OUR_NAMES.search(name):
            parameter.copy_(initial_value(name, parameter.shape, _init_by_name(name), seed, NEW_RUNS))


def _init_by_name(name: str) -> str:
    if "norm" in name:
        return "ones"
    if any(part in name for part in ("bias", "o_proj", "down_proj")):
        return "zeros"
    return "projection" if "_proj" in name else "embedding"


def optimizer_groups(model: nn.Module) -> dict[Tensor, str]:
    """Each parameter's `Role.group`. Only the blocks' matrices are projections, even where a layer is one of ours."""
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


def find_embedding(model: nn.Module, vocab_size: int) -> str | None:
    """The name of its weight."""
    if isinstance(model, Decoder):
        return "embed_tokens.weight"
    tables = ((name, each) for name, each in model.named_modules() if isinstance(each, nn.Embedding))
    return next((f"{name}.weight" for name, table in tables if table.num_embeddings >= vocab_size), None)


def adapt(model: nn.Module, dtype: torch.dtype, loss_fn: LossFn | None) -> nn.Module:
    """A module that takes a `Batch` and gives its `Sums`: `model` itself, or a wrapper."""
    if not isinstance(model, Decoder):
        return _FromLogits(model, dtype, loss_fn)
    model.compute_dtype = dtype
    layers = [each for each in model.layers.modules() if not isinstance(each, nn.Identity | nn.ModuleDict)]
    has_foreign_layers = any(not type(each).__module__.startswith("minilm.") for each in layers)
    model.autocast_blocks = has_foreign_layers and dtype != torch.float32
    if loss_fn:
        model.loss = _WholeLogits(loss_fn)
    if getattr(model.forward, "__func__", None) is Decoder.forward:
        return model
    if _takes_targets(model):
        return _FromLosses(model, loss_fn)
    if model.config.document_mask:
        raise InputError("your forward takes only tokens, so it cannot mask documents; give it targets and positions")
    return _FromLogits(model, dtype, loss_fn)


def _takes_targets(model: nn.Module) -> bool:
    parameters = signature(model.forward).parameters.values()
    return any(each.name == "targets" or each.kind is each.VAR_KEYWORD for each in parameters)


def logits_in(output: Any) -> Tensor:
    """They may come alone, first in a tuple, or as `.logits`."""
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
    """Stands in for a Decoder's chunked loss. Evaluation stays plain cross-entropy, so that runs can be compared."""

    def __init__(self, loss_fn: LossFn) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch) -> Tensor:
        logits = F.linear(hidden, weight.to(hidden.dtype))
        return _summed(self.loss_fn if self.training else cross_entropy, logits, batch)


class _FromLogits(nn.Module):
    """Around any module from tokens to logits."""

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


class _FromLosses(nn.Module):
    """Around a `Decoder` with a `forward` of its own, which takes tensors.

    It may give `Losses` or logits, alone or first in a tuple.
    """

    def __init__(self, model: Decoder, loss_fn: LossFn | None) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, batch: Batch) -> Sums:
        output = self.model(**batch.tensors())
        losses = output[0] if type(output) is tuple else output
        if isinstance(losses, Tensor) and not losses.ndim:  # the first of `Losses`, in a plain tuple
            if type(output) is not tuple or len(output) != len(Losses._fields):
                raise InputError("a Decoder's forward must give logits or what Decoder.forward gives, not a bare loss")
            losses = Losses(*output)
        if not hasattr(losses, "language"):
            loss_fn = self.loss_fn if self.loss_fn and self.model.training else cross_entropy
            loss = _summed(loss_fn, logits_in(output), batch)
            return {"cross_entropy": loss, "imbalance": loss.new_zeros(())}
        sums = {"cross_entropy": losses.language, "imbalance": losses.imbalance}
        return sums | ({"tokens_per_expert": losses.visits} if losses.visits.numel() else {})


def in_full_precision(model: nn.Module) -> None:
    """In half precision, as `from_pretrained` may give them, weights would lose small updates."""
    if any(p.requires_grad and p.element_size() < 4 for p in model.parameters()):
        model.float()


def class_of(module: nn.Module) -> type:
    """FSDP gives a module that it shards a new class."""
    return next(kind for kind in type(module).__mro__ if not _is_fsdps(kind))


def _is_fsdps(kind: type) -> bool:
    """By name, since a model imports nothing of `torch.distributed`."""
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def is_all_ours(model: nn.Module) -> bool:
    """And whole, and without hooks. A vision tower is borrowed, and does not count."""
    modules = [each for name, each in model.named_modules() if name.partition(".")[0] != "vision"]
    modules = [each for each in modules if not isinstance(each, nn.Identity | nn.ModuleDict)]
    return all(type(each).__module__.startswith("minilm.model.") and not _has_foreign_hooks(each) for each in modules)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards it is as it was."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        # Compiling a second graph would cost more than it saves.
        with torch.compiler.set_stance("force_eager"), without_cudnn():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
            if _is_fsdps(type(module)):  # with no backward pass, FSDP would keep some weights gathered
                cast(Any, module).reshard()


class Habits(NamedTuple):
    """What `generate` and `evaluate` cannot see in a model. `load` and the trainer leave them with it."""

    context: int
    document_mask: bool = False  # whether it was pretrained with one
    stops: Sequence[int] = ()  # beside the tokenizer's end token

    def leave_with(self, model: nn.Module) -> None:
        vars(model)["_minilm_habits"] = tuple(self)


def habits_of(model: nn.Module) -> Habits:
    if "_minilm_habits" in vars(model):
        return Habits(*vars(model)["_minilm_habits"])
    if isinstance(model, Decoder):
        return Habits(model.config.max_seq_len, model.config.document_mask)
    return Habits(getattr(getattr(model, "config", None), "max_position_embeddings", Config.max_seq_len))


def _has_foreign_hooks(model: nn.Module) -> bool:
    hooks = [*model._forward_pre_hooks.values(), *model._forward_hooks.values()]
    return any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "minilm.")) for hook in hooks)


class Losses(NamedTuple):
    """What `model(tokens, targets)` gives: the `Sums`, under the names that programs for release 1 use."""

    language: Tensor
    imbalance: Tensor
    visits: Tensor

    @classmethod
    def of(cls, sums: Sums) -> "Losses":
        no_experts = sums["cross_entropy"].new_empty(0, 0, dtype=torch.long)
        return cls(sums["cross_entropy"], sums["imbalance"], sums.get("tokens_per_expert", no_experts))
