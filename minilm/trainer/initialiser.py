"""A new run's initial weights. Here they are drawn from the seed; a subclass in a leaf reads a pretrained model."""

from typing import Any

import torch
from torch import nn

from minilm.config.settings import Config, starts_from_scratch
from minilm.config.spec import Spec
from minilm.data.tokenizer import Tokenizer, roles_in
from minilm.leaves import INIT_FROM, load_leaf
from minilm.model.first_weights import initial_value
from minilm.model.layers import declared_roles
from minilm.run.job import Job
from minilm.run.record import RunRecord
from minilm.run.resume import Resume
from minilm.runtime.shards import local_part, own_slices
from minilm.trainer.hooks import Hooks
from minilm.trainer.step import TrainState
from minilm.trainer.task import Inputs, Packing


class Initialiser:
    """Gives a run its initial weights. The methods appear in the order in which a run calls them."""

    def fill_settings(self, config: Config, resume: Resume | None) -> Config:
        """Add the settings that come with the weights."""
        return config

    def inherited(self, config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return what a new run's exports will need, for `RunRecord.inherited`."""
        return {"tokenizer": roles_in(tokenizer.settings)}

    def trained_tokens(self, config: Config, inputs: Inputs, packing: Packing) -> list[int]:
        """Return the tokens whose rows a new run trains even if the rest of the embedding is frozen."""
        return []

    def base(self, config: Config, earlier: RunRecord | None) -> dict[str, str]:
        """Return the `source` and `checksum` of a pretrained model that later jobs will need again, if there is one."""
        return {}

    def freeze(self, model: nn.Module, spec: Spec, hooks: Hooks) -> dict[str, torch.Size] | None:
        """Change the model before it is divided. If checkpoints then hold only some weights, return their shapes."""
        return None

    def fill(self, state: TrainState, job: Job, hooks: Hooks) -> None:
        """Give the weights their first values. Every rank must call this."""
        if not hooks.model_fn:  # a custom model comes with its weights
            draw_weights(state)

    def keep(self, job: Job) -> None:
        """Put in the run's folder whatever later jobs will need. Only the main rank calls this."""

    def describe(self, state: TrainState) -> str:
        """Return what the header adds after the model's shape."""
        return ""


def find_initialiser(config: Config) -> Initialiser:
    return Initialiser() if starts_from_scratch(config) else load_leaf(INIT_FROM)()


def draw_weights(state: TrainState) -> None:
    """Draw this rank's part of each weight from the seed and the weight's name, so that any layout starts alike."""
    spec, module = state.spec, state.model.module
    roles = declared_roles(module)
    for name, weight in (state.model.parameters | dict(module.named_buffers())).items():
        rows, *others = own_slices(weight)
        values = initial_value(name, weight.shape, roles[name].init, spec.config.seed, spec.recipe, rows)
        local_part(weight.detach()).copy_(values[:, *others])
