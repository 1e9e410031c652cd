"""Time is made up here, so that these tests do not depend on the machine's speed."""

import json
import re
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.flop_counter import FlopCounterMode

from minilm import Trainer
from minilm.cli import main
from minilm.config.hardware import Hardware, published_peak
from minilm.config.model import model_config
from minilm.config.spec import resolve
from minilm.model.decoder import Decoder
from minilm.model.layers import Kernels, use_kernels
from minilm.runtime import gauges
from minilm.runtime.gauges import PHASES
from minilm.runtime.group import Runtime
from minilm.runtime.tracing import ascend_kernels
from minilm.tools.profile import verdict
from minilm.trainer.profiler import Profile, Summary
from tests.helpers import (
    as_flags,
    assert_same_run,
    column,
    ddp_of,
    fit,
    metrics,
    optimizers_of,
    rank,
    snapshot,
    step_under_way,
    stream_of,
    succeed,
)

HOUR = 3_600_000  # in ms


class Clock:
    """The real one, with jumps."""

    def __init__(self, monkeypatch):
        self.ahead, real = 0, time.perf_counter
        monkeypatch.setattr(time, "perf_counter", lambda: real() + self.ahead)

    def jump(self, *_):
        self.ahead += HOUR / 1000


def slow_down(trainer, phase, delay):
    """By `delay` once for each batch, micro-batch or update."""
    block, batches = trainer.model.layers["1"], stream_of(trainer).batches
    if phase == "data":
        stream_of(trainer).batches = lambda start: (delay() or each for each in batches(start))
    elif phase == "forward":
        block.mlp.register_forward_hook(lambda *_: delay())
    elif phase == "backward":
        block.mlp.register_full_backward_hook(lambda *_: delay())
    else:
        optimizers_of(trainer)[-1].register_step_post_hook(lambda *_: delay())
    return trainer


def hours(line):
    return [round(line[f"{phase}_time_ms"] / HOUR) for phase in PHASES]


@pytest.mark.parametrize(
    ("phase", "expected"), list(zip(PHASES, [[1, 0, 0, 0], [0, 3, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1]], strict=True))
)
def test_a_delay_lands_in_its_phase_alone(make_config, monkeypatch, phase, expected):
    config = make_config(profile=True, accumulation_steps=3, max_steps=5, eval_interval=2, save_interval=3)
    clock = Clock(monkeypatch)
    for _ in slow_down(Trainer(config), phase, clock.jump).steps():
        clock.jump()  # the caller's time, like an evaluation's, is no part of a step
    for line in metrics(config)[1:-1]:
        assert hours(line) == expected
        assert round(line["step_time_ms"] / HOUR) == sum(expected)


def test_profiling_changes_no_result_and_prints_at_its_interval(make_config, capsys):
    plain = fit(make_config("plain"))
    assert "forward_time_ms" not in metrics(plain)[0] and "MFU" not in capsys.readouterr().out
    assert_same_run(plain, fit(make_config(profile=True, profile_interval=5)))
    out = capsys.readouterr().out
    for part in ("steps 2 to 5", "steps 6 to 10", "steps 11 to 12", "compute to data", "measured on a matmul", "MiB"):
        assert part in out


class Device:
    """Stands in for CUDA's queue: work and events wait in line until the host has to read something."""

    def __init__(self):
        self.queued = self.done = self.forced = 0

    def work(self, ms):
        self.queued += ms

    def finish(self):
        self.done = self.queued

    def Event(self, enable_timing):
        assert enable_timing
        return Event(self)


class Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.at = self.device.queued

    def query(self):
        return self.at <= self.device.done

    def synchronize(self):
        self.device.forced += not self.query()
        self.device.done = max(self.device.done, self.at)

    def elapsed_time(self, later):
        assert self.query() and later.query(), "both events must be completed"
        return later.at - self.at


