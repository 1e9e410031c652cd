"""`--branch_from`: resuming another run, the parent, into a new folder and perhaps with other data or settings.

A branch stores what it has taken over, and keeps the parent's checkpoint until one of its own is proven. So it needs
the parent only to start.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from minilm.config.model import ROPE_DETAILS, model_config, rescaled_rope
from minilm.config.settings import (
    LENGTHS,
    Config,
    Layer,
    is_given,
    reads_examples,
    refined,
    reusable_settings,
    with_defaults,
)
from minilm.config.spec import Spec, Start, epoch_limit
from minilm.data import order
from minilm.data.choices import DataRecord, EarlierSource
from minilm.data.packing import AnyPacker
from minilm.data.paths import weighted
from minilm.data.source import Source
from minilm.data.stream import Position, SourcePosition
from minilm.errors import InputError, log
from minilm.files import explaining
from minilm.run import checkpoint
from minilm.run.folder import RunFolder, find_run
from minilm.run.job import Job
from minilm.run.keep import keep_files
from minilm.run.record import Branch, KeptSource, RunRecord
from minilm.run.state import STATE_FILE

# A branch may change these, though a resumed run may not.
_DATA = {"data_path", "pictures", "text_field", "parse_special_tokens", "global_batch_size"}
_CONTEXT = {"max_seq_len", "document_mask", "rope_theta", "rope_scaling", *ROPE_DETAILS}
# The settings that are needed, besides its paths, to open a source again.
_READING = ("val_path", "text_field", "encoding", "quoting", "split", "max_samples", "parse_special_tokens")


def may_change(parent: Config) -> set[str]:
    context = set() if reads_examples(parent) else _CONTEXT  # examples would be packed anew
    return _DATA | context | {"teacher", "extra"}


# The parent and its settings


def _find_parent(source: str) -> tuple[RunFolder, Path | None]:
    with explaining(f"--branch_from {source}"):
        found = find_run(source)
        if not found:
            raise InputError("it is not a run of minilm or a checkpoint; to start from a model alone, use --init_from")
    return found


def open_parent(config: Config) -> tuple[RunFolder, RunRecord]:
    parent, _ = _find_parent(config.branch_from or "")
    if not config.dry_run and parent.path.resolve() == RunFolder(config.out_dir).path.resolve():
        raise InputError(
            f"--branch_from {config.branch_from} is the run's own folder; give the branch another --out_dir"
        )
    with explaining(f"--branch_from {config.branch_from}"):
        return parent, parent.whole_record()


def parents_settings(config: Config, parent: RunRecord) -> dict[str, Any]:
    """Return the parent's settings, less those that should follow a change that the branch makes."""
    settings = reusable_settings(parent.config())
    settings["branch_from"] = None
    if is_given(config, "rope_scaling"):
        settings |= rescaled_rope(config, settings, parent.passed_on()["context"])
    if settings["min_lr"] == float(f"{settings['learning_rate'] / parent.recipe.min_lr_divisor:.6g}"):
        settings["min_lr"] = None  # so that it follows a new rate
    if config.init_from and config.init_from != settings["init_from"]:
        raise InputError("a branch has its parent's weights; omit --init_from")
    return settings


def inherit(config: Config, parents: dict[str, Any], vision: str | None) -> Config:
    """Give each setting that was left out the value that it has in the parent."""
    taken = dict(parents)
    if any(getattr(config, name) for name in LENGTHS):  # the parent's would end the branch first
        taken = {name: value for name, value in taken.items() if name not in LENGTHS}
    if is_given(config, "lr_schedule") and config.lr_schedule != parents["lr_schedule"]:  # its meaning would change
        taken.pop("decay_iters", None)
    has_larger_batch = is_given(config, "batch_size") and config.batch_size > parents["global_batch_size"]
    if config.accumulation_steps or has_larger_batch:
        taken.pop("global_batch_size", None)
    config = refined(with_defaults(config, Layer.PARENT, taken), _vision=vision)
    config = refined(config, extra=parents.get("extra", {}) | config.extra)
    model_config(replace(config, init_from=None, branch_from=None))  # now that nothing is left to fill in
    return config


