"""The dry run, which turns a training command into a report on every rank's memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import psutil

from minilm.config.defaults import with_device_batch, with_device_intervals, with_stage_defaults
from minilm.config.hardware import Hardware, Target, find_target, target_for_device
from minilm.config.layout import Layout
from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import (
    Config,
    has_no_batch_flag,
    has_open_micro_batch,
    may_pad_batch,
    starts_from_scratch,
)
from minilm.config.spec import FROM_ZERO, Spec, Start, resolve, with_micro_batch
from minilm.data.paths import is_hub
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.runtime import launcher
from minilm.simulate.budget import budget
from minilm.simulate.fit import fit
from minilm.simulate.report import RankMemory, Report
from minilm.simulate.request import Answer, HookTuple, simulate_job
from minilm.simulate.routing import routing_margin


def dry_run(
    config: Config,
    *,
    world_size: int | None = None,
    target: str | None = None,
    model_fn: Callable[..., Any] | None = None,
    optimizer_fn: Callable[..., Any] | None = None,
    loss_fn: Callable[..., Any] | None = None,
) -> Report:
    """Report the memory that training with `config` would need. The hooks are `Trainer`'s, and run in a subprocess."""
    given: dict[str, Any] = {"world_size": world_size, "target": target}
    config = replace(config, **{name: value for name, value in given.items() if value is not None})
    return _dry_run(config, (model_fn, optimizer_fn, loss_fn), may_fit=False)


def dry_run_of_command(config: Config) -> Report:
    """Report the memory of a command, with the micro-batch that `minilm pretrain` would choose on the target."""
    return _dry_run(config, (None, None, None), may_fit=True)


def _dry_run(config: Config, hooks: HookTuple, may_fit: bool) -> Report:
    planned = without_a_job(config)
    spec, target, answers = planned.resolve(planned.config), planned.target, None
    if may_fit and config.target and may_pad_batch(spec.config) and has_open_micro_batch(spec.config):
        usable = usable_bytes(target, spec.layout.world_size)
        spec, answers = fit(with_micro_batch(spec, spec.global_batch_size), target.hardware, usable)
    return report_on(spec, target, planned.notes, hooks, answers)


def report_on(
    spec: Spec, device: Target, assumed: Sequence[str] = (), hooks: HookTuple = (), answers: list[Answer] | None = None
) -> Report:
    """Report on a resolved run, simulating it unless its `answers` are given."""
    config, ranks, notes = spec.config, spec.layout.world_size, list(assumed)
    usable = usable_bytes(device, ranks) if config.target else None
    answers = answers or simulate_job(spec, device.hardware, usable, hooks)
    layout, saved = spec.layout, {name: size for answer in answers for name, size in answer.saved.items()}
    spent = budget(spec, device if config.target else None, sum(saved.values()))
    if spent.hours is None:
        notes.append(
            "For the hours and the cost, give --max_tokens or --max_steps, and an accelerator by name as --target."
        )
    return Report(
        parameters=answers[0].parameters,
        world_size=ranks,
        target=device.name,
        usable_bytes=usable,
        ranks=[_with_stage(answer.memory, spec) for answer in answers],
        batch_size=spec.batch_size,
        global_batch_size=spec.global_batch_size,
        setup=f"{spec.micro_steps} micro-step(s) x {spec.batch_size} sequences x {spec.model.max_seq_len}, "
        f"{spec.dtype}, {spec.config.optimizer}, recompute {spec.config.recompute}, {layout}",
        notes=notes + _notes(config, layout, device.hardware, has_model_fn=any(hooks[:1])),
        budget=spent,
        routing_margin=routing_margin(spec) if layout.ep > 1 else None,
    )


