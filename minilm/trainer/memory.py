import re
from collections.abc import Iterator
from contextlib import contextmanager

from minilm.config import Config
from minilm.config.model import divisors
from minilm.errors import MinilmError, first_line
from minilm.runtime.devices import is_out_of_memory


@contextmanager
def explaining_out_of_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        remedies = []
        if config.batch_size > 1:
            smaller = divisors(config.batch_size)[-2]
            remedies.append(f"--batch_size {smaller} --global_batch_size {config.global_batch_size}")
        if config.recompute != "full":
            remedies.append("--recompute full")
        if not config.use_flash_attn:
            remedies.append("--use_flash_attn true")
        remedies.append("more processes" if config.parallel == "fsdp" else "--parallel fsdp on several devices")
        detail = first_line(error)
        raise MinilmError(
            f"out of memory ({detail}). These keep the run the same and need less: {', '.join(remedies)}. "
            "Failing that, use a smaller model or --max_seq_len"
        ) from error


@contextmanager
def explaining_timeouts(config: Config) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = error.__cause__ or error  # a pipeline's stage wraps it
        # Gloo, NCCL and the store each have their own words for it.
        if not re.search(r"Timed out (waiting|after)|wait timeout|socket has timed out|operation timeout", str(cause)):
            raise
        raise MinilmError(
            f"another rank did not answer within {config.dist_timeout:g} seconds ({first_line(cause)}); "
            "if it is only slow, raise --dist_timeout"
        ) from error
