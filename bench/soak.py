"""Kill a two-process run with SIGKILL at random moments, and check that it ends as an undisturbed one does.

Further flags go to `minilm pretrain`, such as `--parallel fsdp`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from minilm import load

STEPS_PER_KILL = 20
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local_addr=127.0.0.1",
    "--nproc_per_node=2",
]
# Saves are frequent, so that many kills land in one.
SETTINGS = "--dim 64 --n_layers 2 --max_seq_len 64 --batch_size 4 --vocab_size 512 --device cpu --compile false "
SETTINGS += "--save_interval 3 --eval_interval 25 --eval_tokens 2000 --log_interval 0"


def start(folder: Path, flags: list[str]) -> subprocess.Popen[bytes]:
    with folder.with_suffix(".log").open("ab") as log:
        command = [*TORCHRUN, "-m", "minilm", "pretrain", *flags, "--out_dir", str(folder)]
        return subprocess.Popen(command, stdout=log, stderr=log)


def finish(folder: Path, flags: list[str]) -> None:
    if start(folder, flags).wait():
        sys.exit(f"the run failed:\n{folder.with_suffix('.log').read_text()[-3000:]}")


def logged_steps(folder: Path) -> int:
    metrics = folder / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def start_and_kill(folder: Path, flags: list[str], rng: random.Random) -> str:
    """Returns what was killed."""
    target = logged_steps(folder) + rng.randint(1, STEPS_PER_KILL // 2)
    launcher = start(folder, flags)
    early = rng.random() < 0.2  # while starting up or loading
    wait = rng.uniform(0.5, 6) if early else 300
    deadline = time.monotonic() + wait
    workers: list[psutil.Process] = []
    while len(workers) < 2 or (logged_steps(folder) < target and time.monotonic() < deadline):
        if launcher.poll() is not None:
            sys.exit(f"the run ended before it was killed:\n{folder.with_suffix('.log').read_text()[-3000:]}")
        if len(workers) < 2:
            workers, deadline = psutil.Process(launcher.pid).children(), time.monotonic() + wait
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 0.05))

    parent = psutil.Process(launcher.pid)
    choices = {"one rank": [rng.choice(workers)], "torchrun": [parent], "everything": [*workers, parent]}
    name = rng.choices(list(choices), weights=[2, 1, 3])[0]
    for victim in choices[name]:
        victim.kill()
    launcher.wait(120)
    deadline = time.monotonic() + 120
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    sys.exit(f"worker {worker.pid} outlived the job after killing {name}")
                time.sleep(0.05)
    return name


def curve(folder: Path) -> list[dict[str, Any]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in line.keys() - {"step_time_ms", "tokens_per_s"}} for line in lines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kill_seed", type=int, default=0)
    options, extra = parser.parse_known_args()
    steps = STEPS_PER_KILL * options.kills
    flags, rng = [*SETTINGS.split(), "--max_steps", str(steps), *extra], random.Random(options.kill_seed)

    with tempfile.TemporaryDirectory() as root:
        undisturbed, killed = Path(root, "undisturbed"), Path(root, "killed")
        finish(undisturbed, flags)
        victims: Counter[str] = Counter()
        within_a_save = 0
        for kill in range(1, options.kills + 1):
            victims[victim := start_and_kill(killed, flags, rng)] += 1
            within_a_save += any((killed / "checkpoints").glob(".*"))
            print(f"kill {kill}: {victim}, with {logged_steps(killed)} steps logged", flush=True)
        finish(killed, flags)

        weights = zip(load(killed)[0].parameters(), load(undisturbed)[0].parameters(), strict=True)
        checks = {
            "each step is logged once": [line["step"] for line in curve(killed)] == list(range(1, steps + 1)),
            "the metrics are identical": curve(killed) == curve(undisturbed),
            "the weights are bit-identical": all(torch.equal(*pair) for pair in weights),
        }
    print(f"killed {dict(victims)}; {within_a_save} kills left a save or a removal half done")
    for check, passed in checks.items():
        print(f"{'yes' if passed else 'NO '}  {check}")
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main())
