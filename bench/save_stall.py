"""How long a save holds up the training loop, beside `torch.save` of the same state, interleaved.

Further flags go to `minilm pretrain`. Steps are kept short by a tiny batch, which does not change the state.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from minilm import Config
from minilm.files import sync
from minilm.trainer.hooks import Hooks
from minilm.trainer.loop import TrainingLoop

ROUNDS, INTERVAL = 7, 4


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:  # here, since /tmp may be in memory
        flags = f"--preset minimind-26m --batch_size 1 --max_seq_len 64 --eval_tokens 64 --log_interval 0 \
            --max_steps {ROUNDS * INTERVAL + 3} --save_interval {INTERVAL}"
        loop = TrainingLoop(Config.from_args([*flags.split(), *sys.argv[1:], "--out_dir", folder]), Hooks())
        file = Path(folder, "plain.pt")
        names = ["stall of a save", "step beside the write", "other steps", "torch.save", "torch.save and fsync"]
        times: dict[str, list[float]] = {name: [] for name in names}

        asked = time.perf_counter()
        for stats in loop.start():
            step, phase = stats.step_time_ms / 1000, stats.step % INTERVAL
            if phase == 0:
                times["stall of a save"].append(time.perf_counter() - asked - step)
            elif stats.step > INTERVAL:
                times["step beside the write" if phase == 1 else "other steps"].append(step)
            if phase == INTERVAL - 1:
                state = [loop.state.model.module.state_dict(), *(each.state_dict() for each in loop.state.optimizers)]
                file.unlink(missing_ok=True)
                began = time.perf_counter()
                torch.save(state, file)
                times["torch.save"].append(time.perf_counter() - began)
                sync(file)
                times["torch.save and fsync"].append(time.perf_counter() - began)
            asked = time.perf_counter()

        print(f"\n{file.stat().st_size / 1e6:.0f} MB of state; median (least to most), in ms")
        for name, seconds in times.items():
            low, middle, high = (1000 * pick(seconds) for pick in (min, statistics.median, max))
            print(f"{name:24}{middle:7.0f} ({low:.0f} to {high:.0f})")


if __name__ == "__main__":
    main()
