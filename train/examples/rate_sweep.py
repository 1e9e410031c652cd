"""A sweep of learning rates in one process. It takes the flags of `pretrain`; run it again to resume."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path

from minilm import Config, Diverged, Trainer

RATES = (0.003, 0.01, 0.03)


def final_loss(config: Config) -> float:
    try:
        Trainer(config).fit()
    except Diverged:
        return math.inf
    last_line = Path(config.out_dir, "metrics.jsonl").read_bytes().splitlines()[-1]
    return json.loads(last_line)["val_loss"]


if __name__ == "__main__":
    base = Config.from_args(["--out_dir", "out-sweep", "--max_steps", "50", "--log_interval", "0", *sys.argv[1:]])
    runs = {rate: replace(base, learning_rate=rate, out_dir=f"{base.out_dir}/{rate}") for rate in RATES}
    losses = {rate: final_loss(config) for rate, config in runs.items()}
    for rate, loss in losses.items():
        print(f"learning rate {rate:<6} validation loss {loss:.4f}" + "  best" * (loss == min(losses.values())))
    print(f"for the curves: minilm report {base.out_dir}/*")
