"""`minilm profile`: a few steps that leave no run behind, and what they say about where the time goes."""

import time
import uuid
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

from minilm.config import Config
from minilm.data.stream import BatchStream, Position
from minilm.profiler import Summary
from minilm.runtime import Runtime
from minilm.runtime.tracing import Operator, tracing
from minilm.storage import writing
from minilm.trainer import Trainer
from minilm.trainer.memory import explaining_out_of_memory, explaining_timeouts

_WARM_UP_STEPS, _TRACED_STEPS, _OPERATORS = 3, 2, 10
_TOLERATED = {"data": 0.1, "communication": 0.15, "optimizer": 0.2}  # shares of a step


def diagnose(config: Config, folder: Path) -> str | None:
    """Collective. The main rank gets the text; each leaves its trace in `folder`."""
    nowhere = folder / uuid.uuid4().hex  # a run in `out_dir` is neither resumed nor locked
    trainer = Trainer(replace(config, out_dir=str(nowhere), profile=True, eval_tokens=1))
    config, runtime = trainer._config, trainer._runtime
    trace, snapshot = folder / f"trace-{runtime.rank}.json", folder / f"memory-{runtime.rank}.pickle"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        snapshot.unlink(missing_ok=True)

    stream, profile, timer = replace(trainer._stream, epochs=None), trainer._profile, trainer._learner.timer
    with (
        closing(stream.batches(Position())) as batches,
        runtime.abandoned_on_failure(),
        explaining_out_of_memory(config),
        explaining_timeouts(config),
    ):
        steps = (step.stats for step in trainer._loop.run(batches))
        timed = list(islice(steps, _WARM_UP_STEPS + config.profile_interval))
        for stats, ms in list(zip(timed, timer.read(wait=True), strict=True))[_WARM_UP_STEPS:]:
            profile.add(stats.step, ms)
        summary, timer.labelling = profile.take(), True
        with writing(trace), tracing(runtime.device, trace, snapshot) as operators:
            list(islice(steps, _TRACED_STEPS))
    supply = _supply(stream)
    if not runtime.is_main or summary is None:
        return None

    files = [f"trace    {trace}, for ui.perfetto.dev"] + [
        f"memory   {snapshot}, for pytorch.org/memory_viz"
    ] * snapshot.exists()
    blocks = [
        trainer._console.header(trainer._learner.size, "model", "data", "batch", "device"),
        f"{summary}\n  {'data alone':18}{supply:,.0f} tokens/s",
        _costliest(operators),
        "\n".join(files),
        verdict(summary, supply, config, runtime, all(source.tokenised for source in stream.sources)),
    ]
    return "\n\n".join(blocks)


def _costliest(operators: list[Operator]) -> str:
    total, lines = sum(each.ms for each in operators) or 1, ["costliest operators, per step"]
    for name, ms, calls in sorted(operators, key=lambda each: -each.ms)[:_OPERATORS]:
        lines.append(f"  {name[:58]:58}{ms / _TRACED_STEPS:9,.1f} ms{ms / total:7.1%}{calls // _TRACED_STEPS:7,} calls")
    return "\n".join(lines)


def _supply(stream: BatchStream) -> float:
    """Tokens a second with nothing to wait for. A few steps can live on what was read ahead, and never show it."""
    with closing(stream.batches(Position())) as batches:
        windows = ((sum(place.window for place in position.places), time.perf_counter()) for _, position in batches)
        first, began = next(each for each in windows if each[0] > 0)
        last = first + 2 * (stream.num_workers + 1) * stream.world_size  # twice what is in hand at any time
        count, ended = next((count, now) for count, (window, now) in enumerate(windows, 1) if window >= last)
    return count * stream.global_batch_size * stream.seq_len / (ended - began)


def verdict(summary: Summary, supply: float, config: Config, runtime: Runtime, tokenised: bool) -> str:
    """By the slowest rank, whose wait is the communication itself and not another rank's delay."""
    ms = summary.ranks[summary.slowest]
    shares = {
        "data": max(ms["data"] / summary.step_ms, 1 - supply / summary.tokens_per_s),
        "communication": ms["waiting"] / summary.step_ms,
        "optimizer": ms["optimizer"] / summary.step_ms,
    }
    bound = max(shares, key=lambda name: shares[name] / _TOLERATED[name])
    if shares[bound] < _TOLERATED[bound]:
        computing = (ms["forward"] + ms["backward"]) / summary.step_ms
        if axes := [f"--{axis}" for axis in runtime.layout.axes if axis != "pp"]:
            return (
                f"forward and backward take {computing:.0%} of a step, the exchanges of {' and '.join(axes)} included. "
                f"If collectives lead the operators above, try a lower degree; else {_for_compute(config, runtime)}"
            )
        return (
            f"compute-bound: forward and backward take {computing:.0%} of a step. Try {_for_compute(config, runtime)}"
        )

    accumulate = f"--global_batch_size {4 * (config.global_batch_size or 0)}"
    if bound == "data":
        advice = f"--num_workers {config.num_workers + 1}"
        advice += ", or a faster disk" if tokenised else ", or --data_path with the token files of `minilm prepare`"
    elif bound == "communication" and runtime.layout.shards > 1 and runtime.layout.pp == 1:
        lighter = "zero2" if config.parallel != "zero2" else "ddp" + " without --shard_size" * bool(config.shard_size)
        advice = f"--parallel {lighter} if the model fits, else --batch_size {2 * config.batch_size}"
    else:
        advice = f"{accumulate}, which does that work less often"
    return f"{bound}-bound: that takes {shares[bound]:.0%} of a step. Try {advice}"


def _for_compute(config: Config, runtime: Runtime) -> str:
    fastest = runtime.hardware.fastest_dtype
    if (config.dtype == "float32") != (fastest == "float32"):
        return f"--dtype {fastest}"
    if not config.use_flash_attn:
        return "--use_flash_attn true"
    if config.recompute != "none":
        return f"--recompute {'selective' if config.recompute == 'full' else 'none'}, if memory allows"
    if config.compile != "true" and runtime.hardware.compiling_repays(flops=1e30):
        return "--compile true"
    return f"--batch_size {2 * config.batch_size}, if memory allows"
