"""Sending the metrics to experiment trackers. Each has a thread, so none can hold training up or stop it."""

import json
import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from minilm.errors import first_line, log
from minilm.storage import write_json
from minilm.tracking.clients import OPENERS, Run, Send

__all__ = ["Run", "Tracker"]


_SECONDS_TO_FINISH, _SECONDS_IN_A_HURRY = 60, 10
_BATCH = 500


class Tracker:
    """Notes in the run folder how far it has come, so that a later job sends what this one could not."""

    def __init__(self, name: str, run: Run) -> None:
        self._name, self._note = name, run.folder / f".sent-to-{name}"
        sent = 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            sent = int(json.loads(self._note.read_bytes())[run.id])
        self.run = run._replace(first_step=min(run.first_step, sent + 1))
        self._records: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._closing = threading.Event()

    def start(self, backlog: Iterable[dict[str, Any]]) -> None:
        self._thread = threading.Thread(target=self._work, args=[backlog], name=f"minilm-{self._name}", daemon=True)
        self._thread.start()

    def log(self, record: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._records.put(record)

    @staticmethod
    def close_all(trackers: Sequence["Tracker"], hurry: bool) -> None:
        deadline = time.monotonic() + (_SECONDS_IN_A_HURRY if hurry else _SECONDS_TO_FINISH)
        for tracker in trackers:
            tracker._closing.set()
        for tracker in trackers:
            tracker._thread.join(max(0, deadline - time.monotonic()))
            if tracker._thread.is_alive():
                log.warning("%s does not answer, and may lack steps; metrics.jsonl has them all", tracker._name)

    def _work(self, backlog: Iterable[dict[str, Any]]) -> None:
        try:
            with OPENERS[self._name](self.run) as send:
                self._send(send, iter(backlog))
                closing = False
                while not closing:
                    closing = self._closing.wait(1)
                    self._send(send, (self._records.get() for _ in range(self._records.qsize())))
        except ImportError as error:
            log.warning("going on without %s, which is not installed: %s", self._name, first_line(error))
        except Exception as error:
            log.warning("going on without %s, which failed: %s", self._name, first_line(error))

    def _send(self, send: Send, records: Iterator[dict[str, Any]]) -> None:
        while batch := list(islice(records, _BATCH)):
            send([{name: math.nan if value is None else +value for name, value in each.items()} for each in batch])
            write_json(self._note, {self.run.id: batch[-1]["step"]})
