"""From a training command to a report on every rank's memory."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import psutil

from minilm.config.hardware import Hardware, Target, find_target, target_for_device
from minilm.config.layout import Layout
from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import Config
from minilm.config.spec import Spec, resolve
from minilm.errors import InputError
from minilm.runtime import launcher
from minilm.simulate.report import RankMemory, Report
from minilm.simulate.request import Answer, Request, ask

_AT_ONCE = 2  # simulations, each of which takes about 400 MB
_NOTABLE = 0.005  # of the peak: ranks that differ by less are reported as one
_BYTES_PER_PARAMETER = 12  # of a gradient and the optimizer's state, at most; FSDP pads the weights themselves


def dry_run(
    config: Config,
    *,
    world_size: int | None = None,
    target: str | None = None,
    model_fn: Callable[..., Any] | None = None,
    optimizer_fn: Callable[..., Any] | None = None,
    loss_fn: Callable[..., Any] | None = None,
) -> Report:
    """The memory that training with `config` would need. The hooks are `Trainer`'s, and run in another process."""
    given: dict[str, Any] = {"world_size": world_size, "target": target}
    config = replace(config, **{name: value for name, value in given.items() if value is not None})
    config, device, notes = without_a_job(config)
    ranks = config.world_size or 1
    spec = resolve(replace(config, compile="false", profile=False), ranks, device.hardware)
    layout = spec.layout
    usable = usable_bytes(device, ranks) if config.target else None
    hooks = (model_fn, optimizer_fn, loss_fn)
    request = Request(
        spec=spec, hardware=device.hardware, capacity=usable, expandable=expandable_segments(), hooks=hooks
    )

    stages = [replace(request, rank=stage * layout.stage_ranks) for stage in range(layout.pp)]
    with ThreadPoolExecutor(min(_AT_ONCE, os.cpu_count() or 1)) as pool:
        answers = list(pool.map(ask, stages))
    if not layout.axes and layout.shard_size in (1, ranks):
        for rank in _ranks_that_may_differ(spec, answers[0]):
            answer = ask(replace(request, rank=rank))
            if not math.isclose(_peak(answer), _peak(answers[-1]), rel_tol=_NOTABLE):
                answers.append(answer)
    return Report(
        parameters=answers[0].parameters,
        world_size=ranks,
        target=device.name,
        usable_bytes=usable,
        ranks=[_with_stage(answer.memory, spec) for answer in answers],
        setup=f"{spec.micro_steps} micro-step(s) x {spec.batch_size} sequences x {spec.model.max_seq_len}, "
        f"{spec.dtype}, {spec.optimizer}, recompute {spec.recompute}, {layout}",
        notes=notes + _notes(config, layout, device.hardware, is_foreign=model_fn is not None),
    )


def without_a_job(config: Config) -> tuple[Config, Target, list[str]]:
    """What a real job would learn from its launcher, its device and its tokenizer; and what had to be assumed."""
    if config.init_from:
        from minilm.run.setup import with_earlier_choices

        config = replace(with_earlier_choices(replace(config, dry_run=True)), init_from=None)
    target, notes = _find_target(config), []
    vocab_size = config.vocab_size
    if config.tokenizer and not vocab_size:
        from minilm.data.tokenizer import Tokenizer

        try:
            vocab_size = Tokenizer.load(config.tokenizer, config.eos_token).vocab_size
        except InputError:
            notes.append(
                f"The tokenizer is not at hand, so {DEFAULT_VOCAB_SIZE} entries are assumed: give --vocab_size."
            )
    world_size = config.world_size or launcher.world_size()
    return replace(config, vocab_size=vocab_size, world_size=world_size), target, notes


def usable_bytes(target: Target, world_size: int) -> int:
    capacity = target.capacity
    if capacity is None:  # this machine's, which its processes divide
        capacity = psutil.virtual_memory().total / world_size
    return max(0, int(capacity) - target.driver_bytes(world_size))


def _find_target(config: Config) -> Target:
    target = find_target(config.target) if config.target else target_for_device(config.device)
    if target.hardware.is_host and config.dtype == "auto":
        from minilm.runtime.devices import HOST, describe

        return replace(target, hardware=describe(HOST))
    return target


def expandable_segments() -> bool:
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF")
    return any("expandable_segments:True" in os.environ.get(name, "").replace(" ", "") for name in names)


def _peak(answer: Answer) -> int:
    return answer.memory.peak_allocated_bytes


def _ranks_that_may_differ(spec: Spec, first: Answer) -> list[int]:
    """What does not divide evenly goes to the first ranks: FSDP's rows, and the matrices that Muon works on."""
    ranks, found = spec.layout.world_size, [0]
    sizes = [(rows, -(-rows // ranks), math.prod(rest)) for rows, *rest in first.sharded]

    def held(rank: int) -> int:
        return sum(width * max(0, min(each, rows - rank * each)) for rows, each, width in sizes)

    # A shard shrinks at the rank where the rows run out, and again at the next.
    for rank in sorted({rows // each + after for rows, each, _ in sizes for after in (0, 1)}):
        if rank < ranks and _BYTES_PER_PARAMETER * (held(found[-1]) - held(rank)) > _NOTABLE * _peak(first):
            found.append(rank)
    if spec.optimizer == "muon" and first.memory.phase == "optimizer":
        found.append(ranks - 1)
    return sorted(set(found) - {0})


def _with_stage(memory: RankMemory, spec: Spec) -> RankMemory:
    stage = spec.layout.stage(memory.rank)
    layers = spec.layout.layers(stage, spec.model.n_layers)
    return replace(memory, stage=stage, layers=(layers[0], layers[-1]))


def _notes(config: Config, layout: Layout, hardware: Hardware, is_foreign: bool) -> list[str]:
    notes = ["The peak is a training step's, in eager mode. Evaluation needs less, and saving copies to the host."]
    if config.compile != "false":
        notes.append("Compiled kernels keep fewer temporaries, so for a compiled run this usually errs high.")
    if not hardware.is_host:
        notes.append("Scratch space within a kernel is not counted, but for cuBLAS's; that errs low.")
    if layout.ep > 1:
        notes.append("Routing is assumed even. A rank whose experts are favoured needs more, so this errs low.")
    elif config.use_moe:
        notes.append(
            "Routing is assumed even. No token is dropped, so uneven routing leaves the total nearly the same."
        )
    if is_foreign and not hardware.is_host:
        notes.append("Your model runs the CPU's autocast, norms and dropout, not the target's; that errs either way.")
    return notes
