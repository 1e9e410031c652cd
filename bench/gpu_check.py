"""`make gpu-check`: try on an accelerator what the tests can only try on a CPU, then run the benchmark."""

import argparse
import io
import json
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import minilm
from bench import speed
from bench.timing import endless_run, seconds
from bench.workloads import SIZES, size_for, workload
from minilm import Config, InputError, Trainer
from minilm.config.spec import resolve
from minilm.run.folder import RunFolder
from minilm.run.metrics import StepStats, from_record
from minilm.runtime.devices import tune_process
from minilm.runtime.gauges import PHASES
from minilm.runtime.group import Runtime
from minilm.simulate.request import Request, ask

STEPS = 16
Figures = dict[str, Any]


class Failed(Exception):
    """Its arguments are what was expected, and the figures."""


def require(holds: bool, expectation: str, figures: Figures) -> Figures:
    if not holds:
        raise Failed(expectation, figures)
    return figures


def _launch(ranks: int, settings: dict[str, Any]) -> None:
    launcher = ["torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}", "-m"] * (ranks > 1)
    flags = [f"--{key}={value}" for key, value in settings.items()]
    subprocess.run(
        [sys.executable, "-m", *launcher, "minilm", "pretrain", *flags], check=True, stdout=subprocess.DEVNULL
    )


