"""A run's life around the loop: when to evaluate, log, save and stop."""

import atexit
import math
import time
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from minilm import launcher, parallel
from minilm.batch import Batch
from minilm.checkpoint import Saver
from minilm.config import Config
from minilm.config.layout import layout_of
from minilm.data.stream import BatchStream, Position
from minilm.errors import Diverged, InputError, Interrupted
from minilm.evaluate import evaluate
from minilm.guard import Verdict
from minilm.model.foreign import LossFn
from minilm.profiler import Profile
from minilm.run import StepStats, make_plan
from minilm.run.origin import inherit
from minilm.runtime import Runtime
from minilm.runtime.group import job_size
from minilm.runtime.memory import PeakMeter
from minilm.tokenizer import Tokenizer
from minilm.trainer.build import Hooks, ModelFn, OptimizerFn
from minilm.trainer.console import Console
from minilm.trainer.journal import Journal
from minilm.trainer.loop import Loop, Step
from minilm.trainer.memory import explaining_out_of_memory, explaining_timeouts
from minilm.trainer.own_metrics import OwnMetrics
from minilm.trainer.progress import Progress
from minilm.trainer.recovery import Recovery
from minilm.trainer.step import Learner
from minilm.trainer.stopping import StopRequests


class Trainer:
    """Starts the run that `config` describes, or resumes it. Nothing is written before the first step.

    `model_fn(config)` gives a module from tokens to logits, `optimizer_fn(model, config)` an optimizer or several,
    and `loss_fn(logits, batch)` a summed loss.
    `data` stands in for `data_path`: a `Dataset`, an `IterableDataset` or a list, of strings or of records.
    """

    def __init__(
        self,
        config: Config,
        *,
        model_fn: ModelFn | None = None,
        optimizer_fn: OptimizerFn | None = None,
        loss_fn: LossFn | None = None,
        data: Any = None,
    ) -> None:
        launcher.end_with_torchrun()
        self._stop = StopRequests(config.max_minutes)
        config = inherit(config)
        layout, hooks = layout_of(config, job_size()), Hooks(model_fn, optimizer_fn, loss_fn)
        hooks.check(layout)
        with explaining_timeouts(config):
            self._runtime = runtime = Runtime(config.device, config.dist_timeout, layout)
            self._plan = plan = make_plan(config, runtime, data)
        self._config = config = plan.config
        self._console = Console(plan, runtime, own_model=model_fn is not None)
        with runtime.abandoned_on_failure(), explaining_out_of_memory(config), explaining_timeouts(config):
            self._profile = Profile(config, runtime)  # may measure the device, so before the model fills it
            self._learner = Learner(config, runtime, hooks, initialise=not (plan.first_step or config.init_from))
            if model_fn is not None:
                self._profile.flops_per_token = 6 * self._learner.size
            self._progress = Progress.start(plan, self._learner)
        share = runtime.data_rank, layout.data_ranks
        stream = BatchStream.of(config, plan.sources, plan.tokenizer, plan.global_batch_size, config.epochs, share)
        self._stream = replace(stream, rank=runtime.rank, world_size=runtime.world_size, on_rank=runtime.on_rank)
        self._saver = Saver(
            plan.folder.checkpoints,
            runtime,
            config.keep_checkpoints,
            plan.first_step,
            first=plan.folder.metrics.sync,  # a checkpoint must not outlast the lines that lead to it
        )
        self._recovery = Recovery(plan, self._learner, self._progress, self._saver)
        self._meter = PeakMeter(runtime)
        self._loop = Loop(self._learner, self._progress, plan.record.steps, self._meter)
        self._journal = Journal(plan, runtime, self._console, self._learner.timer, self._profile, self._meter)
        self._used, self._next_look = False, 0.0
        self._own = OwnMetrics(runtime, self._journal)

    @property
    def model(self) -> nn.Module:
        """The module being trained."""
        return self._learner.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self._plan.tokenizer

    @torch.compiler.disable
    def log(self, metrics: Mapping[str, float | Tensor] | None = None, /, **named: float | Tensor) -> None:
        """Add numbers to a step's line in metrics.jsonl and the trackers.

        Between steps they join the step that was just yielded, as the first rank has them. From a `loss_fn` or a
        layer they join the step in progress, averaged over calls and ranks. Evaluation's calls are left out.
        """
        self._own.add({**(metrics or {}), **named}, self.model.training)

    def fit(self) -> None:
        """Train to the end."""
        for _ in self.steps():
            pass

    def steps(self) -> Generator[StepStats, None, None]:
        """Train, and yield after each optimizer step. Leaving early saves the last one."""
        if self._used:
            raise InputError("this Trainer has already run; make a new one, which resumes where it stopped")
        self._learner.check_unchanged()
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
            stack.enter_context(explaining_timeouts(self._config))
            self._runtime.on_rank(0, lambda: self._open_folder(stack))
            stack.enter_context(closing(self._saver))
            stack.enter_context(closing(self._console))
            stack.push(self._journal.close)
            stack.enter_context(self._own.open())
            self._complete_resumed_step()
            self._journal.start_trackers(more_to_come=not self._limit_reached())
            if limit := self._limit_reached():
                self._console.say(f"nothing to do: at step {self._progress.step} the run has reached {limit}")
                return
            self._runtime.on_all(self._plan.folder.require_shared)
            self._console.begin(self._learner.size)
            try:
                yield from self._train(stack.enter_context(closing(self._stream.batches(self._progress.position))))
            except (Diverged, Interrupted):
                raise
            except BaseException as error:
                self._recovery.salvage(all_ranks=isinstance(error, GeneratorExit))
                raise

    def _train(self, batches: Iterator[tuple[Batch, Position]]) -> Iterator[StepStats]:
        config, progress, saver, journal = self._config, self._progress, self._saver, self._journal
        remaining = config.max_steps - progress.step if config.max_steps else None
        for step in self._loop.run(islice(batches, remaining), self._requests):
            stats, measured = step.stats, step.measured
            time_is_up, signum = self._take_note(step)
            stopping = step.is_last or time_is_up or signum is not None or stats.step == config.stop_step
            stopping |= self._data_changed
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

            if self._meter.just_measured:
                journal.show_peak()
            if config.profile and (stats.step % config.profile_interval == 0 or stopping):
                journal.show_profile()
            if stopping or stats.val_loss is not None:
                journal.note_usage(stats.step, measured.expert_load)
            if stopping:
                self._finish(stats, signum)
            with self._own.showing(stats):
                yield stats
            if stopping:
                return
        self._console.say(f"nothing to do: at step {progress.step} the run has reached --epochs {config.epochs}")

    def _requests(self) -> list[bool]:
        """What one rank may know and all must act on."""
        return [self._saver.failed, self._data_has_changed(), bool(self._own.pending), *self._stop.flags()]

    def _check_data(self) -> None:
        for source in self._plan.sources:
            source.watch.check()

    def _data_has_changed(self) -> bool:
        """Looks as often as takes a thousandth of the time: with a few files, at nearly every step."""
        began = time.monotonic()
        if began >= self._next_look:
            try:
                self._check_data()
            except InputError:
                return True
            self._next_look = began + 1000 * (time.monotonic() - began)
        return False

    def _take_note(self, step: Step) -> tuple[bool, int | None]:
        """Gives whether time is up, and which signal came."""
        save_failed, data_changed, has_own_metrics, *wishes_to_stop = step.measured.requests
        if has_own_metrics:
            step.stats.own = self._own.take_means()
        self._progress.ended_epochs = 0 if self._stream.ended_by is None else self._config.epochs or 0
        if save_failed:
            self._saver.wait()  # raises the failure on every rank
        self._data_changed = bool(data_changed)
        if step.skipped_batch is None:
            if self._progress.guard.proves_weights(step.measured.loss):
                self._saver.prove()
        elif step.verdict is not Verdict.OVERFLOW:
            self._console.say(
                self._recovery.record_skip(step.verdict, step.measured, step.skipped_batch, step.loss_scale)
            )
        return self._stop.decode(wishes_to_stop)

    def _evaluate_if_due(self, stats: StepStats) -> None:
        if self._evaluation_is_due():
            model, config = self._learner.scored, self._config
            stats.val_loss, stats.val_bpb = evaluate(model, self._plan.validation, config, self._runtime)
            parallel.reshard(model)
            if self._progress.finished(config) and not math.isfinite(stats.val_loss):
                self._recovery.give_up("the final validation loss is not finite")  # no later step will tell

    def _evaluation_is_due(self) -> bool:
        interval = self._config.eval_interval
        return bool(self._progress.finished(self._config)) or (interval > 0 and self._progress.step % interval == 0)

    def _finish(self, stats: StepStats, signum: int | None) -> None:
        self._saver.wait()
        self._console.close()
        self._runtime.on_all(self._check_data)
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
