"""From a `Spec`, and a researcher's hooks, to the model and optimizers that a step needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from minilm.config.layout import Layout
from minilm.config.settings import Config
from minilm.config.spec import Spec
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, first_line
from minilm.model.decoder import Decoder
from minilm.model.foreign import LossFn, find_embedding, in_full_precision, optimizer_groups
from minilm.model.layers import declared_roles, initial_value
from minilm.optim.optimizer import Optimizers, default_optimizers
from minilm.parallel import parallelize
from minilm.runtime import gauges
from minilm.runtime.devices import HOST, seeded
from minilm.runtime.gauges import Timer
from minilm.runtime.group import Runtime
from minilm.runtime.shards import local_part, own_slices
from minilm.trainer.guard import Guard
from minilm.trainer.objective import NextToken, Objective
from minilm.trainer.step import TrainState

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

    def check_layout(self, layout: Layout) -> None:
        for name, refused in (("model_fn", ("tp", "cp", "ep", "pp")), ("loss_fn", ("tp", "cp"))):
            for axis in refused:
                if getattr(self, name) and axis in layout.axes:
                    raise InputError(
                        f"{name} together with --{axis} is not supported; use --parallel fsdp in its place"
                    )

    def check_stage(self, spec: Spec) -> None:
        if self.model_fn and (spec.lora_rank or spec.stage == "dpo"):
            raise InputError("LoRA and dpo read their base from init_from again, so they take no model_fn")
        if self.model_fn and spec.model._sight:
            raise InputError("a model that sees takes no model_fn")
        if self.loss_fn and spec.stage == "dpo":
            raise InputError("dpo has a loss of its own; omit loss_fn")


def build_state(spec: Spec, runtime: Runtime, hooks: Hooks = Hooks(), timer: Timer | None = None) -> TrainState:
    """Collective. Our model's weights have no values yet: `initialise` gives them some, or a checkpoint does."""
    timer = timer or Timer(gauges.marker(runtime.device) if spec.profile else None)
    hooks.check_stage(spec)
    if hooks.model_fn:
        module = _own_model(hooks.model_fn, spec)
    else:
        with torch.device("meta"):  # so that no rank ever holds all of it
            module = Decoder(spec.model)
    model = parallelize(module, spec, runtime, timer, hooks.loss_fn)

    if hooks.optimizer_fn:
        optimizers = _own_optimizers(hooks.optimizer_fn, model.module, spec, runtime)
    else:
        groups = optimizer_groups(model.module)
        groups = {each: group for each, group in groups.items() if each.requires_grad or not spec.lora_rank}
        optimizers = default_optimizers(groups, spec, runtime)
    model.finish_setup(spec, has_model_fn=hooks.model_fn is not None)
    objective: Objective = NextToken(spec.aux_loss_weight)
    if spec.stage == "dpo":
        from minilm.trainer.dpo import Preference

        objective = Preference(spec.dpo_beta, spec.aux_loss_weight, runtime)
    together = Optimizers(optimizers, spec)
    if hooks.optimizer_fn:
        together.show_the_main_rate()
    return TrainState(spec, runtime, model, objective, together, Guard.for_dtype(spec.dtype), timer)


def initialise(
    state: TrainState, tokenizer: Tokenizer, hooks: Hooks = Hooks(), base: str | None = None, is_new: bool = True
) -> None:
    """Collective. The weights of a new run, from `base` if it has one. A model from `model_fn` has brought its own."""
    spec, runtime, model = state.spec, state.runtime, state.model
    source, shapes = base or spec.init_from, model.shapes
    if spec.vision_tower and is_new:
        from minilm.run.vision import load_new_tower

        runtime.on_all(partial(load_new_tower, spec.vision_tower, model.parameters, spec.seed))
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith("vision.")}
    if spec.lora_rank and source:
        from minilm.run.base import load_base

        return load_base(source, model.module, spec, tokenizer, runtime)
    weights = model.parameters | dict(model.module.named_buffers())
    if not hooks.model_fn and not spec.init_from:
        roles = declared_roles(model.module)
        for name, weight in weights.items():
            rows, *others = own_slices(weight)
            values = initial_value(name, weight.shape, roles[name].init, spec.seed, spec.recipe, rows)
            local_part(weight.detach()).copy_(values[:, *others])
    if source:
        from minilm.run.origin import load_origin

        load_origin(source, shapes, model.weights(), tokenizer, runtime, is_stock=not hooks.model_fn)
    if spec.pretrained_embedding_path:
        from minilm.run.embedding import load_embedding

        path, embedding = Path(spec.pretrained_embedding_path), find_embedding(model.module, spec.model.vocab_size)
        runtime.on_all(lambda: load_embedding(path, embedding, model.shapes, weights))


def _own_model(model_fn: ModelFn, spec: Spec) -> nn.Module:
    with seeded(HOST, spec.seed % 2**64):  # so that all ranks start from the same weights
        model = model_fn(spec.as_config())
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"model_fn must give an nn.Module with parameters to train, not this {type(model).__name__}")
    if any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()]):
        raise InputError("model_fn gave a model on the meta device; build it on the CPU, with its initial weights")
    in_full_precision(model)
    if spec.model.document_mask and not isinstance(model, Decoder):
        advice = "omit that" if spec.stage == "pretrain" else f"{spec.stage} needs it, so derive yours from Decoder"
        raise InputError(f"a model of your own is given only tokens, so it cannot honour --document_mask; {advice}")
    return model


def _own_optimizers(optimizer_fn: OptimizerFn, model: nn.Module, spec: Spec, runtime: Runtime) -> list[Optimizer]:
    optimizers: list[Optimizer] = []

    def make() -> None:
        try:
            made = optimizer_fn(model, spec.as_config())
        except (AttributeError, KeyError) as error:
            if runtime.layout.pp == 1:
                raise
            hint = "under --pp a rank has only its own stage, so choose among model.named_parameters()"
            raise InputError(f"optimizer_fn failed ({first_line(error)}); {hint}") from error
        optimizers.extend(made if isinstance(made, Sequence) else [made])
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise InputError(f"optimizer_fn must give an optimizer or a list of them, not {made!r}")

    runtime.on_all(make)  # it may fail on one stage of a pipeline alone
    own = set(model.parameters())
    if any(p not in own for each in optimizers for group in each.param_groups for p in group["params"]):
        raise InputError("optimizer_fn must train the parameters of the model that it is given, and no others")
    return optimizers
