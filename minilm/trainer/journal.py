"""Where each step's figures go: metrics.jsonl, the console, the trackers and the profile."""

import threading
from collections import deque
from contextlib import suppress

from minilm.config.settings import stored_settings
from minilm.errors import Interrupted, MinilmError, log
from minilm.profiler import PHASES, Profile, Timer
from minilm.report.history import History
from minilm.run import Plan, StepStats
from minilm.run.metrics import to_record
from minilm.runtime import Runtime, gauges
from minilm.runtime.memory import PeakMeter
from minilm.storage import write_json, writing
from minilm.tracking import Run, Tracker
from minilm.trainer.console import Console
from minilm.units import show_bytes


class Journal:
    """A profiled step is written once its times can be read: on an accelerator, during the next step."""

    def __init__(
        self, plan: Plan, runtime: Runtime, console: Console, timer: Timer, profile: Profile, meter: PeakMeter
    ) -> None:
        self._plan, self._runtime, self._console, self._timer = plan, runtime, console, timer
        self._profile, self._meter, self._failed = profile, meter, threading.Event()
        self._untimed: deque[StepStats] = deque()
        self._unwritten: deque[StepStats] = deque()
        self._provisional: StepStats | None = None
        self._written: StepStats | None = None  # the last, which the trackers get once nothing can be added to it
        self._trackers: list[Tracker] = []

    def start_trackers(self, more_to_come: bool) -> None:
        """Each first gets the lines that it lacks."""
        self.seal()
        plan, config, done = self._plan, self._plan.config, self._plan.first_step
        run = Run(
            plan.record.id, config.wandb_project, plan.folder.path, stored_settings(config), done + 1, self._failed
        )
        for name in dict.fromkeys(["wandb"] * config.use_wandb + [*config.report_to]) if self._runtime.is_main else ():
            tracker = Tracker(name, run)
            if more_to_come or tracker.run.first_step <= done:
                tracker.start(plan.folder.metrics.read(tracker.run.first_step, done))
                self._trackers.append(tracker)

    def stepped(self, stats: StepStats, wait: bool) -> None:
        """Call it before the step is saved, so that the lines of all earlier ones are written by then."""
        if self._plan.config.profile:
            self._untimed.append(stats)
            self._catch_up(wait)

    def log(self, stats: StepStats, final: bool = True) -> None:
        """A line is not `final` if the next job will add its evaluation. Trackers take no step twice, so they wait."""
        self._provisional = None if final else stats
        self._unwritten.append(stats)
        self._catch_up(wait=False)

    def amend(self, stats: StepStats) -> None:
        """The last step has got more metrics."""
        if stats is self._written:
            self._plan.folder.metrics.amend(stats)

    def seal(self) -> None:
        """The last step will get no more."""
        written, self._written = self._written, None
        if written and written is not self._provisional:
            for tracker in self._trackers:
                tracker.log(to_record(written))

    def show_profile(self) -> None:
        """Collective."""
        if summary := self._profile.take():
            self._console.say(*str(summary).splitlines())

    def show_peak(self) -> None:
        """Collective."""
        peaks = self._runtime.on_all(lambda: self._meter.peak)
        if all(peaks):
            allocated, reserved = (show_bytes(max(peak[name] for peak in peaks)) for name in peaks[0])
            where = " on the fullest rank" * (len(peaks) > 1)
            self._console.say(f"{'memory':9}a step peaks at {allocated} allocated and {reserved} reserved{where}")

    def note_usage(self, step: int, expert_load: list[list[float]]) -> None:
        """Collective. What is too wide for a line of metrics."""
        memory = self._runtime.on_all(lambda: gauges.memory(self._runtime.device) | self._meter.peak)

        def write() -> None:
            with writing(file := self._plan.folder.usage_file):
                write_json(file, {"step": step, "memory": memory, "expert_load": expert_load})

        self._runtime.on_rank(0, write)

    def draw_loss(self) -> None:
        if self._runtime.is_main:
            try:
                from minilm.report.plots import save_loss  # matplotlib takes a while to import

                self._plan.folder.require_ours(self._plan.folder.picture_file)
                save_loss(History.read(self._plan.folder.path), self._plan.folder.picture_file)
            except Exception as error:  # the run itself has succeeded
                log.warning("could not draw %s: %s", self._plan.folder.picture_file, error)

    def close(self, kind: type[BaseException] | None, *_: object) -> None:
        """`kind` is what ended the run. After a failure the device may never answer, so nothing waits for it."""
        self._timer.abandon_step()
        with suppress(MinilmError, RuntimeError):
            self._catch_up(wait=False)
            self._untimed.clear()
            self._catch_up(wait=False)
        self.seal()
        if kind not in (None, GeneratorExit, Interrupted):
            self._failed.set()
        Tracker.close_all(self._trackers, hurry=kind is Interrupted or kind is KeyboardInterrupt)

    def _catch_up(self, wait: bool) -> None:
        for ms in self._timer.read(wait) if self._untimed else ():
            stats = self._untimed.popleft()
            vars(stats).update({f"{phase}_time_ms": ms[phase] for phase in PHASES})
            # The host's clock stops when an update is queued, not when it is done.
            stats.step_time_ms = sum(ms[phase] for phase in PHASES)
            stats.tokens_per_s = 1000 * (stats.tokens / stats.step) / stats.step_time_ms
            if stats.step > self._plan.first_step + 1:  # the first warms up or compiles
                self._profile.add(stats.step, ms)
        while self._unwritten and not (self._untimed and self._untimed[0] is self._unwritten[0]):
            stats = self._unwritten.popleft()
            if self._runtime.is_main:
                self._plan.folder.metrics.append(stats)
                self._console.step(stats)
                self.seal()
                self._written = stats
