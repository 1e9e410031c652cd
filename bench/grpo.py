"""`python -m bench.grpo CONVERSATIONS.jsonl`: `minilm grpo` and TRL's GRPOTrainer, without vLLM, take steps in turn.

It needs `pip install trl`. The file has OpenAI's `messages`. Both get the same prompts in each step, and a reward that
differs in every group, so that minilm can leave no answer out of its backward pass.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import torch
import transformers
import trl

from bench.timing import endless_run, seconds, show, spread
from minilm.config.spec import Spec
from minilm.runtime.devices import tune_process

ASKED: list[Any] = []  # the prompts of the latest call
LENGTHS: list[int] = []  # the tokens of its answers


def noise(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
    ASKED[:], LENGTHS[:] = prompts, map(len, completion_ids)
    return [random.random() for _ in prompts]


class Peer:
    """TRL's sampling, loss and step, in a bare loop: it is spared its logging, callbacks and recomputation."""

    def __init__(self, spec: Spec, micro_batch: int) -> None:
        config, answers = spec.config, spec.global_batch_size * spec.config.num_generations
        self.micro_steps = answers // micro_batch
        with TemporaryDirectory() as folder:
            settings = trl.GRPOConfig(
                folder,
                model_init_kwargs={"dtype": "float32"},
                bf16=spec.dtype == "bfloat16",
                use_cpu=config.device == "cpu",
                per_device_train_batch_size=micro_batch,
                gradient_accumulation_steps=self.micro_steps,
                gradient_checkpointing=False,
                num_generations=config.num_generations,
                max_completion_length=config.max_new_tokens,
                learning_rate=0,
                report_to="none",
            )
            rows = datasets.Dataset.from_list([{"prompt": "unused"}] * answers)
            self.trainer = trl.GRPOTrainer((config.init_from or "").partition("@")[0], noise, settings, rows)
        self.trainer.create_optimizer()
        self.trainer.current_gradient_accumulation_steps = self.micro_steps
        self.model, self.optimizer = self.trainer.accelerator.prepare(self.trainer.model, self.trainer.optimizer)

    def step(self, prompts: list[Any]) -> None:
        for _ in range(self.micro_steps):  # the first samples for all of them
            self.trainer.training_step(self.model, [{"prompt": each} for each in prompts], None)
        self.trainer.accelerator.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.model.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `minilm grpo`.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer_batch", type=int, default=8, help="answers in one of TRL's micro-batches")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="of the CPU")
    options, flags = parser.parse_known_args()
    tune_process()
    torch.set_num_threads(options.threads)
    flags += ["--stage", "grpo", "--init_from", options.model, "--data_path", str(options.data), "--compile", "false"]

    with endless_run(*flags, "--learning_rate", "0", "--reward", f"{__file__}:noise") as (loop, our_step):
        ours, device = loop.state.make_batch._rewards, loop.runtime.device  # type: ignore[union-attr]
        ours[:] = [noise]  # this module's own, and not that of the copy which `--reward` ran
        peer = Peer(loop.spec, options.peer_batch)

        def timed(step: Callable[[], object]) -> tuple[float, int]:
            return seconds(step, device), sum(LENGTHS)

        for _ in range(3):  # past the measurement of memory
            our_step()
        peer.step(list(ASKED))
        rounds = [(timed(our_step), timed(partial(peer.step, list(ASKED)))) for _ in range(options.rounds)]

    print(f"{loop.spec.dtype}, TRL {trl.__version__}, transformers {transformers.__version__}; median (least to most)")
    for name, own in zip(("minilm", "TRL"), zip(*rounds, strict=True), strict=True):
        times, tokens = (spread(each) for each in zip(*own, strict=True))
        print(f"{name:8}{show(times, '.1f')} s a step, for {show(tokens, ',.0f')} sampled tokens")
    print(f"minilm's steps a second over TRL's: {show(spread([theirs[0] / own[0] for own, theirs in rounds]))}")


if __name__ == "__main__":
    main()
