"""Where a saved model's files lie: in a run, a checkpoint, a folder, the hub, or MiniMind's `.pth`."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

from minilm.data.tokenizer import FILES
from minilm.errors import InputError, first_line
from minilm.files import at_revision, explaining, is_hub_name
from minilm.pretrained.huggingface_weights import INDEX, model_folder, weight_files
from minilm.run import checkpoint
from minilm.run.folder import RunFolder, find_run, keeper_of
from minilm.run.record import RunRecord

_KEPT_PTH = "minimind.pth"  # the name of a .pth in the folder where a run keeps its base


class ModelFiles:
    """The files of the model that `source` names. For a `.pth`, `folder` is the file itself."""

    def __init__(self, source: str) -> None:
        self.folder = model_folder(source, "generation_config.json", *FILES)
        self.source = at_revision(source, self.folder) if is_hub_name(source) else source
        self.run: RunFolder | None = None
        if found := find_run(source):
            self.run, self.checkpoint = found
            self.folder = self.run.path
        elif (self.folder / _KEPT_PTH).is_file() and keeper_of(self.folder):
            self.folder /= _KEPT_PTH
        self.is_pth = self.folder.suffix.lower() in (".pth", ".pt") and self.folder.is_file()
        if not (self.run or self.is_pth or (self.folder / "config.json").is_file()):
            raise InputError("it is not a run folder, a checkpoint, a folder with a config.json, or a .pth file")

    @cached_property
    def record(self) -> RunRecord:
        assert self.run
        return self.run.record()

    @cached_property
    def has_adapters(self) -> bool:
        return bool(self.run and self.record.settings.get("lora_rank"))

    @cached_property
    def base(self) -> str:
        """The location of the weights that a LoRA or DPO run began with, verified by their checksum."""
        assert self.run
        return find_base(self.record.base, self.run, self.record.id)

    def held(self) -> AbstractContextManager[Path]:
        """Yield the folder with the weights, which a job that is training will not prune meanwhile."""
        return self.run.checkpoints.holding(self.checkpoint) if self.run else nullcontext(self.folder)

    def checksum(self, held: Path) -> str:
        total = hashlib.sha256()
        for path in sorted(held.glob("shard-*.safetensors")) if self.run else self._weight_files:
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()[:32]

    def files(self, held: Path) -> dict[str, Path]:
        """Return the model's files, by their paths in a copy of it. Those of a LoRA run include its local base."""
        if self.is_pth:
            return {_KEPT_PTH: self.folder}
        if not self.run:
            names = ("config.json", "generation_config.json", INDEX, *FILES)
            found = [*(self.folder / name for name in names), *self.folder.glob("*processor_config.json")]
            return {file.name: file for file in [*found, *self._weight_files] if file.exists()}
        files = {file.name: file for file in (self.run.record_file, self.run.config_file, self.run.tokenizer_file)}
        files |= {f"checkpoints/{held.name}/{name}": file for name, file in checkpoint.files(held).items()}
        if self.has_adapters and not is_hub_name(self.base):
            base, kept = ModelFiles(self.base), self.run.kept("base", self.record.id)
            with base.held() as its_weights:
                files |= {f"{kept.name}/{name}": file for name, file in base.files(its_weights).items()}
        return files

    @cached_property
    def _weight_files(self) -> list[Path]:
        return [self.folder] if self.is_pth else weight_files(self.source)


def places_of(base: Mapping[str, str], run: RunFolder) -> list[str]:
    """Return where the base was when the run began, and where it is now if it was moved together with the run."""
    moved = [os.path.normpath(run.path.absolute() / base["relative"])] if "relative" in base else []
    return [base["source"], *moved]


def find_base(base: Mapping[str, str], run: RunFolder, run_id: str) -> str:
    """Return the location of the run's copy of its base, or of the original if that copy is missing or damaged."""
    problems = {}
    for source in dict.fromkeys([str(run.kept("base", run_id)), *places_of(base, run)]):
        try:
            return require_weights(source, base["checksum"])
        except InputError as error:
            problems[source] = first_line(error)
    raise InputError(
        f"{run.path} needs its base model {base['source']}, and {problems[base['source']]}; "
        "put the original back, or repeat the run's command with its new place as --init_from"
    )


def require_weights(source: str, checksum: str) -> str:
    """Refuse a `source` whose weights lack this checksum. Return it, with its revision if it is on the hub."""
    with explaining("it cannot be read"):
        model = ModelFiles(source)
        with model.held() as held:
            is_the_same = model.checksum(held) == checksum
    if not is_the_same:
        raise InputError("its weights have changed since the run began")
    return model.source
