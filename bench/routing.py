"""The dry run's margin for uneven routing under `--ep`, against real runs: `python -m bench.routing CORPUS`.

It prints the most that a rank receives of a micro-batch, over an even share. One process is enough for that, since its
counts by expert say what any rank would receive. With `--peaks` it prints the peak memory of runs on several processes.
"""

import argparse
import io
import logging
import math
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from bench.layouts import on_ranks
from minilm import Config, Trainer, dry_run
from minilm.config.hardware import MIB
from minilm.config.spec import resolve
from minilm.model.moe import MoE
from minilm.simulate.routing import routing_margin

SETTINGS: dict[str, Any] = {"use_moe": True, "dim": 64, "max_seq_len": 128, "batch_size": 8, "max_steps": 100}
SETTINGS |= {"device": "cpu", "compile": "false", "num_workers": 0, "eval_tokens": 1}
SIGMOID = {"scoring_func": "sigmoid"}
GROUPS = SIGMOID | {"n_group": 8, "topk_group": 4}
# The language, the experts, how many of them a token visits, the steps that are taken, and other settings.
RUNS: list[tuple[str, int, int, int, dict[str, Any]]] = [
    ("en", 4, 2, 100, {}),
    ("en", 8, 2, 300, {"max_steps": 300}),
    ("en", 8, 1, 100, SIGMOID),
    ("en", 32, 2, 100, {}),
    ("zh", 8, 1, 100, {}),
    ("zh", 16, 2, 100, SIGMOID),
    ("en", 64, 8, 100, SIGMOID | {"ffn_dim": 16}),
    ("en", 16, 2, 60, {"optimizer": "adamw", "max_steps": 60}),
    # Only the start, where routing is at its worst.
    ("en", 16, 2, 80, {"max_steps": 2000}),
    ("en", 16, 2, 30, {"n_layers": 16, "ffn_dim": 32}),
    ("en", 16, 2, 30, {"dim": 256, "ffn_dim": 64}),
    ("en", 256, 8, 30, GROUPS | {"ffn_dim": 8}),
]
# The language and the settings of runs that had no part in choosing the margin.
PEAK_RUNS: list[tuple[str, dict[str, Any]]] = [
    ("en", {"ep": 2, "n_experts": 6, "experts_per_token": 1, "n_layers": 2, "ffn_dim": 512}),
    ("zh", {"ep": 2, "n_experts": 8, "n_layers": 12, "dtype": "bfloat16"} | SIGMOID),
    ("zh", {"ep": 4, "n_experts": 4, "experts_per_token": 1, "n_layers": 6, "ffn_dim": 384, "optimizer": "adamw"}),
    ("en", {"ep": 4, "n_experts": 12, "n_layers": 2, "ffn_dim": 768, "recompute": "full", "parallel": "fsdp"}),
    ("en", {"ep": 2, "n_experts": 8, "n_layers": 3, "ffn_dim": 384, "recompute": "selective", "tp": 2, "n_heads": 4}),
]
PEAK_STEPS = 20


def routed(config: Config, steps: int) -> Tensor:
    """[micro-batch, layer, expert]: the tokens that each expert got."""
    trainer = Trainer(config)
    counts: dict[torch.nn.Module, list[Tensor]] = {each: [] for each in trainer.model.modules() if type(each) is MoE}

    def note(layer: torch.nn.Module, _inputs: Any, output: Any) -> None:
        if layer.training:
            counts[layer].append(output[1].counts.sum(dim=0))

    for layer in counts:
        layer.register_forward_hook(note)
    list(islice(trainer.steps(), steps))
    return torch.stack([torch.stack(each) for each in counts.values()], dim=1).float()


def configure(corpus: Path, language: str, folder: str, settings: dict[str, Any]) -> Config:
    data, tokenizer = corpus / f"{language}.train.jsonl", corpus / "en-6400.tokenizer.json"
    return Config(**SETTINGS | settings, data_path=str(data), tokenizer=str(tokenizer), out_dir=folder)


def print_shares(corpus: Path) -> None:
    for seed, (language, experts, top_k, steps, settings) in enumerate(RUNS):
        print(f"{language}, top {top_k} of {experts}, {steps} steps, {settings}", flush=True)
        settings = settings | {"seed": seed, "n_experts": experts, "experts_per_token": top_k}
        with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            config = configure(corpus, language, folder, settings)
            counts = routed(config, steps)
        depths = range(1, counts.shape[1] + 1)
        for ep in (ep for ep in (2, 4, 8, 16, 32, 64) if ep <= experts):
            received = counts.unflatten(-1, (ep, -1)).sum(dim=-1)
            shares = received / received.mean(dim=-1, keepdim=True)
            busiest = shares.mean(dim=1).amax(dim=-1)
            # A pipeline's rank may hold any few of the layers.
            spread = max((shares.unfold(1, n, 1).mean(dim=-1).max() - 1) / math.sqrt(ep / n) for n in depths)
            specs = (resolve(replace(config, ep=ep, recompute=mode), ep) for mode in ("none", "full"))
            plain, recomputing = map(routing_margin, specs)
            print(
                f"  --ep {ep:<2}  over all layers {busiest.max():.2f} at step {busiest.argmax() + 1:<3} "
                f"and {busiest[-10:].max():.2f} in the last ten, margin {plain:.2f};  "
                f"in one layer {shares.max():.2f}, margin with recomputation {recomputing:.2f};  spread {spread:.2f}"
            )


def print_peaks(corpus: Path) -> None:
    for language, settings in PEAK_RUNS:
        with TemporaryDirectory() as folder:
            config = configure(corpus, language, folder, settings | {"batch_size": 4, "seed": 100})
            real = max(peak for peak, _ in on_ranks(config.ep, config, PEAK_STEPS))
        report = dry_run(config, world_size=config.ep)
        allowed = max(rank.peak_allocated_bytes for rank in report.ranks)
        print(
            f"{language}, {settings}\n  real {real / MIB:.2f} MiB, dry run {allowed / MIB:.2f} "
            f"({allowed / real - 1:+.1%}) at a margin of {report.routing_margin:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="folder of en.train.jsonl, zh.train.jsonl and en-6400.tokenizer.json")
    parser.add_argument("--peaks", action="store_true", help="measure memory, on up to four processes")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable()
    (print_peaks if args.peaks else print_shares)(args.corpus)


if __name__ == "__main__":
    main()
