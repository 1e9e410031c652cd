"""Running an incident's step again, on one process, to find where a non-finite value first appears."""

import warnings
from dataclasses import replace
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
            parent = name.rpartition(".")[0]
            is_outermost = not parent or isinstance(model.get_submodule(parent), nn.ModuleDict)
            if name:
                self._watch(module, name, "the decoder itself" if is_outermost else parent)

    def _watch(self, module: nn.Module, name: str, enclosing: str) -> None:
        module.register_forward_pre_hook(lambda _, inputs: self._check(inputs, enclosing, "forward"))
        module.register_forward_hook(lambda _, __, output: self._check(output, name, "forward"))
        module.register_full_backward_pre_hook(lambda _, gradient: self._check(gradient, enclosing, "backward"))
        module.register_full_backward_hook(lambda _, gradient, __: self._check(gradient, name, "backward"))
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda own: self._check(own.grad, name, "backward"))

    def _count(self, *_: object) -> None:
        if not self.first:
            self.micro_batch += 1

    def _check(self, values: Any, module: str, direction: str) -> None:
        tensors = [value for value in (values if isinstance(values, tuple) else [values]) if isinstance(value, Tensor)]
        if not self.first and not all(tensor.isfinite().all() for tensor in tensors):
            self.first = f"{module}, {direction} pass"
