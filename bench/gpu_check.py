"""`make gpu-check`: try on an accelerator what the tests can only try on a CPU, then time it."""

import argparse
import hashlib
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
from bench import presets, speed
from bench.timing import endless_run, seconds
from bench.values.cases import CASES, Case
from bench.workloads import SIZES, size_for, workload
from minilm import Config, InputError, Trainer
from minilm.cli import main as command
from minilm.config.model import DEFAULT_VOCAB_SIZE, model_config
from minilm.config.spec import resolve
from minilm.files import write_bytes
from minilm.model.layers import Kernels, use_kernels
from minilm.model.moe import Experts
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


def _as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]


def _launch(ranks: int, settings: dict[str, Any]) -> None:
    launcher = ["torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}", "-m"] if ranks > 1 else []
    flags = _as_flags(settings)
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
        texts = [file.read_text(encoding="utf-8") for file in sorted(Path(minilm.__file__).parent.rglob("*.py"))]
        self._texts, self._lines = texts, [line for text in texts for line in text.splitlines()]
        self._common["data_path"] = self._write_data("files", texts)

    def bfloat16(self) -> Figures:
        return self._agree(self._run(dtype="bfloat16"), self._exact, 0.03)

    def float16(self) -> Figures:
        """The first steps may be skipped while the loss scale settles."""
        return self._agree(self._run(dtype="float16"), self._exact, 0.1)

    def fused_attention(self) -> Figures:
        """Older cards, and builds without FlashAttention, have the memory-efficient kernel."""
        hardware = self._runtime.hardware
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])  # more would slow the rest
        with endless_run(**self._settings("dense")) as (_, step), profile:
            step()
        names = sorted({event.name for event in profile.events() if "attention" in event.name.lower()})
        signs = ["flash", "cudnn", "npu_fusion"]
        if not hardware.has_flash_attention(hardware.fastest_dtype):
            signs.append("efficient")
        is_fused = any(sign in name for name in names for sign in signs) and not any("math" in name for name in names)
        return require(is_fused, "the best fused kernel that the device has", {"operators": names})

    def documents(self) -> Figures:
        """Variable-length attention, where the device has it, against a mask. The documents are short."""
        packed: dict[str, Any] = {"document_mask": True, "data_path": self._write_data("lines", self._lines)}
        return self._agree(self._run(**packed), self._run(**packed, use_flash_attn=False), 0.03)

    def empty_expert(self) -> Figures:
        """A grouped kernel has been known to leave garbage in the gradient of an expert that got no token."""
        device, hardware = self._runtime.device, self._runtime.hardware
        dtype = "bfloat16" if hardware.is_host else hardware.fastest_dtype
        experts = Experts(model_config(Config(dim=256, use_moe=True))).to(device)
        for weight in experts.parameters():
            torch.nn.init.normal_(weight, std=0.05)
        x, counts = torch.randn(96, 256).to(device, getattr(torch, dtype)), torch.tensor([40, 0, 56, 0], device=device)

        def gradients(kernels: Kernels) -> torch.Tensor:
            use_kernels(experts, kernels)
            torch.full([1 << 22], torch.nan, device=device)  # for memory that is read without being written
            parts = torch.autograd.grad(experts(x, counts).float().square().sum(), list(experts.parameters()))
            return torch.cat([part.flatten(1) for part in parts], dim=1)

        fast, plain = gradients(Kernels.fastest(hardware, dtype)), gradients(Kernels())
        figures = {"of_empty_experts": float(fast[1::2].norm()), "error": float((fast - plain).norm() / plain.norm())}
        return require(figures["of_empty_experts"] == 0 and figures["error"] < 0.03, "the loop's gradients", figures)

    def experts(self) -> Figures:
        """The device's fastest dtype takes grouped matmuls where there are any; float32 on a GPU does not."""
        half = "bfloat16" if self._runtime.hardware.is_host else "auto"
        return self._agree(self._run("moe", dtype=half), self._run("moe", dtype="float32"), 0.03)

    def compilation(self) -> Figures:
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        compiled, graphs = [], []
        with redirect_stdout(io.StringIO()):
            for stats in Trainer(self._config("dense", compile="true", document_mask=True)).steps():
                compiled.append(stats)
                if not stats.skipped:  # the optimizer is compiled in the first step that passes
                    graphs.append(counters["stats"]["unique_graphs"])
        figures = {"graphs": graphs[0], "later_graphs": graphs[-1] - graphs[0], "breaks": len(counters["graph_break"])}
        is_whole = figures["graphs"] > 1 and not figures["later_graphs"] and not figures["breaks"]
        require(is_whole, "no graph break and no recompilation", figures)
        return figures | self._agree(compiled, self._run(document_mask=True), 0.03)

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

    def tuning(self) -> Figures:
        """QLoRA on conversations and DPO in full, each against float32 with plain attention."""
        base, data = self._config("dense"), self._folder / "answers.jsonl"
        self._train(base)
        short = [line.strip() for line in self._lines if 0 < len(line.strip()) < 30][:2000]
        records = [{"prompt": line, "completion": "yes", "chosen": "yes", "rejected": "no"} for line in short]
        data.write_text("".join(json.dumps(each) + "\n" for each in records))
        common: dict[str, Any] = self._common | {"init_from": base.out_dir, "data_path": str(data), "max_seq_len": 256}
        common |= {"max_steps": STEPS, "batch_size": 2, "accumulation_steps": 1}
        half = "bfloat16" if self._runtime.hardware.is_host else "auto"

        def compare(**kind: Any) -> Figures:
            fast, plain = (
                self._train(Config(**common | kind, dtype=dtype, use_flash_attn=fused, out_dir=str(self._new_folder())))
                for dtype, fused in ((half, True), ("float32", False))
            )
            return self._agree(fast, plain, 0.1)

        return {
            "sft": compare(stage="sft", lora_rank=8, quantize="nf4", learning_rate=2e-3),
            "dpo": compare(stage="dpo"),
        }

    def scores(self) -> Figures:
        """A run's last scores, in its dtype and with shared contexts, against the CPU's on plain sequences."""
        lines, quiz = (
            [line.strip() for line in self._lines if len(line.strip()) > 30][:600],
            self._folder / "quiz.jsonl",
        )
        rows = [{"question": lines[at], "choices": lines[at + 1 : at + 4], "answer": "A"} for at in range(0, 600, 4)]
        quiz.write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = self._config("dense", eval_tasks=[quiz])
        found = self._train(config)[-1].own
        model, tokenizer = minilm.load(config.out_dir)
        plain = minilm.score(torch.nn.Sequential(model), tokenizer, quiz)["quiz"]
        errors = abs(found["score_bpb/quiz"] / plain["bpb"] - 1), abs(found["score/quiz"] - plain["accuracy"])
        return require(errors[0] < 0.005 and errors[1] < 0.03, "the CPU's scores", found | plain)

    def teacher_and_reward(self) -> Figures:
        """Distillation against float32 with plain attention; and GRPO must learn to give short answers."""
        base, data = self._config("dense"), self._folder / "prompts.jsonl"
        self._train(base)
        taught = partial(self._run, teacher=base.out_dir)
        figures = self._agree(taught(), taught(dtype="float32", use_flash_attn=False), 0.03)
        data.write_text("".join(json.dumps({"prompt": f"Number {number}?"}) + "\n" for number in range(500)))
        settings: dict[str, Any] = self._common | {
            "init_from": base.out_dir,
            "data_path": str(data),
            "max_seq_len": 128,
        }
        config = Config(**settings, max_steps=STEPS, max_new_tokens=8, out_dir=str(self._new_folder()))
        with redirect_stdout(io.StringIO()):
            steps = list(Trainer(config, reward_fn=lambda completions: [-len(each) for each in completions]).steps())
        figures |= {"reward_before": -(steps[0].val_loss_before or 0), "reward_after": steps[-1].own["val_reward"]}
        return require(figures["reward_after"] > figures["reward_before"], "a rising reward", figures)

    def dry_run(self) -> Figures:
        """Each real run has a process of its own, and so a fresh allocator."""
        cases: dict[str, tuple[int, dict[str, Any]]] = {
            "dense": (1, {"optimizer": "muon"}),
            "moe": (1, {"accumulation_steps": 2, "recompute": "full"}),
        }
        if not self._runtime.hardware.is_host and torch.accelerator.device_count() > 1:
            cases |= {f"dense, {way} on two ranks": (2, {"parallel": way}) for way in ("ddp", "fsdp")}
        figures = {name: self._memory_errors(name.partition(",")[0], *case) for name, case in cases.items()}
        close = all(abs(each["allocated"]) <= 0.005 and -0.01 <= each["reserved"] <= 0.03 for each in figures.values())
        return require(close, "allocated within 0.5% and reserved at most 1% low or 3% high", figures)

    def layouts(self) -> Figures:
        """On two devices. A rehearsal takes only the first, since the tests cover them all on a CPU."""
        ways: list[dict[str, Any]] = [{"pp": 2}, {"parallel": "zero2"}, {"tp": 2}, {"cp": 2}, {"ep": 2}]
        ways += [{"cp": 2, "cp_method": "ring"}, {"tp": 2, "ep": 2}]
        ways += [{"pp": 2, "pp_schedule": name} for name in ("interleaved", "dualpipev")]
        shape = {"n_layers": 4, "batch_size": 2, "global_batch_size": 4}
        plain, figures = self._run("moe", **shape), {}
        for way in ways[:1] if self._runtime.hardware.is_host else ways:
            folder = RunFolder(self._new_folder())
            _launch(2, self._settings("moe", optimizer="muon", max_steps=STEPS, out_dir=folder.path, **shape, **way))
            figures[str(way)] = self._agree(list(map(from_record, folder.metrics.read(1, STEPS))), plain, 0.03)
        return figures

    def _values(self, case: Case) -> Figures:
        """Compare a compiled step's gradients with the CPU's in float32, or compiled updates with eager ones."""
        torch.compiler.reset()
        counters, matmul = torch._dynamo.utils.counters, torch.backends.cuda.matmul
        counters.clear()
        allowed, matmul.allow_tf32 = matmul.allow_tf32, False  # TF32's rounding is larger than float32's bounds
        try:
            largest, faults = case.check(self._runtime)
        finally:
            matmul.allow_tf32 = allowed
        require(counters["stats"]["unique_graphs"] > 0, "compiled graphs", largest)
        return require(not faults, "; ".join(faults), largest)

    def _preset(self, name: str) -> Figures:
        """A rehearsal takes the tiny shape in its place."""
        settings = {"device": self._runtime.device, "data_path": self._token_file, "tokenizer": self._tokenizer}
        if self._runtime.hardware.is_host:
            return presets.measure(_as_flags(settings | workload("dense", "tiny")))
        vocabulary = Config.from_args(["--preset", name]).vocab_size or DEFAULT_VOCAB_SIZE
        return presets.measure(_as_flags(settings | {"preset": name, "vocab_size": vocabulary}))

    @cached_property
    def _token_file(self) -> str:
        """Tokenising is not what is timed. There are enough for a few of the largest steps."""
        data = self._write_data("repeated", self._texts * (1 if self._runtime.hardware.is_host else 16))
        with redirect_stdout(io.StringIO()):
            command(
                [
                    "prepare",
                    *_as_flags({"data_path": data, "tokenizer": self._tokenizer, "out": self._folder / "tokens"}),
                ]
            )
        return str(self._folder / "tokens")

    def _write_data(self, name: str, texts: list[str]) -> str:
        path = self._folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts if text.strip()))
        return str(path)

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
        # A loss near 0 is the exponential of a margin, so rounding moves it by a large share of itself.
        losses = [abs(ours.loss - theirs.loss) / max(theirs.loss, 0.1) for ours, theirs in pairs]
        norm = statistics.median(abs(ours.grad_norm / theirs.grad_norm - 1) for ours, theirs in pairs)
        figures = {"first_loss": run[0].loss, "last_loss": run[-1].loss, "skipped": len(run) - len(pairs)}
        figures |= {"largest_loss_difference": max(losses), "median_norm_difference": norm}
        holds = run[-1].loss < 0.98 * run[0].loss and max(losses) <= within and norm <= 3 * within
        return require(holds, f"a falling loss within {within:.0%} of the plain run's, and like gradients", figures)


