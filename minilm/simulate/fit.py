"""The largest micro-batch that safely fits, for a run whose command names none."""

from minilm.config.hardware import Hardware
from minilm.config.spec import Spec, with_micro_batch
from minilm.simulate.estimates import least_bytes
from minilm.simulate.request import Answer, simulate_job

_SAFE_SHARE = 0.9  # of the usable memory; the rest is for what a dry run does not model


def largest_micro_batch(spec: Spec, hardware: Hardware, usable: int) -> int:
    """Halve the micro-batch of `spec` until it fits. If none does, return 1, and the run says so when it fails."""
    return fit(spec, hardware, usable)[0].batch_size


def fit(spec: Spec, hardware: Hardware, usable: int) -> tuple[Spec, list[Answer] | None]:
    """Return `spec` with a micro-batch that fits, and the simulation that showed it. One of 1 is not simulated."""
    room = _SAFE_SHARE * usable
    while spec.batch_size > 1:
        if least_bytes(spec) <= room:
            answers = simulate_job(spec, hardware, usable)
            if all(each.memory.peak_reserved_bytes <= room and not each.memory.cache_flushes for each in answers):
                return spec, answers
        spec = with_micro_batch(spec, -(-spec.batch_size // 2))
    return spec, None
