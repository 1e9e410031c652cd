"""What torchrun and Slurm tell a process about itself. Nothing here needs torch."""

import os
import signal
import threading
import time
from functools import cache


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def local_rank() -> int | None:
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def restarts() -> int:
    """Return how often torchrun or Slurm has restarted the job."""
    return sum(int(os.environ.get(name, 0)) for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


@cache
def end_with_torchrun() -> None:
    """Send this process SIGTERM when torchrun dies. Call this early.

    torchrun dies of SIGKILL, and by default of SIGUSR1, without telling its workers.
    """

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    if under_torchrun():
        threading.Thread(target=watch, args=[os.getppid()], name="torchrun-watch", daemon=True).start()