def pieces(checks: Checks, runtime: Runtime, size: str) -> dict[str, Callable[[], Figures]]:
    """Return the checks by name, those that are worth most first. A rehearsal takes fewer cases and a tiny preset."""
    is_rehearsal = runtime.hardware.is_host
    cases = [case for case in CASES if not is_rehearsal or case.name in ("optimizers-float32", "dense-float32")]
    values = {f"values_{case.name}": partial(checks._values, case) for case in cases}
    timed = {f"preset_{name}": partial(checks._preset, name) for name in (["tiny"] if is_rehearsal else presets.NAMES)}
    timed |= {f"benchmark_{name}": partial(speed.benchmark, runtime, size, [name], 5) for name in ("dense", "moe")}
    others = {name: getattr(checks, name) for name in vars(Checks) if not name.startswith("_")}
    first = [name for name in values if "optimizers" in name or "dense" in name] + [next(iter(timed)), "dry_run"]
    everything: dict[str, Callable[[], Figures]] = {**others, **values, **timed}
    return {name: everything[name] for name in first} | everything


def why_not(name: str, runtime: Runtime) -> str | None:
    """Say why this device would fail a check through no fault of minilm's."""
    hardware, dtype = runtime.hardware, name.rpartition("-")[2]
    if hardware.is_host:
        return None
    rules = [
        (name == "layouts" and torch.accelerator.device_count() < 2, "that takes two devices"),
        (dtype == "bfloat16" and not hardware.multiplies_bfloat16, "this device has no bfloat16"),
        (dtype == "float16" and hardware.hides_overflow, "this chip does not signal an overflow"),
        (name == "dry_run" and not hardware.has_caching_allocator, "this device does not tell its peak memory"),
    ]
    return next((reason for holds, reason in rules if holds), None)


