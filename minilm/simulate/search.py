"""`minilm plan`: the quickest ways to run a global batch that fit the devices."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from minilm.config import Config
from minilm.config.model import divisors
from minilm.config.settings import SETTINGS, batch_sizes, derived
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
    sizes = divisors(batch_sizes(config, ranks)[1] // ranks)
    ways = product(
        SETTINGS["parallel"].metadata["choices"] if ranks > 1 else ["ddp"], SETTINGS["recompute"].metadata["choices"]
    )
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
    """The leanest settings on the fewest devices: a power of two, or a number that divides the global batch."""
    total = config.global_batch_size or 1
    counts = {*divisors(total), *(2**power for power in range(_MOST_DEVICES.bit_length()))}

    def leanest(ranks: int) -> Config:
        batch = -(-total // ranks) * ranks
        return replace(
            config, world_size=ranks, global_batch_size=batch, batch_size=1, parallel="fsdp", recompute="full"
        )

    missed = 0  # what the formula left out in the last dry run; more devices will not shrink that
    for ranks in sorted(count for count in counts if (config.world_size or 1) < count <= _MOST_DEVICES):
        candidate = leanest(ranks)
        if least_bytes(candidate) + missed <= usable_bytes(target, ranks):
            if (report := dry_run(candidate)).fits:
                return Option(candidate, step_seconds(candidate, target), report)
            missed = report.ranks[0].peak_allocated_bytes - least_bytes(candidate)
    return None
