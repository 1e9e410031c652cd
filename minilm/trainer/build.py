"""Building a `TrainState` from a `Spec`: the model, divided among the ranks, with its objective and optimizers."""

from functools import partial

import torch
from torch import nn

from minilm.config.settings import Config
from minilm.config.spec import Spec
from minilm.errors import InputError
from minilm.leaves import STAGES, load_leaf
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
from minilm.trainer.task import Task, find_task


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
    _require_one_loss(module, spec.config, hooks)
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


def _require_one_loss(module: nn.Module, config: Config, hooks: Hooks) -> None:
    """Refuse two things that each replace the model's loss, since the later would silently undo the earlier."""
    replaces_it = {
        config.stage: load_leaf(STAGES[config.stage].task).install_loss is not Task.install_loss,
        "--teacher": config.teacher,
        "loss_fn": hooks.loss_fn,
        "--tp": config.tp > 1,
    }
    names = [name for name, does in replaces_it.items() if does]
    if len(names) > 1:
        raise InputError(f"{names[0]} and {names[1]} each replace the model's loss; omit {names[1]}")
    if names and not hooks.loss_fn and not isinstance(module, Decoder):  # `loss_fn` needs only the logits
        raise InputError(f"{names[0]} needs the model's hidden states, so derive your model from Decoder")
