"""Simulating a job's ranks, each in a subprocess, so that PyTorch stays unpatched in this process."""

import io
import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from minilm.config.hardware import Hardware
from minilm.config.settings import refined
from minilm.config.spec import Spec
from minilm.errors import InputError, MinilmError, first_line
from minilm.simulate.report import RankMemory
from minilm.simulate.routing import routing_margin

_AT_ONCE = 4  # simulations, each of which takes about 400 MB
_NOTABLE = 0.005  # of the peak: ranks that differ by less are reported as one
_BYTES_PER_PARAMETER = 12  # of a gradient and the optimizer's state, at most; FSDP pads the weights themselves

# The path comes first, because the hooks may live in modules that only the caller's path finds.
# Collecting garbage while torch is imported would take a quarter of that time.
_PROGRAM = (
    "import gc, pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); gc.disable(); "
    "from minilm.simulate.worker import serve; gc.freeze(); gc.enable(); serve(sys.argv[1])"
)

HookTuple = tuple[Callable[..., Any] | None, ...]


@dataclass(frozen=True, kw_only=True)
class Request:
    spec: Spec
    hardware: Hardware
    capacity: int | None
    expandable: bool
    rank: int = 0
    hooks: HookTuple = ()
    routing_margin: float = 1


class Answer(NamedTuple):
    memory: RankMemory
    parameters: int
    sharded: list[tuple[int, ...]]  # the whole shapes of the parameters that FSDP cuts by rows; other cuts are even
    saved: dict[str, int]  # the whole bytes of each tensor that this rank's stage puts in a checkpoint


def simulate_job(spec: Spec, hardware: Hardware, capacity: int | None, hooks: HookTuple = ()) -> list[Answer]:
    """Simulate each pipeline stage's first rank, and any other rank whose peak differs from the one before it."""
    layout, spec = spec.layout, replace(spec, compile=False, config=refined(spec.config, profile=False))
    request = Request(spec=spec, hardware=hardware, capacity=capacity, expandable=expandable_segments(), hooks=hooks)
    request = replace(request, routing_margin=routing_margin(spec))
    stages = [replace(request, rank=stage * layout.stage_ranks) for stage in range(layout.pp)]
    with ThreadPoolExecutor(min(_AT_ONCE, os.cpu_count() or 1)) as pool:
        answers = list(pool.map(ask, stages))
    if not layout.axes and layout.shard_size in (1, layout.world_size):
        for rank in _ranks_that_may_differ(spec, answers[0]):
            answer = ask(replace(request, rank=rank))
            if not math.isclose(_peak(answer), _peak(answers[-1]), rel_tol=_NOTABLE):
                answers.append(answer)
    return answers


def expandable_segments() -> bool:
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF")
    return any("expandable_segments:True" in os.environ.get(name, "").replace(" ", "") for name in names)


def _peak(answer: Answer) -> int:
    return answer.memory.peak_allocated_bytes


def _ranks_that_may_differ(spec: Spec, first: Answer) -> list[int]:
    """List the ranks whose peak may differ, since FSDP's rows and Muon's matrices favour the first ranks if uneven."""
    ranks, found = spec.layout.world_size, [0]
    sizes = [(rows, -(-rows // ranks), math.prod(rest)) for rows, *rest in first.sharded]

    def held(rank: int) -> int:
        return sum(width * max(0, min(each, rows - rank * each)) for rows, each, width in sizes)

    # A shard shrinks at the rank where the rows run out, and again at the next.
    for rank in sorted({rows // each + after for rows, each, _ in sizes for after in (0, 1)}):
        if rank < ranks and _BYTES_PER_PARAMETER * (held(found[-1]) - held(rank)) > _NOTABLE * _peak(first):
            found.append(rank)
    if spec.config.optimizer == "muon" and first.memory.phase == "optimizer":
        found.append(ranks - 1)
    return sorted(set(found) - {0})


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Pickle a stub for a `Trainer` that a hook holds to call its `log`, since a dry run has no log."""
        trainer = sys.modules.get("minilm.trainer")
        if trainer and isinstance(value, trainer.Trainer):
            return SimpleNamespace, (), {"log": lambda *_, **__: None}
        return super().reducer_override(value)


def ask(request: Request) -> Answer:
    question = io.BytesIO()
    pickle.dump(sys.path, question)
    try:
        _Pickler(question).dump(request)
    except Exception as error:
        raise InputError(f"a hook cannot be sent to the dry run's process: {first_line(error)}") from error
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "answer")
        command = [sys.executable, "-P", "-c", _PROGRAM, str(file)]
        done = subprocess.run(
            command, input=question.getvalue(), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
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
