"""From settings, and a researcher's hooks, to a model that is laid out over the ranks and to its optimizers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.optim import Optimizer

from minilm import parallel
from minilm.config import Config
from minilm.config.settings import model_config
from minilm.errors import InputError
from minilm.model import Decoder, Kernels, initial_value
from minilm.model.foreign import LossFn, Scored, WholeLogits, find_blocks
from minilm.model.moe import Experts
from minilm.optim import default_optimizers
from minilm.runtime import Runtime
from minilm.runtime.devices import HOST
from minilm.runtime.group import seeded

ModelFn = Callable[[Config], nn.Module]
OptimizerFn = Callable[[nn.Module, Config], Optimizer | Sequence[Optimizer]]


@dataclass(frozen=True)
class Hooks:
    model_fn: ModelFn | None = None
    optimizer_fn: OptimizerFn | None = None
    loss_fn: LossFn | None = None


def empty_model(config: Config, runtime: Runtime) -> Decoder:
    kernels = Kernels.fastest(runtime.hardware, config.dtype, config.use_flash_attn)
    kernels = replace(kernels, read_counts=runtime.read_counts)
    with torch.device("meta"):
        return Decoder(model_config(config), getattr(torch, config.dtype), kernels)


def build_model(config: Config, runtime: Runtime, hooks: Hooks, initialise: bool) -> tuple[nn.Module, nn.Module]:
    """The model, and the module that gives its `Losses`. Sharded if so configured, but not yet wrapped by DDP."""
    dtype, model = getattr(torch, config.dtype), _plain_model(config, runtime, hooks)
    scored = model if isinstance(model, Decoder) else Scored(model, dtype, hooks.loss_fn)
    blocks = find_blocks(model)
    if isinstance(model, Decoder) and hooks.loss_fn:
        model.loss = WholeLogits(hooks.loss_fn)
    if config.recompute != "none":
        if not blocks:
            raise InputError("--recompute found no blocks in this model; keep its layers in an nn.ModuleList")
        parallel.recompute_blocks(blocks, selective=config.recompute == "selective")
    if config.compile == "true":
        parallel.compile_model(model, blocks or [model])
    if runtime.mesh is not None and config.parallel == "fsdp":
        parallel.shard(scored, blocks, runtime.mesh, dtype)

    if hooks.model_fn is None:
        model.to_empty(device=runtime.device)
        for name, parameter in model.named_parameters() if initialise else ():
            parallel.fill(parameter, initial_value(name, parameter.shape, config.seed))
    elif any(tensor.device != runtime.device for tensor in [*model.parameters(), *model.buffers()]):
        model.to(runtime.device)
    return model, scored.train()


def _plain_model(config: Config, runtime: Runtime, hooks: Hooks) -> nn.Module:
    if hooks.model_fn is None:
        return empty_model(config, runtime)
    with seeded(HOST, config.seed):  # so that all ranks start from the same weights
        model = hooks.model_fn(config)
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"model_fn must give an nn.Module with parameters to train, not this {type(model).__name__}")
    if any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()]):
        raise InputError("model_fn gave a model on the meta device; build it on the CPU, with its initial weights")
    if isinstance(model, Decoder):
        model.compute_dtype = getattr(torch, config.dtype)
        for experts in (module for module in model.modules() if isinstance(module, Experts)):
            experts.read_counts = runtime.read_counts
    elif config.document_mask:
        raise InputError("a model of your own is given only tokens, so it cannot honour --document_mask; omit that")
    return model


def build_optimizers(config: Config, runtime: Runtime, model: nn.Module, hooks: Hooks) -> list[Optimizer]:
    if hooks.optimizer_fn is None:
        group = runtime.mesh.get_group() if runtime.mesh is not None else None
        return default_optimizers(model, config, runtime.hardware, group)
    made = hooks.optimizer_fn(model, config)
    optimizers = list(made) if isinstance(made, Sequence) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise InputError(f"optimizer_fn must give an optimizer or a list of them, not {made!r}")
    return optimizers
