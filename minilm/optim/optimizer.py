"""A model's optimizers, and the learning rate and weight decay that they follow."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from minilm.config.spec import Extension, Spec, muon_rate
from minilm.errors import log
from minilm.optim.compiled import compiled_stages
from minilm.optim.muon import Muon
from minilm.runtime.group import Runtime


def learning_rate(spec: Spec, step: int) -> float:
    """Return the learning rate at `step`, counted from 1. It depends on the step alone, so no state needs saving."""
    steps = next((each.steps_before for each in spec.extensions if step <= each.step), spec.steps)
    rate = _scheduled(spec, step, steps)
    last = next((each for each in reversed(spec.extensions) if each.step < step), None)
    if last is None or last.rate is None:
        return rate
    warmup = max(_in_steps(spec.config.warmup_iters, steps), min(10, math.ceil((steps - last.step) / 3)), 1)
    if step - last.step >= warmup:
        return rate
    return min(rate, last.rate + (rate - last.rate) * (step - last.step) / warmup)


def _scheduled(spec: Spec, step: int, steps: int) -> float:
    peak, final, now, end = spec.learning_rate, spec.min_lr, spec.place_of(step), spec.place_of(steps)
    warmup = _place_after(spec, spec.config.warmup_iters, end)
    if now <= warmup:
        return peak * now / warmup
    hold_until, decay = 0.0, spec.config.decay_iters
    if spec.config.lr_schedule == "wsd":
        hold_until = end * (1 - spec.recipe.wsd_decay_fraction) if decay is None else end - _in_steps(decay, end)
    elif decay is not None:
        end = _place_after(spec, decay, end)
    start = max(warmup, spec.place_of(1), hold_until)
    if now <= start or spec.config.lr_schedule == "constant":
        return peak
    left = max(0.0, end - now) / max(end - start, 1e-9)  # `steps` may be an estimate, and be passed
    if spec.config.lr_schedule == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return final + (peak - final) * left


def _place_after(spec: Spec, length: float, end: float) -> float:
    """Return the place on the schedule after `length` steps or, if that is below 1, after that share of the run."""
    return round(length * end) if length < 1 else spec.place_of(round(length))


def _in_steps(length: float, steps: float) -> int:
    return round(length * steps if length < 1 else length)


def extensions(before: Spec, now: Spec, step: int) -> list[Extension]:
    """Return a run's changes of length as it resumes at `step`, with a warm-up where a decayed rate would jump."""
    added = now.tokens_at(now.steps) - before.tokens_at(before.steps)
    if not now.recipe.warms_up_again or (not added and now.steps == before.steps):
        return list(before.extensions)
    rate = learning_rate(before, step)
    has_decayed = rate < before.learning_rate and step > _in_steps(before.config.warmup_iters, before.steps)
    would_jump = added > 0 and has_decayed and rate < _scheduled(now, step + 1, now.steps)
    earlier = [each for each in before.extensions if each.step <= step]
    return [*earlier, Extension(step, before.steps, rate if would_jump and now.config.warmup_iters else None)]


def repeat_decay(spec: Spec, step: int) -> float:
    """Return the least weight decay at `step`. It is 0 in the first epoch, and grows with the root of the later ones.

    Weights that lose most of their size within an epoch keep what recurs in the text, and not the text itself.
    """
    if not spec.data_tokens:
        return 0
    recipe, repeats = spec.recipe, max(0, spec.tokens_at(step) / spec.data_tokens - 1)
    per_epoch = spec.config.repeat_decay * recipe.decay_per_epoch * repeats**0.5
    per_token = min(per_epoch / spec.data_tokens, 1 / recipe.shortest_memory)
    per_step = min(per_token * spec.tokens_per_step, 0.5)
    # A step takes the decay times the rate. At a lower rate it must take less, or the weights would stay too small.
    return per_step / max(spec.learning_rate, muon_rate(spec.model.dim, spec.tokens_per_step, recipe))


