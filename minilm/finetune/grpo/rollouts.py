"""From a step's prompts to its batch: sample a group of answers to each, reward them, and weigh their tokens."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from minilm.batch import Batch, Counts
from minilm.errors import log
from minilm.finetune.chat.batches import ExamplePacker
from minilm.finetune.chat.examples import Text, pack
from minilm.finetune.grpo.prompts import Prompt
from minilm.finetune.grpo.rewards import Answer, Reward, apply_reward, name_of
from minilm.finetune.grpo.sampler import Sampler
from minilm.run.job import Job
from minilm.trainer.step import TrainState

_PATIENCE = 3  # steps without a gradient, at a job's start, before the user is told
_SHOWN_PROMPTS = 3


class Group(NamedTuple):
    """The answers to one prompt. A reward is None where no function gave one."""

    answers: list[Answer]
    rewards: list[float | None]

    @property
    def scored(self) -> list[float]:
        return [reward for reward in self.rewards if reward is not None]

    def advantages(self) -> list[float]:
        # `mean` is exact, so equal rewards give exactly 0. Adam would blow a rounding error up to a whole step.
        mean = statistics.mean(self.scored or [0])
        return [0 if reward is None else reward - mean for reward in self.rewards]


class Rollouts:
    """Every rank must call each method. An answer's seed follows from its place, so any layout samples alike."""

    def __init__(self, job: Job, rewards: Sequence[Reward]) -> None:
        self._job, self._rewards = job, rewards
        self._has_had_a_gradient = False

    def __call__(self, state: TrainState, prompts: Any) -> tuple[Batch, dict[str, float]]:
        """Return this rank's part of the step's batch, and the figures of the whole."""
        job, spec = self._job, self._job.spec
        groups, figures = self._play(state, prompts.prompts, state.step + 1)
        examples = [
            [_as_text(answer, advantage)]
            for group in groups
            for answer, advantage in zip(group.answers, group.advantages(), strict=True)
            if advantage  # the others have no gradient, so they only count in the divisor
        ]
        rows = pack(examples or [[prompts.filler]], spec.model.max_seq_len)
        answers = [answer for group in groups for answer in group.answers]
        sizes = len(rows), sum(len(each.ids) for each in answers), sum(len(each.prompt.ids) for each in answers)
        row_counts, sampled, read = zip(*job.runtime.on_all(lambda: sizes), strict=True)

        # Ranks that share weights must take equally many micro-batches, and compiled ones must be whole.
        unit = spec.batch_size if spec.compile else 1
        packer: Any = job.packer
        batch = ExamplePacker.batch(packer, rows, slice(0, unit * math.ceil(max(row_counts) / unit)))
        weights = torch.zeros(batch.tokens.shape)
        for own, row in zip(weights, rows, strict=False):
            values = np.concatenate([np.full(len(text.ids) - 1, text.weight) for (text,) in row])
            own[: len(values)] = torch.from_numpy(values)
        self._watch(state.step + 1, figures)
        batch = replace(batch, weights=weights, counts=Counts(sum(sampled), sum(row_counts)))
        return batch, figures | {"tokens": sum(sampled) + sum(read)}

    def validate(self, state: TrainState, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """Return the figures on held-out prompts, always with the same seeds, and a few answers with their rewards."""
        runtime = self._job.runtime
        own = dict(list(enumerate(prompts))[runtime.dp_rank :: runtime.layout.dp])
        groups, figures = self._play(state, own, 0)
        shown = [
            (place, {"step": state.step, "prompt": answer.prompt.question, "text": answer.text, "reward": reward})
            for place, group in zip(own, groups, strict=True)
            if place < _SHOWN_PROMPTS
            for answer, reward in zip(group.answers[:2], group.rewards, strict=False)
        ]
        samples = sorted((each for part in runtime.on_all(lambda: shown) for each in part), key=lambda each: each[0])
        return {f"val_{name}": value for name, value in figures.items()} | {"samples": [each for _, each in samples]}

    def _play(
        self, state: TrainState, prompts: Mapping[int, Prompt], step: int
    ) -> tuple[list[Group], dict[str, float]]:
        """Answer and reward this rank's prompts. Return their groups, and each figure's mean over all ranks."""
        job, config = self._job, self._job.spec.config
        size = config.num_generations
        seeds = [hash((config.seed, step, place, member)) for place in prompts for member in range(size)]
        repeated = [prompt for prompt in prompts.values() for _ in range(size)]
        sampled = Sampler(state).answers([each.ids for each in repeated], seeds, job.tokenizer.vocab_size, job.stops)
        answers = list(map(self._as_answer, repeated, sampled))
        grouped = [answers[start : start + size] for start in range(0, len(answers), size)]
        groups: list[Group] = []  # filled here, since what `reward` returns is sent to every rank

        def reward() -> dict[str, list[float]]:
            values: dict[str, list[float]] = defaultdict(list)
            with job.runtime.seeded(config.seed, step):
                totals = self._total_rewards(grouped, state.step, values) if grouped else []
            groups.extend(Group(own, totals[at * size : (at + 1) * size]) for at, own in enumerate(grouped))
            values["reward"] = [reward for group in groups for reward in group.scored]
            values["reward_std"] = [statistics.stdev(group.scored) for group in groups if group.scored[1:]]
            values["completion_length"] = [len(answer.ids) for answer in answers]
            values["stopped"] = [answer.has_stopped for answer in answers]
            return dict(values)

        parts = job.runtime.on_all(reward)  # which tells every rank of a function's failure
        names = dict.fromkeys(name for part in parts for name in part)
        figures = {name: statistics.fmean([x for part in parts for x in part.get(name, ())] or [0]) for name in names}
        return groups, {"loss": 0 - figures["reward"]} | figures

    def _as_answer(self, prompt: Prompt, ids: list[int]) -> Answer:
        has_stopped = ids[-1] in self._job.stops
        text = self._job.tokenizer.decode(ids[:-1] if has_stopped else ids, skip_special_tokens=True)
        return Answer(prompt, ids, text, has_stopped)

    def _total_rewards(self, groups: list[list[Answer]], step: int, logged: dict[str, list[float]]) -> list[Any]:
        """Add up the functions' rewards. What each gave, and whatever it logs itself, goes into `logged`."""
        as_in_trl = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._job.spec.steps),
            "log_metric": lambda name, value: logged[f"reward/{name}"].append(float(value)),
            "log_extra": lambda *_, **__: None,  # a column for TRL's table of completions, which we do not keep
        }
        by_function = [apply_reward(function, groups, **as_in_trl) for function in self._rewards]
        for function, values in zip(self._rewards, by_function, strict=True) if self._rewards[1:] else ():
            logged[f"reward/{name_of(function)}"] += [value for value in values if value is not None]
        given = ([value for value in values if value is not None] for values in zip(*by_function, strict=True))
        return [sum(values) if values else None for values in given]

    def _watch(self, step: int, figures: dict[str, float]) -> None:
        job = self._job
        self._has_had_a_gradient |= figures["reward_std"] > 0
        is_time = step == min(job.first_step + _PATIENCE, job.spec.steps)
        if is_time and not self._has_had_a_gradient and job.runtime.is_main:
            log.warning(
                "in no group do the rewards differ so far (their mean is %g, and %.0f%% of the answers stop), so the "
                "model learns nothing. Check the reward; or teach the task with `minilm sft` first, or raise "
                "--num_generations, --temperature or --max_new_tokens",
                figures["reward"],
                100 * figures["stopped"],
            )


def _as_text(answer: Answer, advantage: float) -> Text:
    ids = np.array(answer.prompt.ids + answer.ids, np.int32)
    return Text(ids, np.arange(len(ids)) >= len(answer.prompt.ids), 0, weight=advantage)
