"""The loop around the step: starting or resuming, when to log, save and evaluate, and the ways to end."""

import atexit
import math
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from typing import Any, NoReturn

from minilm.batch import Batch, Counts, counted
from minilm.config.layout import Layout
from minilm.config.settings import Config
from minilm.data.stream import Position
from minilm.errors import Diverged, InputError, Interrupted, log
from minilm.run.branch import first_checkpoint, first_position, keep_first_checkpoint
from minilm.run.manager import AsyncSaver
from minilm.run.metrics import StepStats, evaluated, from_record, to_record
from minilm.runtime import launcher
from minilm.runtime.group import Runtime
from minilm.trainer.build import build_state
from minilm.trainer.guard import Guard, Verdict
from minilm.trainer.hooks import Hooks, record_hooks
from minilm.trainer.incidents import record_incident
from minilm.trainer.initialiser import find_initialiser
from minilm.trainer.logger import Logger
from minilm.trainer.progress import Checkpointer, Interval, Progress
from minilm.trainer.setup import ChooseMicroBatch, set_up
from minilm.trainer.step import FinishedStep, expert_load, train_step, train_steps
from minilm.trainer.stopping import StopRequests, explaining_failures, explaining_timeouts
from minilm.trainer.task import find_task
from minilm.trainer.terminal import header


