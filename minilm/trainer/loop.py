"""The loop around the step: when to skip, evaluate, save and stop."""

import atexit
import math
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from torch import nn

from minilm import launcher
from minilm.batch import Batch
from minilm.checkpoint import Saver
from minilm.config import Config
from minilm.config.settings import learning_rates
from minilm.data.stream import BatchStream, Position
from minilm.errors import Diverged, InputError, Interrupted
from minilm.evaluate import evaluate
from minilm.guard import Verdict
from minilm.optim import Schedule
from minilm.profiler import Profile
from minilm.run import StepStats, make_plan
from minilm.runtime import Runtime
from minilm.trainer.console import Console
from minilm.trainer.journal import Journal
from minilm.trainer.memory import explaining_out_of_memory
from minilm.trainer.progress import Progress
from minilm.trainer.recovery import Recovery
from minilm.trainer.step import Learner, Measurement
from minilm.trainer.stopping import StopRequests


class Trainer:
    """Starts the run that `config` describes, or resumes it. Nothing is written before the first step.

    `data` stands in for `data_path`: a `Dataset`, an `IterableDataset` or a list, of strings or of records.
    """

    def __init__(self, config: Config, *, data: Any = None) -> None:
        launcher.end_with_torchrun()
        self._stop = StopRequests(config.max_minutes)
        self._runtime = runtime = Runtime(config.device, config.dist_timeout)
        self._plan = plan = make_plan(config, runtime, data)
        self._config = config = plan.config
        self._schedule = Schedule(config.lr_schedule, *learning_rates(config), config.warmup_iters, plan.record.steps)
        self._console = Console(plan, runtime)
        with runtime.abandoned_on_failure(), explaining_out_of_memory(config):
            self._profile = Profile(config, runtime)  # may measure the device, so before the model fills it
            self._learner = Learner(config, runtime, initialise=not plan.first_step)
            self._progress = Progress.start(plan, self._learner)
        self._stream = BatchStream(
            sources=plan.sources,
            tokenizer=plan.tokenizer,
            seq_len=config.max_seq_len,
            global_batch_size=plan.global_batch_size,
            seed=config.seed,
            epochs=config.epochs,
            document_mask=config.document_mask,
            max_bad_records=config.max_bad_records,
            num_workers=config.num_workers,
            rank=runtime.rank,
            world_size=runtime.world_size,
            on_rank=runtime.on_rank,
        )
        self._saver = Saver(
            plan.folder.checkpoints,
            runtime,
            self._learner.sharded,
            config.keep_checkpoints,
            plan.first_step,
            first=plan.folder.metrics.sync,  # a checkpoint must not outlast the lines that lead to it
        )
        self._recovery = Recovery(plan, self._learner, self._progress, self._saver)
        self._timer = self._learner.timer
        self._journal = Journal(plan, runtime, self._console, self._timer, self._profile)
        self._parameters = sum(parameter.numel() for parameter in self._learner.parameters.values())
        self._used = False

    @property
    def model(self) -> nn.Module:
        """The module being trained."""
        return self._learner.model

    def fit(self) -> None:
        """Train to the end."""
        for _ in self.steps():
            pass

    def steps(self) -> Generator[StepStats, None, None]:
        """Train, and yield after each optimizer step. Leaving early saves the last one."""
        if self._used:
            raise InputError("this Trainer has already run; make a new one, which resumes where it stopped")
        self._used = True
        steps = self._run()
        # Left to the interpreter's shutdown, the save would find half its modules gone.
        atexit.register(_close, weakref.ref(steps))
        return steps

    def _run(self) -> Generator[StepStats, None, None]:
        with ExitStack() as stack:
            stack.enter_context(self._runtime.abandoned_on_failure())
            stack.enter_context(self._stop.listening())
            stack.enter_context(explaining_out_of_memory(self._config))
            self._runtime.on_rank(0, lambda: self._open_folder(stack))
            stack.enter_context(closing(self._saver))
            stack.enter_context(closing(self._console))
            stack.push(self._journal.close)
            self._complete_resumed_step()
            self._journal.start_trackers(more_to_come=not self._limit_reached())
            if limit := self._limit_reached():
                self._console.say(f"nothing to do: at step {self._progress.step} the run has reached {limit}")
                return
            self._runtime.on_all(self._plan.folder.require_shared)
            self._console.begin(self._parameters)
            try:
                yield from self._loop(stack.enter_context(closing(self._stream.batches(self._progress.position))))
            except (Diverged, Interrupted):
                raise
            except BaseException as error:
                self._recovery.salvage(all_ranks=isinstance(error, GeneratorExit))
                raise

    def _loop(self, batches: Iterator[tuple[Batch, Position]]) -> Iterator[StepStats]:
        config, progress, saver, journal = self._config, self._progress, self._saver, self._journal
        remaining = config.max_steps - progress.step if config.max_steps else None
        for stats, measured, last in self._stepping(islice(batches, remaining), self._recovery):
            time_is_up, signum = self._stop.decode(measured.requests[1:])
            stopping = last or time_is_up or signum is not None or stats.step == config.stop_step
            # A save that falls on a skipped step waits.
            interval = config.save_interval
            saving = stopping or (
                interval > 0 and stats.step // interval > saver.saved // interval and not stats.skipped
            )

            try:
                journal.stepped(stats, wait=saving)  # a save waits for the device anyway
                if progress.guard.gave_up or (stopping and stats.skipped and not self._recovery.weights_work()):
                    self._recovery.give_up("its steps keep giving no usable gradient")
                if saving:  # before the evaluation, which may fail
                    saver.start(stats.step, progress.contents(self._learner))
                if signum is None:  # a signal leaves little time; the resumed run evaluates instead
                    self._evaluate_if_due(stats)
            finally:
                journal.log(stats, final=stats.val_loss is not None or not self._evaluation_is_due())

            if config.profile and (stats.step % config.profile_interval == 0 or stopping):
                journal.show_profile()
            if stopping or stats.val_loss is not None:
                journal.note_usage(stats.step, measured.expert_load)
            if stopping:
                self._finish(stats, signum)
            yield stats
            if stopping:
                return
        self._console.say(f"nothing to do: at step {progress.step} the run has reached --epochs {config.epochs}")

    def _rehearse(self, batches: Iterator[tuple[Batch, Position]]) -> Generator[StepStats, None, None]:
        """The same steps, to be measured: nothing is evaluated, saved or logged."""
        with self._runtime.abandoned_on_failure(), explaining_out_of_memory(self._config):
            yield from (stats for stats, _, _ in self._stepping(batches, recovery=None))

    def _stepping(
        self, batches: Iterator[tuple[Batch, Position]], recovery: Recovery | None
    ) -> Iterator[tuple[StepStats, Measurement, bool]]:
        """Also says which step is the last. With `epochs` the data decides that, so this looks one batch ahead."""
        following = None
        while True:
            asked = time.perf_counter()
            self._timer.enter("data")
            if (current := following or next(batches, None)) is None:
                return
            following = next(batches, None)
            yield *self._step(*current, asked, recovery), following is None

    def _step(
        self, batch: Batch, position: Position, asked: float, recovery: Recovery | None
    ) -> tuple[StepStats, Measurement]:
        progress, learner = self._progress, self._learner
        step, loss_scale = progress.step + 1, progress.guard.loss_scale or 1
        lr = self._schedule(step)
        measured = learner.measure(batch, step, loss_scale, lambda: [self._saver.failed, *self._stop.flags()])
        if measured.requests[0]:
            self._saver.wait()  # raises the failure on every rank

        progress.intact = False
        verdict = progress.guard.judge(step, measured.loss + measured.aux_loss, measured.grad_norm)
        if verdict is Verdict.PASSED:
            learner.update(lr, measured.grad_norm, loss_scale)
            if recovery and progress.guard.proves_weights(measured.loss):
                self._saver.prove()
        self._timer.end_step()
        seconds = time.perf_counter() - asked
        tokens = self._plan.global_batch_size * self._config.max_seq_len
        progress.stats = stats = StepStats(
            step=step,
            loss=measured.loss,
            grad_norm=measured.grad_norm,
            lr=lr,
            tokens=step * tokens,
            step_time_ms=1000 * seconds,
            tokens_per_s=tokens / seconds,
            skipped=verdict is not Verdict.PASSED,
            aux_loss=measured.aux_loss if self._config.use_moe else None,
            expert_load_max=max(map(max, measured.expert_load), default=None),
            expert_load_min=min(map(min, measured.expert_load), default=None),
        )
        progress.position = position
        progress.ended_epochs = 0 if self._stream.ended_by is None else self._config.epochs or 0
        progress.intact = True

        if recovery and verdict not in (Verdict.PASSED, Verdict.OVERFLOW):
            self._console.say(recovery.record_skip(verdict, measured, batch, loss_scale))
        return stats, measured

    def _evaluate_if_due(self, stats: StepStats) -> None:
        if self._evaluation_is_due():
            model, config = self._learner.model, self._config
            stats.val_loss, stats.val_bpb = evaluate(model, self._plan.validation, config.batch_size, self._runtime)
            if self._progress.finished(config) and not math.isfinite(stats.val_loss):
                self._recovery.give_up("the final validation loss is not finite")  # no later step will tell

    def _evaluation_is_due(self) -> bool:
        interval = self._config.eval_interval
        return bool(self._progress.finished(self._config)) or (interval > 0 and self._progress.step % interval == 0)

    def _finish(self, stats: StepStats, signum: int | None) -> None:
        self._saver.wait()
        self._console.close()
        self._console.data_read(self._stream, self._progress.position)
        if signum is not None:
            raise Interrupted(signum, stats.step)
        if self._progress.finished(self._config):
            self._journal.draw_loss()
        ending = "finished" if self._progress.finished(self._config) else "stopped; the same command resumes"
        self._console.say(f"saved {self._saver.shelf.path(stats.step)}; {ending}")

    def _open_folder(self, stack: ExitStack) -> None:
        plan = self._plan
        stack.enter_context(plan.folder.claimed())
        if plan.folder.progress() != plan.found:
            raise InputError(f"another job has used {plan.folder.path} since this one began; start it again")
        if not plan.previous:
            plan.folder.clear()
        if not self._limit_reached():
            plan.folder.begin(plan.first_step, plan.record, self._config, plan.tokenizer)

    def _limit_reached(self) -> str | None:
        stop_step = self._config.stop_step
        stopped = f"--stop_step {stop_step}" if stop_step and self._progress.step >= stop_step else None
        return self._progress.finished(self._config) or stopped

    def _complete_resumed_step(self) -> None:
        """A step is saved before it is evaluated and logged, so the last job may have ended in between."""
        metrics, stats, step = self._plan.folder.metrics, self._progress.stats, self._progress.step
        logged = self._runtime.on_rank(0, lambda: metrics.rewind(step))
        if stats and (logged.get("step") != step or ("val_loss" not in logged and self._evaluation_is_due())):
            self._evaluate_if_due(stats)
            self._runtime.on_rank(0, lambda: metrics.rewind(step - 1))
            self._journal.log(stats)
            if self._progress.finished(self._config):
                self._journal.draw_loss()


def _close(steps: "weakref.ref[Generator[StepStats, None, None]]") -> None:
    if (alive := steps()) is not None:
        alive.close()
