"""Ending a run early on a signal, a time limit or changed data, and explaining failures that a flag can fix."""

import re
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from minilm.config.model import divisors
from minilm.config.spec import Spec
from minilm.data.source import Source
from minilm.errors import InputError, MinilmError, first_line
from minilm.runtime.devices import is_out_of_memory
from minilm.runtime.group import Runtime

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


class StopRequests:
    """Collects reasons to stop. One rank may notice one alone, so they are shared as events, and all stop together."""

    def __init__(self, sources: Sequence[Source], deadline: float) -> None:
        self._sources, self._deadline = sources, deadline
        self._received: set[int] = set()
        self._next_data_check = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {}
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for signum in _SIGNALS:
                if signum.name != "SIGHUP" or signal.getsignal(signum) is not signal.SIG_IGN:  # respect `nohup`
                    before[signum] = signal.signal(signum, self._receive)
        try:
            yield
        finally:
            for signum, handler in before.items():
                signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def _receive(self, signum: int, _frame: object) -> None:
        if signum == signal.SIGINT and signum in self._received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        self._received.add(signum)

    def events(self) -> dict[str, bool]:
        signals = {signum.name: signum in self._received for signum in _SIGNALS}
        return {"must_stop": time.monotonic() > self._deadline or self._data_has_changed()} | signals

    @staticmethod
    def signal_in(totals: Mapping[str, Any]) -> int | None:
        return next((signum for signum in _SIGNALS if totals[signum.name]), None)

    def check_data(self) -> None:
        for source in self._sources:
            source.watch.check()
            source.pictures.check()

    def _data_has_changed(self) -> bool:
        """Tell whether the data's files have changed. It looks only as often as takes 0.1% of the time."""
        began = time.monotonic()
        if began >= self._next_data_check:
            try:
                self.check_data()
            except InputError:
                return True
            self._next_data_check = began + 1000 * (time.monotonic() - began)
        return False


@contextmanager
def explaining_failures(spec: Spec, runtime: Runtime) -> Iterator[None]:
    """Turn running out of memory, or a rank's timeout, into an error that says which flags may help."""
    with runtime.abandoned_on_failure(), explaining_timeouts(spec.config.dist_timeout):
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise MinilmError(
                f"out of memory ({first_line(error)}). These keep the run the same and need less: "
                f"{', '.join(_ways_to_need_less(spec))}. Failing that, use a smaller model or --max_seq_len"
            ) from error


def _ways_to_need_less(spec: Spec) -> Iterator[str]:
    if spec.batch_size > 1:
        yield f"--batch_size {divisors(spec.batch_size)[-2]} --global_batch_size {spec.global_batch_size}"
    if spec.config.recompute != "full":
        yield "--recompute full"
    if not spec.config.use_flash_attn:
        yield "--use_flash_attn true"
    has_fsdp = spec.layout.shard_size > 1 and not spec.layout.zero2
    yield "more processes" if has_fsdp else "--parallel fsdp on several devices"


@contextmanager
def explaining_timeouts(seconds: float) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Gloo, NCCL and the store each have their own words for it.
        if not re.search(r"Timed out (waiting|after)|wait timeout|socket has timed out|operation timeout", str(error)):
            raise
        raise MinilmError(
            f"another rank did not answer within {seconds:g} seconds ({first_line(error)}); "
            "if it is only slow, raise --dist_timeout"
        ) from error
