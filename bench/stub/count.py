"""One rank on the stub. It takes the flags of `pretrain`, runs a few steps of the real loop, and counts one."""

import ctypes
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel

from bench.stub.environment import ROOT
from minilm import Config, MinilmError
from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.runtime import launcher
from minilm.runtime.devices import tune_process
from minilm.runtime.gauges import MEASURED_STEP, Timer
from minilm.runtime.group import Runtime
from minilm.simulate.fit import largest_micro_batch
from minilm.simulate.request import Request, ask, expandable_segments
from minilm.trainer.hooks import Hooks
from minilm.trainer.loop import TrainingLoop

STUB = ctypes.CDLL("libcuda.so.1")
FOLDER = Path(os.environ["STUB_FOLDER"])
_DDP_TIMES_ITSELF = 10  # for this many steps, by events that it waits for
_ATTENTION = {"flash_fwd": "flash", "fmha_cutlassF": "efficient"}  # by a part of the kernel's name


class StubRuntime(Runtime):
    """It makes every read from the device, and gives the host what a healthy step would have."""

    def sum_over_ranks(self, tensors: Mapping[str, Tensor], events: Mapping[str, bool] | None = None) -> dict[str, Any]:
        super().sum_over_ranks(tensors, events)
        healthy = {name: torch.full(each.shape, 4.0).tolist() for name, each in tensors.items()}
        return healthy | dict.fromkeys(events or {}, 0)

    @staticmethod
    def read_counts(counts: Tensor, total: int) -> list[int]:
        return [(total + index) // len(counts) for index in range(len(counts.tolist()))]


class PhasesInTrace(Timer):
    def enter(self, phase: str) -> None:
        STUB.stub_note(f"phase {phase}".encode())


def make_loop(args: list[str]) -> TrainingLoop:
    """It neither saves nor evaluates. Data is small and our own, unless the flags name some."""
    config = Config.from_args(args)
    changes: dict[str, Any] = {"out_dir": str(FOLDER / "run"), "eval_interval": 0, "save_interval": 0, "eval_tokens": 1}
    if not config.max_steps and not config.epochs:
        changes["max_steps"] = 1000
    if not config.data_path:
        changes |= {"data_path": str(ROOT / "minilm/*/*.py"), "vocab_size": config.vocab_size or DEFAULT_VOCAB_SIZE}
    config = replace(config, **changes)
    return TrainingLoop(config, Hooks(), choose_micro_batch=largest_micro_batch, make_runtime=StubRuntime)


def traced_step(steps: Iterator[object]) -> list[list[str]]:
    trace = FOLDER / f"{launcher.rank()}.trace"
    STUB.stub_trace(bytes(trace))
    next(steps)
    STUB.stub_trace(b"")
    return [line.split() for line in trace.read_text().splitlines()]


def figures(loop: TrainingLoop, trace: list[list[str]]) -> dict[str, Any]:
    spec, calls = loop.spec, Counter(kind for kind, *_ in trace)
    kernels = [words[1] for words in trace if words[0] == "kernel"]
    launches: Counter[str] = Counter()
    phase, optimizer_flops = "data", 0
    for kind, *details in trace:
        if kind == "phase":
            phase = details[0]
        elif kind in ("kernel", "gemm"):
            launches[phase] += 1
        if kind == "gemm" and phase == "optimizer":
            rows, columns, inner, batch = map(int, details)
            optimizer_flops += 2 * rows * columns * inner * batch
    compiler = torch._dynamo.utils.counters
    return {
        "device": torch.cuda.get_device_name(),
        "dtype": spec.dtype,
        "tokens": spec.tokens_per_step,
        "batch_size": spec.batch_size,
        "micro_steps": spec.micro_steps,
        "launches": launches.total(),
        "launches_by_phase": launches,
        "gemms": calls["gemm"],
        "grouped_gemms": sum("prepare_grouped_gemm" in name for name in kernels),
        "syncs": calls["sync"],
        "pageable_uploads": sum(words[:2] == ["upload", "pageable"] for words in trace),
        "attention": sorted({kind for sign, kind in _ATTENTION.items() for name in kernels if sign in name}),
        "graphs": compiler["stats"]["unique_graphs"],
        "graph_breaks": sorted(reason.partition("\n")[0] for reason in compiler["graph_break"]),
        "muon_over_model_flops": optimizer_flops
        * spec.layout.world_size
        / spec.model.flops_per_token
        / spec.tokens_per_step,
        "allocated_bytes": loop.logger.meter.peak["step_peak_allocated_bytes"],
        "reserved_bytes": loop.logger.meter.peak["step_peak_reserved_bytes"],
        "collectives": [words[1:] for words in trace if words[0] == "nccl"],
        "trace": [" ".join(words) for words in trace],
    }


def main() -> None:
    tune_process()
    torch._inductor.config.triton.autotune_pointwise = False  # it would time kernels that take no time
    torch.backends.cuda.enable_cudnn_sdp(False)  # an H100 would choose it, and the stub has no cuDNN
    torch.backends.cudnn.version = lambda: None  # likewise, for variable-length attention
    stage: Any = PipelineStage  # its stages agree that they were given their shapes by a product on the device
    if hasattr(stage, "_warmup_backward_result"):
        stage._warmup_backward_result = _vote_yes(stage._warmup_backward_result)

    try:
        loop = make_loop(sys.argv[1:])
        loop.state.timer = loop.state.model.timer = PhasesInTrace()
        steps = loop.start()
        next(steps)
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        for _ in range(
            _DDP_TIMES_ITSELF if isinstance(loop.state.model.wrapped, DistributedDataParallel) else MEASURED_STEP
        ):
            next(steps)
        result = figures(loop, traced_step(steps))
    except MinilmError as error:
        print(f"minilm: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_status)
    result["late_graphs"] = result["graphs"] - graphs
    if not loop.spec.compile:  # a dry run simulates eager mode
        hardware, rank = loop.runtime.hardware, loop.runtime.rank
        request = Request(spec=loop.spec, hardware=hardware, capacity=None, expandable=expandable_segments(), rank=rank)
        memory = ask(request).memory
        result["dry_run_allocated_bytes"] = memory.peak_allocated_bytes
        result["dry_run_reserved_bytes"] = memory.peak_reserved_bytes
    (FOLDER / f"{launcher.rank()}.json").write_text(json.dumps(result))
    loop.runtime.on_all(lambda: None)  # a rank that left early would take the job's store with it
    os._exit(0)  # leaving in good order would save


def _vote_yes(vote: Any) -> Any:
    def result(stage: Any, received_result: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(vote(stage, received_result.to(stage.device)), device="cpu")

    return result


if __name__ == "__main__":
    main()
