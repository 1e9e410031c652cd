"""From a config to everything that a run needs. Bad input is found here, and nothing is written."""

import logging
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minilm import launcher
from minilm.checkpoint import format
from minilm.config import Config
from minilm.config.settings import DEFAULT_VOCAB_SIZE, batch_sizes, learning_rates, model_config
from minilm.data import Corpus, ValidationSet, estimate_tokens, open_corpora
from minilm.errors import InputError
from minilm.run.folder import Record, RunFolder
from minilm.runtime import Runtime, devices
from minilm.tokenizer import TRAINING_BYTES, Tokenizer

log = logging.getLogger(__name__)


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
    corpus: Corpus
    validation: ValidationSet


def make_plan(config: Config, runtime: Runtime) -> Plan:
    """Collective."""
    batch_size, global_batch_size = batch_sizes(config, runtime.world_size)
    folder = RunFolder(config.out_dir)
    overwrite = config.overwrite and not launcher.restarts()
    previous, found = runtime.on_rank(0, lambda: (folder.inspect(overwrite), folder.progress()))
    corpus, val_corpus = open_corpora(config)
    if folder.path.resolve() in (Path(path).expanduser().resolve() for path in [*config.data_path, *config.val_path]):
        raise InputError(f"{folder.path} is a data folder, so the run's files would become data; change --out_dir")
    data = f"{corpus.fingerprint()}, {'all' if config.val_path else 'less a part held out'}"
    if len(set(runtime.on_all(lambda: data))) > 1:
        raise InputError("--data_path has different content on different nodes; give all the same files")

    tokenizer = Tokenizer(*runtime.on_rank(0, lambda: _find_tokenizer(config, corpus, folder, previous)))
    shape = model_config(replace(config, vocab_size=config.vocab_size or _vocab_size(tokenizer, previous)))
    fixed = asdict(shape) | {
        "tokenizer": tokenizer.fingerprint(),
        "eos_token": tokenizer.eos_token,
        "data_path": data,
        "text_field": config.text_field or "text",
        "seed": config.seed,
        "global_batch_size": global_batch_size,
        "optimizer": config.optimizer,
    }
    if previous:
        _refuse_differences(folder, previous.fixed, fixed)
    if shape.vocab_size < tokenizer.vocab_size:
        raise InputError(f"vocab_size {shape.vocab_size} is below the tokenizer's {tokenizer.vocab_size}; omit it")

    epoch_tokens = previous.epoch_tokens if previous else estimate_tokens(corpus, tokenizer)
    step_tokens = global_batch_size * config.max_seq_len
    if epoch_tokens < step_tokens:
        raise InputError(
            f"the training data has {epoch_tokens:,} tokens, less than one batch of {global_batch_size} x "
            f"{config.max_seq_len} = {step_tokens:,}; add data, or lower --batch_size or --max_seq_len"
        )
    epochs = config.epochs or (None if config.max_steps else 1)
    steps = min(filter(None, [config.max_steps, epochs and epochs * epoch_tokens // step_tokens]))

    auto = dict(previous.auto if previous else {})
    flops = shape.flops_per_token * step_tokens * steps / runtime.world_size
    kind = runtime.device.type
    auto[kind], chosen = _resolve_auto(config, runtime, flops, auto.get(kind, {}))
    learning_rate, min_lr = learning_rates(config)
    resolved = replace(
        config,
        **asdict(shape) | chosen,
        data_path=[_absolute(path) for path in config.data_path],
        val_path=[_absolute(path) for path in config.val_path],
        tokenizer=_tokenizer_source(config),
        eos_token=tokenizer.eos_token,
        epochs=epochs,
        batch_size=batch_size,
        global_batch_size=global_batch_size,
        accumulation_steps=None,
        learning_rate=learning_rate,
        min_lr=min_lr,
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
        ),
        previous=previous,
        first_step=_newest_sound(folder, runtime) if previous else 0,
        tokenizer=tokenizer,
        corpus=corpus,
        validation=ValidationSet(val_corpus, tokenizer, config.eval_tokens),
    )


def _find_tokenizer(config: Config, corpus: Corpus, folder: RunFolder, previous: Record | None) -> tuple[str, str]:
    """Its definition and its end token, in the form in which they travel between ranks."""
    source = config.tokenizer
    # The run's own copy serves where the original has moved, or would have to be downloaded again.
    gone = previous and source and not Path(source).expanduser().exists()
    if previous and (not source or (gone and previous.tokenizer_source in (source, _absolute(source)))):
        tokenizer = folder.tokenizer()
        return tokenizer.definition, config.eos_token or tokenizer.eos_token
    if source:
        tokenizer = Tokenizer.load(source, config.eos_token)
    else:
        size = config.vocab_size or DEFAULT_VOCAB_SIZE
        tokenizer = Tokenizer.train(corpus.texts(TRAINING_BYTES), size, config.eos_token)
    return tokenizer.definition, tokenizer.eos_token


def _vocab_size(tokenizer: Tokenizer, previous: Record | None) -> int:
    return max(tokenizer.vocab_size, previous.fixed["vocab_size"] if previous else 0)


def _tokenizer_source(config: Config) -> str | None:
    source = config.tokenizer
    return _absolute(source) if source and Path(source).expanduser().exists() else source


def _absolute(path: str) -> str:
    return os.path.normpath(Path(path).expanduser().absolute())


def _refuse_differences(folder: RunFolder, before: dict[str, Any], now: dict[str, Any]) -> None:
    changes = [f"{name} was {before[name]} and is now {now[name]}" for name in now if before[name] != now[name]]
    if changes:
        raise InputError(
            f"{folder.path} holds a different run: {'; '.join(changes)}. "
            "Go back to those settings to resume it, or use another --out_dir, or --overwrite"
        )


def _resolve_auto(
    config: Config, runtime: Runtime, flops: float, kept: dict[str, str]
) -> tuple[dict[str, str], dict[str, Any]]:
    """What `auto` stands for from now on, and the dtype and compile settings of this job."""
    fresh = {
        "dtype": runtime.on_rank(0, lambda: devices.fastest_dtype(runtime.device)),
        "compile": str(devices.compiling_repays(runtime.device, flops)).lower(),
    }
    kept = fresh | kept
    chosen = {name: kept[name] if getattr(config, name) == "auto" else getattr(config, name) for name in fresh}
    if chosen["compile"] == "true":
        problems = runtime.on_all(lambda: devices.compiler_problem(runtime.device))
        if problem := next(filter(None, problems), None):
            if config.compile == "true":
                raise InputError(f"torch.compile does not work here ({problem}); use --compile false")
            if runtime.is_main:
                log.warning("going on without torch.compile, which does not work here (%s)", problem)
            kept["compile"] = chosen["compile"] = "false"
    return kept, chosen


def _newest_sound(folder: RunFolder, runtime: Runtime) -> int:
    runtime.on_all(folder.require_shared)

    def find_damage(path: Path) -> str | None:
        problems = runtime.on_all(lambda: format.find_damage(path, runtime.rank, runtime.world_size))
        return next(filter(None, problems), None)

    return folder.checkpoints.newest_sound(find_damage, warn=runtime.is_main)
