"""Running an incident's step again, on one process, to find where a non-finite value is born."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minilm.checkpoint import format, state
from minilm.config import Config
from minilm.errors import InputError
from minilm.guard import Incident
from minilm.profiler import Timer
from minilm.runtime import Runtime
from minilm.runtime.group import seeded
from minilm.trainer.build import Hooks, lay_out, plain_model
from minilm.trainer.step import Objective, forward_backward, step_seed


def replay(folder: Path, device_name: str = "auto") -> str:
    """A report for the user."""
    incident, batch = Incident.read(folder)
    config, runtime = replace(Config(**incident.config), recompute="none", compile="false"), Runtime(device_name)
    device = runtime.device
    if "model_fn" in incident.hooks:
        raise InputError(
            f"{folder} comes from a model of your own, which replay cannot build; batch.json has the batch"
        )
    model = plain_model(config, Hooks())
    lay_out(model, config, runtime, Hooks()).to_empty(device=device)
    format.read_into(folder, state.weight_tensors(dict(model.named_parameters())))
    watcher = _Watcher(model)

    heading = f"step {incident.step} was skipped for a {incident.reason}"
    heading += "; its loss_fn is not at hand, so plain cross-entropy stands in" * ("loss_fn" in incident.hooks)
    losses = []
    for rank, share in enumerate(batch.map(runtime.send).split(len(batch.tokens) // incident.world_size)):
        with seeded(device, step_seed(config.seed, incident.step, rank)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*backward hook")  # about modules whose input is token ids
            objective = Objective(share, config.aux_loss_weight, incident.loss_scale)
            forward_backward(model, share.split(config.batch_size), objective, Timer())
            losses.append(objective.figures()[0])
        if watcher.first:
            return f"{heading}\nthe first non-finite value appears in {watcher.first}, on the batch of rank {rank}"
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    norm = norm / (incident.world_size * incident.loss_scale)
    return (
        f"{heading} (loss {incident.loss}, gradient norm {incident.grad_norm})\n"
        f"run again on {device}, no module gives a non-finite value "
        f"(loss {torch.stack(losses).mean():.6g}, gradient norm {norm:.6g})"
    )


class _Watcher:
    """Checks what enters and leaves each module. A bad input is the fault of the module around it."""

    def __init__(self, model: nn.Module) -> None:
        self.first: str | None = None
        for name, module in model.named_modules():
            if name:
                around = self._enclosing(model, name)
                module.register_forward_pre_hook(partial(self._check, f"{around}, forward pass"))
                module.register_forward_hook(partial(self._check_output, f"{name}, forward pass"))
                module.register_full_backward_pre_hook(partial(self._check, f"{around}, backward pass"))
                module.register_full_backward_hook(partial(self._check_input_gradient, f"{name}, backward pass"))
        for name, parameter in model.named_parameters():
            owner = name.rpartition(".")[0]
            parameter.register_post_accumulate_grad_hook(partial(self._check_gradient, f"{owner}, backward pass"))

    @staticmethod
    def _enclosing(model: nn.Module, name: str) -> str:
        parent = name.rpartition(".")[0]
        return "the decoder itself" if not parent or isinstance(model.get_submodule(parent), nn.ModuleDict) else parent

    def _check(self, place: str, _module: object, values: Any) -> None:
        tensors = [value for value in (values if isinstance(values, tuple) else [values]) if isinstance(value, Tensor)]
        if not self.first and not all(tensor.isfinite().all() for tensor in tensors):
            self.first = place

    def _check_output(self, place: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        self._check(place, module, output)

    def _check_input_gradient(self, place: str, module: nn.Module, gradient: Any, _output_gradient: Any) -> None:
        self._check(place, module, gradient)

    def _check_gradient(self, place: str, parameter: Tensor) -> None:
        self._check(place, None, parameter.grad)
