"""`--branch_from`: a new run that goes on from another's checkpoint. That other run is its trunk.

A branch stores what it has taken over, and keeps that checkpoint until one of its own is proven. So it needs the trunk
only to start.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from minilm.config.model import ROPE_DETAILS, model_config
from minilm.config.settings import LENGTHS, Config, Start, is_given, stored_settings
from minilm.config.spec import Spec, epoch_limit, stored_recipe
from minilm.data import order
from minilm.data.choices import DataRecord, EarlierSource
from minilm.data.held_out import identity
from minilm.data.packing import estimate_tokens
from minilm.data.paths import weighted
from minilm.data.source import Source
from minilm.data.stream import Position, SourcePosition
from minilm.errors import InputError, log
from minilm.files import is_same_source
from minilm.run import checkpoint
from minilm.run.folder import Branch, RunFolder, RunRecord
from minilm.run.origin import stretched_rope
from minilm.run.saved import SavedModel, explaining
from minilm.run.state import STATE_FILE
from minilm.runtime.group import Runtime

# Of what a resume may not change.
_DATA = {"data_path", "pictures", "text_field", "parse_special_tokens", "global_batch_size"}
_CONTEXT = {"max_seq_len", "document_mask", "rope_theta", "rope_scaling", *ROPE_DETAILS}
# With its paths, these open a source again.
_READING = ("val_path", "text_field", "encoding", "quoting", "split", "max_samples", "parse_special_tokens")


def may_change(stage: str) -> set[str]:
    return _DATA | _CONTEXT if stage == "pretrain" else _DATA  # examples would be packed into other rows


def _open_trunk(source: str) -> tuple[SavedModel, RunFolder]:
    with explaining(f"--branch_from {source}"):
        saved = SavedModel(source)
        if not saved.run:
            raise InputError("it is no run of minilm, so it has no optimizer state; use --init_from")
    return saved, saved.run


def _trunks_settings(config: Config) -> dict[str, Any]:
    saved, trunk = _open_trunk(config.branch_from or "")
    if not config.dry_run and trunk.path.resolve() == RunFolder(config.out_dir).path.resolve():
        raise InputError(
            f"--branch_from {config.branch_from} is the run's own folder; give the branch another --out_dir"
        )
    with explaining(f"--branch_from {config.branch_from}"):
        record, settings = trunk.record(), stored_settings(trunk.config()) | stretched_rope(config, saved)
    if settings["min_lr"] == float(f"{settings['learning_rate'] / stored_recipe(record.recipe).min_lr_divisor:.6g}"):
        settings["min_lr"] = None  # so that it follows a new rate
    if config.init_from and not is_same_source(config.init_from, settings["init_from"]):
        raise InputError("a branch has its trunk's weights; omit --init_from")
    return settings | {"branch_from": None}


def inherit(config: Config, record: RunRecord | None) -> Config:
    """With each setting that was left out as the trunk has it. `record` is that of the run in `out_dir`."""
    if record and not record.branch:
        raise InputError(f"{config.out_dir} holds a run that is no branch; use another --out_dir, or --overwrite")
    settings = Branch(**record.branch).settings if record else _trunks_settings(config)
    earlier = record or _open_trunk(config.branch_from or "")[1].record()
    config = replace(config, _reads_as_release_1=earlier.reading == 1, _sight=earlier.fixed.get("_sight"))

    taken = {name: value for name, value in settings.items() if not is_given(config, name) and name != "branch_from"}
    for name in ("init_from", "vision_tower"):  # the trunk has their whole paths, or their revisions
        if getattr(config, name) and is_same_source(getattr(config, name), settings.get(name)):
            taken[name] = settings[name]
    if any(getattr(config, name) for name in LENGTHS):  # the trunk's would end the branch first
        taken = {name: value for name, value in taken.items() if name not in LENGTHS}
    if config.lr_schedule != settings["lr_schedule"] and "lr_schedule" not in taken:  # it would mean something else
        taken.pop("decay_iters", None)
    outgrows = "batch_size" not in taken and config.batch_size > settings["global_batch_size"]
    if config.accumulation_steps or outgrows:
        taken.pop("global_batch_size", None)
    config = replace(
        config,
        **taken,
        _unasked_batch_size=None,
        _batch_size_may_shrink=config._batch_size_may_shrink or "batch_size" in taken,
        _batch_may_be_padded="global_batch_size" in taken,  # it has to work at any number of processes
    )
    model_config(replace(config, init_from=None, branch_from=None))  # now that nothing is left to fill in
    return config


def find(config: Config, previous: RunRecord | None) -> tuple[Branch, RunRecord]:
    """And the record to go on from. A new branch does not yet know how its data follows the trunk's."""
    if previous:
        return _resumed(config, previous), previous
    saved, trunk = _open_trunk(config.branch_from or "")
    with explaining(f"--branch_from {config.branch_from}"), saved.held() as held:
        state, record = json.loads((held / STATE_FILE).read_bytes()), trunk.record()
    settings = _trunks_settings(config) | {name: getattr(config, name) for name in ("rope_scaling", *ROPE_DETAILS)}
    step, tokens = state["step"], state["metrics"]["tokens"]
    ancestry = f"{zlib.crc32(repr(record.lineage()).encode()):08x}"
    start = Start(step, tokens, record.start.read + tokens - record.start.tokens)
    return Branch(str(trunk.path), record.id, *start, state["ended_epochs"], settings, [], ancestry=ancestry), record


