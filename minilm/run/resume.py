"""Resuming a stored run: the settings that it supplies, the changes that it refuses, and the step to start from."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minilm.config.model import model_config
from minilm.config.settings import Config, Layer, is_given, refined, with_defaults
from minilm.config.spec import Extension, Spec
from minilm.errors import InputError
from minilm.files import is_same_source
from minilm.optim.optimizer import extensions
from minilm.run import branch, checkpoint
from minilm.run.folder import RunFolder
from minilm.run.record import RunRecord
from minilm.runtime import launcher
from minilm.runtime.group import Runtime


@dataclass(frozen=True)
class Resume:
    """The run that a job continues: the one in `out_dir`, or the parent of a new branch."""

    folder: RunFolder
    record: RunRecord
    is_parent: bool = False

    def fill_settings(self, config: Config) -> Config:
        """Give the settings that were left out the values that they have in this run."""
        # Check the stage first, since another stage's defaults would lead to messages that hide the cause.
        if is_given(config, "stage") or not (self.is_parent or self.record.branch):
            self.require_same_run({"stage": config.stage})
        for name in ("init_from", "vision_tower"):  # the run has their whole paths, or their revisions on the hub
            if getattr(config, name) and is_same_source(getattr(config, name), self.record.settings.get(name)):
                config = refined(config, **{name: self.record.settings[name]})
        if self.is_parent:
            return branch.inherit(config, branch.parents_settings(config, self.record), self.record.vision)
        record, last = self.record, self.record.config()
        if config.branch_from and not record.branch:
            raise InputError(f"{config.out_dir} holds a run that is no branch; use another --out_dir, or --overwrite")
        if not record.follows_llama_factory:
            implied = [name for name in record.settings if config._layers.get(name) == Layer.LLAMA_FACTORY]
            config = refined(config, **{name: getattr(last, name) for name in [*implied, "packing"]})
        if record.branch:
            config = branch.inherit(config, record.branch.settings, record.vision)

        defaults = record.defaults | {"bos_token": last.bos_token or "none"}
        if config.max_steps or config.max_tokens:  # which take the place of a default length
            defaults.pop("epochs", None)
        if config.global_batch_size and config.global_batch_size == defaults.get("global_batch_size"):
            config = replace(config, global_batch_size=None)  # it was our choice, even if config.yaml now gives it
        shape = asdict(model_config(last))
        if last.init_from and not record.branch:  # the pretrained model is not read again
            defaults |= shape | {"init_from": last.init_from}
            config = refined(config, _vision=record.vision)
        config = with_defaults(config, Layer.STORED, defaults)

        # The rules that fill in a model's shape may have changed since the run began.
        del shape["vocab_size"]
        is_same_model = all(getattr(config, name) in (None, value) for name, value in shape.items())
        return with_defaults(config, Layer.STORED, shape) if is_same_model else config

    def require_same_run(self, now: dict[str, Any]) -> None:
        """Refuse a job whose `fixed_parts` differ from this run's. A branch may change a few."""
        before = self.record.fixed()
        changed = [name for name in now if name in before and before[name] != now[name]]
        refused = [name for name in changed if name not in branch.may_change(self.record.config())]
        shown = refused if self.is_parent else changed
        if not shown:
            return
        path = self.folder.path
        changes = "; ".join(f"{name} was {before[name]} and is now {now[name]}" for name in shown)
        if self.is_parent:
            raise InputError(f"a branch of {path} cannot change this: {changes}. --init_from takes only the weights")
        other = "" if refused else f". To go on from it with this change, add --branch_from {path} as well"
        raise InputError(
            f"{path} holds a different run: {changes}. "
            f"Go back to those settings to resume it, or --overwrite it, or use another --out_dir{other}"
        )

    def extensions(self, now: Spec, step: int) -> list[Extension]:
        """Return this run's changes of length so far, with the one that `now` makes when it resumes at `step`."""
        record = self.record
        last = replace(now.as_config(), **record.settings)
        before = replace(
            now,
            config=last,
            model=model_config(last),
            global_batch_size=record.settings["global_batch_size"],
            steps=record.steps,
            start=record.start,
            extensions=record.extensions,
            learning_rate=last.learning_rate or 0,
            min_lr=last.min_lr or 0,
        )
        return extensions(before, now, step)


def find_resume(config: Config) -> Resume | None:
    """Return the run that these settings resume or branch from, or None for a new run."""
    folder = RunFolder(config.out_dir)
    overwrites = config.overwrite and not launcher.restarts()
    if not config.dry_run and not overwrites and folder.holds_a_run():
        record = folder.record()
        needs_all_settings = (config.init_from or record.base) and not record.branch
        return Resume(folder, folder.whole_record() if needs_all_settings else record)
    return Resume(*branch.open_parent(config), is_parent=True) if config.branch_from else None


def newest_sound_step(folder: RunFolder, runtime: Runtime) -> int:
    """Return the step of the newest checkpoint that is not damaged, or 0. Every rank must call this."""

    def find_damage(path: Path) -> str | None:
        problems = runtime.on_all(lambda: checkpoint.find_damage(path, runtime.rank, runtime.world_size))
        return next(filter(None, problems), None)

    return folder.checkpoints.newest_sound(find_damage, warn=runtime.is_main)
