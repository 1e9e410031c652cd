"""Time to a loss: the peer trains on 2,048,000 positions, and minilm for `--steps`, taking turns.

`--peer` gives AdamW's rate and the batch size; with several, all run and the lowest loss counts.
"""

import argparse
import io
import math
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bench.peer import Peer, fast_styles
from bench.timing import batches_of, seconds
from minilm import Config
from minilm.batch import IGNORE
from minilm.optim.optimizer import learning_rate
from minilm.run.job import Job
from minilm.runtime.devices import tune_process
from minilm.trainer.hooks import Hooks
from minilm.trainer.loop import TrainingLoop

SHAPE: dict[str, Any] = {"dim": 128, "n_layers": 4, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 448, "max_seq_len": 256}
SEQUENCES, TURNS = 8000, 50


def peer_run(job: Job, lr: float, batch_size: int, result: dict[str, float]) -> Iterator[float]:
    """Yields the share done. The first step, which compiles, is not timed."""
    config, runtime, validation = job.spec.as_config(), job.runtime, job.validation
    batches = batches_of(job, SEQUENCES // batch_size, batch_size)
    peer = Peer(config, fast_styles(config, runtime.hardware)[0], runtime.device)
    linear = replace(config, lr_schedule="linear", warmup_iters=0.05)
    schedule = replace(job.spec, config=linear, learning_rate=lr, min_lr=lr / 20, steps=len(batches))
    for step, batch in enumerate(batches, 1):
        result["seconds"] += (step > 1) * seconds(
            partial(peer.step, batch, learning_rate(schedule, step)), runtime.device
        )
        yield step / len(batches)
    with torch.no_grad():
        parts = (batch.map(runtime.to_device) for batch in validation.batches(16))
        total = sum(peer.loss(each.tokens, each.targets) * (each.targets != IGNORE).sum() for each in parts)
    result["bpb"] = validation.bits_per_byte(float(total))


def own_run(loop: TrainingLoop, result: dict[str, float]) -> Iterator[float]:
    """The first step reads the first data and compiles, and is not timed; nor is the evaluation."""
    for stats in loop.start():
        result["seconds"] += (stats.step > 1) * stats.step_time_ms / 1000
        result["bpb"] = stats.val_bpb or math.nan
        yield stats.step / loop.spec.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with en.train.jsonl, en.val.jsonl and their tokenizer")
    parser.add_argument("--peer", nargs="+", default=["3e-3,4"], metavar="RATE,BATCH")
    parser.add_argument("--steps", type=int, default=350)
    parser.add_argument("--batch_size", type=int, default=8)
    options = parser.parse_args()
    tune_process()
    torch.set_num_threads(1)
    files = {"data_path": "en.train.jsonl", "val_path": "en.val.jsonl", "tokenizer": "en-6400.tokenizer.json"}
    settings: dict[str, Any] = SHAPE | {name: str(options.corpus / file) for name, file in files.items()}
    settings |= {"max_steps": options.steps, "batch_size": options.batch_size, "eval_interval": 0, "save_interval": 0}

    results = {name: {"seconds": 0.0} for name in ["minilm", *options.peer]}
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        loop = TrainingLoop(Config(**settings, compile="true", out_dir=folder), Hooks())
        runs = [own_run(loop, results["minilm"])]
        for name in options.peer:
            lr, batch_size = name.split(",")
            runs.append(peer_run(loop.job, float(lr), int(batch_size), results[name]))
        for turn in range(1, TURNS + 1):
            for run in runs:
                next((done for done in run if turn < TURNS and done >= turn / TURNS), None)

    best = min(options.peer, key=lambda name: results[name]["bpb"])
    for name, result in results.items():
        print(f"{name:10}{result['bpb']:.4f} bits per byte in {result['seconds']:.0f} s")
    ours, theirs = results["minilm"], results[best]
    outcome = "reached" if ours["bpb"] <= theirs["bpb"] else "did not reach"
    print(f"minilm {outcome} the loss of the peer at {best}, in {ours['seconds'] / theirs['seconds']:.0%} of its time")


if __name__ == "__main__":
    main()
