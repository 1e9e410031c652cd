"""`python -m bench.tuning CONVERSATIONS.jsonl`: `minilm sft` and TRL's SFTTrainer take steps in turn.

It needs `pip install trl`. The file has OpenAI's `messages`, each conversation with one answer, at its end.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from torch import Tensor

from bench.timing import endless_run, peak_bytes, seconds, show, spread
from minilm.batch import IGNORE
from minilm.config.hardware import show_bytes
from minilm.config.spec import Spec
from minilm.runtime.devices import tune_process
from minilm.trainer.step import held_tensors


class Tally:
    """What a contestant has been given."""

    def __init__(self) -> None:
        self.targets: list[int] = []  # by step
        self.positions = self.padding = 0


class Peer(Tally):
    """TRL's data, model, loss and step, in a bare loop: it is spared its logging and callbacks."""

    def __init__(self, options: argparse.Namespace, spec: Spec, on_cpu: bool, packing: bool, examples: int) -> None:
        super().__init__()
        lines = options.data.read_bytes().splitlines()
        talks = [json.loads(line)["messages"] for line in lines]
        rows = datasets.Dataset.from_list([{"prompt": each[:-1], "completion": each[-1:]} for each in talks])
        adapters = peft.LoraConfig(r=spec.config.lora_rank or 1, target_modules="all-linear", task_type="CAUSAL_LM")
        with TemporaryDirectory() as folder:
            settings = trl.SFTConfig(
                folder,
                model_init_kwargs={"dtype": spec.dtype if spec.config.lora_rank else "float32"},
                bf16=spec.dtype == "bfloat16",
                fp16=spec.dtype == "float16",
                use_cpu=on_cpu,
                max_length=spec.model.max_seq_len,
                packing=packing,
                per_device_train_batch_size=spec.batch_size if packing else examples,
                report_to="none",
            )
            self.trainer = trl.SFTTrainer(
                options.model, settings, train_dataset=rows, peft_config=adapters if spec.config.lora_rank else None
            )
        if spec.config.recompute == "full":
            self.trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.trainer.create_optimizer()
        self.trainer.current_gradient_accumulation_steps = 1
        self.model, self.optimizer = self.trainer.accelerator.prepare(self.trainer.model, self.trainer.optimizer)
        self.batches = cycle(self.trainer.get_train_dataloader())

    def step(self) -> None:
        batch = next(self.batches)
        self.targets.append(int((batch["labels"][:, 1:] != IGNORE).sum()))
        self.positions += batch["input_ids"].numel()
        self.padding += int((batch["attention_mask"] == 0).sum()) if "attention_mask" in batch else 0
        self.trainer.training_step(self.model, batch, (batch["labels"] != IGNORE).sum())
        self.trainer.accelerator.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.model.zero_grad()

    def held_tensors(self) -> Iterator[Tensor]:
        yield from self.model.parameters()
        yield from (value for state in self.optimizer.state.values() for value in state.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `minilm sft`.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1, help="of the CPU")
    options, flags = parser.parse_known_args()
    tune_process()
    torch.set_num_threads(options.threads)
    flags += ["--stage", "sft", "--init_from", options.model, "--data_path", str(options.data), "--compile", "false"]

    with endless_run("--batch_size", "1", *flags, "--accumulation_steps", "1") as (loop, our_step):
        spec, runtime, ours = loop.spec, loop.job.runtime, Tally()
        lengths: list[int] = []
        forward_backward = loop.state.model.forward_backward

        def counted(micro_batches: Any, *others: Any) -> None:
            (batch,) = micro_batches
            ends = (batch.targets != IGNORE).flip(1).float().argmax(dim=1)  # every example ends with a target
            ours.targets.append(batch.counts.targets)
            ours.positions += batch.tokens.numel()
            ours.padding += int(ends.sum())
            lengths.append(sum(map(len, batch.documents)) - int((ends > 0).sum()))
            forward_backward(micro_batches, *others)

        loop.state.model.forward_backward = counted  # type: ignore[assignment]
        for _ in range(3):  # past the measurement of memory
            our_step()
        # The padded batches have as many examples as ours.
        make = partial(Peer, options, spec, runtime.hardware.is_host, examples=round(statistics.mean(lengths)))
        peers = {"TRL, padded": make(packing=False), "TRL, packed": make(packing=True)}
        tallies: dict[str, Tally] = {"minilm": ours, **peers}
        work: dict[str, Callable[[], object]] = {"minilm": our_step} | {name: each.step for name, each in peers.items()}
        held: dict[str, Callable[[], Iterable[Tensor]]] = {name: each.held_tensors for name, each in peers.items()}
        held["minilm"] = partial(held_tensors, loop.state)
        for peer in peers.values():
            peer.step()

        rates: dict[str, list[float]] = {name: [] for name in work}
        for turn in range(options.rounds):
            for name in list(work)[:: -1 if turn % 2 else 1]:
                time = sum(seconds(work[name], runtime.device) for _ in range(2))
                rates[name].append(sum(tallies[name].targets[-2:]) / time)
                loop.state.model.zero_grad()
        peaks = {}
        for name in work:  # a padded batch's size varies, and the largest must fit
            found = []
            for _ in range(3):
                loop.state.model.zero_grad()
                found.append(peak_bytes(work[name], held[name](), runtime) or 0)
            peaks[name] = max(found)

    print(f"{spec.dtype}, TRL {trl.__version__}, transformers {transformers.__version__}, torch {torch.__version__}")
    print(f"{'':13}{'trained tokens/s':24}{'minilm over it':24}{'padding':10}peak of tensors, and minilm's over it")
    for name, tally in tallies.items():
        over = spread([own / theirs for own, theirs in zip(rates["minilm"], rates[name], strict=True)])
        memory = f"{show_bytes(peaks[name])}, {peaks['minilm'] / peaks[name]:.2f}" if peaks[name] else "unknown"
        speed = show(spread(rates[name]), ",.0f")
        print(f"{name:13}{speed:24}{show(over):24}{tally.padding / tally.positions:<10.1%}{memory}")


if __name__ == "__main__":
    main()