def _resumed(config: Config, record: RunRecord) -> Branch:
    """A trunk that is gone is no matter, and one that has moved is known by its id."""
    branch, found = Branch(**record.branch), None
    with suppress(InputError):
        saved, trunk = _open_trunk(config.branch_from or branch.trunk)
        found = trunk.record().id, saved.checkpoint and int(saved.checkpoint.name.rpartition("-")[2])
    if found and found[0] == branch.trunk_id and found[1] in (None, branch.step):
        return branch._replace(trunk=str(trunk.path))
    is_its_own_place = found and str(trunk.path) == branch.trunk and found[1] in (None, branch.step)
    if found and not is_its_own_place:
        raise InputError(
            f"{config.out_dir} holds a different run: it is a branch from {checkpoint_of(branch)}. "
            "Use another --out_dir, or --overwrite"
        )
    return branch


def checkpoint_of(branch: Branch) -> Path:
    return RunFolder(branch.trunk).checkpoints.path(branch.step)


@contextmanager
def trunks_checkpoint(branch: Branch) -> Iterator[Path]:
    """A trunk that is still training will not prune it meanwhile."""
    path = checkpoint_of(branch)
    with ExitStack() as stack:
        with explaining(f"the branch starts from {path}"):
            if RunFolder(branch.trunk).record().id != branch.trunk_id:
                raise InputError("another run has taken that one's place; add --overwrite to start from the new one")
            stack.enter_context(SavedModel(str(path)).held())
        yield path


@contextmanager
def holding_checkpoint(branch: Branch, kept: Path, runtime: Runtime) -> Iterator[Path]:
    """Collective. The branch's own copy, or else the trunk's."""
    with ExitStack() as stack:
        yield runtime.on_rank(
            0, lambda: stack.enter_context(trunks_checkpoint(branch)) if checkpoint.find_damage(kept) else kept
        )
        runtime.on_all(lambda: None)  # until every rank has read it


def _places(branch: Branch) -> tuple[SourcePosition, ...]:
    with explaining(f"--branch_from {checkpoint_of(branch)}"):
        return Position.from_json(json.loads((checkpoint_of(branch) / STATE_FILE).read_bytes())["data"]).sources


def _is_read_alike(branch: Branch, trunk: RunRecord, config: Config) -> bool:
    parsed = branch.settings["parse_special_tokens"], trunk.fixed.get("parse_special_tokens")  # as asked, and as found
    return (
        trunk.fixed["text_field"] == (config.text_field or "text")
        and all(
            branch.settings[name] == getattr(config, name) for name in ("encoding", "quoting", "split", "max_samples")
        )
        and config.parse_special_tokens in parsed
    )


def data_to_go_on_from(branch: Branch, trunk: RunRecord, config: Config) -> DataRecord:
    """The trunk's choices, and how far it has read each source, so that nothing from there is validated on."""
    settings, record = {name: branch.settings[name] for name in _READING}, trunk.data
    earlier = {each.choices.fingerprint: each for each in record.earlier}
    groups = weighted(branch.settings["data_path"], "data_path")
    for (_, paths), choices, place in zip(groups, record.sources, _places(branch), strict=False):
        windows = max(place.window + 1, earlier[choices.fingerprint].windows if choices.fingerprint in earlier else 0)
        earlier[choices.fingerprint] = EarlierSource(settings | {"data_path": paths}, choices, windows)
    is_alike, keeps_val_path = _is_read_alike(branch, trunk, config), list(config.val_path) == settings["val_path"]
    return replace(
        record,
        sources=record.sources if is_alike else [],
        val_sources=record.val_sources if is_alike and keeps_val_path else [],
        earlier=list(earlier.values()),
    )


