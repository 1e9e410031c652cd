"""Going on from a stored run: the choices that it keeps, the changes that it refuses, and its place."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from minilm.config.layout import Layout, batch_sizes
from minilm.config.model import model_config
from minilm.config.settings import (
    SETTINGS,
    Config,
    is_given,
    is_tuning,
    stored_shape,
    with_default_batch_size,
)
from minilm.config.spec import Extension
from minilm.data.held_out import identity
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.run import checkpoint
from minilm.run.folder import RunFolder, RunRecord
from minilm.runtime import launcher
from minilm.runtime.group import Runtime


def with_earlier_choices(config: Config) -> Config:
    """Fills in what the run in `out_dir` chose for itself, or else what its origin or its trunk decides."""
    folder = RunFolder(config.out_dir)
    record, last_config = None, None
    may_resume = not config.dry_run and (not config.overwrite or launcher.restarts())
    if may_resume and os.path.exists(folder.record_file):  # noqa: PTH110 (pathlib's may raise)
        record = folder.record() if any(folder.state_of_progress()) else None
        with suppress(InputError):  # flags alone can resume a run whose config.yaml is lost
            last_config = folder.config()
    is_branch = bool(config.branch_from or (record and record.branch))
    if is_branch:
        from minilm.run.branch import inherit

        config = inherit(config, record)
    if record:
        bos_token = config.bos_token or record.fixed.get("bos_token") or "none"
        config = replace(config, bos_token=bos_token, _reads_as_release_1=record.reading == 1)

    if record and last_config and "packing" not in record.defaults:  # release 2 did not know LLaMA-Factory's defaults
        config = replace(config, **{name: getattr(last_config, name) for name in (*config._peer_defaults, "packing")})

    if is_tuning(config):
        from minilm.config.tuning import with_stage_defaults

        config = with_stage_defaults(config, record.defaults if record else {})

    # A run with a checkpoint needs its origin no more, and one with a base has its own copy.
    has_weights = record is not None and bool(record.base or folder.checkpoints.steps())
    if not is_branch and (config.init_from or (has_weights and last_config and last_config.init_from)):
        from minilm.run.origin import follow_origin

        if record and not is_given(config, "max_seq_len"):
            config = replace(config, max_seq_len=record.fixed["max_seq_len"])
        config = follow_origin(config, folder.config() if has_weights else None)
    if record is None:
        return config

    # The defaults may have changed since. One that the run's last job also had, given or not, is left as it is.
    defaults = {
        name: default
        for name, default in record.defaults.items()
        if name in SETTINGS
        and not is_given(config, name)
        and getattr(last_config, name, default) != getattr(config, name)
    }
    if config.max_steps or config.max_tokens:  # which take the place of a default length
        defaults.pop("epochs", None)
    if "batch_size" in defaults:
        config = with_default_batch_size(config, defaults.pop("batch_size"))
    config = replace(config, **defaults)
    if config.global_batch_size and config.global_batch_size == record.defaults.get("global_batch_size"):
        config = replace(config, _batch_may_be_padded=True)  # it was our choice, even if config.yaml now gives it
    # So may the rules for the model's shape.
    shape = asdict(stored_shape(record.fixed))
    del shape["vocab_size"]
    is_same_model = all(getattr(config, name) in (None, value) for name, value in shape.items())
    return replace(config, **shape) if is_same_model else config


def fixed_settings(config: Config, layout: Layout, tokenizer: Tokenizer, sources: list[Source]) -> dict[str, Any]:
    """What may not change when a run is resumed."""
    fixed = asdict(model_config(config))
    if is_tuning(config):
        from minilm.run import tuning

        fixed = tuning.fixed_settings(config, tokenizer) | fixed
    has_markers = any(source.markers.tokens for source in sources)
    return fixed | {
        "tokenizer": tokenizer.fingerprint(),
        "eos_token": tokenizer.eos_token,
        "bos_token": tokenizer.bos_token,
        "parse_special_tokens": config.parse_special_tokens or (has_markers and "where they frame documents"),
        "data_path": identity(sources, config),
        "text_field": config.text_field or "text",
        "seed": config.seed,
        "global_batch_size": batch_sizes(config, layout)[1],
        "optimizer": config.optimizer,
    }


def refuse_differences(folder: RunFolder, previous: RunRecord, now: dict[str, Any], is_trunk: bool) -> None:
    before = asdict(stored_shape(previous.fixed)) | {"bos_token": None, "parse_special_tokens": False} | previous.fixed
    plain = {"stage": "pretrain", "lora_rank": 0, "lora_targets": [], "quantize": "none"}  # which is not recorded
    before, now = plain | {"pictures": now.get("pictures")} | before, plain | now  # a stored run may not know its own
    names = ["stage"] if before["stage"] != now["stage"] else now
    changed = [name for name in names if before.get(name) != now[name] and name != "_sight"]  # which follows the rest
    if not changed:
        return
    from minilm.run.branch import may_change

    refused = [name for name in changed if name not in may_change(str(now["stage"]))]
    changes = "; ".join(
        f"{name} was {before.get(name)} and is now {now[name]}" for name in (refused if is_trunk else changed)
    )
    if is_trunk and refused:
        raise InputError(f"a branch of {folder.path} cannot change this: {changes}. --init_from takes only the weights")
    if not is_trunk:
        other = "" if refused else f". To go on from it with this change, add --branch_from {folder.path} as well"
        raise InputError(
            f"{folder.path} holds a different run: {changes}. "
            f"Go back to those settings to resume it, or --overwrite it, or use another --out_dir{other}"
        )


def earlier_schedule(folder: RunFolder, record: RunRecord) -> dict[str, Any]:
    """The fields of `Spec` that made the rates of the run in `folder`."""
    found = {"steps": record.steps, "start": record.start, "global_batch_size": record.fixed["global_batch_size"]}
    found["extensions"] = [Extension(*each) for each in record.extensions]
    with suppress(InputError):  # its config.yaml is lost
        last = vars(folder.config())
        found |= {name: last[name] for name in ("lr_schedule", "warmup_iters", "decay_iters")}
        found |= {name: last[name] or 0 for name in ("learning_rate", "min_lr")}
    return found


def newest_sound_step(folder: RunFolder, runtime: Runtime) -> int:
    runtime.on_all(folder.require_shared)

    def find_damage(path: Path) -> str | None:
        problems = runtime.on_all(lambda: checkpoint.find_damage(path, runtime.rank, runtime.world_size))
        return next(filter(None, problems), None)

    return folder.checkpoints.newest_sound(find_damage, warn=runtime.is_main)
