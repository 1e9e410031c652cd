"""Each axis on CPU processes: real peak memory beside the dry run's, and bytes sent beside the theory.

`python -m bench.layouts`. Bytes are counted from the collectives that a step calls, as a ring would send them.
"""

import io
import logging
import multiprocessing
import os
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import accumulate, islice
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minilm import Config, Trainer, dry_run
from minilm.config.hardware import MIB
from minilm.config.spec import resolve
from minilm.simulate.estimates import bytes_sent

# AdamW, since the theory leaves out Muon's exchange.
SETTINGS: dict[str, Any] = {"dim": 256, "n_layers": 4, "n_heads": 8, "ffn_dim": 704, "vocab_size": 2048}
SETTINGS |= {"max_seq_len": 128, "batch_size": 2, "global_batch_size": 16, "optimizer": "adamw", "max_steps": 10}
SETTINGS |= {"device": "cpu", "dtype": "float32", "compile": "false", "num_workers": 0, "eval_tokens": 1}
LAYOUTS: list[tuple[int, dict[str, Any]]] = [
    (1, {}),
    (2, {"parallel": "ddp"}),
    (2, {"parallel": "zero2"}),
    (2, {"parallel": "fsdp"}),
    (4, {"shard_size": 2}),
    (2, {"tp": 2}),
    (2, {"cp": 2}),
    (2, {"cp": 2, "cp_method": "ring"}),
    (2, {"pp": 2}),
    (2, {"pp": 2, "pp_schedule": "interleaved"}),
    (2, {"pp": 2, "pp_schedule": "dualpipev"}),
    (2, {"use_moe": True}),
    (2, {"use_moe": True, "ep": 2}),
    (2, {"use_moe": True, "ep": 2, "tp": 2}),
]


class Traffic(TorchDispatchMode):
    """Adds up what this rank sends."""

    sent = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            named = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
            group, name = dist.ProcessGroup.unbox(named["process_group"]), func.__name__
            sizes = [each.nbytes for each in tree_leaves(args) if isinstance(each, Tensor)]
            if name.startswith("send"):
                self.sent += sum(sizes)
            elif name.startswith("alltoall") and (rows := named["input_split_sizes"]):
                self.sent += named["input"].nbytes * (1 - rows[group.rank()] / (sum(rows) or 1))
            elif not name.startswith("recv"):
                self.sent += (1 + name.startswith("allreduce")) * max(sizes) * (1 - 1 / group.size())
        return func(*args, **kwargs or {})


def let_gloo_finish_first() -> None:
    """The profiler does not see a tensor freed on gloo's threads, so leave the last reference to this one."""
    wait = dist.Work.wait

    def wait_longer(*args: Any) -> bool:
        done = wait(*args)
        time.sleep(0.02)
        return done

    dist.Work.wait = wait_longer  # type: ignore[assignment]


def real_peak(config: Config, hooks: dict[str, Any], count: int = 3) -> tuple[int, Any]:
    """Of tensors in the first steps, by `torch.profiler`; and the steps that follow."""
    let_gloo_finish_first()
    # On a CPU with bfloat16 instructions oneDNN takes scratch space, which a dry run does not model.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    with torch.profiler.profile(profile_memory=True) as profile:
        steps = Trainer(config, **hooks).steps()
        with torch.profiler.record_function("steps"):
            assert not all(stats.skipped for stats in list(islice(steps, count)))
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(index for index, event in enumerate(events) if event.name() == "steps")
    return max(list(accumulate(event.nbytes() for event in events))[start:]), steps


def measure(config: Config, count: int, environment: dict[str, str]) -> tuple[int, float]:
    with patch.dict(os.environ, environment), redirect_stdout(io.StringIO()):
        torch.set_num_threads(1)
        logging.disable()
        peak, steps = real_peak(config, {}, count)
        with Traffic() as traffic:
            next(steps)
        steps.close()
    return peak, traffic.sent


def on_ranks(ranks: int, config: Config, steps: int = 3) -> list[tuple[int, float]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(partial(measure, config, steps), [job | {"RANK": str(rank)} for rank in range(ranks)]))


def main() -> None:
    print(f"{'MiB':40}{'real peak, by rank':>32}{'dry run':>16}{'sent a step':>13}{'theory':>9}")
    for ranks, flags in LAYOUTS:
        with TemporaryDirectory() as folder:
            config = Config(**SETTINGS | flags, out_dir=folder)
            peaks, sent = zip(*on_ranks(ranks, config), strict=True)
        simulated = [each.peak_allocated_bytes for each in dry_run(config, world_size=ranks).ranks]
        theory = bytes_sent(resolve(config, ranks))
        name = f"{ranks} x " + " ".join(f"--{name} {value}" for name, value in flags.items())
        real, dry = (", ".join(f"{size / MIB:.2f}" for size in sizes) for sizes in (peaks, simulated))
        print(f"{name:40}{real:>32}{dry:>16}{statistics.mean(sent) / MIB:13.2f}{theory / MIB:9.2f}", flush=True)


if __name__ == "__main__":
    main()
