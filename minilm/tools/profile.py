"""`minilm profile`: a few steps that leave no run behind, and what they say about where the time goes."""

import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from minilm.config.hardware import Hardware
from minilm.config.settings import Config
from minilm.config.spec import Spec
from minilm.data.stream import BatchStream, Position
from minilm.errors import InputError, log, printable
from minilm.files import writing
from minilm.finetune.dpo import DPO, score_missing
from minilm.leaves import STAGES
from minilm.run.metrics import StepStats
from minilm.runtime.tracing import Operator, tracing
from minilm.trainer.build import build_state
from minilm.trainer.hooks import Hooks
from minilm.trainer.initialiser import find_initialiser
from minilm.trainer.profiler import Profile, Summary
from minilm.trainer.setup import ChooseMicroBatch, set_up
from minilm.trainer.step import train_steps
from minilm.trainer.stopping import explaining_failures, explaining_timeouts
from minilm.trainer.task import find_task
from minilm.trainer.terminal import header

_WARM_UP_STEPS, _TRACED_STEPS, _OPERATORS = 3, 2, 10
_TOLERATED = {"data": 0.1, "communication": 0.15, "optimizer": 0.2}  # fractions of a step


def profile_steps(config: Config, folder: Path, choose_micro_batch: ChooseMicroBatch | None = None) -> str | None:
    """Profile a few steps, write traces to `folder`, and return the text on rank 0. Every rank must call this."""
    if "reward" in STAGES[config.stage].flags:
        raise InputError(f"only `minilm {config.stage}` runs a reward; give that --profile")
    nowhere = folder / uuid.uuid4().hex  # a run in `out_dir` is neither resumed nor locked
    with explaining_timeouts(config.dist_timeout):
        config = replace(config, out_dir=str(nowhere), profile=True, eval_tokens=1)
        job = set_up(config, choose_micro_batch=choose_micro_batch)
    spec, runtime, initialiser = job.spec, job.runtime, find_initialiser(job.spec.config)
    task = find_task(spec.config)
    trace, snapshot = folder / f"trace-{runtime.rank}.json", folder / f"memory-{runtime.rank}.pickle"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        snapshot.unlink(missing_ok=True)

    stream = replace(job.batch_stream(), epochs=None)
    with explaining_failures(spec, runtime), closing(stream.batches(Position())) as batches:
        profile = Profile(spec, runtime)
        state = build_state(spec, runtime)
        initialiser.fill(state, job, Hooks())
        if isinstance(task, DPO):
            with closing(replace(stream).batches(Position())) as ahead:
                needed = islice(ahead, _WARM_UP_STEPS + spec.config.profile_interval + _TRACED_STEPS + 1)
                score_missing(job, state, (batch for batch, _ in needed), lambda: None)
        steps = (step.stats for step in train_steps(state, batches))
        timed = list(_announced(steps, _WARM_UP_STEPS + spec.config.profile_interval, "timing", runtime.is_main))
        for stats, ms in zip(timed, state.timer.read(wait=True), strict=True):
            profile.fill_in(stats, ms, is_warm=stats.step > _WARM_UP_STEPS)
        summary = profile.take()
        state.timer.labelling = True
        with writing(trace), tracing(runtime.device, trace, snapshot) as operators:
            list(_announced(steps, _TRACED_STEPS, "tracing", runtime.is_main))
    if runtime.is_main:
        log.warning("reading data alone")
    supply = _supply(stream)
    if not runtime.is_main or summary is None:
        return None

    lines = header(job, state.model.size, initialiser.describe(state), task.describe_data(job))
    labelled = {line.partition(" ")[0]: printable(line) for line in lines}
    model, data, batch, device = (labelled[label] for label in ("model", "data", "batch", "device"))
    files = f"trace    {trace}, for ui.perfetto.dev"
    if snapshot.exists():
        files += f"\nmemory   {snapshot}, for pytorch.org/memory_viz"
    blocks = [
        "\n".join([model, re.sub("; (no )?validation.*", "", data), batch, device]),
        f"{summary}\n  {'data alone':18}{supply:,.0f} tokens/s",
        _costliest(operators),
        files,
        verdict(summary, supply, spec, runtime.hardware, all(source.tokenised for source in stream.sources)),
    ]
    return "\n\n".join(blocks)


