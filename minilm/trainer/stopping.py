"""Reasons to stop that only one rank may know of: a signal, or the clock."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


def _is_ignored_by_nohup(signum: signal.Signals) -> bool:
    return signum.name == "SIGHUP" and signal.getsignal(signum) is signal.SIG_IGN


class StopRequests:
    def __init__(self, max_minutes: float | None) -> None:
        self._deadline = time.monotonic() + 60 * (max_minutes or float("inf"))
        self._received: set[int] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
        wanted = [signum for signum in SIGNALS if in_main_thread and not _is_ignored_by_nohup(signum)]
        before = {signum: signal.signal(signum, self._receive) for signum in wanted}
        try:
            yield
        finally:
            for signum, handler in before.items():
                signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def _receive(self, signum: int, _frame: object) -> None:
        if signum == signal.SIGINT and signum in self._received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        self._received.add(signum)

    def flags(self) -> list[bool]:
        """This rank's requests, for the ranks to add up."""
        return [time.monotonic() > self._deadline, *(signum in self._received for signum in SIGNALS)]

    @staticmethod
    def decode(sums: Sequence[float]) -> tuple[bool, int | None]:
        """From all ranks' flags: whether time is up, and which signal came."""
        time_is_up, *counts = sums
        return time_is_up > 0, next((signum for signum, count in zip(SIGNALS, counts, strict=True) if count), None)
