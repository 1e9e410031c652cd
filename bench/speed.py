"""`make bench`: minilm's Trainer and the peer take steps in turn, so that the machine's moods hit them alike."""

import argparse
import gc
import json
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
import transformers
from torch import Tensor

from bench.peer import Peer, Style, fast_styles
from bench.timing import batches_of, endless_run, peak_bytes, seconds, show, spread
from bench.workloads import SIZES, size_for, workload
from minilm import Config, InputError
from minilm.batch import Batch
from minilm.config.hardware import published_peak, show_bytes
from minilm.config.model import model_config
from minilm.config.settings import SETTINGS
from minilm.model.custom import optimizer_groups
from minilm.optim.optimizer import default_optimizers
from minilm.runtime import gauges
from minilm.runtime.devices import tune_process
from minilm.runtime.group import Runtime
from minilm.trainer.step import TrainState, held_tensors

MUON_TOKENS = 32_768


def measure(name: str, size: str, runtime: Runtime, rounds: int, dtype: str) -> dict[str, Any]:
    device = runtime.device
    torch.compiler.reset()
    gc.collect()  # earlier models
    with endless_run(**workload(name, size), device=str(device), dtype=dtype, compile="true") as (loop, step):
        config, state = loop.spec.as_config(), loop.state
        batches = batches_of(loop.job, 4, config.batch_size)
        first = {"minilm": seconds(step, device)}
        for _ in range(
            12 if config.dtype == "float16" else 2
        ):  # past the memory's measurement and the loss scale's fall
            step()
        state.model.zero_grad()
        best, first["best"], trials = _fastest_peer(config, runtime, batches)
        stock = Peer(config, Style(batch_size=1 if size == "large-gpu" else None), device)
        stock.step(batches[0])

        stats, losses, feed = [], [], cycle(batches)
        work: dict[str, Callable[[], object]] = {
            "minilm": lambda: stats.append(step()),
            "best": lambda: losses.append(best.step(next(feed))),
            "stock": lambda: losses.append(stock.step(next(feed))),
        }
        side = 256 if size == "tiny" else 2048 if runtime.hardware.is_host else 8192
        square = torch.randn(side, side, device=device).to(getattr(torch, config.dtype))
        work["matmul"] = lambda: square @ square
        work["matmul"]()

        gradients = _time_spent_in(state.model, "forward_backward", device)
        norms = _time_spent_in(state.model, "grad_norm", device)
        clips = _time_spent_in(state.model, "scale_gradients", device)
        steps = _time_spent_in(state.optimizers, "step", device)
        times: dict[str, list[float]] = {label: [] for label in work}
        for turn in range(rounds):
            for label in list(work)[:: -1 if turn % 2 else 1]:
                times[label].append(seconds(work[label], device))
                state.model.zero_grad()  # as the next step would, and the peers need the room
        if any(each.skipped for each in stats) or not torch.stack(losses).isfinite().all():
            raise RuntimeError("a timed step was skipped or had no finite loss, so its time means nothing")
        updates = sum(clips + steps) / rounds
        bookkeeping = 1 - sum(gradients + norms + clips + steps) / sum(times["minilm"])
        held: dict[str, Callable[[], Iterable[Tensor]]] = {
            "minilm": partial(held_tensors, state),
            "best": best.held_tensors,
            "stock": stock.held_tensors,
        }
        peaks = {label: peak_bytes(work[label], held[label](), runtime) for label in reversed(held)}
        muon = _muon_seconds(state)

    tokens, ours = config.batch_size * config.max_seq_len, statistics.median(times["minilm"])
    flops, matmul = tokens * model_config(config).flops_per_token, 2 * side**3
    published = published_peak(device_name(device))

    def over_ours(label: str, factor: float = 1) -> dict[str, float]:
        return spread([factor * theirs / own for theirs, own in zip(times[label], times["minilm"], strict=True)])

    return {
        "settings": workload(name, size) | {"dtype": config.dtype},
        "peers": {"best": str(best.style), "stock": str(stock.style)},
        "peer_trial_seconds": trials,
        "tokens_per_s": {label: spread([tokens / each for each in times[label]]) for label in held},
        "speed_over": {label: over_ours(label) for label in ("best", "stock")},
        "matmul_flops_per_s": spread([matmul / each for each in times["matmul"]]),
        "share_of_matmul_rate": over_ours("matmul", flops / matmul),
        "mfu": published and flops / ours / published,
        "peak_bytes": peaks,
        "compile_seconds": {label: max(0, first[label] - statistics.median(times[label])) for label in first},
        "muon_share": muon / (muon + (ours - updates) * MUON_TOKENS / tokens),
        "bookkeeping_share": bookkeeping,
    }


