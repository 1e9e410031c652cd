"""The dry run, which turns a training command into a report on every rank's memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from minilm.config.defaults import with_device_batch, with_device_intervals, with_stage_defaults
from minilm.config.hardware import Hardware, Target, find_target, target_for_device
from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import (
    Config,
    has_no_batch_flag,
    has_open_micro_batch,
    may_pad_batch,
    reads_examples,
    starts_from_scratch,
)
from minilm.config.spec import FROM_ZERO, Spec, resolve, with_micro_batch
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.runtime import launcher
from minilm.simulate.budget import budget
from minilm.simulate.fit import fit
from minilm.simulate.report import RankMemory, Report
from minilm.simulate.request import Answer, HookTuple, simulate_job
from minilm.simulate.routing import routing_margin

if TYPE_CHECKING:
    from minilm.run.record import Branch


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
    return simulate_run(config, (model_fn, optimizer_fn, loss_fn))


def simulate_run(config: Config, hooks: HookTuple = (), may_fit: bool = False) -> Report:
    """Report a run's memory. With `may_fit`, take the micro-batch that `minilm pretrain` would choose on the target."""
    planned = without_a_job(config)
    spec, target, answers = planned.resolve(planned.config), planned.target, None
    fills = config.target and target.hardware.has_caching_allocator
    if may_fit and fills and may_pad_batch(spec.config) and has_open_micro_batch(spec.config):
        usable = usable_bytes(target, spec.layout.world_size)
        spec, answers = fit(with_micro_batch(spec, spec.global_batch_size), target.hardware, usable)
    return planned.report_on(spec, hooks, answers)


class Planned(NamedTuple):
    """The facts that a real job would learn from its launcher, its device, its data and its parent run."""

    config: Config
    target: Target
    notes: list[str]  # what had to be assumed
    epoch_tokens: int | None
    branch: "Branch | None"
    new_rows: int  # that train in a frozen embedding

    def resolve(self, config: Config) -> Spec:
        start, hardware = self.branch.start if self.branch else FROM_ZERO, self.target.hardware
        resolved = partial(resolve, config, config.world_size or 1, hardware, start=start)
        epoch_tokens = self._epoch_of(resolved())
        spec = resolved(epoch_tokens=epoch_tokens)
        if self.branch and (epoch_tokens or spec.max_steps):
            from minilm.run.branch import require_steps  # which takes torch

            require_steps(self.branch, spec, epoch_tokens)
        return replace(spec, trained_tokens=tuple(range(self.new_rows)))  # only their number matters

    def _epoch_of(self, spec: Spec) -> int | None:
        """Return an epoch's tokens, or None if the data fills no batch, and so can only be a sample of the real one."""
        fills_a_batch = reads_examples(spec.config) or (self.epoch_tokens or 0) >= spec.tokens_per_step
        return self.epoch_tokens if fills_a_batch else None

    def vary(self, spec: Spec, **changes: Any) -> Spec:
        return self.resolve(replace(spec.as_config(), **changes))

    def report_on(self, spec: Spec, hooks: HookTuple = (), answers: list[Answer] | None = None) -> Report:
        """Report on a resolved run, simulating it unless its `answers` are given."""
        config, layout, device, notes = spec.config, spec.layout, self.target, list(self.notes)
        usable = usable_bytes(device, layout.world_size) if config.target else None
        answers = answers or simulate_job(spec, device.hardware, usable, hooks)
        saved = {name: size for answer in answers for name, size in answer.saved.items()}
        epoch_tokens = self._epoch_of(spec)
        spent = budget(spec, device if config.target else None, sum(saved.values()), epoch_tokens)
        if self.epoch_tokens and not epoch_tokens:
            notes.append(
                f"The data's {self.epoch_tokens:,} tokens fill no batch: a run needs more, or a smaller batch."
            )
        if config._vision:
            notes.append("Rows are assumed full of pictures. What the tower needs while it looks at one is left out.")
        if any(hooks[:1]) and not device.hardware.is_host:
            notes.append("Your model runs the CPU's autocast, norms and dropout, so the peak may err either way.")
        if spent.steps is None:
            notes.append("For the steps and hours, give --max_tokens or --max_steps, or data that is on this machine.")
        elif spent.hours is None and not device.hardware.is_host:
            notes.append("For the hours and the cost, give an accelerator by name as --target.")
        return Report(
            parameters=answers[0].parameters,
            vocab_size=spec.model.vocab_size,
            world_size=layout.world_size,
            target=device.name,
            usable_bytes=usable,
            ranks=[_with_stage(answer.memory, spec) for answer in answers],
            batch_size=spec.batch_size,
            global_batch_size=spec.global_batch_size,
            setup=f"{spec.micro_steps} micro-step(s) x {spec.batch_size} sequences x {spec.model.max_seq_len}, "
            f"{spec.dtype}, {config.optimizer}, recompute {config.recompute}, {layout}",
            notes=notes,
            budget=spent,
            routing_margin=routing_margin(spec) if layout.ep > 1 else None,
        )


def without_a_job(config: Config) -> Planned:
    epoch_tokens, branch, new_rows, notes = None, None, 0, list[str]()
    target = _find_target(config)
    with_default_batch: Callable[[Config, Hardware, int | None], Config] = with_device_batch
    has_inputs = config.data_path or config.branch_from or config.teacher or not starts_from_scratch(config)
    if config.stage == "pretrain" and not has_inputs:
        config = with_stage_defaults(config)
    else:  # this takes torch, which would otherwise cost every dry run a few seconds
        from minilm.simulate.inputs import follow_inputs
        from minilm.trainer.task import find_task

        config, epoch_tokens, branch, new_rows = follow_inputs(config, notes)
        target, with_default_batch = _find_target(config), find_task(config).with_default_batch
    vocab_size = config.vocab_size
    if config.tokenizer and not vocab_size:
        try:
            vocab_size = Tokenizer.load(config.tokenizer, config.eos_token).vocab_size
        except InputError:
            notes.append(
                f"The tokenizer is not at hand, so {DEFAULT_VOCAB_SIZE} entries are assumed: give --vocab_size."
            )
    config = replace(config, vocab_size=vocab_size, world_size=config.world_size or launcher.world_size())

    hardware = target.hardware if config.target or config.device != "auto" else _own_hardware(epoch_tokens)
    has_open_batch = has_no_batch_flag(config)
    config = with_default_batch(with_device_intervals(config, hardware), hardware, epoch_tokens)
    if has_open_batch and config.global_batch_size and not epoch_tokens:
        notes.append(f"With no batch flag a step takes {config.global_batch_size:,} sequences; fewer on little data.")
    if has_open_batch and not config.target and target.hardware.has_caching_allocator:
        notes.append("With no batch flag a run on a GPU chooses a batch that fills it; --target shows which.")
    return Planned(config, target, notes, epoch_tokens, branch, new_rows)


def _own_hardware(epoch_tokens: int | None) -> Hardware:
    """Return the kind of device that a run would take here. Without data that is not worth importing torch for."""
    if not epoch_tokens:
        return Hardware("cpu")
    from minilm.runtime.devices import find_device

    return Hardware(find_device("auto").type)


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
