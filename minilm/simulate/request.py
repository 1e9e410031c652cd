"""Having a rank simulated in another process, so that this one stays as it is."""

import gc
import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from minilm.config.hardware import Hardware
from minilm.config.spec import Spec
from minilm.errors import InputError, MinilmError, first_line
from minilm.simulate.report import RankMemory

# The path comes first, because the hooks may live in modules that only the caller's path finds.
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from minilm.simulate.request import serve; serve(sys.argv[1])"
)


@dataclass(frozen=True, kw_only=True)
class Request:
    spec: Spec
    hardware: Hardware
    capacity: int | None
    expandable: bool
    rank: int = 0
    hooks: tuple[Callable[..., Any] | None, ...] = ()


class Answer(NamedTuple):
    memory: RankMemory
    parameters: int
    sharded: list[tuple[int, ...]]  # the whole shapes of the parameters that FSDP cuts


class _Pickler(cloudpickle.Pickler):
    @classmethod
    def dumps(cls, value: object) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()

    def reducer_override(self, value: object) -> Any:
        """A hook may hold a Trainer, to call its `log`. Here there is nowhere to log to."""
        trainer = sys.modules.get("minilm.trainer")
        if trainer and isinstance(value, trainer.Trainer):
            return SimpleNamespace, (), {"log": lambda *_, **__: None}
        return super().reducer_override(value)


def ask(request: Request) -> Answer:
    try:
        question = pickle.dumps(sys.path) + _Pickler.dumps(request)
    except Exception as error:
        raise InputError(f"a hook cannot be sent to the dry run's process: {first_line(error)}") from error
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "answer")
        command = [sys.executable, "-P", "-c", _PROGRAM, str(file)]
        done = subprocess.run(
            command, input=question, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        said = done.stdout.decode(errors="replace")
        if not file.exists():
            sys.stderr.write(said)
            last_line = said.strip().rpartition("\n")[2]
            raise MinilmError(f"the dry run's process failed with status {done.returncode}: {last_line}")
        answer = pickle.loads(file.read_bytes())
    if isinstance(answer, MinilmError):
        raise answer
    sys.stderr.write(said)  # what the hooks printed
    return answer


def serve(file: str) -> None:
    gc.disable()  # while importing, where it would take a quarter of the time
    from minilm.simulate.worker import simulate

    gc.freeze()
    gc.enable()
    try:
        answer: Answer | MinilmError = simulate(pickle.load(sys.stdin.buffer))
    except MinilmError as error:
        answer = error
    Path(file).write_bytes(pickle.dumps(answer))
    sys.stdout.flush()
    os._exit(0)  # taking the fakes apart would take a second
