"""Step after step: the schedule, and the guard's decision. The caller brings batches and keeps what it wants."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from minilm.batch import Batch
from minilm.config.settings import learning_rates
from minilm.data.stream import Position
from minilm.guard import Verdict
from minilm.guard.judge import INITIAL_LOSS_SCALE
from minilm.optim import Schedule
from minilm.run import StepStats
from minilm.runtime.memory import PeakMeter
from minilm.trainer.progress import Progress
from minilm.trainer.step import Learner, Measurement


class Step(NamedTuple):
    stats: StepStats
    measured: Measurement
    verdict: Verdict
    loss_scale: float
    skipped_batch: Batch | None
    is_last: bool


class Loop:
    """A run, a profile and a dry run all go through this."""

    def __init__(self, learner: Learner, progress: Progress, steps: int, meter: PeakMeter | None = None) -> None:
        config = learner.config
        self.learner, self.progress, self.meter = learner, progress, meter
        self.schedule = Schedule(config.lr_schedule, *learning_rates(config), config.warmup_iters, steps)
        guard = progress.guard  # the dtype may have changed since a save
        guard.loss_scale = (guard.loss_scale or INITIAL_LOSS_SCALE) if config.dtype == "float16" else None

    def run(
        self, batches: Iterator[tuple[Batch, Position]], requests: Callable[[], Sequence[bool]] = tuple
    ) -> Generator[Step, None, None]:
        """With `epochs` the data decides which step is the last, so this looks one batch ahead."""
        following = None
        while True:
            asked = time.perf_counter()
            self.learner.timer.enter("data")
            if (current := following or next(batches, None)) is None:
                return
            following = next(batches, None)
            yield self._step(*current, asked, requests, is_last=following is None)

    def _step(
        self, batch: Batch, position: Position, asked: float, requests: Callable[[], Sequence[bool]], is_last: bool
    ) -> Step:
        progress, learner, config = self.progress, self.learner, self.learner.config
        step, loss_scale = progress.step + 1, progress.guard.loss_scale or 1
        lr = self.schedule(step)
        with self.meter.step(learner.held_tensors, learner.clear_gradients) if self.meter else nullcontext():
            measured = learner.measure(batch, step, loss_scale, requests)
            progress.intact = False
            verdict = progress.guard.judge(step, measured.loss + measured.aux_loss, measured.grad_norm)
            if verdict is Verdict.PASSED:
                learner.update(lr, measured.grad_norm, loss_scale)
            else:
                learner.discard()
        learner.timer.end_step()
        if self.meter:
            self.meter.count(updated=verdict is Verdict.PASSED)

        seconds, tokens = time.perf_counter() - asked, (config.global_batch_size or 0) * config.max_seq_len
        progress.stats = stats = StepStats(
            step=step,
            loss=measured.loss,
            grad_norm=measured.grad_norm,
            lr=lr,
            tokens=step * tokens,
            step_time_ms=1000 * seconds,
            tokens_per_s=tokens / seconds,
            skipped=verdict is not Verdict.PASSED,
            aux_loss=measured.aux_loss if measured.expert_load else None,
            expert_load_max=max(map(max, measured.expert_load), default=None),
            expert_load_min=min(map(min, measured.expert_load), default=None),
        )
        progress.position, progress.intact = position, True
        return Step(stats, measured, verdict, loss_scale, batch if stats.skipped else None, is_last)
