"""Running an incident's step again, on one process, to find where a non-finite value first appears."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from minilm.config.settings import Config
from minilm.config.spec import resolve
from minilm.errors import InputError
from minilm.finetune.lora import load_base
from minilm.pretrained.model import Pretrained
from minilm.run import checkpoint
from minilm.run.state import weight_tensors
from minilm.runtime.group import Runtime
from minilm.trainer.build import build_state
from minilm.trainer.incidents import Incident
from minilm.trainer.step import train_step


def replay(folder: Path, device_name: str = "auto") -> str:
    """Run the incident's step again, and return a report of where its first non-finite value appears."""
    incident, batch = Incident.read(folder)
    if "model_fn" in incident.hooks:
        raise InputError(f"{folder} comes from a custom model, which replay cannot build; batch.json has the batch")
    if incident.sees:
        raise InputError(f"{folder} comes from a model that sees, and has no pictures; batch.json has the text")
    config = replace(Config(**incident.config), global_batch_size=len(batch.tokens))  # with any padding
    run = Pretrained(str(folder.resolve().parents[1])) if config.lora_rank else None  # it names the frozen base
    spec = resolve(replace(config, recompute="none", compile="false", profile=False))
    spec = replace(spec, trained_tokens=tuple(run.run.record().trained_tokens) if run and run.run else ())
    state = build_state(spec, Runtime(device_name, layout=spec.layout))
    if run:
        load_base(run.base, state.model.module, spec, run.require_tokenizer())
    checkpoint.read_into(folder, weight_tensors(state.model.weights()))
    # In the run, each rank's gradients were `world_size` times larger until they were averaged.
    state.guard.loss_scale = incident.loss_scale * incident.world_size
    state.step = incident.step - 1
    watcher = _Watcher(state.model.module)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*backward hook")  # about modules whose input is token ids
        result = train_step(state, batch, update=False)

    heading = f"step {incident.step} was skipped for a {incident.reason}"
    if "loss_fn" in incident.hooks:
        heading += "; its loss_fn is not at hand, so plain cross-entropy stands in"
    if watcher.first:
        rank = watcher.micro_batch * incident.world_size // spec.micro_steps
        return f"{heading}\nthe first non-finite value appears in {watcher.first}, on the batch of rank {rank}"
    return (
        f"{heading} (loss {incident.loss}, gradient norm {incident.grad_norm})\n"
        f"run again on {state.runtime.device}, no module gives a non-finite value "
        f"(loss {result.totals['loss']:.6g}, gradient norm {result.grad_norm:.6g})"
    )


class _Watcher:
    """Finds the first non-finite value to enter or leave a module. A bad input is blamed on the enclosing module."""

    def __init__(self, model: nn.Module) -> None:
        self.first: str | None = None
        self.micro_batch = -1  # the index of the micro-batch in which `first` was found
        model.register_forward_pre_hook(self._count)
        for name, module in model.named_modules():
            if name:
                around = self._enclosing(model, name)
                module.register_forward_pre_hook(partial(self._check, f"{around}, forward pass"))
                module.register_forward_hook(partial(self._check_output, f"{name}, forward pass"))
                module.register_full_backward_pre_hook(partial(self._check, f"{around}, backward pass"))
                module.register_full_backward_hook(partial(self._check_input_gradient, f"{name}, backward pass"))
        for name, parameter in model.named_parameters():
            owner = name.rpartition(".")[0]
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(self._check_gradient, f"{owner}, backward pass"))

    def _count(self, *_: object) -> None:
        if not self.first:
            self.micro_batch += 1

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
