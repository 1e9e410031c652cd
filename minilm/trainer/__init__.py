"""Training. `step.py` has one step, `loop.py` the run around it, and this file the Python interface to both."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from minilm.config.settings import Config, Layer, with_defaults
from minilm.data.tokenizer import Tokenizer
from minilm.model.custom import GenerationConfig, LossFn
from minilm.run.metrics import StepStats
from minilm.run.record import stops_of
from minilm.trainer.hooks import Hooks, ModelFn, OptimizerFn, RewardFn
from minilm.trainer.loop import TrainingLoop


class Trainer:
    """Starts the run that `config` describes, or resumes it. Nothing is written before the first step.

    `model_fn(config)` returns a module from tokens to logits, `optimizer_fn(model, config)` one or more optimizers,
    and `loss_fn(logits, batch)` a summed loss. Under GRPO, `reward_fn(prompts=, completions=, **columns)` returns a
    number or None for each completion.
    `data` replaces `data_path`: a `Dataset`, an `IterableDataset` or a list, of strings or of records.
    """

    def __init__(
        self,
        config: Config,
        *,
        model_fn: ModelFn | None = None,
        optimizer_fn: OptimizerFn | None = None,
        loss_fn: LossFn | None = None,
        reward_fn: RewardFn | Sequence[RewardFn] | None = None,
        data: Any = None,
    ) -> None:
        config = with_defaults(config, Layer.USER, {"stage": "grpo"}) if reward_fn else config
        self._loop = TrainingLoop(config, Hooks(model_fn, optimizer_fn, loss_fn, reward_fn), data)
        known = self._loop.job.record.passed_on()
        GenerationConfig(known["context"], known.get("document_mask", False), stops_of(known)).attach_to(self.model)

    @property
    def config(self) -> Config:
        """A copy of the settings as resolved, with the values that were derived, inherited or stored."""
        return self._loop.spec.as_config()

    @property
    def model(self) -> nn.Module:
        """The module being trained."""
        return self._loop.state.model.module

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loop.job.tokenizer

    @torch.compiler.disable
    def log(self, metrics: Mapping[str, float | Tensor] | None = None, /, **named: float | Tensor) -> None:
        """Add numbers to a step's line in metrics.jsonl and the trackers.

        Between steps they join the step that was just yielded, with the first rank's values. From a `loss_fn` or a
        layer they join the step in progress, averaged over calls and ranks. A layer's calls at any other
        time, as in evaluation or when you run the model, are left out.
        """
        self._loop.logger.add_custom_metrics({**(metrics or {}), **named}, self.model.training)

    def fit(self) -> StepStats:
        """Train to the end, and return the last step's stats, even if an earlier job took that step."""
        for _ in self.steps():
            pass
        assert self._loop.progress.stats is not None
        return self._loop.progress.stats

    def steps(self) -> Generator[StepStats, None, None]:
        """Train, and yield the stats after each optimizer step. Leaving the loop early saves the last step."""
        return self._loop.start()
