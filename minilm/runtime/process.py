"""Settings that make training faster and hold for a whole process. Only the command line makes them."""

import ctypes
import os
import platform

import torch


def tune_process() -> None:
    _keep_freed_memory()
    torch.backends.cuda.matmul.allow_tf32 = True  # NVIDIA_TF32_OVERRIDE=0 overrules this


def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the system, and faults it in again in the next step."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