@pytest.fixture
def on_device(monkeypatch):
    def make(config):
        device, sum_over_ranks = Device(), Runtime.reduce_and_read
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_device_module", lambda _: device)
            mark = gauges.marker(torch.device("cuda"))
            patch.undo()
            patch.setattr(gauges, "marker", lambda _: mark)
            patch.setattr(gauges, "peak_flops", lambda *_: (1e12, "made up"))
            trainer = Trainer(config)
        monkeypatch.setattr(Runtime, "reduce_and_read", lambda *args: device.finish() or sum_over_ranks(*args))
        slow_down(trainer, "forward", lambda: device.work(10))
        slow_down(trainer, "backward", lambda: device.work(20))
        slow_down(trainer, "optimizer", lambda: device.work(100 * step_under_way(trainer)))
        return trainer, device

    return make


def test_events_are_read_a_step_late_and_force_no_wait(make_config, on_device):
    config = make_config(profile=True, profile_interval=2, accumulation_steps=2, max_steps=7)
    trainer, device = on_device(config)
    for stats in trainer.steps():
        if stats.step < 7:
            assert (device.forced, stats.optimizer_time_ms) == (0, None)
            assert stats.step == 1 or len(metrics(config)) == stats.step - 1
    assert [[line[f"{phase}_time_ms"] for phase in PHASES] for line in metrics(config)] == [
        [0, 20, 40, 100 * step] for step in range(1, 8)
    ]
    assert column(config, "step_time_ms") == [60 + 100 * step for step in range(1, 8)]


def test_a_line_that_waits_for_its_events_is_never_lost(make_config, on_device):
    config = make_config(profile=True, save_interval=3)
    trainer, _ = on_device(config)
    for stats in trainer.steps():
        if stats.step == 3:
            assert column(config, "step") == [1, 2, 3]
        if stats.step == 5:
            break
    assert column(config, "step") == [1, 2, 3, 4, 5]
    assert column(fit(config), "step") == list(range(1, 13))


def last_summary(config, phase):
    trainer = Trainer(config)
    if phase == "network":
        ddp_of(trainer).register_comm_hook(
            None, lambda _, bucket: allreduce_hook(None, bucket).then(lambda done: time.sleep(0.3) or done.value())
        )
    elif rank() == 1:
        slow_down(trainer, phase, lambda: time.sleep(0.3))
    summaries, take = [], Profile.take
    with mock.patch.object(Profile, "take", lambda profile: summaries.append(take(profile))):
        trainer.fit()
    return summaries[-1], verdict(summaries[-1], 1e9, resolve(config, 2), Hardware("cpu"), tokenised=False)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("phase", ["data", "forward", "backward"])
def test_the_rank_that_others_wait_for_is_named(make_config, parallel, phase):
    (summary, _), _ = succeed(2, last_summary, make_config(profile=True, parallel=parallel, max_steps=5), phase)
    assert summary.slowest == 1 and "slowest: rank 1" in str(summary)
    assert summary.ranks[1][phase] > 200 and summary.ranks[0]["waiting"] > summary.ranks[1]["waiting"] + 100


@pytest.mark.slow
def test_a_slow_network_is_every_ranks_wait(make_config):
    (summary, advice), _ = succeed(2, last_summary, make_config(profile=True, max_steps=4), "network")
    assert min(each["waiting"] for each in summary.ranks) > 250 and advice.startswith("communication-bound")


def summary_of(*ms, ranks=1):
    times = dict(zip([*PHASES, "waiting"], ms, strict=True))
    return Summary((1, 2), [times] * ranks, [{}] * ranks, tokens=1000, flops=2e9, peak=1e11, peak_source="given")


