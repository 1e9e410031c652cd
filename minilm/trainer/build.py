"""From settings, and a researcher's hooks, to a model that is laid out over the ranks and to its optimizers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from minilm import parallel
from minilm.config import Config
from minilm.config.layout import Layout
from minilm.errors import InputError, first_line, log
from minilm.model import Decoder, Kernels, initial_value, use_kernels
from minilm.model.foreign import LossFn, Scored, WholeLogits, autocast_foreign_layers, find_blocks
from minilm.model.moe import Experts
from minilm.optim import default_optimizers
from minilm.runtime import Runtime
from minilm.runtime.devices import HOST
from minilm.runtime.group import seeded
from minilm.runtime.shards import fill, local_part

ModelFn = Callable[[Config], nn.Module]
OptimizerFn = Callable[[nn.Module, Config], Optimizer | Sequence[Optimizer]]


@dataclass(frozen=True)
class Hooks:
    model_fn: ModelFn | None = None
    optimizer_fn: OptimizerFn | None = None
    loss_fn: LossFn | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, hook in vars(self).items() if hook]

    def check(self, layout: Layout) -> None:
        for name, refused in (("model_fn", ("tp", "cp", "ep", "pp")), ("loss_fn", ("tp", "cp"))):
            if getattr(self, name) and (axes := [f"--{axis}" for axis in layout.axes if axis in refused]):
                raise InputError(f"{name} together with {axes[0]} is not supported; use --parallel fsdp in its place")


def plain_model(config: Config, hooks: Hooks) -> nn.Module:
    """Ours is on the meta device, so that no rank ever holds all of it."""
    if hooks.model_fn is None:
        with torch.device("meta"):
            return Decoder(config)
    with seeded(HOST, config.seed % 2**64):  # so that all ranks start from the same weights
        model = hooks.model_fn(config)
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"model_fn must give an nn.Module with parameters to train, not this {type(model).__name__}")
    if any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()]):
        raise InputError("model_fn gave a model on the meta device; build it on the CPU, with its initial weights")
    if narrow := {p.dtype for p in model.parameters() if p.requires_grad and p.element_size() < 4}:
        log.warning("model_fn gave weights in %s, which lose small updates; .float() avoids that", narrow.pop())
    if config.document_mask and not isinstance(model, Decoder):
        raise InputError("a model of your own is given only tokens, so it cannot honour --document_mask; omit that")
    return model


def lay_out(model: nn.Module, config: Config, runtime: Runtime, hooks: Hooks) -> nn.Module:
    """Divide `model` among the ranks, in place. Gives the module that makes its `Losses`, not yet wrapped by DDP."""
    dtype = getattr(torch, config.dtype)
    scored = model if isinstance(model, Decoder) else Scored(model, dtype, hooks.loss_fn)
    if isinstance(model, Decoder):
        model.compute_dtype = dtype
        autocast_foreign_layers(model, runtime.device, dtype)
        if hooks.loss_fn:
            model.loss = WholeLogits(hooks.loss_fn)
        _apply_axes(model, runtime)
    use_kernels(model, Kernels.fastest(runtime.hardware, config.dtype, config.use_flash_attn))
    for experts in (module for module in model.modules() if isinstance(module, Experts)):
        experts.read_counts = runtime.read_counts  # type: ignore[method-assign]
    blocks = find_blocks(model)
    if config.recompute != "none":
        if not blocks:
            raise InputError("--recompute found no blocks in this model; keep its layers in an nn.ModuleList")
        parallel.recompute_blocks(blocks, selective=config.recompute == "selective")
    if config.compile == "true":
        parallel.compile_model(model, blocks or [model])
    if runtime.layout.shards > 1:
        try:
            parallel.shard(model, blocks, runtime.meshes, dtype, zero2=config.parallel == "zero2")
        except ValueError as error:
            raise InputError(f"this model cannot be sharded ({first_line(error)}); use --parallel ddp") from error
    return scored


def _apply_axes(model: Decoder, runtime: Runtime) -> None:
    layout, meshes = runtime.layout, runtime.meshes
    if meshes.pp is not None:
        parallel.keep_stage(model, layout.layers(layout.stage(runtime.rank), model.config.n_layers))
    if meshes.tp is not None:
        parallel.split_tensors(model, meshes.tp)
    if meshes.cp is not None:
        parallel.split_context(model, meshes.cp)
    if meshes.ep is not None:
        parallel.spread_experts(model, meshes.ep)
    if layout.axes.keys() - {"ep"}:
        model.register_forward_pre_hook(_refuse_logits, with_kwargs=True)


def _refuse_logits(_model: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
    if len(args) < 2 and "targets" not in named:
        raise InputError("under --tp, --cp or --pp no rank has the whole logits; minilm.load gives a model that does")


def put_on_device(model: nn.Module, config: Config, runtime: Runtime, hooks: Hooks, initialise: bool) -> None:
    if hooks.model_fn is None:
        runtime.require_room(sum(local_part(parameter).nbytes for parameter in model.parameters()))
        model.to_empty(device=runtime.device)
        for name, parameter in model.named_parameters() if initialise else ():
            fill(parameter, initial_value(name, parameter.shape, config.seed))
    elif any(tensor.device != runtime.device for tensor in [*model.parameters(), *model.buffers()]):
        model.to(runtime.device)


def _own_optimizers(optimizer_fn: OptimizerFn, model: nn.Module, config: Config, runtime: Runtime) -> Any:
    if runtime.layout.pp == 1:
        return optimizer_fn(model, config)
    made = []

    def make() -> None:
        try:
            made.append(optimizer_fn(model, config))
        except (AttributeError, KeyError) as error:
            hint = "under --pp a rank has only its own stage, so choose among model.named_parameters()"
            raise InputError(f"optimizer_fn failed ({first_line(error)}); {hint}") from error

    runtime.on_all(make)
    return made[0]


def build_optimizers(config: Config, runtime: Runtime, model: nn.Module, hooks: Hooks) -> list[Optimizer]:
    if hooks.optimizer_fn is None:
        data = runtime.meshes.data
        replicas = data.get_group("replica") if data is not None and "replica" in (data.mesh_dim_names or ()) else None
        made: Any = default_optimizers(model, config, runtime.hardware, replicas)
    else:
        made = _own_optimizers(hooks.optimizer_fn, model, config, runtime)
    optimizers = list(made) if isinstance(made, Sequence) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise InputError(f"optimizer_fn must give an optimizer or a list of them, not {made!r}")
    own = set(model.parameters())
    if any(p not in own for each in optimizers for group in each.param_groups for p in group["params"]):
        raise InputError("optimizer_fn must train the parameters of the model that it is given, and no others")
    for optimizer in optimizers if runtime.layout.axes else ():  # a fused update cannot span meshes
        optimizer.param_groups = [
            group | {"params": [p for p in group["params"] if getattr(p, "device_mesh", None) == mesh]}
            for group in optimizer.param_groups
            for mesh in dict.fromkeys(getattr(p, "device_mesh", None) for p in group["params"])
        ]
    return optimizers
