"""Two DDP ranks against two independent processes: `torchrun --nproc_per_node 2 -m bench.two_ranks`.

Each process holds one trainer of each kind, and they take steps in turn.
"""

import os
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from unittest.mock import patch

from bench.timing import endless_run, seconds, show, spread
from bench.workloads import size_for, workload
from minilm.runtime.devices import find_device, tune_process
from minilm.runtime.group import Runtime

ROUNDS = 7


def main() -> None:
    tune_process()
    settings = workload("dense", size_for(find_device("auto"))) | {"compile": "true"}
    with ExitStack() as stack:
        with patch.dict(os.environ, WORLD_SIZE="1"):
            _, alone = stack.enter_context(endless_run(**settings))
        runtime = Runtime()
        folder = runtime.on_rank(0, lambda: stack.enter_context(TemporaryDirectory()))
        _, together = stack.enter_context(endless_run(**settings, out_dir=folder))

        def both_take(step: Callable[[], object]) -> float:
            runtime.on_all(lambda: None)  # so that they start together
            return statistics.mean(runtime.on_all(lambda: seconds(step, runtime.device)))

        ratios = [both_take(alone) / both_take(together) for _ in range(3 + ROUNDS)][3:]
    if runtime.is_main:
        print(f"DDP runs at {show(spread(ratios), '.1%')} of the speed of independent processes")


if __name__ == "__main__":
    main()
