"""What sharding and recomputation save, by dry runs on any machine. It takes the flags of `pretrain`."""

import sys
from dataclasses import replace
from typing import Any

from minilm import Config, dry_run

WAYS: dict[str, dict[str, Any]] = {
    "ddp": {"parallel": "ddp"},
    "fsdp": {"parallel": "fsdp"},
    "fsdp, recomputed": {"parallel": "fsdp", "recompute": "full"},
}
GIB = 2**30

if __name__ == "__main__":
    defaults = ["--preset", "tinyllama-1b", "--batch_size", "4", "--world_size", "8", "--target", "rtx4090"]
    base = Config.from_args([*defaults, *sys.argv[1:]])
    print(f"{'GiB on the fullest rank':24}{'allocated':>10}{'reserved':>10}")
    for name, changes in WAYS.items():
        report = dry_run(replace(base, **changes))
        allocated = max(rank.peak_allocated_bytes for rank in report.ranks) / GIB
        reserved = max(rank.peak_reserved_bytes for rank in report.ranks) / GIB
        print(f"{name:24}{allocated:10.3f}{reserved:10.3f}  {'fits' if report.fits else 'does not fit'}")