def conditions(runtime: Runtime, size: str) -> dict[str, str]:
    """Return all that a result depends on, so that an earlier one counts only while it still holds."""
    sources = (
        file for folder in (Path(minilm.__file__).parent, Path(__file__).parent) for file in folder.rglob("*.py")
    )
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(sources))).hexdigest()[:16]
    return {"device": speed.device_name(runtime.device), "torch": torch.__version__, "code": code, "size": size}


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
    print(f"{name:37}{'passed' if result['passed'] else 'FAILED'} in {took:.0f} s{details}", flush=True)
    return result | {"seconds": took}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu rehearses the same steps")
    parser.add_argument("--size", choices=SIZES, help="of the benchmark; by default one that suits the device")
    parser.add_argument(
        "--out", type=Path, default=Path("out-gpu-check/result.json"), help="what has passed there is skipped"
    )
    parser.add_argument("--only", nargs="+", metavar="WORD", help="run the checks with one of these in their name")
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

    now = conditions(runtime, size)
    earlier = json.loads(options.out.read_bytes()) if options.out.exists() else {}
    results: dict[str, Figures] = earlier["checks"] if earlier.get("conditions") == now else {}
    with TemporaryDirectory() as folder:
        work = pieces(Checks(runtime, Path(folder)), runtime, size)
        chosen = [name for name in work if any(word in name for word in options.only or [""])]
        if not chosen:
            parser.error(f"--only matches no check; there are {', '.join(work)}")
        for name in chosen:
            if reason := why_not(name, runtime):
                print(f"{name:37}not checked: {reason}")
            elif results.get(name, {}).get("passed"):
                print(f"{name:37}passed earlier")
            else:
                results[name] = attempt(name, work[name])
                left = [each for each in work if not why_not(each, runtime) and not results.get(each, {}).get("passed")]
                # After each, so that a job which is cut off leaves what it had.
                content = {"conditions": now, "passed": not left, "left": left, "checks": results}
                write_bytes(options.out, json.dumps(content, indent=1).encode())
    for name, result in results.items():
        if name.startswith("benchmark") and result["passed"]:
            print(f"\n{speed.table(result['figures'])}")
        if name.startswith("preset") and result["passed"]:
            print(presets.line(name.removeprefix("preset_"), result["figures"]))
    print(f"\nwrote {options.out}")
    return 0 if all(results[name]["passed"] for name in chosen if name in results) else 1


if __name__ == "__main__":
    sys.exit(main())
