"""From a config to everything that a run needs. Bad input is found here, and nothing is written."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minilm import launcher
from minilm.checkpoint import format
from minilm.config import Config
from minilm.config.layout import batch_sizes, derived
from minilm.config.settings import OF_A_DRY_RUN, epoch_limit, model_config, stored_shape
from minilm.config.sources import absolute, absolute_path, located
from minilm.data import samples
from minilm.data.sources import Source, identity, open_data
from minilm.data.stream import estimate_tokens
from minilm.data.validation import ValidationSet
from minilm.errors import InputError
from minilm.paths import user_path
from minilm.run.auto import resolve_auto
from minilm.run.folder import Record, RunFolder
from minilm.runtime import Runtime
from minilm.tokenizer import Tokenizer


@dataclass(kw_only=True)
class Plan:
    config: Config  # with nothing left to derive
    global_batch_size: int
    folder: RunFolder
    found: object  # the folder's progress when the plan was made
    record: Record
    previous: Record | None  # of the run that is continued
    first_step: int  # of the checkpoint to start from, or 0
    tokenizer: Tokenizer
    sources: list[Source]
    validation: ValidationSet


def make_plan(config: Config, runtime: Runtime, data: Any = None) -> Plan:
    """Collective. What reads samples of the data is done by one rank for all."""
    if config.dry_run:
        raise InputError("these settings are a dry run's, and this would train; call minilm.dry_run, or omit --dry_run")
    if given := next((name for name in OF_A_DRY_RUN if getattr(config, name)), None):
        hint = "; torchrun --nproc_per_node sets a real run's processes" * (given == "world_size")
        raise InputError(f"--{given} belongs to a dry run; add --dry_run, or omit it{hint}")
    config = config if data is None else replace(config, data_path=[])
    _, global_batch_size = batch_sizes(config, runtime.layout)
    folder = RunFolder(config.out_dir)
    overwrite = config.overwrite and not launcher.restarts()
    previous, found = runtime.on_rank(0, lambda: (folder.inspect(overwrite), folder.progress()))
    if folder.path.resolve() in (user_path(path).resolve() for path in [*config.data_path, *config.val_path]):
        raise InputError(f"{folder.path} is a data folder, so the run's files would become data; change --out_dir")
    sources, val_sources = _open_data(config, runtime, data)

    tokenizer = Tokenizer(*runtime.on_rank(0, lambda: _find_tokenizer(config, sources, folder, previous)))
    shape = model_config(replace(config, vocab_size=config.vocab_size or _vocab_size(tokenizer, previous)))
    fixed = asdict(shape) | {
        "tokenizer": tokenizer.fingerprint(),
        "eos_token": tokenizer.eos_token,
        "data_path": identity(sources, config),
        "text_field": config.text_field or "text",
        "seed": config.seed,
        "global_batch_size": global_batch_size,
        "optimizer": config.optimizer,
    }
    if previous:
        _refuse_differences(folder, asdict(stored_shape(previous.fixed)) | previous.fixed, fixed)
    if shape.vocab_size < tokenizer.vocab_size:
        raise InputError(f"vocab_size {shape.vocab_size} is below the tokenizer's {tokenizer.vocab_size}; omit it")

    epoch_tokens = (
        previous.epoch_tokens if previous else runtime.on_rank(0, lambda: estimate_tokens(sources, tokenizer))
    )
    validation = runtime.on_rank(0, lambda: ValidationSet(val_sources, tokenizer, config.eval_tokens))
    if runtime.is_main:
        samples.warn_of_another_end_token(sources, tokenizer)
    epochs, steps = _length(config, epoch_tokens, global_batch_size)

    auto = dict(previous.auto if previous else {})
    flops = shape.flops_per_token * global_batch_size * config.max_seq_len * steps / runtime.world_size
    kind = runtime.device.type
    auto[kind], chosen = resolve_auto(config, runtime, flops, auto.get(kind, {}))
    resolved = replace(
        derived(replace(config, vocab_size=shape.vocab_size), runtime.world_size),
        **chosen,
        data_path=absolute(config.data_path, "data_path"),
        val_path=absolute(config.val_path, "val_path"),
        tokenizer=located(config.tokenizer),
        init_from=located(config.init_from),
        pretrained_embedding_path=config.pretrained_embedding_path and absolute_path(config.pretrained_embedding_path),
        eos_token=tokenizer.eos_token,
        epochs=epochs,
        device=kind,
    )
    owns_tokenizer = runtime.on_rank(0, lambda: folder.owns_tokenizer(tokenizer))
    return Plan(
        config=resolved,
        global_batch_size=global_batch_size,
        folder=folder,
        found=found,
        record=Record(
            fixed=fixed,
            auto=auto,
            epoch_tokens=epoch_tokens,
            steps=steps,
            tokenizer_source=resolved.tokenizer,
            owns_tokenizer=owns_tokenizer,
            **{"id": previous.id} if previous else {},
        ),
        previous=previous,
        first_step=_newest_sound(folder, runtime) if previous else 0,
        tokenizer=tokenizer,
        sources=sources,
        validation=validation,
    )


def _open_data(config: Config, runtime: Runtime, data: Any) -> tuple[list[Source], list[Source]]:
    training: list[Source] = []
    validation: list[Source] = []

    def open_here() -> str:
        training[:], validation[:] = open_data(config, data)
        return identity(training, config)

    def check() -> None:
        samples.check(training, "data_path", config.max_bad_records, held_out=validation)
        if config.val_path:
            samples.check(validation, "val_path", config.max_bad_records)

    if len(set(runtime.on_all(open_here))) > 1:
        raise InputError("the data has different content on different ranks; give all the same, and whole")
    runtime.on_rank(0, check)
    return training, validation


def _length(config: Config, epoch_tokens: int | None, global_batch_size: int) -> tuple[int | None, int]:
    """The epochs, if those are limited, and the schedule's steps."""
    step_tokens = global_batch_size * config.max_seq_len
    if epoch_tokens is None:
        if config.max_steps is None:
            raise InputError("the data's size is unknown, so the schedule has no length; give --max_steps")
        return config.epochs, config.max_steps
    if epoch_tokens < step_tokens:
        raise InputError(
            f"the training data has {epoch_tokens:,} tokens, less than one batch of {global_batch_size} x "
            f"{config.max_seq_len} = {step_tokens:,}; add data, or lower --batch_size or --max_seq_len"
        )
    epochs = epoch_limit(config)
    return epochs, min(filter(None, [config.max_steps, epochs and epochs * epoch_tokens // step_tokens]))


def _find_tokenizer(
    config: Config, sources: list[Source], folder: RunFolder, previous: Record | None
) -> tuple[str, str]:
    """Its definition and its end token, in the form in which they travel between ranks."""
    source = config.tokenizer
    # The run's own copy serves where the original has moved, or would have to be downloaded again.
    gone = previous and source and not user_path(source).exists()
    if previous and (not source or (gone and previous.tokenizer_source in (source, absolute_path(source)))):
        tokenizer = folder.tokenizer()
        return tokenizer.definition, config.eos_token or tokenizer.eos_token
    tokenizer = samples.tokenizer_for(config, sources)
    return tokenizer.definition, tokenizer.eos_token


def _vocab_size(tokenizer: Tokenizer, previous: Record | None) -> int:
    return max(tokenizer.vocab_size, previous.fixed["vocab_size"] if previous else 0)


def _refuse_differences(folder: RunFolder, before: dict[str, Any], now: dict[str, Any]) -> None:
    changes = [f"{name} was {before[name]} and is now {now[name]}" for name in now if before[name] != now[name]]
    if changes:
        raise InputError(
            f"{folder.path} holds a different run: {'; '.join(changes)}. "
            "Go back to those settings to resume it, or use another --out_dir, or --overwrite"
        )


def _newest_sound(folder: RunFolder, runtime: Runtime) -> int:
    runtime.on_all(folder.require_shared)

    def find_damage(path: Path) -> str | None:
        problems = runtime.on_all(lambda: format.find_damage(path, runtime.rank, runtime.world_size))
        return next(filter(None, problems), None)

    return folder.checkpoints.newest_sound(find_damage, warn=runtime.is_main)
