"""A run's costs beside the devices' memory: time, money, disk, and the host's memory while it saves."""

import math
from dataclasses import dataclass

from minilm.config.hardware import Target, show_bytes
from minilm.config.spec import Spec
from minilm.simulate.estimates import NODE, step_seconds

# The least and the greatest error of `step_seconds` over the runs in bench/published_speed.py, and their number.
PUBLISHED_ERRORS, PUBLISHED_RUNS = (-0.23, 0.43), 12


@dataclass(frozen=True, kw_only=True)
class Budget:
    steps: int | None  # without a parent's; None without a length
    tokens: int | None  # in those steps, with any padding
    hours: float | None  # on the clock; None without a length, or a device whose speed is known
    device_hours: float | None
    cost: float | None
    checkpoint_bytes: int
    disk_bytes: int | None  # of the checkpoints that exist at one time; None if that depends on an unknown length
    save_host_bytes: int  # on the fullest machine

    def lines(self) -> list[str]:
        disk = "and all are kept" if self.disk_bytes is None else f"and at most {show_bytes(self.disk_bytes)} at a time"
        lines = [f"{self.steps:,} steps, {self.tokens:,} tokens"] if self.steps else []
        if self.hours is not None:
            times = [(self.hours, "hours"), (60 * self.hours, "minutes"), (3600 * self.hours, "seconds")]
            time = "{:,.0f} {}".format(*next((each for each in times if each[0] >= 5), times[-1]))
            cost = "" if self.cost is None else f", which cost {math.ceil(100 * self.cost) / 100:,.2f}"
            errors = "{:+.0%} to {:+.0%}".format(*PUBLISHED_ERRORS)
            lines += [
                f"about {time}: {_rounded(self.device_hours or 0)} device-hours{cost}",
                f"  this estimate is off by {errors} for {PUBLISHED_RUNS} published runs of other trainers",
            ]
        return [
            *lines,
            f"a checkpoint takes {show_bytes(self.checkpoint_bytes)} of disk, {disk}",
            f"a save takes {show_bytes(self.save_host_bytes)} of a machine's host memory",
        ]


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def budget(spec: Spec, target: Target | None, checkpoint_bytes: int, epoch_tokens: int | None = None) -> Budget:
    """Estimate a run's costs. The hours count only the steps, and need a named accelerator with a published speed."""
    layout, price, hours = spec.layout, spec.config.price_per_hour, None
    steps = spec.steps - spec.start.step if spec.max_steps or epoch_tokens else None
    if target and target.has_published_speed and steps:
        hours = steps * step_seconds(spec, target) / 3600
    device_hours = None if hours is None else hours * layout.world_size

    # The oldest checkpoint is deleted only once the newest is complete, and the best may be one more.
    saves = None
    if steps and isinstance(spec.config.save_interval, int):
        saves = -(-steps // (spec.config.save_interval or steps))
    limits = [limit for limit in (saves, spec.config.keep_checkpoints and spec.config.keep_checkpoints + 1) if limit]
    # Each part is copied by one of the ranks that hold it, and those of the first copy lie on the first machines.
    holders = max(layout.shard_size * layout.tp, layout.expert_shards) * layout.pp
    return Budget(
        steps=steps,
        tokens=steps and steps * spec.tokens_per_step,
        hours=hours,
        device_hours=device_hours,
        cost=None if device_hours is None or price is None else device_hours * price,
        checkpoint_bytes=checkpoint_bytes,
        disk_bytes=checkpoint_bytes * (min(limits) + 1) if limits else None,
        save_host_bytes=checkpoint_bytes * min(holders, NODE) // holders,
    )
