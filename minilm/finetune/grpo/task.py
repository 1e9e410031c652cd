"""The stage `grpo`. It reads and sizes its data as `sft` does; `rollouts.py` turns the prompts into batches."""

import math
from typing import Any, cast

from torch import Tensor, nn

from minilm.batch import IGNORE, Batch, CountedBatch
from minilm.config.hardware import Hardware
from minilm.config.settings import LENGTHS, Config, Layer, has_no_batch_flag, has_open_length, layer_of, with_defaults
from minilm.config.spec import Spec
from minilm.data.items import Parsed
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.finetune.chat.sample import USUAL_ROW
from minilm.finetune.grpo.prompts import PromptEncoder, PromptPacker
from minilm.finetune.grpo.rewards import BUILT_IN, load_reward
from minilm.finetune.grpo.rollouts import Rollouts
from minilm.finetune.grpo.sampler import Sampler
from minilm.finetune.sft import SFT, length_limit
from minilm.model.loss import ChunkedCrossEntropy
from minilm.run.job import Job
from minilm.runtime.group import Runtime
from minilm.trainer.hooks import Hooks
from minilm.trainer.step import TrainState

_PROMPTS_PER_STEP, _NEW_TOKENS = 8, 256
_FEWEST_STEPS, _MOST_EPOCHS = 200, 10


class GRPO(SFT):
    full_rate, lora_rate = 0.0275, 0.44  # at four times this, small models lost all that they had learnt
    shortest_row = USUAL_ROW  # short rows would give no more steps here, only more micro-batches

    def fill_settings(self, config: Config) -> Config:
        if config.tp * config.cp * config.pp > 1:
            raise InputError("grpo works with none of --tp, --cp and --pp; use --parallel fsdp")
        if config._vision:
            raise InputError("grpo takes no model that sees")
        row = length_limit(config) if has_open_length(config) and config.init_from else config.max_seq_len
        return with_defaults(super().fill_settings(config), Layer.TASK, {"max_new_tokens": min(_NEW_TOKENS, row // 2)})

    def packer(self, config: Config, tokenizer: Tokenizer, inherited: dict[str, Any]) -> PromptPacker:
        template = super().packer(config, tokenizer, inherited).encoder.template
        encoder = PromptEncoder(template, config.max_new_tokens or 0)
        return PromptPacker(encoder, config.max_seq_len, has_pairs=False, packing=False)

    def with_default_batch(self, config: Config, hardware: Hardware, epoch_tokens: int | None) -> Config:
        if has_no_batch_flag(config):
            config = with_defaults(config, Layer.TASK, {"global_batch_size": _PROMPTS_PER_STEP})
        if not epoch_tokens or any(getattr(config, name) for name in LENGTHS):
            return config
        epochs = math.ceil(_FEWEST_STEPS * _PROMPTS_PER_STEP * config.max_seq_len / epoch_tokens)
        return with_defaults(config, Layer.TASK, {"epochs": min(_MOST_EPOCHS, epochs)})

    def check_hooks(self, hooks: Hooks) -> None:
        if hooks.model_fn or hooks.loss_fn:
            raise InputError("grpo builds the model again to sample, and has its own loss; omit model_fn and loss_fn")

    def install_loss(self, model: nn.Module, spec: Spec, runtime: Runtime) -> None:
        model.loss = PolicyLoss(spec.config.temperature)

    def batch_maker(self, job: Job, hooks: Hooks) -> Rollouts:
        config, given = job.spec.config, hooks.reward_fn or []
        if not (config.reward or given):
            raise InputError("grpo needs a reward; give --reward exact, number or FILE.py:FUNCTION")
        # A folder or a config.yaml may have been downloaded, so what they name is never run.
        for entry in config.reward if layer_of(config, "reward") != Layer.USER else ():
            if entry not in BUILT_IN:
                raise InputError(f"the settings name the code {entry}; if you trust it, give it as --reward yourself")
        if BUILT_IN.keys() & set(config.reward):
            job.runtime.on_rank(0, lambda: _require_answers(job))
        rewards: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        job.runtime.on_all(lambda: rewards.extend(map(load_reward, config.reward)))
        job.runtime.on_rank(0, lambda: job.folder.require_ours(job.folder.samples_file))
        return Rollouts(job, rewards)

    def largest_batch(self, batch: CountedBatch, spec: Spec) -> CountedBatch:
        """Give each answer a row."""
        times = spec.config.num_generations
        tensors: dict[str, Any] = batch.map(lambda each: each.repeat(times, 1)).tensors()
        weights = tensors["tokens"].float()
        batch = CountedBatch(**tensors, counts=batch.counts, documents=batch.documents * times, weights=weights)
        return super().largest_batch(batch, spec)

    def rehearse(self, state: TrainState) -> None:
        Sampler(state).rehearse()

    def describe_data(self, job: Job) -> str:
        config = job.spec.config
        answers = f"{config.num_generations} answers of up to {config.max_new_tokens} tokens"
        return f"{super().describe_data(job)}, with {answers} to each of a step's {job.spec.global_batch_size} prompts"

    def validate_run(self, job: Job, state: TrainState) -> dict[str, Any]:
        prompts = [text.prompt for row in cast(Any, job.validation).rows for (text,) in row]
        return cast(Rollouts, state.make_batch).validate(state, prompts)


def _require_answers(job: Job) -> None:
    records = (item for source in job.sources for item in source.usual_sample if isinstance(item, Parsed))
    if not any("answer" in record.value[1].columns for record in records):
        raise InputError("the data has no answers for --reward to compare with; give --text_field PROMPT+ANSWER")


class PolicyLoss(ChunkedCrossEntropy):
    """Each token's cross-entropy at the temperature that it was sampled at, times its answer's advantage."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch, *_: Tensor) -> Tensor:
        advantages = getattr(batch, "weights", None)
        if advantages is None:  # as in `minilm.evaluate`
            return super().forward(hidden, weight, batch)
        return super().forward(hidden / self.temperature, weight, batch, advantages[..., None])

    def forward_chunk(self, hidden: Tensor, head: Tensor, targets: Tensor, total: Tensor, *weights: Tensor) -> Tensor:
        if not weights:
            return super().forward_chunk(hidden, head, targets, total)
        losses, grad_logits = self.score(hidden, head, targets.clamp(min=0))
        total += (losses * weights[0]).where(targets != IGNORE, 0).sum()
        return grad_logits.mul_(weights[0])
