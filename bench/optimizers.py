"""A compiled run's optimizers against the eager ones, for `make gpu-values` and `make gpu-check`.

Both get the same gradients, so that they differ only by their own rounding. A loss curve would hide a wrong update.
"""

from dataclasses import replace

import torch
from torch import Tensor

from minilm import Config
from minilm.config.spec import NEW_RUNS, resolve
from minilm.optim.compiled import compiled_stages
from minilm.optim.muon import Muon
from minilm.optim.optimizer import Optimizers, default_optimizers
from minilm.runtime.group import Runtime

BOUNDS = {"float32": 1e-4, "bfloat16": 3e-2}  # on the errors that `update_errors` gives
_RATES = (0.02, 0.03, 0.025, 0.015, 0.01, 0.005)  # one for each step


def update_errors(runtime: Runtime, dtype: str, dim: int) -> dict[str, float]:
    """Return the relative error of each weight's updates, over several steps of each optimizer."""
    errors: dict[str, float] = {}
    for optimizer in ("muon", "adamw"):
        ours, plain = (_updates(runtime, optimizer, dtype, dim, fast) for fast in (True, False))
        errors |= {name: relative_error(ours[name], plain[name]) for name in plain}
    return errors


def relative_error(ours: Tensor, exact: Tensor) -> float:
    return float((ours.double() - exact.double()).norm() / exact.double().norm())


def _updates(runtime: Runtime, optimizer: str, dtype: str, dim: int, fast: bool) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: tuple[int, ...]) -> Tensor:
        return 0.1 * torch.randn(shape, generator=generator).to(runtime.device)

    # Tall matrices that Muon stacks though their rates differ, wide ones of experts, and what it leaves to AdamW.
    tall, experts = (3 * dim, dim), (4, dim, 2 * dim)
    shapes: dict[str, list[tuple[int, ...]]] = {"projections": [tall, tall, experts, experts], "outputs": [tall, tall]}
    shapes |= {"embeddings": [tall], "routers": [(4, dim)], "vectors": [(dim,)]}
    groups: dict[Tensor, str] = {torch.nn.Parameter(drawn(each)): name for name in shapes for each in shapes[name]}
    optimizers = _optimizers(groups, runtime, optimizer, dtype, fast)

    history = []
    for rate in _RATES:
        before = [weight.detach().clone() for weight in groups]
        for weight in groups:
            weight.grad = drawn(weight.shape)
        optimizers.step(rate)
        history.append([(weight.detach() - old).cpu() for weight, old in zip(groups, before, strict=True)])
    names = [f"update of weight {index} ({group}) under {optimizer}" for index, group in enumerate(groups.values())]
    return dict(zip(names, map(torch.stack, zip(*history, strict=True)), strict=True))


def _optimizers(groups: dict[Tensor, str], runtime: Runtime, optimizer: str, dtype: str, fast: bool) -> Optimizers:
    config = Config(optimizer=optimizer, dtype=dtype, compile=str(fast).lower(), max_steps=len(_RATES))
    recipe = replace(NEW_RUNS, muon_momentum_steps=4)  # so that the momentum changes, and then reaches its end
    spec = resolve(config, 1, runtime.hardware, recipe=recipe)
    optimizers = Optimizers(default_optimizers(groups, spec, runtime), spec)
    if not fast:
        for group in optimizers[-1].param_groups:
            group["fused"] = False
    elif runtime.hardware.is_host and isinstance(optimizers[0], Muon):  # a rehearsal; a run on a CPU leaves it eager
        optimizers[0]._stages = compiled_stages()
    return optimizers