def new_branch(config: Config, parent: RunRecord) -> Branch:
    """Choose the parent's checkpoint. `follow_data` later adds how the branch's data goes on from there."""
    folder, named = _find_parent(config.branch_from or "")
    with explaining(f"--branch_from {config.branch_from}"), folder.checkpoints.holding(named) as held:
        state = json.loads((held / STATE_FILE).read_bytes())
    step, tokens = state["step"], state["metrics"]["tokens"]
    return Branch(
        parent=str(folder.path),
        parent_id=parent.id,
        start=Start(step, tokens, parent.start.read + tokens - parent.start.tokens),
        ended_epochs=state["ended_epochs"],
        settings=parents_settings(config, parent)
        | {name: getattr(config, name) for name in ("rope_scaling", *ROPE_DETAILS)},
        ancestry=f"{zlib.crc32(repr(parent.lineage()).encode()):08x}",
    )


def resumed_branch(config: Config, branch: Branch) -> Branch:
    """Refuse a `--branch_from` that names another run. The parent may have moved, or be gone."""
    try:
        folder, named = _find_parent(config.branch_from or branch.parent)
        is_parent = folder.record().id == branch.parent_id
    except InputError:
        return branch
    is_its_step = named is None or int(named.name.rpartition("-")[2]) == branch.start.step
    if is_its_step and (is_parent or str(folder.path) == branch.parent):
        return replace(branch, parent=str(folder.path))
    raise InputError(
        f"{config.out_dir} holds a different run: it is a branch from {checkpoint_of(branch)}. "
        "Use another --out_dir, or --overwrite"
    )


def require_steps(branch: Branch, spec: Spec, epoch_tokens: int | None) -> None:
    start, needed = branch.start, 1 if reads_examples(spec.config) else spec.tokens_per_step
    is_used_up = spec.epochs and epoch_tokens and spec.epochs * epoch_tokens - start.read < needed
    if is_used_up or (spec.epochs and branch.ended_epochs >= spec.epochs):
        raise InputError(
            f"the parent has used up {spec.epochs} epoch(s) of a source that stays, and a branch counts on from there; "
            "give more --epochs, or --max_tokens or --max_steps, or an earlier checkpoint"
        )
    if spec.steps <= start.step:
        raise InputError(
            f"the parent is at step {start.step:,} and {start.tokens:,} tokens already, and a branch counts on from "
            "there; give a larger --max_steps or --max_tokens, or an earlier checkpoint"
        )


# The parent's checkpoint


def checkpoint_of(branch: Branch) -> Path:
    return RunFolder(branch.parent).checkpoints.path(branch.start.step)


@contextmanager
def _parents_checkpoint(branch: Branch) -> Iterator[Path]:
    parent, path = RunFolder(branch.parent), checkpoint_of(branch)
    with ExitStack() as stack:
        with explaining(f"the branch starts from {path}"):
            if parent.record().id != branch.parent_id:
                raise InputError("another run has taken that one's place; add --overwrite to start from the new one")
            stack.enter_context(parent.checkpoints.holding(path))
        yield path


def keep_first_checkpoint(job: Job, branch: Branch) -> None:
    kept = job.folder.kept("parent", job.record.id)
    if not kept.exists():
        with _parents_checkpoint(branch) as path:
            keep_files(checkpoint.files(path), kept)


@contextmanager
def first_checkpoint(job: Job, branch: Branch) -> Iterator[Path]:
    """Yield the branch's copy of the parent's checkpoint, or else the original. Every rank must call this."""
    kept = job.folder.kept("parent", job.record.id)
    with ExitStack() as stack:
        yield job.runtime.on_rank(
            0, lambda: stack.enter_context(_parents_checkpoint(branch)) if checkpoint.find_damage(kept) else kept
        )
        job.runtime.on_all(lambda: None)  # until every rank has read it


# The data


def _places(branch: Branch) -> tuple[SourcePosition, ...]:
    with explaining(f"--branch_from {checkpoint_of(branch)}"):
        return Position.from_json(json.loads((checkpoint_of(branch) / STATE_FILE).read_bytes())["data"]).sources


