"""The time and memory that a dry run and a plan take for large models, with all their processes."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

from minilm.config.hardware import show_bytes

COMMANDS = [
    "pretrain --dry_run --preset qwen2.5-7b --parallel fsdp --target h100 --world_size 8",
    "pretrain --dry_run --preset qwen2.5-7b --parallel fsdp --target h100 --world_size 8 --accumulation_steps 8",
    "pretrain --dry_run --preset qwen2.5-7b --parallel fsdp --target h100 --world_size 1024",
    "pretrain --dry_run --preset deepseek-v3 --parallel fsdp --target h100 --world_size 2048 --batch_size 1 "
    "--ep 64 --recompute full",
    "plan --preset qwen2.5-7b --global_batch_size 64 --target a100-40 --world_size 8",
]


def main() -> None:
    for command in COMMANDS:
        began, most = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, "-m", "minilm", *command.split()], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                most = max(most, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
        print(f"{time.perf_counter() - began:5.1f} s  {show_bytes(most):>11}  status {process.returncode}  {command}")


if __name__ == "__main__":
    main()
