"""Building a `TrainState` from a `Spec`: the model, divided among the ranks, with its objective and optimizers."""

from functools import partial

import torch
from torch import nn

from minilm.config.spec import Spec
from minilm.model.custom import optimizer_groups
from minilm.model.decoder import Decoder
from minilm.optim.optimizer import Optimizers, default_optimizers
from minilm.parallel.parallelize import parallelize
from minilm.runtime import gauges
from minilm.runtime.gauges import Timer
from minilm.runtime.group import Runtime
from minilm.trainer.guard import Guard
from minilm.trainer.hooks import NO_HOOKS, Hooks, custom_model, custom_optimizers
from minilm.trainer.initialiser import find_initialiser
from minilm.trainer.step import TrainState
from minilm.trainer.task import find_task


def build_state(spec: Spec, runtime: Runtime, hooks: Hooks = NO_HOOKS, timer: Timer | None = None) -> TrainState:
    """Build the state, leaving its weights for an `Initialiser` or a checkpoint to fill. Every rank must call this."""
    timer = timer or Timer(gauges.marker(runtime.device) if spec.config.profile else None)
    task = find_task(spec.config)
    task.check_hooks(hooks)
    module: nn.Module
    if hooks.model_fn:
        module = custom_model(hooks.model_fn, spec)
    else:
        with torch.device("meta"):  # so that no rank ever holds all of it
            module = Decoder(spec.model)
    teacher = task.install_loss(module, spec, runtime)
    freeze = partial(find_initialiser(spec.config).freeze, spec=spec, hooks=hooks)
    model = parallelize(module, spec, runtime, timer, hooks.loss_fn, freeze)

    if hooks.optimizer_fn:
        optimizers = Optimizers(custom_optimizers(hooks.optimizer_fn, model.module, spec, runtime), spec)
        optimizers.show_the_main_rate()
    else:
        groups = optimizer_groups(model.module)
        groups = {each: group for each, group in groups.items() if each.requires_grad or not model.has_frozen_base}
        optimizers = Optimizers(default_optimizers(groups, spec, runtime), spec)
    model.finish_setup(spec, has_model_fn=hooks.model_fn is not None)
    guard = Guard.for_dtype(spec.dtype)
    return TrainState(spec, runtime, model, task.objective(spec, runtime), optimizers, guard, timer, teacher)
