"""What a researcher's hooks have made, in words, so that the run's records are true and a resume notices a change."""

import zlib
from collections import Counter
from typing import Any

from torch import nn

from minilm.errors import InputError
from minilm.model.foreign import class_of
from minilm.run.setup import Setup
from minilm.trainer.build import Hooks
from minilm.trainer.step import TrainState


def record_own_parts(setup: Setup, state: TrainState, hooks: Hooks) -> None:
    """See `RunRecord.own`."""
    own: dict[str, Any] = {}
    if hooks.model_fn:
        own["model_fn"] = _classes(state.model.module)
    if hooks.optimizer_fn:
        own["optimizer_fn"] = " and ".join(dict.fromkeys(type(each).__name__ for each in state.optimizers))
        numbers = [item for each in state.optimizers for item in each.defaults.items() if item[0] != "lr"]
        own["optimizer_settings"] = [
            f"{key} {value}" for key, value in numbers if isinstance(value, int | float | tuple)
        ]
        own["rate_ratio"] = state.optimizers.shown_ratio
    if hooks.loss_fn:
        own["loss_fn"] = getattr(hooks.loss_fn, "__name__", type(hooks.loss_fn).__name__)
    before, setup.record.own = setup.record.own, own
    if setup.previous and setup.first_step:
        setup.runtime.on_rank(0, lambda: _refuse_other_classes(before, own, setup))


def _refuse_other_classes(before: dict[str, Any], now: dict[str, Any], setup: Setup) -> None:
    for name in ("model_fn", "optimizer_fn"):
        if name in before and name in now and before[name] != now[name]:
            raise InputError(
                f"{setup.folder.path} holds a different run: {name} gave {before[name]}, and now gives {now[name]}. "
                "Use another out_dir; to go on from this run there, give it as branch_from"
            )


def _classes(model: nn.Module) -> str:
    """Less our own layers. The digest tells where each one is."""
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
