"""One training step, and a timed sequence of them. Nothing here opens data or touches a run folder.

A run, a dry run, `minilm profile`, `minilm replay` and the benchmarks all train through `train_step`.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from minilm.batch import Batch
from minilm.config.spec import Spec
from minilm.model.decoder import Sums
from minilm.optim.optimizer import Optimizers, learning_rate, repeat_decay
from minilm.parallel.model import ParallelModel
from minilm.run.metrics import StepStats
from minilm.run.state import optimizer_tensors
from minilm.runtime.gauges import PeakMeter, Timer
from minilm.runtime.group import Runtime
from minilm.trainer.guard import Guard, Verdict
from minilm.trainer.objective import USUAL_METRICS, Metrics, Objective, add_up

# Returns named events that one rank may notice and all must act on, such as a signal to stop.
PollEvents = Callable[[], Mapping[str, bool]] | None
# Returns the batch to train on, and figures to log. Its "loss" and "tokens" take the place of the step's own.
MakeBatch = Callable[["TrainState", Batch], tuple[Batch, dict[str, float]]]


@dataclass
class TrainState:
    """All that a step reads and changes. `build.py` makes one."""

    spec: Spec
    runtime: Runtime
    model: ParallelModel
    objective: Objective
    optimizers: Optimizers
    guard: Guard
    timer: Timer  # does nothing unless the run is profiled
    teacher: nn.Module | None = None  # a frozen second model, which the first one's loss calls
    make_batch: MakeBatch | None = None
    step: int = 0  # how many have been taken, counting one whose update is under way


class StepResult(NamedTuple):
    totals: dict[str, Any]  # the objective's metrics and the events, added up over all ranks
    extra: dict[str, float]  # those of the totals that only this objective has
    grad_norm: float
    lr: float
    verdict: Verdict
    loss_scale: float
    local_loss: Tensor  # this rank's part of the loss, which tells whose batch was at fault


def train_step(state: TrainState, batch: Batch, poll_events: PollEvents = None, update: bool = True) -> StepResult:
    """Take one optimizer step on this rank's part of a global batch. Without `update`, only compute the gradients."""
    spec, runtime, model, timer = state.spec, state.runtime, state.model, state.timer
    step = state.step + 1
    loss_scale = state.guard.loss_scale or 1  # only float16 needs one
    metrics: list[Metrics] = []

    def loss_of(sums: Sums, micro_batch: Batch) -> Tensor:
        loss, logged = state.objective(sums, micro_batch)
        metrics.append({name: value.detach() for name, value in logged.items()})
        return loss if loss_scale == 1 else loss * loss_scale

    # Forward and backward. The model hides whether that means one process, DDP, FSDP or a pipeline.
    micro_batches = batch.map(runtime.to_device).split(spec.batch_size)
    timer.enter("optimizer")  # the profiler counts clearing the gradients as the optimizer's time
    model.zero_grad()
    with runtime.seeded(spec.config.seed, step):
        model.forward_backward(micro_batches, loss_of)

    # The step's only wait for the device. Every rank gets the same numbers, and so decides alike.
    timer.enter("optimizer")
    local = add_up(metrics) | {"grad_norm_squared": model.grad_norm().square()}
    timer.waiting(runtime.world_size > 1)
    totals = runtime.sum_over_ranks(local, poll_events() if poll_events else {})
    timer.waiting(False)
    grad_norm = totals["grad_norm_squared"] ** 0.5 / loss_scale
    lr = learning_rate(spec, step)

    # Update the weights, unless the guard finds a NaN, an overflow or a spike in the gradient's norm.
    state.step = step
    loss = totals["loss"] + spec.config.aux_loss_weight * totals.get("aux_loss", 0)
    verdict = state.guard.judge(step, loss, grad_norm)
    if update and verdict is Verdict.PASSED:
        clip = spec.config.grad_clip / grad_norm if 0 < spec.config.grad_clip < grad_norm else 1
        model.scale_gradients(clip / loss_scale)
        state.optimizers.step(lr, repeat_decay(spec, step))
        model.balance_experts(totals, spec.config.bias_update_speed)
    else:
        model.restore_buffers()
    extra = {name: totals[name] for name in metrics[0] if name not in USUAL_METRICS}
    return StepResult(totals, extra, grad_norm, lr, verdict, loss_scale, local["loss"])


class FinishedStep(NamedTuple):
    stats: StepStats
    result: StepResult
    position: Any  # in the data, just after its batch
    is_last: bool
    skipped_batch: Batch | None
    data_wait_ms: float


def train_steps(
    state: TrainState,
    batches: Iterator[tuple[Batch, Any]],
    poll_events: PollEvents = None,
    meter: PeakMeter | None = None,
) -> Iterator[FinishedStep]:
    """Yield a timed step for each batch. It reads one batch ahead, since with `epochs` the data decides the last."""
    following = None
    while True:
        began = time.perf_counter()
        state.timer.enter("data")
        current = following or next(batches, None)
        if current is None:
            return
        following = next(batches, None)
        batch, position = current
        data_wait_ms = 1000 * (time.perf_counter() - began)

        with meter.step(partial(held_tensors, state, batch), state.model.zero_grad) if meter else nullcontext():
            batch, figures = state.make_batch(state, batch) if state.make_batch else (batch, {})
            result = train_step(state, batch, poll_events)
        state.timer.end_step()
        stats = _stats(state, batch, result, figures, time.perf_counter() - began)
        if meter:
            meter.count(updated=not stats.skipped)
        yield FinishedStep(stats, result, position, following is None, batch if stats.skipped else None, data_wait_ms)
        del batch  # so that no more than two are in memory


def _stats(state: TrainState, batch: Batch, result: StepResult, figures: dict[str, float], seconds: float) -> StepStats:
    own, load = result.extra | figures, expert_load(result)
    tokens = own.pop("tokens", state.spec.global_batch_size * batch.tokens.shape[1])
    return StepStats(
        step=state.step,
        loss=own.pop("loss", result.totals["loss"]),
        grad_norm=result.grad_norm,
        lr=result.lr * state.optimizers.shown_ratio,
        tokens=state.spec.tokens_at(state.step),
        step_time_ms=1000 * seconds,
        tokens_per_s=tokens / seconds,
        skipped=result.verdict is not Verdict.PASSED,
        aux_loss=result.totals.get("aux_loss") if load else None,
        expert_load_max=max(map(max, load), default=None),
        expert_load_min=min(map(min, load), default=None),
        own=own,
    )


def expert_load(result: StepResult) -> list[list[float]]:
    """Return each expert's tokens relative to its layer's mean, by layer and expert. It is empty for a dense model."""
    layers = result.totals.get("tokens_per_expert", [])
    return [[tokens / (sum(layer) / len(layer)) for tokens in layer] for layer in layers]


def held_tensors(state: TrainState, batch: Batch | None = None) -> list[Tensor]:
    """Return the tensors that exist before a step begins."""
    model = state.model
    return [
        *model.parameters.values(),
        *model.module.buffers(),
        *(state.teacher.parameters() if state.teacher else ()),
        *model.gradients(),
        *optimizer_tensors(state.optimizers),
        *(batch.tensors().values() if batch else ()),
    ]
