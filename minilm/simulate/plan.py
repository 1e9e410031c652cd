"""`minilm plan`: the quickest ways to run a global batch that fit the devices."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from minilm.config.model import divisors
from minilm.config.settings import SETTINGS, Config, may_pad_batch
from minilm.config.spec import Spec
from minilm.errors import InputError, log
from minilm.simulate.dry_run import Planned, usable_bytes, without_a_job
from minilm.simulate.estimates import assumptions, least_bytes, step_seconds
from minilm.simulate.report import Report

SEARCHED = ("batch_size", "accumulation_steps", "global_batch_size", "recompute", "parallel")
_LEANEST = {"batch_size": 1, "parallel": "fsdp", "recompute": "full"}
_WANTED, _MOST_DEVICES = 3, 4096


class Option(NamedTuple):
    spec: Spec
    seconds: float  # for a step, estimated
    report: Report


def search(config: Config) -> tuple[list[Option], Option | None, list[str]]:
    """Return the options, quickest first; if there are none, perhaps one on more devices; and what was assumed."""
    planned = without_a_job(config)
    config = planned.config
    if may_pad_batch(config):  # the commands will name their batch, which then has to divide
        padded = planned.resolve(replace(config, batch_size=1))
        config = replace(config, global_batch_size=padded.global_batch_size + padded.padding)
    if config.global_batch_size:  # the micro-batch is ours to choose, so it need not divide
        config = replace(config, batch_size=1, accumulation_steps=None)
    spec = planned.resolve(config)
    options = _best(spec, planned)
    more = None if options else _on_more_devices(spec, planned)
    return options, more, [*planned.notes, assumptions(planned.target)]


def _in_words(spec: Spec) -> str:
    return f"--batch_size {spec.batch_size} --recompute {spec.config.recompute} --parallel {spec.config.parallel}"


def _best(spec: Spec, planned: Planned) -> list[Option]:
    """Find the largest micro-batch that fits for each way to shard and recompute, and return the quickest few."""
    layout, target, given_shard_size = spec.layout, planned.target, spec.config.shard_size
    usable = usable_bytes(target, layout.world_size)
    per_rank = spec.global_batch_size // layout.dp
    sizes = layout.micro_batch_sizes(per_rank)
    modes = ["ddp"]
    if (given_shard_size or layout.dp_cp) > 1:
        modes = ["zero2", "fsdp"] if given_shard_size else ["ddp", "zero2", "fsdp"]
    ways = product(modes, SETTINGS["recompute"].metadata["choices"])
    families = [
        [planned.vary(spec, parallel=parallel, recompute=mode, batch_size=size) for size in sizes]
        for parallel, mode in ways
    ]
    families = [[each for each in family if least_bytes(each) <= usable] for family in families]

    reports: dict[int, Report] = {}  # of each family's last member, once that is known to fit
    with ThreadPoolExecutor(min(_WANTED, os.cpu_count() or 1)) as pool:
        while True:
            times = {index: step_seconds(family[-1], target) for index, family in enumerate(families) if family}
            leaders = sorted(times, key=lambda index: times[index])[:_WANTED]
            untried = [index for index in leaders if index not in reports]
            if not untried:
                return [Option(families[index][-1], times[index], reports[index]) for index in leaders]
            for each in (families[index][-1] for index in untried):
                log.warning("trying %s", _in_words(each))
            found = pool.map(lambda index: planned.report_on(families[index][-1]), untried)
            for index, report in zip(untried, found, strict=True):
                stalls = any(rank.cache_flushes for rank in report.ranks)
                if report.fits and not (stalls and len(families[index]) > 1):
                    reports[index] = report
                else:
                    families[index].pop()


def _on_more_devices(spec: Spec, planned: Planned) -> Option | None:
    """Find the fewest devices that fit the leanest settings, with a `dp` that divides the batch or is a power of 2."""
    total, given, target = spec.global_batch_size, spec.layout, planned.target
    degrees = {*divisors(total), *(2**power for power in range(_MOST_DEVICES.bit_length()))}
    missed = 0  # what the formula left out in the last dry run; more devices will not shrink that
    for dp in sorted(dp for dp in degrees if dp > given.dp):
        ranks, batch = dp * given.world_size // given.dp, given.micro_steps_from(math.ceil(total / dp)) * dp
        if ranks > _MOST_DEVICES:
            break
        try:
            candidate = planned.vary(spec, world_size=ranks, global_batch_size=batch, **_LEANEST)
        except InputError:  # the degrees that the user gave do not divide so many
            continue
        if least_bytes(candidate) + missed <= usable_bytes(target, ranks):
            log.warning("trying %s on %d devices", _in_words(candidate), ranks)
            report = planned.report_on(candidate)
            if report.fits:
                return Option(candidate, step_seconds(candidate, target), report)
            missed = max(rank.peak_allocated_bytes for rank in report.ranks) - least_bytes(candidate)
    return None
