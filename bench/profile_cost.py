"""What `--profile` adds to a step. Further flags go to `minilm pretrain`.

Two trainers take steps in turn. On a noisy machine that cannot resolve 1%, so the time inside the profiler's
own calls is added up too.
"""

import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from minilm import Config
from minilm.runtime.gauges import PHASES
from minilm.trainer.hooks import Hooks
from minilm.trainer.loop import TrainingLoop

STEPS, WARM_UP = 200, 20


def main() -> None:
    inside = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> None:
            began = time.perf_counter()
            function(*args, **options)
            inside[-1] += time.perf_counter() - began

        return call

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        flags = ["--max_steps", str(WARM_UP + STEPS + 1), "--eval_interval", "0", "--save_interval", "0", *sys.argv[1:]]
        plain, profiled = (
            TrainingLoop(Config.from_args([*flags, "--profile", on, "--out_dir", f"{folder}/{on}"]), Hooks())
            for on in ("0", "1")
        )
        for part, names in (
            (profiled.state.timer, "enter waiting end_step"),
            (profiled.logger, "step_ended report_usage"),
        ):
            for name in names.split():
                setattr(part, name, timed(getattr(part, name)))

        loops, ratios, covered = [plain.start(), profiled.start()], [], []
        seconds: list[list[float]] = [[], []]
        for step in range(WARM_UP + STEPS):
            inside.append(0)
            for index in (step % 2, 1 - step % 2):
                began = time.perf_counter()
                stats = next(loops[index])
                seconds[index].append(time.perf_counter() - began)
                if index and stats.data_time_ms is not None:
                    covered.append(sum(getattr(stats, f"{phase}_time_ms") for phase in PHASES) / 1000 / seconds[1][-1])
            ratios.append(seconds[1][-1] / seconds[0][-1] - 1)
        for loop in loops:
            loop.close()

    ratios, step_ms = ratios[WARM_UP:], 1000 * statistics.median(seconds[0])
    error = 1.96 * 1.25 * statistics.stdev(ratios) / STEPS**0.5  # of a median
    cost = sum(inside[-STEPS:]) / sum(seconds[1][-STEPS:])
    print(f"a step takes {step_ms:.1f} ms; with --profile {statistics.median(ratios):+.2%} ± {error:.2%} (median, 95%)")
    print(f"inside the profiler: {1000 * statistics.mean(inside[-STEPS:]):.2f} ms a step, or {cost:.3%}")
    if covered := covered[WARM_UP:]:
        print(f"the phases cover {min(covered):.2%} to {max(covered):.2%} of the time between steps")


if __name__ == "__main__":
    main()