def _announced(steps: Iterator[StepStats], count: int, work: str, speaks: bool) -> Iterable[StepStats]:
    """Take `count` steps with a progress bar on stderr, which logs get too. The first step may compile for minutes."""
    return tqdm(islice(steps, count), work, count, leave=False, disable=not speaks, mininterval=1, unit="step")


def _costliest(operators: list[Operator]) -> str:
    total, lines = sum(each.ms for each in operators) or 1, ["costliest operators, per step"]
    for name, ms, calls in sorted(operators, key=lambda each: -each.ms)[:_OPERATORS]:
        lines.append(f"  {name[:58]:58}{ms / _TRACED_STEPS:9,.1f} ms{ms / total:7.1%}{calls // _TRACED_STEPS:7,} calls")
    return "\n".join(lines)


def _supply(stream: BatchStream) -> float:
    """Measure tokens per second of reading alone. A few steps can live on what was read ahead, and hide slow data."""
    with closing(stream.batches(Position())) as batches:
        windows = ((sum(each.window for each in position.sources), time.perf_counter()) for _, position in batches)
        first, began = next(each for each in windows if each[0] > 0)
        last = first + 2 * (stream.num_workers + 1) * stream.world_size  # twice what is in hand at any time
        count, ended = next((count, now) for count, (window, now) in enumerate(windows, 1) if window >= last)
    return count * stream.global_batch_size * stream.packer.seq_len / (ended - began)


def verdict(summary: Summary, supply: float, spec: Spec, hardware: Hardware, tokenised: bool) -> str:
    """Say what bounds a step and what to try. It goes by the slowest rank, whose waits are pure communication."""
    ms = summary.ranks[summary.slowest]
    fractions = {
        "data": max(ms["data"] / summary.step_ms, 1 - supply / summary.tokens_per_s),
        "communication": ms["waiting"] / summary.step_ms,
        "optimizer": ms["optimizer"] / summary.step_ms,
    }
    bound = max(fractions, key=lambda name: fractions[name] / _TOLERATED[name])
    if fractions[bound] < _TOLERATED[bound]:
        computing = (ms["forward"] + ms["backward"]) / summary.step_ms
        axes = [f"--{axis}" for axis in spec.layout.axes if axis != "pp"]
        if axes:
            return (
                f"forward and backward take {computing:.0%} of a step, the exchanges of {' and '.join(axes)} included. "
                f"If collectives lead the operators above, try a lower degree; else {_for_compute(spec, hardware)}"
            )
        return f"compute-bound: forward and backward take {computing:.0%} of a step. Try {_for_compute(spec, hardware)}"

    if bound == "data":
        advice = f"--num_workers {spec.config.num_workers + 1}"
        advice += ", or a faster disk" if tokenised else ", or --data_path with the token files of `minilm prepare`"
    elif bound == "communication" and spec.layout.shard_size > 1 and spec.layout.pp == 1:
        lighter = "ddp" if spec.layout.zero2 else "zero2"
        if spec.layout.zero2 and spec.config.shard_size:
            lighter += " without --shard_size"
        advice = f"--parallel {lighter} if the model fits, else --batch_size {2 * spec.batch_size}"
    else:
        advice = f"--global_batch_size {4 * spec.global_batch_size}, which does that work less often"
    return f"{bound}-bound: that takes {fractions[bound]:.0%} of a step. Try {advice}"


def _for_compute(spec: Spec, hardware: Hardware) -> str:
    fastest = hardware.fastest_dtype
    if (spec.dtype == "float32") != (fastest == "float32"):
        return f"--dtype {fastest}"
    if not spec.config.use_flash_attn:
        return "--use_flash_attn true"
    if spec.config.recompute != "none":
        return f"--recompute {'selective' if spec.config.recompute == 'full' else 'none'}, if memory allows"
    if not spec.compile and hardware.compiling_repays(flops=1e30):
        return "--compile true"
    return f"--batch_size {2 * spec.batch_size}, if memory allows"