def _is_read_alike(parent: RunRecord, config: Config) -> bool:
    last, fixed = parent.config(), parent.fixed()
    names = ("encoding", "quoting", "split", "max_samples")
    return (
        fixed["text_field"] == (config.text_field or "text")
        and all(getattr(last, name) == getattr(config, name) for name in names)
        and config.parse_special_tokens in (last.parse_special_tokens, fixed["parse_special_tokens"])  # asked or found
    )


def data_to_go_on_from(branch: Branch, parent: RunRecord, config: Config) -> DataRecord:
    """Return the parent's data record with how far it read each source, so that validation avoids what was read."""
    settings, record = {name: branch.settings[name] for name in _READING}, parent.data
    earlier = {each.choices.fingerprint: each for each in record.earlier}
    groups = weighted(branch.settings["data_path"], "data_path")
    for (_, paths), choices, place in zip(groups, record.sources, _places(branch), strict=False):
        windows = max(place.window + 1, earlier[choices.fingerprint].windows if choices.fingerprint in earlier else 0)
        earlier[choices.fingerprint] = EarlierSource(settings | {"data_path": paths}, choices, windows)
    is_alike, keeps_val_path = _is_read_alike(parent, config), list(config.val_path) == settings["val_path"]
    return replace(
        record,
        sources=record.sources if is_alike else [],
        val_sources=record.val_sources if is_alike and keeps_val_path else [],
        earlier=list(earlier.values()),
    )


def follow_data(branch: Branch, parent: RunRecord, data: DataRecord, config: Config) -> Branch:
    """Find the parent's sources that the branch keeps: same content, read the same way. Their weights may change."""
    if parent.data.from_python and not data.from_python and not config.data_path:
        raise InputError("the parent was given its data from Python; give the branch `data` or --data_path")
    places, seq_len = _places(branch), parent.settings["max_seq_len"]
    before = [each.fingerprint for each in parent.data.sources] if _is_read_alike(parent, config) else []
    is_same_mix = bool(before) and data.mix == parent.data.mix

    def kept(fingerprint: str) -> KeptSource | None:
        if fingerprint not in before:
            return None
        place = before.index(fingerprint)
        earlier, taken = (parent.branch and parent.branch.sources[place]) or KeptSource(0, 0, 0), places[place].taken
        # A mix is balanced by the rows taken so far. A new mix counts from 0, so that it does not make up for the past.
        return KeptSource(place, earlier.read + (taken - earlier.taken) * seq_len, taken * is_same_mix)

    sources = [kept(each.fingerprint) for each in data.sources]
    keeps_all = len(list(filter(None, sources))) == len(places)  # including any source that has run out
    return replace(branch, sources=sources, is_same_mix=is_same_mix, ended_epochs=branch.ended_epochs * keeps_all)


def with_tokens_read(
    branch: Branch, config: Config, sources: Sequence[Source], packer: AnyPacker, epoch_tokens: int | None
) -> Branch:
    """Work out how many tokens of its epochs a new mix has already used, which decides how many steps are left."""
    for source in sources:
        piece = order.piece_size(size := source.corpus.size or 0, source.choices.seq_len)
        if piece < order.piece_size(size, config.max_seq_len):
            log.warning(
                "%s keeps its order, in which long documents are cut every %s bytes; "
                "to have them fill the longer context, give --init_from in place of --branch_from",
                source.name,
                f"{piece:,}",
            )
    if branch.is_same_mix:
        return branch
    epochs, read = epoch_limit(config) or 1, 0
    if epoch_tokens:
        left = min(
            epochs * (packer.epoch_tokens(source) or 0) - (kept.read if kept else 0) / source.weight
            for source, kept in zip(sources, branch.sources, strict=True)
        )
        read = epochs * epoch_tokens - round(left)
    return replace(branch, start=branch.start._replace(read=read))


def first_position(branch: Branch, parents: Position, seq_len: int) -> Position:
    places, old_len = [], branch.settings["max_seq_len"]
    for kept in branch.sources:
        place = parents.sources[kept.place] if kept else SourcePosition()
        if seq_len != old_len and place.row:
            place = replace(place, row=0, earlier_cuts=[*place.earlier_cuts, [old_len, place.row]])
        places.append(replace(place, taken=kept.taken if kept else 0))
    return Position(tuple(places))