def match_sources(branch: Branch, trunk: RunRecord, sources: Sequence[Source], config: Config) -> Branch:
    """A source stays if it has the same content and is read in the same way. Its weight may change."""
    before, earlier = trunk.fixed["data_path"], Branch(**trunk.branch).sources if trunk.branch else []
    if not config.data_path and sources[0].files and " rows that begin " in before:
        raise InputError("the trunk was given its data from Python; give the branch `data` or --data_path")
    places, seq_len, is_read_alike = _places(branch), trunk.fixed["max_seq_len"], _is_read_alike(branch, trunk, config)
    is_same = is_read_alike and identity(sources, config).rpartition(", ")[0] == before.rpartition(", ")[0]

    def kept(source: Source) -> dict[str, Any] | None:
        start, found, _ = before.partition(source.fingerprint)
        if not (found and is_read_alike):
            return None
        index = start.count(" and ")
        how, taken = (earlier and earlier[index]) or {"read": 0, "taken": 0}, places[index].taken
        # A mix is kept by the rows taken so far, and a new one must not make up for the past.
        return {"index": index, "read": how["read"] + (taken - how["taken"]) * seq_len, "taken": taken * is_same}

    matched = list(map(kept, sources))
    keeps_all = len(list(filter(None, matched))) == len(places)  # and so the one that has run out
    return branch._replace(sources=matched, is_same_mix=is_same, ended_epochs=branch.ended_epochs * keeps_all)


def with_tokens_read(
    branch: Branch, config: Config, sources: Sequence[Source], packer: Any, epoch_tokens: int | None
) -> Branch:
    """Under another mix, how much of the epochs' tokens is gone decides how many steps are left."""
    for source in sources:
        piece = order.piece_size(size := source.corpus.size or 0, source.choices.seq_len)
        if piece < order.piece_size(size, config.max_seq_len):
            log.warning("%s keeps its order, in which long documents are cut every %s bytes", source.name, f"{piece:,}")
    epochs = epoch_limit(config) or 1
    if branch.is_same_mix:
        return branch
    if not epoch_tokens:
        return branch._replace(read=0)

    def epoch_of(source: Source) -> int:
        if config.stage == "pretrain":
            return estimate_tokens([source], packer.tokenizer) or 0
        from minilm.data.chat.sample import Sample

        return Sample(source, packer.encoder, packer.seq_len).epoch_tokens(packer.seq_len, packer.packing) or 0

    pairs = zip(sources, branch.sources, strict=True)
    left = min(epochs * epoch_of(source) - (kept["read"] if kept else 0) / source.weight for source, kept in pairs)
    return branch._replace(read=epochs * epoch_tokens - round(left))


def require_steps(branch: Branch, spec: Spec, epoch_tokens: int | None = None) -> None:
    needed = spec.tokens_per_step if spec.stage == "pretrain" else 1
    is_used_up = spec.epochs and epoch_tokens and spec.epochs * epoch_tokens - branch.read < needed
    if is_used_up or (spec.epochs and branch.ended_epochs >= spec.epochs):
        raise InputError(
            f"the trunk has used up {spec.epochs} epoch(s) of a source that stays, and a branch counts on from there; "
            "give more --epochs, or --max_tokens or --max_steps, or an earlier checkpoint"
        )
    if spec.steps <= branch.step:
        raise InputError(
            f"the trunk is at step {branch.step:,} and {branch.tokens:,} tokens already, and a branch counts on from "
            "there; give a larger --max_steps or --max_tokens, or an earlier checkpoint"
        )


def first_position(branch: Branch, trunks: Position, seq_len: int) -> Position:
    places, old_len = [], branch.settings["max_seq_len"]
    for kept in branch.sources:
        place = trunks.sources[kept["index"]] if kept else SourcePosition()
        if seq_len != old_len and place.row:
            place = replace(place, row=0, earlier_cuts=[*place.earlier_cuts, [old_len, place.row]])
        places.append(replace(place, taken=kept["taken"] if kept else 0))
    return Position(tuple(places))
