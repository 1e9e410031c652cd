"""`python -m bench.scores FILE...`: minilm and lm-eval score the same files in turn, each in a process of its own.

The files are named after their tasks, such as piqa.jsonl. lm-eval is not among our dependencies, so install it first.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bench.timing import show, spread
from minilm import Config, load
from minilm.model.custom import generation_config_of
from minilm.runtime.group import Runtime
from minilm.scores.scoring import TOKENS_AT_ONCE, EncodedTask
from minilm.scores.tasks import open_tasks


def ours(source: str, device: str, out: str, *files: str) -> None:
    """Write what `bench.lm_eval_peer` writes. The time is that of reading, tokenising and scoring."""
    (model, tokenizer), tasks = load(source, device), {}
    began = time.perf_counter()
    for name, questions in open_tasks(files, Config()).items():
        task = EncodedTask(questions, tokenizer, generation_config_of(model).context)
        found = task.likelihoods(model, Runtime.alone(torch.device(device)), TOKENS_AT_ONCE)
        tasks[name] = task.scores(found) | {"log_likelihoods": [each.total for own in found for each in own]}
    Path(out).write_text(json.dumps({"seconds": time.perf_counter() - began, "tasks": tasks}))


def run(command: list[str], out: Path, files: list[Path], threads: int) -> dict[str, Any]:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with (out.parent / "log").open("w+") as log:
        process = subprocess.Popen([*command, out, *files], env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((out.parent / "log").read_text()[-2000:])
    return json.loads(out.read_bytes()) | {"mib": usage.ru_maxrss / 1024}


def differences(mine: dict[str, Any], theirs: dict[str, Any]) -> str:
    lines = [
        "| Task | Largest difference of a log-likelihood | Accuracy: minilm; lm-eval | Normalised |",
        "|---|--:|--:|--:|",
    ]
    for name, own in mine["tasks"].items():
        other = theirs["tasks"][name]
        largest = max(abs(a - b) for a, b in zip(own["log_likelihoods"], other["log_likelihoods"], strict=True))
        both = [
            f"{own[key]:.4f}; {other[key]:.4f}" if other[key] is not None else ""
            for key in ("accuracy", "accuracy_norm")
        ]
        lines.append(f"| {name} | {largest:.1e} | {' | '.join(both)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--python", default=sys.executable, help="one that has lm-eval")
    parser.add_argument("--share", type=float, default=1, help="of each file's lines to take")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 4, 16, 64], help="of lm-eval, to try")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    commands = {
        "minilm": [sys.executable, "-c", "import sys, bench.scores as s; s.ours(*sys.argv[1:])", options.model, "cpu"]
    }
    for size in options.batch_sizes:
        commands[f"lm-eval, batch {size}"] = [
            options.python,
            "-m",
            "bench.lm_eval_peer",
            options.model,
            "cpu",
            str(size),
        ]

    with TemporaryDirectory() as folder:
        files = [Path(folder, file.name) for file in options.files]
        for file, sample in zip(options.files, files, strict=True):
            lines = file.read_bytes().splitlines()
            sample.write_bytes(b"\n".join(random.Random(0).sample(lines, max(1, round(options.share * len(lines))))))
        out = Path(folder, "out.json")
        rounds = [
            {name: run(each, out, files, options.threads) for name, each in commands.items()}
            for _ in range(options.rounds)
        ]

    print("| | Seconds | Peak memory, MiB | minilm's speed over it | minilm's memory over it |\n|---|--:|--:|--:|--:|")
    for name in commands:
        pairs = [(each["minilm"], each[name]) for each in rounds]
        figures = [show(spread([other[key] for _, other in pairs]), ",.0f") for key in ("seconds", "mib")]
        figures.append(show(spread([other["seconds"] / own["seconds"] for own, other in pairs])))
        figures.append(show(spread([own["mib"] / other["mib"] for own, other in pairs])))
        print(f"| {name} | {' | '.join(figures)} |")
    print(f"\n{differences(rounds[0]['minilm'], rounds[0][list(commands)[-1]])}")


if __name__ == "__main__":
    main()
