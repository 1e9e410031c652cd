"""A `Task` holds all that differs between stages of training. This one is plain pretraining.

To add a stage, subclass it in a new file, override what differs, and add a line to `STAGES` in `minilm/leaves.py`.
The methods appear in the order in which a run calls them. A task keeps no state, and is made anew where it is needed.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from minilm.batch import CountedBatch
from minilm.config.defaults import with_device_batch
from minilm.config.hardware import Hardware
from minilm.config.settings import Config
from minilm.config.spec import Spec
from minilm.data.choices import DataRecord
from minilm.data.notices import warn_about
from minilm.data.packing import AnyPacker, Packer
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer
from minilm.data.validation import AnyValidationSet, ValidationSet
from minilm.errors import InputError
from minilm.leaves import DISTILLED, STAGES, load_leaf
from minilm.run.job import Job
from minilm.run.record import RunRecord
from minilm.runtime.group import Runtime
from minilm.trainer.evaluation import Forward, language_loss
from minilm.trainer.hooks import Hooks
from minilm.trainer.objective import NextToken, Objective
from minilm.trainer.samples import write_samples
from minilm.trainer.step import MakeBatch, TrainState

# Every rank calls each evaluator at each evaluation. It returns metrics by name, or texts under "samples".
Evaluator = Callable[[Job, TrainState], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The data and the tokenizer, once they are open. The last three fields go into the `RunRecord`."""

    training: list[Source]
    validation: list[Source]
    tokenizer: Tokenizer
    data: DataRecord
    inherited: dict[str, Any]
    fingerprints: dict[str, str]


class Packing(NamedTuple):
    """How the inputs become batches."""

    packer: AnyPacker
    validation: AnyValidationSet
    epoch_tokens: Callable[[], int | None]  # estimates an epoch's length, or returns None if the data's is unknown
    sampled_tokens: Collection[int] = ()  # the ids in a sample of the data, if the task has looked
    data_tokens: Callable[[], int | None] = lambda: None  # all sources together; a mix's epoch may leave some out


class Task:
    needs_first_weights = False  # whether the run must keep the model that it began from, as DPO's reference

    # In `set_up`

    def check(self, config: Config, has_data: bool) -> None:
        """Raise an `InputError` for settings that this stage cannot use."""

    def fill_settings(self, config: Config) -> Config:
        """Add the defaults that depend on the model's shape, such as a learning rate in place of `resolve`'s."""
        return config

    def prepare(
        self, config: Config, inputs: Inputs, earlier: RunRecord | None, runtime: Runtime
    ) -> tuple[Config, Inputs]:
        """Change the tokenizer or add fingerprints, before the job is compared with the `earlier` run."""
        return config, inputs

    def packing(self, config: Config, inputs: Inputs, runtime: Runtime) -> Packing:
        packer = Packer(inputs.tokenizer, config.max_seq_len, config.document_mask)

        def look_at_samples() -> ValidationSet:
            validation = ValidationSet(inputs.validation, packer, config.eval_tokens)
            warn_about(inputs.training, inputs.tokenizer, trains=True)
            warn_about(inputs.validation if config.val_path else [], inputs.tokenizer)
            return validation

        @cache
        def epochs() -> list[int]:
            """Return each source's estimate of the mix's tokens until that source ends, or none if one is unknown."""
            sizes = [packer.epoch_tokens(source) for source in inputs.training]
            return [] if None in sizes else [size or 0 for size in sizes]

        def data_tokens() -> int | None:
            return round(sum(size * each.weight for size, each in zip(epochs(), inputs.training, strict=False))) or None

        validation = runtime.on_rank(0, look_at_samples)
        return Packing(packer, validation, lambda: min(epochs(), default=None), data_tokens=data_tokens)

    def with_default_batch(self, config: Config, hardware: Hardware, epoch_tokens: int | None) -> Config:
        """Choose the global batch of a new run that names none."""
        return with_device_batch(config, hardware, epoch_tokens)

    # When the model is built

    def check_hooks(self, hooks: Hooks) -> None:
        """Raise an `InputError` for a custom part that this stage cannot use."""
        if hooks.reward_fn:
            raise InputError('reward_fn belongs to Config(stage="grpo")')

    def install_loss(self, model: nn.Module, spec: Spec, runtime: Runtime) -> nn.Module | None:
        """Give the model another loss, before it is divided. Return any frozen second model that this needs."""
        return None

    def objective(self, spec: Spec, runtime: Runtime) -> Objective:
        return NextToken(spec.config.aux_loss_weight)

    def largest_batch(self, batch: CountedBatch, spec: Spec) -> CountedBatch:
        """Add to a dry run's made-up batch whatever this stage's batches carry, at its largest."""
        return batch

    def rehearse(self, state: TrainState) -> None:
        """In a dry run, take the memory that `batch_maker` would."""

    # In the loop

    def batch_maker(self, job: Job, hooks: Hooks) -> MakeBatch | None:
        """Return a function that uses the model to turn each batch of the data into the one to train on."""
        return None

    def describe_data(self, job: Job) -> str:
        """Return what the header adds after the data's name."""
        return ""

    def before_training(self, loop: Any) -> None:
        """Do what needs the model before a job's first step. `loop` is the `TrainingLoop`."""

    def evaluators(self, job: Job) -> list[Evaluator]:
        evaluators = [self.validate_run] * bool(job.validation.tokens) + ([job.scorer] if job.scorer else [])
        return evaluators + [self._sample] * job.spec.writes_samples

    def validate_run(self, job: Job, state: TrainState) -> dict[str, Any]:
        with state.model.evaluating() as forward:
            figures = self.validate(forward, job.validation, job.spec.config, job.spec.batch_size, job.runtime)
        return {f"val_{name}": value for name, value in figures.items()}

    def validate(
        self, forward: Forward, data: AnyValidationSet, config: Config, batch_size: int, runtime: Runtime
    ) -> dict[str, float]:
        """Return the `loss` and any other figures. A run logs them as `val_NAME`, and `minilm eval` prints them."""
        return language_loss(forward, data, batch_size, runtime)

    def encode_prompt(self, job: Job, prompt: str) -> list[int]:
        """Turn a `--sample_prompt` into the tokens that the model continues."""
        return job.tokenizer.encode_prompt(prompt)

    def _sample(self, job: Job, state: TrainState) -> dict[str, Any]:
        prompts = [self.encode_prompt(job, prompt) for prompt in job.spec.config.sample_prompt]
        return {"samples": write_samples(job, state, prompts)}


def find_task(config: Config) -> Task:
    kind = load_leaf(STAGES[config.stage].task)
    return type(kind.__name__, (load_leaf(DISTILLED), kind), {})() if config.teacher else kind()
