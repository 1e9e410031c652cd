"""How far a run has come: all that a checkpoint holds beside weights and optimizer state."""

import json
from dataclasses import asdict, dataclass, field

from minilm.checkpoint import state
from minilm.checkpoint.saver import Contents
from minilm.config import Config
from minilm.data.stream import Position
from minilm.guard import Guard
from minilm.model import Decoder
from minilm.run import Plan, StepStats
from minilm.run.metrics import from_record, to_record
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
        """From the plan's checkpoint, if it has one, which also fills `learner`."""
        progress = cls()
        if plan.first_step:
            folder = plan.folder.checkpoints.path(plan.first_step)
            saved = json.loads((folder / state.STATE_FILE).read_bytes())
            state.restore(folder, learner.weights(), learner.optimizers)
            position, guard = Position.from_json(saved["data"]), Guard(**saved["guard"])
            progress = cls(from_record(saved["metrics"]), position, saved["ended_epochs"], guard)
        return progress

    def contents(self, learner: Learner) -> Contents:
        """This rank's part of a checkpoint."""
        assert self.stats is not None
        weights, (stage, place) = (
            learner.weights_to_save(),
            divmod(learner.runtime.rank, learner.runtime.layout.stage_ranks),
        )
        tensors = state.weight_tensors(weights) | state.optimizer_state(weights, learner.optimizers)[0]
        numbers = state.optimizer_state(learner.parameters, learner.optimizers)[1]
        document = {
            "step": self.step,
            "model": asdict(learner.model.config) if isinstance(learner.model, Decoder) else None,
            "metrics": to_record(self.stats),
            "data": self.position.to_json(),
            "ended_epochs": self.ended_epochs,
            "guard": asdict(self.guard),
            "optimizer": numbers,
        }
        if place and learner.runtime.writers > 1:
            return tensors, {}
        return tensors, {state.stage_file(stage): json.dumps({"optimizer": numbers} if stage else document)}
