"""From a training command to a report on every rank's memory."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil

from minilm.config.defaults import device_defaults, with_defaults
from minilm.config.hardware import Hardware, Target, find_target, target_for_device
from minilm.config.layout import Layout
from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import Config, has_no_batch_flag, has_open_length, is_tuning
from minilm.config.spec import Spec, resolve, with_micro_batch
from minilm.config.tuning import with_stage_defaults
from minilm.errors import InputError
from minilm.runtime import launcher
from minilm.simulate.budget import budget
from minilm.simulate.fit import fit
from minilm.simulate.report import RankMemory, Report
from minilm.simulate.request import Hooks, simulate_job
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
    """The memory that training with `config` would need. The hooks are `Trainer`'s, and run in another process."""
    given: dict[str, Any] = {"world_size": world_size, "target": target}
    config = replace(config, **{name: value for name, value in given.items() if value is not None})
    return _dry_run(config, (model_fn, optimizer_fn, loss_fn), may_fit=False)


def dry_run_of_command(config: Config) -> Report:
    """With the micro-batch that `minilm pretrain` would choose on the target."""
    return _dry_run(config, (None, None, None), may_fit=True)


def _dry_run(config: Config, hooks: Hooks, may_fit: bool) -> Report:
    had_no_batch_flag = has_no_batch_flag(config)
    config, device, notes = without_a_job(config)
    ranks = config.world_size or 1
    spec = resolve(replace(config, compile="false", profile=False), ranks, device.hardware)
    if spec.max_steps and spec.max_steps <= spec.start.step:
        raise InputError(f"the trunk is at step {spec.start.step:,} already; give a larger --max_steps or --max_tokens")
    usable, answers = usable_bytes(device, ranks) if config.target else None, None
    if may_fit and had_no_batch_flag and config.global_batch_size and usable:
        spec, answers = fit(with_micro_batch(spec, spec.global_batch_size), device.hardware, usable)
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
        f"{spec.dtype}, {spec.optimizer}, recompute {spec.recompute}, {layout}",
        notes=notes + _notes(config, layout, device.hardware, is_foreign=hooks[0] is not None),
        budget=spent,
        routing_margin=routing_margin(spec) if layout.ep > 1 else None,
    )


def without_a_job(config: Config) -> tuple[Config, Target, list[str]]:
    """What a real job would learn from its launcher, its device and its tokenizer; and what had to be assumed."""
    fits_length = has_open_length(config) and not config.branch_from
    if config.init_from or config.branch_from:
        from minilm.run.branch import find
        from minilm.run.resume import with_earlier_choices

        config = with_earlier_choices(replace(config, dry_run=True))
        if config.branch_from:
            config = replace(config, _start=find(config, None)[0].start, branch_from=None, init_from=None)
    elif is_tuning(config):
        config = with_stage_defaults(config, {})
    if fits_length and config.init_from and config.data_path:
        from minilm.run.tuning import length_for_a_dry_run

        with suppress(InputError):  # a dry run needs no data
            config, fits_length = replace(config, max_seq_len=length_for_a_dry_run(config)), False
    if config.init_from and config.lora_rank:
        from minilm.run.saved import SavedModel

        origin = SavedModel(config.init_from)
        has_template = origin.inherited.get("tokenizer", {}).get("chat_template") and not config.chat_template
        rows = (config.vocab_size or 0) - origin.settings["vocab_size"]
        rows += 0 if has_template or config.stage == "pretrain" else 2
        config = replace(config, _markers=tuple(range(rows)))  # which ones makes no difference
    config = replace(config, init_from=None)
    target, notes = _find_target(config), []
    if fits_length:
        notes.append(
            "A run fits its rows to the examples, which are not at hand; if they are longer, give --max_seq_len."
        )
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
    config = replace(config, vocab_size=vocab_size, world_size=world_size)
    if config.target:  # the times between saves
        chosen = device_defaults(config, target.hardware)
        config = replace(config, **{name: value for name, value in chosen.items() if name != "global_batch_size"})
    if has_no_batch_flag(config) and target.hardware.has_caching_allocator:
        if config.target:
            config = with_defaults(config, device_defaults(config, target.hardware))
            notes.append(
                f"With no batch flag a step takes {config.global_batch_size:,} sequences, or fewer on little data."
            )
        else:
            notes.append("With no batch flag a run on a GPU chooses a batch that fills it; --target shows which.")
    return config, target, notes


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


def _notes(config: Config, layout: Layout, hardware: Hardware, is_foreign: bool) -> list[str]:
    notes = ["The peak is a training step's, in eager mode. Evaluation needs less, and saving copies to the host."]
    if config.compile != "false":
        notes.append("Compiled kernels keep fewer temporaries, so for a compiled run this usually errs high.")
    if not hardware.is_host:
        notes.append("Scratch space is counted only for the CUDA kernels that take the most; that errs low.")
    if config._sight:
        notes.append("Rows are assumed full of pictures. What the tower needs while it looks at one is left out.")
    if layout.ep > 1:
        notes.append("The figures are for a rank whose experts are favoured, as early in training. Most need less.")
    elif config.use_moe:
        notes.append(
            "Routing is assumed even. No token is dropped, so uneven routing leaves the total nearly the same."
        )
    if is_foreign and not hardware.is_host:
        notes.append("Your model runs the CPU's autocast, norms and dropout, not the target's; that errs either way.")
    return notes
