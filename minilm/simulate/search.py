"""`minilm plan`: the quickest ways to run a global batch that fit the devices."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from minilm.config import Config
from minilm.config.layout import derived, layout_of
from minilm.config.model import divisors
from minilm.config.settings import SETTINGS
from minilm.errors import InputError
from minilm.simulate.dry_run import dry_run, settle, usable_bytes
from minilm.simulate.estimates import assumptions, least_bytes, step_seconds
from minilm.simulate.report import Report
from minilm.targets import Target

SEARCHED = ("batch_size", "accumulation_steps", "global_batch_size", "recompute", "parallel")
_WANTED, _MOST_DEVICES = 3, 4096


class Option(NamedTuple):
    config: Config
    seconds: float  # for a step, estimated
    report: Report


@dataclass
class Findings:
    options: list[Option]  # the quickest first
    on_more_devices: Option | None  # if there are none
    notes: list[str]


def search(config: Config) -> Findings:
    config, target, notes = settle(config)
    ranks = config.world_size or 1
    if config.global_batch_size:  # the micro-batch is ours to choose, so it need not divide
        config = replace(config, batch_size=1, accumulation_steps=None)
    config = derived(config, ranks)
    options = _best(config, target)
    more = None if options else _on_more_devices(config, target)
    return Findings(options, more, [*notes, assumptions(target)])


def _best(config: Config, target: Target) -> list[Option]:
    """For each way to shard and recompute, the largest micro-batch that fits; and of those the quickest."""
    ranks, usable = config.world_size or 1, usable_bytes(target, config.world_size or 1)
    layout = layout_of(config, ranks)
    share = (config.global_batch_size or 0) // layout.data_ranks
    sizes = [size for size in divisors(share) if size <= share // layout.pp]
    can_shard = (config.shard_size or layout.copies) > 1
    modes = ["ddp"] * (not can_shard or not config.shard_size) + ["zero2", "fsdp"] * can_shard
    ways = product(modes, SETTINGS["recompute"].metadata["choices"])
    families = [
        [replace(config, parallel=parallel, recompute=mode, batch_size=size) for size in sizes]
        for parallel, mode in ways
    ]
    families = [[each for each in family if least_bytes(each) <= usable] for family in families]

    reports: dict[int, Report] = {}  # of each family's last member, once that is known to fit
    with ThreadPoolExecutor(min(_WANTED, os.cpu_count() or 1)) as pool:
        while True:
            times = {index: step_seconds(family[-1], target) for index, family in enumerate(families) if family}
            leaders = sorted(times, key=lambda index: times[index])[:_WANTED]
            if not (untried := [index for index in leaders if index not in reports]):
                return [Option(families[index][-1], times[index], reports[index]) for index in leaders]
            for index, report in zip(untried, pool.map(dry_run, [families[each][-1] for each in untried]), strict=True):
                stalls = any(rank.cache_flushes for rank in report.ranks)
                if report.fits and not (stalls and len(families[index]) > 1):
                    reports[index] = report
                else:
                    families[index].pop()


def _on_more_devices(config: Config, target: Target) -> Option | None:
    """The leanest settings on the fewest devices: data-parallel ranks that divide the batch, or a power of 2."""
    total, given = config.global_batch_size or 1, layout_of(config, config.world_size or 1)
    counts = {*divisors(total), *(2**power for power in range(_MOST_DEVICES.bit_length()))}
    missed = 0  # what the formula left out in the last dry run; more devices will not shrink that
    for count in sorted(count for count in counts if count > given.data_ranks):
        ranks, batch = count * given.world_size // given.data_ranks, max(given.pp, -(-total // count)) * count
        lean: dict[str, Any] = {"batch_size": 1, "parallel": "fsdp", "recompute": "full"}
        try:
            candidate = derived(replace(config, world_size=ranks, global_batch_size=batch, **lean), ranks)
        except InputError:  # the degrees that the user gave do not divide so many
            continue
        if ranks > _MOST_DEVICES:
            break
        if least_bytes(candidate) + missed <= usable_bytes(target, ranks):
            if (report := dry_run(candidate)).fits:
                return Option(candidate, step_seconds(candidate, target), report)
            missed = max(rank.peak_allocated_bytes for rank in report.ranks) - least_bytes(candidate)
    return None