def _fastest_peer(config: Config, runtime: Runtime, batches: list[Batch]) -> tuple[Peer, float, dict[str, float | str]]:
    """Also the time of its first step, and how each style did."""
    device = runtime.device
    found: list[tuple[float, float, Peer]] = []  # at most one, since a device has room for few
    trials: dict[str, float | str] = {}
    for style in fast_styles(config, runtime.hardware):
        try:
            peer = Peer(config, style, device)
            first, *later = (seconds(partial(peer.step, batch), device) for batch in batches[:3])
        except Exception as error:  # a style that this device or release lacks
            trials[str(style)] = f"failed: {error}".partition("\n")[0]
            continue
        trials[str(style)] = min(later)
        found = [min([*found, (min(later), first, peer)], key=lambda each: each[0])]
    if not found:
        raise RuntimeError(f"the peer runs in no style: {trials}")
    return found[0][2], found[0][1], trials


def _time_spent_in(owner: object, name: str, device: torch.device) -> list[float]:
    """Grows with each call of that method. What none of them covers is data, the guard and logging."""
    spent: list[float] = []
    method = getattr(owner, name)

    def timed(*args: Any) -> Any:
        began, result = time.perf_counter(), method(*args)
        gauges.marker(device)().synchronize()
        spent.append(time.perf_counter() - began)
        return result

    setattr(owner, name, timed)
    return spent


def _muon_seconds(state: TrainState) -> float:
    for parameter in state.model.parameters.values():
        parameter.grad = torch.randn_like(parameter)
    muon = default_optimizers(
        optimizer_groups(state.model.module),
        replace(state.spec, config=replace(state.spec.config, optimizer="muon")),
        state.runtime,
    )[0]
    return min(seconds(muon.step, state.runtime.device) for _ in range(2))


def device_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else platform.machine() + " CPU"


def benchmark(runtime: Runtime, size: str, names: Iterable[str], rounds: int, dtype: str = "auto") -> dict[str, Any]:
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    machine = {"device": device_name(runtime.device), "threads": torch.get_num_threads(), **versions}
    return {"machine": machine, "workloads": {name: measure(name, size, runtime, rounds, dtype) for name in names}}


def table(result: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {value}" for name, value in result["machine"].items())]
    lines.append("Each figure is the median of the rounds, with their range.")
    for name, each in result["workloads"].items():
        peaks, rate = each["peak_bytes"], {key: value / 1e9 for key, value in each["matmul_flops_per_s"].items()}
        rows = {f"the {label} peer": style for label, style in each["peers"].items()}
        if failed := [style for style, trial in each["peer_trial_seconds"].items() if isinstance(trial, str)]:
            rows["styles that failed"] = "; ".join(failed)
        rows |= {f"tokens/s, {label}": show(figure, ",.0f") for label, figure in each["tokens_per_s"].items()}
        rows |= {f"minilm over {label}": show(figure) for label, figure in each["speed_over"].items()}
        rows["matmul ceiling, GFLOP/s"] = show(rate, ",.1f")
        rows["minilm's share of it"] = show(each["share_of_matmul_rate"], ".0%")
        if each["mfu"]:
            rows["MFU"] = f"{each['mfu']:.1%}"
        if peaks["minilm"]:
            rows["peak memory"] = ", ".join(f"{label} {show_bytes(size)}" for label, size in reversed(peaks.items()))
            rows["minilm's over the best's"] = f"{peaks['minilm'] / peaks['best']:.2f}"
        rows["compiling, not counted"] = ", ".join(
            f"{who} {time:.0f} s" for who, time in each["compile_seconds"].items()
        )
        rows[f"Muon at {MUON_TOKENS:,} tokens"] = f"{each['muon_share']:.1%} of a step"
        rows["data, guard and logging"] = f"{each['bookkeeping_share']:.2%} of a step"
        lines += ["", f"{name}, {each['settings']['dtype']}", *(f"  {label:27}{text}" for label, text in rows.items())]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", choices=SIZES, help="by default one that suits the device")
    parser.add_argument("--workloads", nargs="+", choices=["dense", "moe"], default=["dense", "moe"])
    parser.add_argument(
        "--dtype",
        choices=SETTINGS["dtype"].metadata["choices"],
        default="auto",
        help="of minilm, the best peer and the matmul",
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1, help="of the CPU")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    try:
        runtime = Runtime(options.device)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    tune_process()  # as `minilm pretrain` does; the peers gain by it too, TF32 included
    torch.set_num_threads(options.threads)
    print("compiling and timing; this takes some minutes", file=sys.stderr)
    size = options.size or size_for(runtime.device)
    result = benchmark(runtime, size, options.workloads, options.rounds, options.dtype)
    print(json.dumps(result) if options.json else table(result))


if __name__ == "__main__":
    main()