@pytest.mark.parametrize(
    ("ms", "supply", "settings", "expected"),
    [
        ((30, 20, 40, 10, 0), 1e9, {}, "data-bound.*--num_workers 2.*prepare"),
        ((0, 30, 60, 10, 0), 5000, {}, "data-bound.*50%"),
        ((0, 30, 60, 10, 40), 1e9, {}, "communication-bound.*--global_batch_size 16"),
        ((0, 30, 60, 10, 40), 1e9, {"parallel": "fsdp"}, "communication-bound.*--parallel zero2"),
        ((0, 30, 60, 10, 0), 1e9, {"tp": 2}, "forward and backward take 90%.*exchanges of --tp included"),
        ((0, 20, 40, 40, 0), 1e9, {}, "optimizer-bound.*--global_batch_size 16"),
        ((1, 30, 60, 9, 5), 1e9, {}, "compute-bound.*--compile true"),
        ((1, 30, 60, 9, 5), 1e9, {"dtype": "bfloat16"}, "compute-bound.*--dtype float32"),
        ((1, 30, 60, 9, 5), 1e9, {"recompute": "full"}, "compute-bound.*--recompute selective"),
    ],
)
def test_the_verdict_names_a_flag(make_config, monkeypatch, ms, supply, settings, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    spec = resolve(make_config(global_batch_size=4, batch_size=2, **settings), 2)
    assert re.match(expected, verdict(summary_of(*ms), supply, spec, Runtime("cpu").hardware, tokenised=False))


def test_mfu_is_over_all_devices():
    assert (summary_of(0, 30, 60, 10, 0).mfu, summary_of(0, 30, 60, 10, 0, ranks=4).mfu) == pytest.approx((0.2, 0.05))


@pytest.mark.parametrize("moe", [{}, {"use_moe": True, "n_experts": 8, "n_shared_experts": 1}])
def test_flops_are_those_that_torch_counts_less_the_masked_half(make_config, moe):
    shape = model_config(make_config(vocab_size=300, **moe))
    model, tokens = Decoder(shape), torch.zeros(1, shape.max_seq_len, dtype=torch.long)
    use_kernels(model, Kernels(fused_attention=False))
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens)["cross_entropy"].backward()
    masked_half = 6 * shape.n_layers * shape.dim * shape.max_seq_len
    assert counter.get_total_flops() / shape.max_seq_len - masked_half == shape.flops_per_token


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA RTX A1000", 0),
        ("NVIDIA L40", 0),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 0),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0),
    ],
)
def test_a_device_is_not_taken_for_one_with_a_similar_name(name, peak):
    assert (published_peak(name) or 0) == peak * 1e12


def test_ascend_kernels_come_from_the_hardwares_track():
    names = [{"ph": "M", "pid": pid, "args": {"name": name}} for pid, name in enumerate(["Python", "Ascend Hardware"])]
    spans = [{"ph": "X", "pid": pid, "name": "MatMul", "dur": 1500} for pid in (0, 1, 1)]
    assert ascend_kernels(names + spans) == [("MatMul", 3, 2)]


def test_a_branch_is_profiled_under_the_same_header(reference_run, minilm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minilm.runtime.devices.tune_process", lambda: None)
    _, out, _ = minilm("profile", "--branch_from", reference_run.out_dir, "--max_steps", 99, "--profile_interval", 1)
    assert [line.split()[0] for line in out.split("\n\n")[0].splitlines()] == ["model", "data", "batch", "device"]


def test_the_command_traces_the_phases_and_leaves_the_run_alone(make_config, tmp_path, monkeypatch, capsys):
    config = fit(make_config(max_steps=2))
    before = snapshot(config.out_dir)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minilm.runtime.devices.tune_process", lambda: None)
    capsys.readouterr()
    assert main(["profile", *as_flags(replace(config, overwrite=True, use_wandb=True, profile_interval=4))]) == 0
    _, table, operators, _, advice = capsys.readouterr().out.split("\n\n")
    assert "steps 4 to 7" in table and "-bound" in advice
    assert len(operators.splitlines()) == 11 and "aten::mm" in operators and " forward " not in operators
    assert snapshot(config.out_dir) == before
    (trace,) = (tmp_path / "out-profile").iterdir()
    events = json.loads(trace.read_bytes())["traceEvents"]
    spans = {phase: [each for each in events if each.get("name") == phase] for phase in PHASES}
    assert [len(spans[phase]) for phase in PHASES[:3]] == [2, 4, 4]
    for event in (each for each in events if each.get("name") in ("MmBackward0", "aten::addmm")):
        assert any(span["ts"] <= event["ts"] <= span["ts"] + span["dur"] for span in spans["backward"])
