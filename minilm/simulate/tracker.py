"""Following each tensor's storage from its birth to its death."""

import weakref
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from minilm.hardware import Hardware
from minilm.profiler import Timer
from minilm.runtime.shards import local_part
from minilm.simulate.ledger import Ledger, Piece
from minilm.trainer.step import Learner


class Tracker(Timer):
    """Stands in for the learner's timer, from which it learns the phases."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self.hardware, self.ledger, self.phase = hardware, Ledger(), "set-up"
        self._learner: Learner | None = None
        self._live: dict[int, Piece] = {}  # by the identity of a storage
        self._watchers: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._born_in_phase: set[Piece] = set()
        self._exchanged: set[Piece] = set()  # activations too, if they outlast the forward pass
        self._sum: tuple[Piece | None, int] = None, 0
        self._streams: dict[object, int] = {torch.cpu.current_stream(): 0}
        self._workspaces = {"forward", "backward"} if hardware.matmul_workspace else set()

    def begin(self, learner: Learner) -> None:
        """Forget what came and went during the set-up: on a real device, that is the host's or has been released."""
        self._learner, learner.timer = learner, self
        alive = set(self._live.values())
        self.ledger.entries = [entry for entry in self.ledger.entries if entry in alive]
        self.mark([*learner.parameters.values(), *learner.model.buffers()], "parameters")

    def enter(self, phase: str) -> None:
        if self.phase == "forward":
            for piece in self._born_in_phase:
                piece.kind = "activations" if piece.kind == "temporaries" or piece in self._exchanged else piece.kind
        elif self._learner:
            self.mark(self._learner.gradients(), "gradients")
        self.phase, self._born_in_phase, self._exchanged = phase, set(), set()
        self.ledger.entries.append(phase)
        if phase in self._workspaces:  # each runs on a thread of its own
            self._workspaces.remove(phase)
            self.ledger.entries.append(Piece(self.hardware.matmul_workspace))

    def end_step(self) -> None:
        if self._learner:
            self.mark(self._learner.optimizer_state.tensors(), "optimizer")

    def see(self, storage: torch.UntypedStorage) -> None:
        """A storage that is new, or may have a new size."""
        key, size = id(storage), storage.nbytes()
        if key not in self._watchers:
            self._watchers[key] = weakref.ref(storage, partial(self._bury, key))
        old = self._live.get(key)
        if size == (old.size if old else 0):
            return
        if size:
            stream = self._streams.setdefault(torch.cpu.current_stream(), len(self._streams))
            self._live[key] = piece = Piece(size, stream, "communication" if stream else "temporaries")
            self._born_in_phase.add(piece)
            self.ledger.entries.append(piece)
        else:
            del self._live[key]
        if old:
            self._free(old)

    def see_sum(self, first: torch.UntypedStorage, total: torch.UntypedStorage) -> None:
        """Autograd adds two gradients in place if nothing else holds the first, but never when they are fake."""
        self._sum = self._live.get(id(first)) if first.nbytes() == total.nbytes() else None, id(total)

    def see_scratch(self, size: int) -> None:
        """What a collective takes and gives back by itself."""
        self.ledger.entries += [Piece(size, kind="communication")] * 2

    def mark(self, tensors: Iterable[Tensor], kind: str) -> None:
        with torch.no_grad():
            for tensor in tensors:
                self.mark_storage(local_part(tensor).untyped_storage(), kind)

    def mark_storage(self, storage: torch.UntypedStorage, kind: str) -> None:
        """Being sent does not make a gradient a buffer."""
        if (piece := self._live.get(id(storage))) is None:
            return
        if kind not in ("communication", "exchanged"):
            piece.kind = kind
        elif piece.kind == "temporaries":
            piece.kind = "communication"
            if kind == "exchanged":
                self._exchanged.add(piece)

    def _bury(self, key: int, _reference: object) -> None:
        del self._watchers[key]
        piece, (first, total) = self._live.pop(key, None), self._sum
        if piece and piece is first and self._live.get(total) is self.ledger.entries[-1]:
            self._born_in_phase.discard(self._live[total])
            self._live[total] = piece
            self.ledger.entries.pop()
        elif piece:
            self._free(piece)

    def _free(self, piece: Piece) -> None:
        self._born_in_phase.discard(piece)
        self.ledger.entries.append(piece)
