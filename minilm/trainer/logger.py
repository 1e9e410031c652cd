"""Where a run's figures go: metrics.jsonl, the terminal and the trackers. Only the main rank writes and prints."""

import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from minilm.config.hardware import show_bytes
from minilm.data.stream import BatchStream, Position
from minilm.errors import InputError, MinilmError, log
from minilm.leaves import LOSS_PLOT, TRACKERS, load_leaf
from minilm.run.job import Job
from minilm.run.metrics import SCORES, StepStats, evaluated, to_record
from minilm.runtime import gauges
from minilm.runtime.gauges import PeakMeter, Timer
from minilm.trainer.profiler import Profile
from minilm.trainer.terminal import DataWatch, ProgressBar, say, unused_changes, warn_of_idle_settings


@dataclass
class _Line:
    """A step's line, on its way to metrics.jsonl and then to the trackers."""

    stats: StepStats
    is_timed: bool = True  # False while the device has yet to finish the phases that `--profile` times
    is_logged: bool = False  # whether the loop is done with it
    is_final: bool = True  # False if its evaluation is left to the next job
    samples: Sequence[dict[str, Any]] = ()


class Logger:
    """Writes each step's line once it is complete. Under `--profile` on an accelerator, that is in the next step."""

    def __init__(self, job: Job) -> None:
        self._job, self._spec, self._runtime = job, job.spec, job.runtime
        self.meter = PeakMeter(job.runtime)
        self.profile = Profile(job.spec, job.runtime) if job.spec.config.profile else None
        self._timer: Timer | None = None  # set while the run is open
        self._bar: ProgressBar | None = None
        self._data_watch = DataWatch(job)
        self._trackers: Any = None

        self._unwritten: deque[_Line] = deque()
        self._unsent: _Line | None = None  # the trackers get the last line once nothing can be added to it
        self._yielded: StepStats | None = None  # the step that the caller of `Trainer.steps` is handling
        self._custom_metrics: list[tuple[str, Any]] = []  # logged within a step; kept as tensors, since reading waits

    @contextmanager
    def open(self, timer: Timer) -> Iterator[None]:
        self._timer, ended_by = timer, None
        try:
            yield
        except BaseException as error:
            ended_by = type(error)
            raise
        finally:
            timer.abandon_step()
            with suppress(MinilmError, RuntimeError):  # after a failure the device may never answer, so do not wait
                self._write_whole_lines(wait=False)
                for line in self._unwritten:
                    line.is_timed = True
                self._write_whole_lines(wait=False)
            self._send_last_line()
            if self._trackers:
                self._trackers.close(ended_by)
            if self._bar:
                self._bar.close()
            self._timer = self._yielded = None

    def say(self, *lines: str) -> None:
        if self._runtime.is_main:
            say(*lines)

    # The start and the end

    def start_trackers(self, more_to_come: bool) -> None:
        """Start the trackers, and first send each the steps that it lacks."""
        self._send_last_line()
        if self._runtime.is_main and self._spec.trackers:
            self._trackers = load_leaf(TRACKERS)(self._job, more_to_come)

    def begin(self, header: Callable[[], list[str]], parameters: int) -> None:
        job = self._job
        if self.profile and "model_fn" in job.record.hooks:
            self.profile.flops_per_token = 6 * parameters
        if self._runtime.is_main:  # the header looks at a sample of the data, which no other rank has read
            say(*header())
            warn_of_idle_settings(job.spec)
            job.validation.tally.warn()
            self._bar = ProgressBar(self._spec, job.first_step)

    def say_nothing_to_do(self, step: int, limit: str) -> None:
        self.say(
            f"nothing to do: at step {step} the run has reached {limit}; to train on, raise that",
            *unused_changes(self._job),
        )

    def end(self, stream: BatchStream, position: Position) -> None:
        """Close the progress bar, and report the peak memory and what was read. Every rank must call this."""
        if self._bar:
            self._bar.close()
        peaks = self._runtime.on_all(lambda: self.meter.peak)
        if all(peaks):
            allocated, reserved = (show_bytes(max(peak[name] for peak in peaks)) for name in peaks[0])
            where = " on the fullest rank" if len(peaks) > 1 else ""
            also = "" if reserved == allocated else f" and {reserved} reserved"
            self.say(f"a step peaks at {allocated} allocated{also}{where}")
        if stream.tally.skipped:
            self.say(f"{stream.tally}; `minilm inspect` says where")
        if stream.tally.kept_out:
            self.say(f"{stream.tally.kept_out:,} record(s) or passage(s) were kept out, since they are validated on")
        if len(stream.sources) > 1:
            rows = [each.taken for each in position.sources]
            for source, taken in zip(stream.sources, rows, strict=True):
                tokens = taken * self._spec.model.max_seq_len
                ending = ", which ran out" if source is stream.ended_by else ""
                self.say(f"{taken / sum(rows):.1%} of the tokens ({tokens:,}) came from {source.name}{ending}")

    def say_the_gain(self, last: StepStats | None) -> None:
        """Say where a run that started from a model began and ended."""
        if self._runtime.is_main and last and last.val_loss is not None:
            before = next(self._job.folder.metrics.read(1, 1), {}).get("val_loss_before")
            if before is not None:
                say(f"val_loss began at {before:.4f} and ended at {last.val_loss:.4f}")

    def draw_loss(self) -> None:
        folder = self._job.folder
        if self._runtime.is_main:
            try:
                folder.require_ours(folder.picture_file)
                load_leaf(LOSS_PLOT)(folder.history(), folder.picture_file)
            except Exception as error:  # the run itself has succeeded
                log.warning("could not draw %s: %s. `minilm report` plots the run too", folder.picture_file, error)

    # Each step

    def step_ended(self, stats: StepStats, data_wait_ms: float, wait: bool) -> None:
        """Take a step's timings. Call this before the step is saved, so that all earlier lines are written by then."""
        self.say(*self._data_watch.advice(stats, data_wait_ms))
        if self.profile:
            self._line_of(stats).is_timed = False
            self._write_whole_lines(wait)

    def log(self, stats: StepStats, final: bool = True) -> None:
        """Log a step. It is not `final` if the next job will evaluate it; trackers then wait, as they take it once."""
        line = self._line_of(stats)
        line.is_logged, line.is_final = True, final
        self._write_whole_lines(wait=False)

    def add_evaluation(self, stats: StepStats, results: Sequence[dict[str, Any]]) -> None:
        """Record what each `Evaluator` has returned for this step. Every rank must call this."""
        samples = [sample for each in results for sample in each.pop("samples", ())]
        if samples:
            self._runtime.on_rank(0, lambda: self._job.folder.add_samples(samples))
            self._line_of(stats).samples = samples
        for name, value in (item for each in results for item in each.items()):
            if name in vars(stats):
                setattr(stats, name, value)
            else:
                stats.own[name] = value

    def report_usage(self, stats: StepStats, expert_load: list[list[float]], stopping: bool) -> None:
        """Report the profile and usage.json, each when it is due. Every rank must call this."""
        runtime, folder = self._runtime, self._job.folder
        if self.profile and (stopping or stats.step % self._spec.config.profile_interval == 0):
            self.say(*str(self.profile.take() or "").splitlines())
        if stopping or stats.val_loss is not None:
            memory = runtime.on_all(lambda: gauges.memory(runtime.device) | self.meter.peak)
            runtime.on_rank(0, lambda: folder.write_usage(stats.step, memory, expert_load))

    def _line_of(self, stats: StepStats) -> _Line:
        if not self._unwritten or self._unwritten[-1].stats is not stats:
            self._unwritten.append(_Line(stats))
        return self._unwritten[-1]

    def _write_whole_lines(self, wait: bool) -> None:
        untimed = [line for line in self._unwritten if not line.is_timed]
        if self.profile and self._timer:
            for line, ms in zip(untimed, self._timer.read(wait), strict=False):
                self.profile.fill_in(line.stats, ms, is_warm=line.stats.step > self._job.first_step + 1)
                line.is_timed = True
        while self._unwritten and self._unwritten[0].is_timed and self._unwritten[0].is_logged:
            line = self._unwritten.popleft()
            if self._runtime.is_main:
                self._write(line)

    def _write(self, line: _Line) -> None:
        stats = line.stats
        self._job.folder.metrics.append(stats)
        if self._bar:
            self._bar.show(stats)
        figures = {name: value for name, value in (vars(stats) | stats.own).items() if value is not None}
        if evaluated(figures) or "val_loss_before" in figures:
            names = [name for name in figures if name.startswith(("val_", *SCORES))]
            shown = "  ".join(f"{name} {figures[name]:.4f}" for name in names)
            say(f"step {stats.step}/{max(stats.step, self._spec.steps)}  {shown}")
        for sample in line.samples:
            reward = f"  reward {sample['reward']}" if "reward" in sample else ""
            say(f"  sample {sample['prompt']!r} -> {sample['text']!r}{reward}")
        self._send_last_line()
        self._unsent = line

    def _send_last_line(self) -> None:
        line, self._unsent = self._unsent, None
        if self._trackers and line and line.is_final:
            self._trackers.log(to_record(line.stats), line.samples)

    # Custom metrics, from `Trainer.log`

    @property
    def has_custom_metrics(self) -> bool:
        return bool(self._custom_metrics)

    @contextmanager
    def yielding(self, stats: StepStats) -> Iterator[None]:
        self._yielded = stats
        yield
        self._yielded = None
        self._send_last_line()

    def add_custom_metrics(self, metrics: Mapping[str, Any], is_training: bool) -> None:
        values = [(name, _number(name, value)) for name, value in metrics.items()]
        if self._timer is not None and self._yielded is None:  # the trainer itself is running the model
            if is_training:
                self._custom_metrics += values
        elif _is_called_from_a_layer():
            return
        elif self._yielded is None:
            raise InputError("there is no step to log to; call trainer.log within the loop over trainer.steps()")
        else:
            self._yielded.own |= {name: float(value) for name, value in values}
            if self._unsent and self._unsent.stats is self._yielded:  # its line is in the file already
                self._job.folder.metrics.amend(self._yielded)

    def take_custom_metrics(self) -> dict[str, float]:
        """Return each custom metric's mean over all calls and ranks, and start afresh. Every rank must call this."""
        logged, self._custom_metrics = self._custom_metrics, []
        values = defaultdict(list)
        for calls in self._runtime.on_all(lambda: [(name, float(value)) for name, value in logged]):
            for name, value in calls:
                values[name].append(value)
        return {name: sum(each) / len(each) for name, each in values.items()}


def _is_called_from_a_layer() -> bool:
    """Tell whether the caller is a layer or a hook on one, even a layer that is run alone or in a copy of the model."""
    return any(frame.f_code is nn.Module.__call__.__code__ for frame, _ in traceback.walk_stack(None))


def _number(name: object, value: Any) -> Any:
    if not isinstance(name, str) or name in StepStats.__dataclass_fields__:
        raise InputError(f"a metric cannot be named {name!r}: it takes a text that minilm does not use itself")
    if isinstance(value, Tensor) and value.numel() == 1:
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach()
    if not isinstance(value, Real):
        raise InputError(f"the metric {name} must be one number, not this {type(value).__name__}")
    return value