class Checks:
    """Each public method is one, and gives its figures."""

    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self._runtime, self._folder, self._runs = runtime, folder, 0
        self._size = "tiny" if runtime.hardware.is_host else "gpu"
        self._common: dict[str, Any] = {"device": str(runtime.device), "compile": "false", "eval_tokens": 256}
        # A small corpus, since every run tokenises its own.
        texts = (file.read_text(encoding="utf-8") for file in sorted(Path(minilm.__file__).parent.rglob("*.py")))
        (data := folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts if text))
        self._common["data_path"] = str(data)

    def bfloat16(self) -> Figures:
        return self._agree(self._run(dtype="bfloat16"), self._exact, 0.03)

    def float16(self) -> Figures:
        """The first steps may be skipped while the loss scale settles."""
        return self._agree(self._run(dtype="float16"), self._exact, 0.1)

    def flash_attention(self) -> Figures:
        dtype = "bfloat16" if self._runtime.hardware.multiplies_bfloat16 else "float16"
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])  # more would slow the rest
        with endless_run(**self._settings("dense", dtype=dtype)) as (_, step), profile:
            step()
        names = sorted({event.name for event in profile.events() if "attention" in event.name.lower()})
        is_flash = any(sign in name for name in names for sign in ("flash", "cudnn", "npu_fusion"))
        return require(is_flash and not any("math" in name for name in names), "a flash kernel", {"operators": names})

    def experts(self) -> Figures:
        """The device's fastest dtype takes grouped matmuls where there are any; float32 on a GPU does not."""
        half = "bfloat16" if self._runtime.hardware.is_host else "auto"
        return self._agree(self._run("moe", dtype=half), self._run("moe", dtype="float32"), 0.03)

    def compilation(self) -> Figures:
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        compiled = self._run(compile="true")
        figures = {"graphs": counters["stats"]["unique_graphs"], "graph_breaks": len(counters["graph_break"])}
        # One for the trial of the compiler, one for the blocks, and one for the loss.
        require(figures["graphs"] == 3 and not figures["graph_breaks"], "no graph break and no recompilation", figures)
        return figures | self._agree(compiled, self._run(), 0.03)

    def event_timing(self) -> Figures:
        stats: list[StepStats] = []
        with endless_run(**self._settings("dense", profile=True)) as (_, step):
            for _ in range(4):
                step()
            wall = 1000 * seconds(lambda: stats.extend(step() for _ in range(STEPS)), self._runtime.device)
            step()  # a step's events are read during the next
        timed = sum(getattr(each, f"{phase}_time_ms") for each in stats for phase in PHASES)
        return require(
            0.8 < timed / wall < 1.02, "phases that add up to the steps", {"timed_ms": timed, "wall_ms": wall}
        )

    def resume(self) -> Figures:
        config = self._config("dense")
        resumed = self._train(replace(config, stop_step=STEPS // 2)) + self._train(config)
        return self._agree(resumed, self._run(), 0.01)

    def dry_run(self) -> Figures:
        """Each real run has a process of its own, and so a fresh allocator."""
        cases: dict[str, tuple[int, dict[str, Any]]] = {
            "dense": (1, {"optimizer": "muon"}),
            "moe": (1, {"accumulation_steps": 2, "recompute": "full"}),
        }
        if not self._runtime.hardware.is_host and torch.accelerator.device_count() > 1:
            cases |= {f"dense, {way} on two ranks": (2, {"parallel": way}) for way in ("ddp", "fsdp")}
        figures = {name: self._memory_errors(name.partition(",")[0], *case) for name, case in cases.items()}
        close = all(abs(each["allocated"]) <= 0.005 and abs(each["reserved"]) <= 0.01 for each in figures.values())
        return require(close, "allocated within 0.5% and reserved within 1%", figures)

    def layouts(self) -> Figures:
        """On two devices. A rehearsal takes only the first, since the tests cover them all on a CPU."""
        ways: list[dict[str, Any]] = [{"pp": 2}, {"parallel": "zero2"}, {"tp": 2}, {"cp": 2}, {"ep": 2}]
        shape = {"n_layers": 2, "batch_size": 2, "global_batch_size": 4}
        plain, figures = self._run("moe", **shape), {}
        for way in ways[:1] if self._runtime.hardware.is_host else ways:
            folder = RunFolder(self._new_folder())
            _launch(2, self._settings("moe", optimizer="muon", max_steps=STEPS, out_dir=folder.path, **shape, **way))
            figures[str(way)] = self._agree(list(map(from_record, folder.metrics.read(1, STEPS))), plain, 0.03)
        return figures

    def _memory_errors(self, name: str, ranks: int, changes: dict[str, Any]) -> Figures:
        hardware, out = self._runtime.hardware, self._new_folder()
        settings = self._settings(name, **changes, dtype=hardware.fastest_dtype, max_steps=3, out_dir=str(out))
        settings["batch_size"] *= 3
        _launch(ranks, settings)
        real = json.loads((out / "usage.json").read_bytes())["memory"][0]
        spec = resolve(Config(**settings), ranks, hardware)
        memory = ask(Request(spec=spec, hardware=hardware, capacity=None, expandable=False)).memory
        return {
            "allocated": memory.peak_allocated_bytes / real["step_peak_allocated_bytes"] - 1,
            "reserved": memory.peak_reserved_bytes / real["step_peak_reserved_bytes"] - 1,
            "real": real,
        }

    @cached_property
    def _tokenizer(self) -> str:
        out = self._new_folder()
        self._train(Config(**workload("dense", "tiny") | self._common, max_steps=1, out_dir=str(out)))
        return str(out / "tokenizer.json")

    @cached_property
    def _exact(self) -> list[StepStats]:
        return self._run(dtype="float32")

    def _new_folder(self) -> Path:
        self._runs += 1
        return self._folder / str(self._runs)

    def _settings(self, name: str, **changes: Any) -> dict[str, Any]:
        return workload(name, self._size) | self._common | {"tokenizer": self._tokenizer} | changes

    def _config(self, name: str, **changes: Any) -> Config:
        settings = self._settings(name, optimizer="muon", max_steps=STEPS, **changes)
        return Config(**settings, out_dir=str(self._new_folder()))

    def _run(self, name: str = "dense", **changes: Any) -> list[StepStats]:
        return self._train(self._config(name, **changes))

    @staticmethod
    def _train(config: Config) -> list[StepStats]:
        with redirect_stdout(io.StringIO()):
            return list(Trainer(config).steps())

    @staticmethod
    def _agree(run: list[StepStats], plain: list[StepStats], within: float) -> Figures:
        """Skipped steps leave the weights alone, so the rest are compared in order."""
        pairs = list(zip((each for each in run if not each.skipped), plain, strict=False))
        losses = [abs(ours.loss / theirs.loss - 1) for ours, theirs in pairs]
        norm = statistics.median(abs(ours.grad_norm / theirs.grad_norm - 1) for ours, theirs in pairs)
        figures = {"first_loss": run[0].loss, "last_loss": run[-1].loss, "skipped": len(run) - len(pairs)}
        figures |= {"largest_loss_difference": max(losses), "median_norm_difference": norm}
        holds = run[-1].loss < 0.98 * run[0].loss and max(losses) <= within and norm <= 3 * within
        return require(holds, f"a falling loss within {within:.0%} of the plain run's, and like gradients", figures)


def attempt(name: str, check: Callable[[], Figures]) -> Figures:
    """One failure must not cost the other checks their turn."""
    began = time.perf_counter()
    try:
        result = {"passed": True, "figures": check()}
    except Failed as failure:
        result = {"passed": False, "expected": failure.args[0], "figures": failure.args[1]}
    except Exception:
        result = {"passed": False, "error": traceback.format_exc()}
    took = time.perf_counter() - began
    details = "" if result["passed"] else "\n" + "\n".join(f"  {key}: {result[key]}" for key in list(result)[1:])
    print(f"{name:17}{'passed' if result['passed'] else 'FAILED'} in {took:.0f} s{details}", flush=True)
    return result | {"seconds": took}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu rehearses the same steps")
    parser.add_argument("--size", choices=SIZES, help="of the benchmark; by default one that suits the device")
    parser.add_argument("--out", type=Path, default=Path("out-gpu-check/result.json"))
    options = parser.parse_args()
    try:
        runtime = Runtime(options.device)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    if runtime.hardware.is_host and options.device == "auto":
        parser.exit(1, 'no accelerator was found; ARGS="--device cpu" rehearses the same steps\n')
    tune_process()
    size = options.size or ("tiny" if runtime.hardware.is_host else size_for(runtime.device))
    options.out.parent.mkdir(parents=True, exist_ok=True)

    results: dict[str, Figures] = {}
    with TemporaryDirectory() as folder:
        checks = Checks(runtime, Path(folder))
        work = {name: getattr(checks, name) for name in vars(Checks) if not name.startswith("_")}
        if not runtime.hardware.is_host and torch.accelerator.device_count() < 2:
            print("layouts          not checked: that takes two devices")
            del work["layouts"]
        for name in ("dense", "moe"):
            work[f"benchmark_{name}"] = partial(speed.benchmark, runtime, size, [name], rounds=5)
        for name, check in work.items():
            results[name] = attempt(name, check)
            passed = all(each["passed"] for each in results.values()) and results.keys() == work.keys()
            # After each, so that a job which is cut off leaves what it had.
            content = {"device": str(runtime.device), "passed": passed, "checks": results}
            options.out.write_text(json.dumps(content, indent=1))
    for name, result in results.items():
        if name.startswith("benchmark") and result["passed"]:
            print(f"\n{speed.table(result['figures'])}")
    print(f"\nwrote {options.out}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