class Planned(NamedTuple):
    """The facts that a real job would learn from its launcher, its device, its tokenizer and its parent run."""

    config: Config
    target: Target
    notes: list[str]  # what had to be assumed
    start: Start
    trained_tokens: tuple[int, ...]

    def resolve(self, config: Config) -> Spec:
        spec = resolve(config, config.world_size or 1, self.target.hardware, start=self.start)
        if spec.max_steps and spec.max_steps <= spec.start.step:
            raise InputError(
                f"the parent is at step {spec.start.step:,} already; give a larger --max_steps or --max_tokens"
            )
        return replace(spec, trained_tokens=self.trained_tokens)


def without_a_job(config: Config) -> Planned:
    target, start, new_rows, notes = _find_target(config), FROM_ZERO, 0, list[str]()
    asked = config
    with_default_batch: Callable[[Config, Hardware, int | None], Config] = with_device_batch
    if config.stage == "pretrain" and starts_from_scratch(config) and not (config.branch_from or config.teacher):
        config = with_stage_defaults(config)
    else:  # this takes torch, which would otherwise cost every dry run a few seconds
        from minilm.simulate.earlier_models import follow_earlier_models
        from minilm.trainer.task import find_task

        config, start, new_rows = follow_earlier_models(config, notes)
        target, with_default_batch = _find_target(config), find_task(config).with_default_batch
    vocab_size = config.vocab_size
    if config.tokenizer and not vocab_size:
        try:
            vocab_size = Tokenizer.load(config.tokenizer, config.eos_token).vocab_size
        except InputError:
            notes.append(
                f"The tokenizer is not at hand, so {DEFAULT_VOCAB_SIZE} entries are assumed: give --vocab_size."
            )
    world_size = config.world_size or launcher.world_size()
    config = replace(config, vocab_size=vocab_size, world_size=world_size)
    if config.target:
        config = with_device_intervals(config, target.hardware)
    if has_no_batch_flag(config) and target.hardware.has_caching_allocator:
        if config.target:
            epoch = _epoch_tokens(asked)
            config = with_default_batch(config, target.hardware, epoch)
            data = f"on these {epoch:,} tokens or so" if epoch else "or fewer on little data"
            notes.append(f"With no batch flag a step takes {config.global_batch_size:,} sequences, {data}.")
        else:
            notes.append("With no batch flag a run on a GPU chooses a batch that fills it; --target shows which.")
    return Planned(config, target, notes, start, tuple(range(new_rows)))  # only the number of rows matters


def _epoch_tokens(config: Config) -> int | None:
    """Measure the data if it is on this machine. A dry run needs none."""
    if not config.data_path or any(map(is_hub, [*config.data_path, *config.val_path])):
        return None
    from minilm.trainer.setup import measure_epoch  # which takes torch

    try:
        return measure_epoch(config)
    except InputError:
        return None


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


def _with_stage(memory: RankMemory, spec: Spec) -> RankMemory:
    pp_rank = spec.layout.pp_rank(memory.rank)
    stages = spec.layout.layers(pp_rank, spec.model.n_layers).values()
    return replace(memory, stage=pp_rank, layers=tuple(end for layers in stages for end in (layers[0], layers[-1])))


def _notes(config: Config, layout: Layout, hardware: Hardware, has_model_fn: bool) -> list[str]:
    notes = ["The peak is a training step's, in eager mode. Evaluation needs less, and saving copies to the host."]
    if config.compile != "false":
        notes.append("Compiled kernels keep other temporaries, so for a compiled run this errs either way.")
    if not hardware.is_host:
        notes.append("Scratch space is counted only for the CUDA kernels that take the most; that errs low.")
    if config._vision:
        notes.append("Rows are assumed full of pictures. What the tower needs while it looks at one is left out.")
    if layout.ep > 1:
        notes.append("The figures are for a rank whose experts are favoured, as early in training. Most need less.")
    elif config.use_moe:
        notes.append(
            "Routing is assumed even. No token is dropped, so uneven routing leaves the total nearly the same."
        )
    if has_model_fn and not hardware.is_host:
        notes.append("Your model runs the CPU's autocast, norms and dropout, not the target's; that errs either way.")
    return notes