def default_optimizers(parameters: Mapping[Tensor, str], spec: Spec, runtime: Runtime) -> list[Optimizer]:
    """Build `--optimizer` for the projections and AdamW for the rest. `parameters` maps each to its `Role.group`.

    A group's "repeat_decay" is its factor on `repeat_decay`.
    """
    by_group: dict[str, list[Tensor]] = {
        name: [] for name in ("projections", "outputs", "routers", "embeddings", "vectors")
    }
    for parameter, group in parameters.items():
        by_group[group].append(parameter)
    inputs, outputs = by_group.pop("projections"), by_group.pop("outputs")
    projections = inputs + outputs

    lr, recipe = spec.learning_rate, spec.recipe
    adamw = partial(
        torch.optim.AdamW, lr=lr, eps=recipe.adamw_eps, weight_decay=0, fused=runtime.hardware.has_fused_adamw or None
    )
    betas: Any = tuple(spec.config.adam_betas)
    groups: dict[str, dict[str, Any]] = {name: {"params": params} for name, params in by_group.items()}
    groups["embeddings"]["repeat_decay"] = 1 / recipe.embedding_rate_ratio  # beside Muon they then shrink alike
    if spec.config.optimizer == "muon" and not projections:
        log.warning(
            "Muon found no blocks in this model, so AdamW trains all of it; keep its layers in an nn.ModuleList"
        )
    if spec.config.optimizer == "adamw" or not projections:
        groups["projections"] = {"params": projections, "weight_decay": spec.config.weight_decay, "repeat_decay": 1}
        return [adamw(groups.values(), betas=betas or recipe.adamw_betas)]

    ratios = {"routers": 1, "embeddings": recipe.embedding_rate_ratio, "vectors": recipe.vector_rate_ratio}
    for name, ratio in ratios.items():
        groups[name]["lr"] = ratio * lr
    mesh = runtime.meshes.data
    replicas = mesh.get_group("replica") if mesh is not None and "replica" in (mesh.mesh_dim_names or ()) else None
    dtype = torch.bfloat16 if spec.dtype == "bfloat16" else torch.float32
    matrices: list[dict[str, Any]] = [
        {"params": inputs, "repeat_decay": 1},
        {"params": outputs, "repeat_decay": 1, "lr": recipe.output_rate_ratio * lr},
    ]
    muon = Muon(
        matrices, lr, recipe.muon_momentum, spec.config.weight_decay, dtype=dtype, group=replicas, _recipe=recipe
    )
    if spec.compile and not runtime.hardware.is_host:  # a CPU would take longer to compile it than it saves
        muon._stages = compiled_stages()
    return [muon, adamw(groups.values(), betas=betas or recipe.betas_beside_muon)]


class Optimizers(list[Optimizer]):
    """Several optimizers that step as one. Each group keeps the ratio of its initial rate to the peak rate."""

    def __init__(self, optimizers: Sequence[Optimizer], spec: Spec) -> None:
        super().__init__(optimizers)
        self.shown_ratio: float = 1  # the logged `lr` over the schedule's
        if spec.layout.axes:  # a fused update cannot span device meshes
            for optimizer in self:
                optimizer.param_groups = [part for group in optimizer.param_groups for part in _split_by_mesh(group)]
        groups = [group for optimizer in self for group in optimizer.param_groups if group.get("lr") is not None]
        self._rate_ratios = [(group, float(group["lr"]) / (spec.learning_rate or 1)) for group in groups]

    def show_the_main_rate(self) -> None:
        """Log the rate that the most parameters have, since custom optimizers may use any rates."""
        sizes: dict[float, int] = defaultdict(int)
        for group, ratio in self._rate_ratios:
            sizes[ratio] += sum(parameter.numel() for parameter in group["params"])
        self.shown_ratio = max(sizes, key=lambda ratio: sizes[ratio], default=1)

    def step(self, lr: float, least_decay: float = 0) -> None:
        for group, ratio in self._rate_ratios:
            group["lr"] = lr * ratio
        usual = [(group, group["weight_decay"]) for group, _ in self._rate_ratios if "repeat_decay" in group]
        for group, decay in usual:
            group["weight_decay"] = max(decay, least_decay * group["repeat_decay"])
        for optimizer in self:
            optimizer.step()
        for group, decay in usual:  # or a checkpoint would take the raised one for a setting
            group["weight_decay"] = decay


def _split_by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    by_mesh = defaultdict(list)
    for parameter in group["params"]:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    return [group | {"params": params} for params in by_mesh.values()]
