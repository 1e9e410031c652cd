"""A run's progress, the intervals between saves and evaluations, and saving and restoring the training state."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from minilm.config.settings import seconds_of
from minilm.config.spec import Spec
from minilm.data.stream import Position
from minilm.errors import InputError, log
from minilm.run import checkpoint
from minilm.run.manager import Contents
from minilm.run.metrics import StepStats, from_record, to_record
from minilm.run.state import STATE_FILE, OptimizerState, check_fit, stage_file, weight_tensors
from minilm.trainer.guard import Guard
from minilm.trainer.hooks import Hooks
from minilm.trainer.step import TrainState


class Progress(NamedTuple):
    """Where a run stands after its last finished step. The weights, optimizers and guard are in the `TrainState`."""

    stats: StepStats | None = None
    position: Position = Position()  # after the batch consumed, never one read ahead
    ended_epochs: int = 0  # if the data has run out, after how many epochs

    @property
    def step(self) -> int:
        return self.stats.step if self.stats else 0

    def finished(self, spec: Spec) -> str | None:
        """Return the flag whose limit has ended the run, or None if the run is unfinished."""
        if spec.max_steps and self.step >= spec.max_steps:
            by_steps = spec.config.max_steps == spec.max_steps
            return f"--max_steps {spec.max_steps}" if by_steps else f"--max_tokens {spec.config.max_tokens}"
        return f"--epochs {spec.epochs}" if spec.epochs and self.ended_epochs >= spec.epochs else None


class Interval:
    """The interval between saves or between evaluations, in steps or in time."""

    def __init__(self, setting: int | str) -> None:
        self._steps = setting if isinstance(setting, int) else 0
        self._seconds = seconds_of(setting)
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def time_is_up(self) -> bool:
        """Tell whether the time has passed on this rank. Clocks differ, so the loop shares the answer as an event."""
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds

    def falls_within(self, after: int, step: int) -> bool:
        """Tell whether a multiple of the interval's steps is greater than `after` and at most `step`."""
        return self._steps > 0 and step // self._steps > after // self._steps


class Checkpointer:
    """Turns a `TrainState` into a checkpoint's contents and back. Create it before the optimizers' first step."""

    def __init__(self, state: TrainState, hooks: Hooks) -> None:
        self._state, self._hooks = state, hooks
        self._optimizer_state = OptimizerState(state.model.parameters, state.optimizers)

    def contents(self, progress: Progress) -> Contents:
        """Return this rank's part of a checkpoint."""
        assert progress.stats is not None
        state, runtime = self._state, self._state.runtime
        weights = state.model.weights_to_save()
        tensors = self._optimizer_state.arrays(weights) | weight_tensors(weights)
        pp_stage, rank_in_stage = divmod(runtime.rank, runtime.layout.stage_ranks)
        if rank_in_stage > 0 and runtime.writers > 1:
            return tensors, {}
        document: dict[str, Any] = {"optimizer": self._optimizer_state.numbers()}
        if pp_stage == 0:
            document |= {
                "step": progress.step,
                "model": None if self._hooks.model_fn else asdict(state.spec.model),
                "hooks": self._hooks.names,
                "metrics": to_record(progress.stats),
                "data": progress.position.to_json(),
                "ended_epochs": progress.ended_epochs,
                "guard": asdict(state.guard),
            }
        return tensors, {stage_file(pp_stage): json.dumps(document)}

    def restore(self, folder: Path) -> Progress:
        """Load a checkpoint into the `TrainState`, and return its progress. Every rank must call this."""
        state, saved = self._state, json.loads((folder / STATE_FILE).read_bytes())
        self._compare_hooks(saved.get("hooks", []), run=folder.parents[1])
        check_fit(folder, state.model.shapes)
        self._optimizer_state.restore(folder)
        checkpoint.read_into(folder, weight_tensors(state.model.weights()))
        progress = Progress(from_record(saved["metrics"]), Position.from_json(saved["data"]), saved["ended_epochs"])
        state.step, state.guard = progress.step, Guard.for_dtype(state.spec.dtype, **saved["guard"])
        return progress

    def _compare_hooks(self, before: list[str], run: Path) -> None:
        for name in sorted(set(before) ^ set(self._hooks.names)):
            was = f"{run} was trained {'with' if name in before else 'without'} its own {name}"
            if name != "loss_fn":
                raise InputError(f"{was}; resume it so, or use another out_dir")
            if self._state.runtime.is_main:  # a new phase of training may be meant
                log.warning("%s, so the loss changes from here on; if that is not meant, stop and resume it so", was)