class TrainingLoop:
    """Runs a job. The constructor writes no file. All ranks run this in lockstep, except for `save_after_failure`."""

    def __init__(
        self,
        config: Config,
        hooks: Hooks,
        data: Any = None,
        choose_micro_batch: ChooseMicroBatch | None = None,
        make_runtime: Callable[[str, float, Layout], Runtime] = Runtime,
    ) -> None:
        launcher.end_with_torchrun()
        deadline = time.monotonic() + 60 * (config.max_minutes or math.inf)
        with explaining_timeouts(config.dist_timeout):
            self.job = job = set_up(config, data, hooks, choose_micro_batch, make_runtime)
        self.spec, self.runtime, self.folder, self.hooks = job.spec, job.runtime, job.folder, hooks
        self.task, self.initialiser = find_task(self.spec.config), find_initialiser(self.spec.config)

        with explaining_failures(self.spec, self.runtime):
            self.logger = Logger(job)  # it may measure peak FLOP/s, so it comes before the model fills the device
            self.state = build_state(self.spec, self.runtime, hooks)
            self.state.make_batch = self.task.batch_maker(job, hooks)
            self.checkpointer = Checkpointer(self.state, hooks)
            if not job.first_step or self.state.model.has_frozen_base:  # checkpoints leave out a frozen base
                self.initialiser.fill(self.state, job, hooks)
            self.progress = self.restore() if job.first_step else Progress()
        record_hooks(job, self.state, hooks)
        self.stream = job.batch_stream()
        self.stop_requests = StopRequests(job.sources, deadline)
        self.saver = AsyncSaver(
            self.folder.checkpoints,
            self.runtime,
            self.spec.config.keep_checkpoints,
            0 if job.starts_from_parent else job.first_step,
            before_write=self.folder.metrics.sync,  # the metrics must reach the disk before their checkpoint
        )
        self._saves = Interval(self.spec.config.save_interval)
        self._evaluations = Interval(self.spec.config.eval_interval)
        self._last_due_save, self._best_loss = job.first_step, math.inf
        self._has_started = False

    def start(self) -> Generator[StepStats, None, None]:
        if self._has_started:
            raise InputError("this Trainer has already run; make a new one, which resumes where it stopped")
        self.state.model.check_unchanged()
        self._has_started = True
        steps = self._run()
        # Left to the interpreter's shutdown, the save would find half its modules gone.
        atexit.register(_close, weakref.ref(steps))
        return steps

    def _run(self) -> Generator[StepStats, None, None]:
        with ExitStack() as stack:
            stack.enter_context(explaining_failures(self.spec, self.runtime))
            stack.enter_context(self.stop_requests.listening())
            self.runtime.on_rank(0, lambda: self._open_folder(stack))
            stack.enter_context(closing(self.saver))
            stack.enter_context(self.logger.open(self.state.timer))
            self.task.before_training(self)
            self._complete_resumed_step()
            self.saver.best, self._best_loss = self.runtime.on_rank(0, self.folder.best_checkpoint)
            limit = self._limit_reached()
            self.logger.start_trackers(more_to_come=not limit)
            if limit:
                self._name_the_best()
                self.logger.say_nothing_to_do(self.progress.step, limit)
                return
            self.runtime.on_all(self.folder.require_shared)
            self.logger.begin(self.header, self.state.model.size)
            try:
                yield from self._train(stack.enter_context(closing(self.stream.batches(self.progress.position))))
            except (Diverged, Interrupted):
                raise
            except BaseException as error:
                self.save_after_failure(all_ranks=isinstance(error, GeneratorExit | InputError))
                raise

    def _train(self, batches: Iterator[tuple[Batch, Position]]) -> Iterator[StepStats]:
        spec, logger = self.spec, self.logger
        remaining = spec.max_steps - self.progress.step if spec.max_steps else None
        loss_before = self._loss_before()
        self._saves.restart()
        self._evaluations.restart()
        for step in train_steps(self.state, islice(batches, remaining), self._poll_events, logger.meter):
            stats, totals = step.stats, step.result.totals
            stats.val_loss_before, loss_before = loss_before, None
            self._record_progress(step)
            signum = self.stop_requests.signal_in(totals)
            stopping = bool(step.is_last or totals["must_stop"] or signum or stats.step == spec.config.stop_step)
            saving = stopping or self._save_is_due(stats, totals)
            # A signal cancels an evaluation that is due by time, and the resumed run does not make up for it.
            evaluating = self._evaluation_is_due() or (totals["time_to_evaluate"] and not signum)

            try:
                logger.step_ended(stats, step.data_wait_ms, wait=saving or evaluating)  # both wait for the device
                if self.state.guard.gave_up or (stopping and stats.skipped and not self._weights_work()):
                    self._give_up("its steps keep giving no usable gradient")
                if saving:  # before the evaluation, which may fail
                    self.saver.start(stats.step, self.checkpointer.contents(self.progress))
                    self._saves.restart()
                    self._last_due_save = stats.step
                if evaluating and not signum:  # a signal leaves little time; the resumed run evaluates instead
                    self._evaluate(stats)
            finally:
                logger.log(stats, final=not self._lacks_evaluation(stats))

            logger.report_usage(stats, expert_load(step.result), stopping)
            if stopping:
                self._finish(signum)
            with logger.yielding(stats):
                yield stats
            if stopping:
                return
        logger.say_nothing_to_do(self.progress.step, f"--epochs {spec.epochs}")

    def _poll_events(self) -> dict[str, bool]:
        own = {"save_failed": self.saver.failed, "has_custom_metrics": self.logger.has_custom_metrics}
        own |= {"time_to_save": self._saves.time_is_up(), "time_to_evaluate": self._evaluations.time_is_up()}
        return own | self.stop_requests.events()

    def _record_progress(self, step: FinishedStep) -> None:
        totals = step.result.totals
        ended_epochs = (self.spec.epochs or 0) if self.stream.ended_by else 0
        self.progress = Progress(step.stats, step.position, ended_epochs)
        if totals["has_custom_metrics"]:
            step.stats.own |= self.logger.take_custom_metrics()
        if totals["save_failed"]:
            self.saver.wait()  # raises the failure on every rank
        if not step.stats.skipped:
            # The loss on batches that the model has made itself says nothing of its health.
            if self.state.make_batch or self.state.guard.proves_weights(step.stats.loss):
                self.saver.mark_proven()  # a checkpoint is proven once a healthy step has followed it
        elif step.result.verdict is not Verdict.OVERFLOW:
            self.logger.say(record_incident(self.job, self.state, step, self.hooks.names))

    def _save_is_due(self, stats: StepStats, totals: dict[str, Any]) -> bool:
        """Tell whether to save this step. A save that falls on a skipped step waits for the next step that passes."""
        is_due = totals["time_to_save"] or self._saves.falls_within(self._last_due_save, stats.step)
        return is_due and not stats.skipped

    def _evaluation_is_due(self) -> bool:
        """Tell whether to evaluate, judging only by the step and not by the clock, so that a resumed run agrees."""
        step = self.progress.step
        return bool(self.progress.finished(self.spec)) or self._evaluations.falls_within(step - 1, step)

    def _lacks_evaluation(self, stats: StepStats) -> bool:
        is_due = bool(self.job.validation.tokens or self.job.scorer) and self._evaluation_is_due()
        return is_due and not evaluated(to_record(stats))

    def _evaluate(self, stats: StepStats) -> None:
        # A step gets all its figures or none, so that the next job makes up for an evaluation that was cut short.
        self.logger.add_evaluation(stats, [each(self.job, self.state) for each in self.task.evaluators(self.job)])
        if stats.val_loss is not None and stats.val_loss <= self._best_loss:
            self._best_loss = stats.val_loss
            self.saver.keep_as_best(stats.step, lambda: self.checkpointer.contents(self.progress))
        self._evaluations.restart()
        if not self.progress.finished(self.spec):
            return
        # No later step will tell whether the last update was sound.
        if stats.val_loss is None and not self._weights_work():
            self._give_up("the final weights give no usable gradient")
        if not math.isfinite(stats.val_loss or 0):
            self._give_up("the final validation loss is not finite")

    # Starting

    def header(self) -> list[str]:
        return header(
            self.job, self.state.model.size, self.initialiser.describe(self.state), self.task.describe_data(self.job)
        )

    def restore(self) -> Progress:
        """Read the checkpoint that the job starts from: the run's own, or for a new branch its parent's."""
        branch = self.job.record.branch
        if not (branch and self.job.starts_from_parent):
            return self.checkpointer.restore(self.folder.checkpoints.path(self.job.first_step))
        with first_checkpoint(self.job, branch) as path:
            stats, position, _ = self.checkpointer.restore(path)
        return Progress(stats, first_position(branch, position, self.spec.model.max_seq_len))

    def _open_folder(self, stack: ExitStack) -> None:
        job = self.job
        stack.enter_context(self.folder.locked())
        if self.folder.state_of_progress() != job.progress_found:
            raise InputError(f"another job has used {self.folder.path} since this one began; start it again")
        if not job.resumed:
            self.folder.clear()
        has_new_base = job.resumed and job.resumed.base != job.record.base  # the base model has moved
        if has_new_base or not self._limit_reached():
            self.folder.begin(job.first_step, job.record, job.tokenizer)
        self.initialiser.keep(job)
        if job.record.branch and job.starts_from_parent:
            keep_first_checkpoint(job, job.record.branch)

    def _loss_before(self) -> float | None:
        """Return the validation loss of the model that the run starts from, if this job takes the first step."""
        is_wanted = self.spec.config.init_from and not self.job.first_step and self.job.validation.tokens
        return self.task.validate_run(self.job, self.state)["val_loss"] if is_wanted else None

    def _limit_reached(self) -> str | None:
        stop_step = self.spec.config.stop_step
        stopped = f"--stop_step {stop_step}" if stop_step and self.progress.step >= stop_step else None
        return self.progress.finished(self.spec) or stopped

    def _complete_resumed_step(self) -> None:
        """Evaluate and log the resumed step if the last job ended after saving it but before doing so."""
        metrics, stats, step = self.folder.metrics, self.progress.stats, self.progress.step
        logged = self.runtime.on_rank(0, lambda: metrics.rewind(step))
        if not stats or self.job.starts_from_parent:  # that step is the parent's
            return
        as_logged = from_record(to_record(stats) | logged)
        if logged.get("step") == step and not self._lacks_evaluation(as_logged):
            vars(stats).update(vars(as_logged))
        else:
            if self._evaluation_is_due():
                self._evaluate(stats)
            self.runtime.on_rank(0, lambda: metrics.rewind(step - 1))
            self.logger.log(stats)
            if self.progress.finished(self.spec):
                self.logger.draw_loss()

    # Ending

    def _finish(self, signum: int | None) -> None:
        step, finished = self.progress.step, self.progress.finished(self.spec)
        self.saver.wait()
        if self.job.record.branch and self.runtime.is_main and self.folder.checkpoints.newest_proven():
            self.folder.drop_kept("parent", self.job.record.id)
        self.logger.end(self.stream, self.progress.position)
        if finished and not signum:
            self.logger.draw_loss()
        self.runtime.on_all(self.stop_requests.check_data)
        if signum:
            raise Interrupted(signum, step, self._same_command)
        ending = f"finished at {finished}" if finished else f"stopped; {self._same_command} resumes"
        self.logger.say_the_gain(self.progress.stats)
        self._name_the_best()
        self.logger.say(f"saved {self.folder.checkpoints.path(step)}; {ending}")

    @property
    def _same_command(self) -> str:
        """The command that resumes this run. With `--overwrite` again, it would delete the run."""
        return "the same command" + " (without --overwrite)" * self.spec.config.overwrite

    def _name_the_best(self) -> None:
        if self.saver.best not in (0, self.progress.step):
            path = self.folder.checkpoints.path(self.saver.best)
            self.logger.say(f"the best checkpoint is not the last: val_loss {self._best_loss:.4f} in {path}")

    def _weights_work(self) -> bool:
        """Try the weights on another batch, without an update, to tell ruined weights from a bad batch."""
        spec, dp = self.spec, self.runtime.layout.dp
        if self.job.validation.tokens:
            batch = next(self.job.validation.batches(1, self.runtime.dp_rank, dp))
            batch = batch.map(lambda row: row.repeat(spec.micro_steps * spec.batch_size, 1))  # a step's shape
            batch = counted(batch, Counts(spec.tokens_per_step, spec.global_batch_size))
        else:
            with closing(replace(self.stream, warns=False).batches(Position())) as batches:
                batch, _ = next(batches)
        trial = replace(self.state, guard=Guard())  # a copy, so that this counts as no step
        return train_step(trial, batch, update=False).verdict is Verdict.PASSED

    def _give_up(self, cause: str) -> NoReturn:
        """Raise `Diverged` with advice, leaving the newest proven checkpoint as the one to resume from."""
        checkpoints = self.folder.checkpoints
        self.saver.wait()
        proven = self.runtime.on_rank(0, checkpoints.newest_proven)
        self.runtime.on_rank(0, lambda: checkpoints.set_aside(proven, "diverged"))
        advice = f"Run {self._same_command} with a --learning_rate below {self.spec.learning_rate:.3g}"
        if self.spec.dtype == "float16":
            advice += ", or with --dtype bfloat16 or float32,"
        advice += f" to continue from step {proven}, the last proven checkpoint" if proven else " to start again"
        if self.folder.incidents.steps():
            advice += f". `minilm replay` on a folder in {self.folder.incidents.root} shows where it began"
        raise Diverged(f"training diverged at step {self.progress.step}: {cause}. {advice}")

    def save_after_failure(self, all_ranks: bool) -> None:
        """Save the last finished step without communicating with the other ranks, which may never answer."""
        step, guard = self.progress.step, self.state.guard
        if step == self.job.first_step or self.saver.failed:
            return
        way_on = f"{self._same_command} goes back to the last checkpoint"
        try:
            if self.state.step != step:
                log.warning("step %d was not saved: an update was half done; %s", step, way_on)
            elif guard.failures_in_a_row or guard.spikes:
                log.warning("step %d was not saved: steps were being skipped; %s", step, way_on)
            elif self.saver.save_alone(step, self.checkpointer.contents(self.progress), all_ranks):
                log.warning("saved step %d; %s resumes", step, self._same_command)
        except Exception as error:  # must not hide the failure that led here
            log.warning("could not save step %d: %s; %s", step, error, way_on)


def _close(reference: "weakref.ref[Generator[StepStats, None, None]]") -> None:
    steps = reference()
    if steps is not None:
        steps.close()
