"""How far a run has come: all that a checkpoint holds beside weights and optimizer state."""

import json
from dataclasses import asdict, dataclass, field

from minilm.checkpoint import format, state
from minilm.checkpoint.saver import Contents
from minilm.config import Config
from minilm.config.settings import model_config
from minilm.data.stream import Position
from minilm.errors import InputError, log
from minilm.guard import Guard
from minilm.run import Plan, StepStats
from minilm.run.metrics import from_record, to_record
from minilm.trainer.start import load_given_weights
from minilm.trainer.step import Learner


@dataclass
class Progress:
    stats: StepStats | None = None  # of the last finished step
    position: Position = field(default_factory=Position)  # after the batch consumed, never one read ahead
    ended_epochs: int = 0  # if the data has run out, after how many epochs
    guard: Guard = field(default_factory=Guard)
    intact: bool = True  # False during an update, while the weights belong to neither step

    @property
    def step(self) -> int:
        return self.stats.step if self.stats else 0

    def finished(self, config: Config) -> str | None:
        """The flag whose limit has ended the run, if any."""
        if config.max_steps and self.step >= config.max_steps:
            return f"--max_steps {config.max_steps}"
        return f"--epochs {config.epochs}" if config.epochs and self.ended_epochs >= config.epochs else None

    @classmethod
    def start(cls, plan: Plan, learner: Learner) -> "Progress":
        """Collective. From the plan's checkpoint, if it has one. It also fills `learner`."""
        progress = cls()
        if plan.first_step:
            folder = plan.folder.checkpoints.path(plan.first_step)
            saved = json.loads((folder / state.STATE_FILE).read_bytes())
            _compare_hooks(saved.get("hooks", []), learner, plan)
            state.check_fit(folder, learner.shapes)
            learner.optimizer_state.restore(folder)
            format.read_into(folder, state.weight_tensors(learner.weights()))
            position, guard = Position.from_json(saved["data"]), Guard(**saved["guard"])
            progress = cls(from_record(saved["metrics"]), position, saved["ended_epochs"], guard)
        else:
            load_given_weights(learner)
        return progress

    def contents(self, learner: Learner) -> Contents:
        """This rank's part of a checkpoint."""
        assert self.stats is not None
        runtime, weights = learner.runtime, learner.weights_to_save()
        tensors, numbers = learner.optimizer_state.collect(weights)
        stage, place = divmod(runtime.rank, runtime.layout.stage_ranks)
        tensors |= state.weight_tensors(weights)
        document = {
            "step": self.step,
            "model": None if learner.hooks.model_fn else asdict(model_config(learner.config)),
            "hooks": learner.hooks.names,
            "metrics": to_record(self.stats),
            "data": self.position.to_json(),
            "ended_epochs": self.ended_epochs,
            "guard": asdict(self.guard),
            "optimizer": numbers,
        }
        if place and runtime.writers > 1:
            return tensors, {}
        return tensors, {state.stage_file(stage): json.dumps({"optimizer": numbers} if stage else document)}


def _compare_hooks(before: list[str], learner: Learner, plan: Plan) -> None:
    for name in sorted(set(before) ^ set(learner.hooks.names)):
        was = f"{plan.folder.path} was trained {'with' if name in before else 'without'} its own {name}"
        if name != "loss_fn":
            raise InputError(f"{was}; resume it so, or use another out_dir")
        if learner.runtime.is_main:  # a new phase of training may be meant
            log.warning("%s, so the loss changes from here on", was)
