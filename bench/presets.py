"""A preset as a user gets it, with no flag for the batch, beside the peer at its best on the same global batch."""

import gc
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bench.peer import Peer, Style, fast_styles
from bench.timing import batches_of, endless_run, seconds
from minilm import Config
from minilm.batch import Batch
from minilm.config.model import divisors
from minilm.runtime import gauges
from minilm.runtime.devices import is_out_of_memory

NAMES = ("gpt2-124m", "minimind-moe", "tinyllama-1b", "minimind-64m")
_SECONDS, _MOST_STEPS = 5, 10  # to time each for; one step at least


def measure(flags: Sequence[str]) -> dict[str, Any]:
    """They run one after the other, since either may fill the device."""
    torch.compiler.reset()
    with endless_run(*flags, "--compile", "true") as (loop, step):
        spec, device, hardware = loop.spec, loop.runtime.device, loop.runtime.hardware
        (batch,) = batches_of(loop.job, 1, spec.global_batch_size)
        start = seconds(step, device)
        while loop.state.step < 30 and loop.progress.stats and loop.progress.stats.skipped:  # the loss scale is falling
            step()
        ours = _step_seconds(step, device)
        if loop.progress.stats is None or loop.progress.stats.skipped:
            raise RuntimeError("a timed step was skipped, so its time means nothing")
        memory = gauges.memory(device)
    del loop, step

    config, trials = spec.as_config(), {}
    for style in fast_styles(config, hardware):
        trials[str(style)] = _peer_seconds(config, style, batch, device)
    theirs = min((each for each in trials.values() if isinstance(each, float)), default=None)
    if theirs is None:
        raise RuntimeError(f"the peer runs in no style: {trials}")
    peak, _ = gauges.peak_flops(device, getattr(torch, spec.dtype))
    return {
        "tokens_per_step": spec.tokens_per_step,
        "batch_size": spec.batch_size,
        "tokens_per_s": spec.tokens_per_step / ours,
        "peer_tokens_per_s": spec.tokens_per_step / theirs,
        "speed_over_peer": theirs / ours,
        "mfu": spec.tokens_per_step * spec.model.flops_per_token / ours / peak,
        "first_step_seconds": start,
        "peer_trial_seconds": trials,
        "memory": memory,
    }


def _step_seconds(step: Any, device: torch.device) -> float:
    times = [seconds(step, device)]
    while sum(times) < _SECONDS and len(times) < _MOST_STEPS:
        times.append(seconds(step, device))
    return statistics.median(times)


def _peer_seconds(config: Config, style: Style, batch: Batch, device: torch.device) -> float | str:
    """With minilm's micro-batch, or the largest below it that fits. A text says why it did not run."""
    for size in reversed(divisors(config.batch_size)):
        gc.collect()
        try:
            return _time_peer(config, replace(style, batch_size=size), batch, device)
        except Exception as error:  # also a style that this device or release lacks
            if not is_out_of_memory(error):
                return f"failed: {error}".partition("\n")[0]
    return "failed: out of memory"


def _time_peer(config: Config, style: Style, batch: Batch, device: torch.device) -> float:
    peer = Peer(config, style, device)
    for _ in range(2):  # to compile, and to make the optimizer's state
        peer.step(batch.split(2 * (style.batch_size or 1))[0])
    return _step_seconds(partial(peer.step, batch), device)


def line(name: str, figures: dict[str, Any]) -> str:
    return (
        f"{name:14}{figures['tokens_per_s']:12,.0f} tokens/s, MFU {figures['mfu']:.1%}, "
        f"{figures['speed_over_peer']:.2f} times the peer; "
        f"{figures['tokens_per_step']:,} tokens a step in micro-batches of {figures['batch_size']}"
    )
