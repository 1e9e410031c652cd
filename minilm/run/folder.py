"""The files of a run folder."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from minilm.checkpoint import Shelf, format
from minilm.config import Config
from minilm.config.parse import RUN_FILE
from minilm.config.settings import stored_settings
from minilm.errors import InputError
from minilm.paths import user_path
from minilm.run.metrics import MetricsLog
from minilm.storage import locked, write_json, write_text, writing
from minilm.tokenizer import Tokenizer

VERSION = 1


@dataclass(kw_only=True)
class Record:
    """run.json: what was settled when the run began."""

    fixed: dict[str, Any]  # the model, tokenizer, data, seed and so on, which may not change
    auto: dict[str, dict[str, str]]  # what `auto` became, by kind of device
    epoch_tokens: int | None  # estimated, where the size is known
    steps: int  # of the schedule
    tokenizer_source: str | None
    owns_tokenizer: bool = True  # False if the user's tokenizer.json was in the folder first
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:21])  # by which trackers know the run


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path).absolute()
        self.record_file, self.config_file = self.path / RUN_FILE, self.path / "config.yaml"
        self.tokenizer_file, self.lock_file = self.path / "tokenizer.json", self.path / ".lock"
        self.usage_file, self.picture_file = self.path / "usage.json", self.path / "loss.png"
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.checkpoints, self.incidents = Shelf(self.path / "checkpoints"), Shelf(self.path / "incidents")

    def record(self) -> Record:
        try:
            content = json.loads(self.record_file.read_bytes())
            if (version := content.pop("format")) == VERSION:
                return Record(**content | {"steps": int(content["steps"])})
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.path} is not a run folder; give the out_dir of a training run") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{self.record_file} is damaged; restore it, or start again with --overwrite") from None
        raise InputError(f"{self.path} has format {version}, which is newer than this minilm; upgrade it")

    def config(self) -> Config:
        if not self.config_file.exists():
            raise InputError(f"{self.config_file} is missing; restore it")
        return Config.from_args(["--config", str(self.config_file)])

    def tokenizer(self) -> Tokenizer:
        fixed = self.record().fixed
        tokenizer = Tokenizer.load(str(self.tokenizer_file), fixed["eos_token"])
        if tokenizer.fingerprint() != fixed["tokenizer"]:
            raise InputError(f"{self.tokenizer_file} is not the tokenizer that the run used; restore it")
        return tokenizer

    def newest_checkpoint(self) -> Path:
        if not (step := self.checkpoints.newest_sound()):
            raise InputError(f"{self.path} has no checkpoint yet; let it train until its first save")
        return self.checkpoints.path(step)

    def require_shared(self) -> None:
        """For every rank to call, once the main one has seen or written run.json."""
        if not self.record_file.exists():
            raise InputError(f"{self.path} is missing on some nodes; --out_dir must be on a shared file system")

    def progress(self) -> tuple[list[int], int]:
        """Changes whenever a job trains here."""
        return self.checkpoints.steps(), self.metrics.path.stat().st_size if self.metrics.path.exists() else 0

    def inspect(self, overwrite: bool) -> Record | None:
        """The run to continue, if there is one. Refuses a folder that cannot be used, and changes nothing."""
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file; give --out_dir a folder")
        if self.lock_file.exists():
            with self.claimed():
                pass
        if self.record_file.exists():
            # A run that never finished a step has nothing to lose, so it binds nobody to its settings.
            return None if overwrite or not any(self.progress()) else self.record()
        theirs = [self.config_file, self.metrics.path, self.usage_file, self.picture_file]
        theirs += map(self.checkpoints.path, self.checkpoints.steps())
        if taken := next(filter(Path.exists, theirs), None):
            raise InputError(f"{taken} is in the way, and no run of minilm owns it; move it or change --out_dir")
        return None

    def owns_tokenizer(self, tokenizer: Tokenizer) -> bool:
        """Whether a new run may write tokenizer.json. A user's own may stay there if it is the one in use."""
        try:
            if not self.tokenizer_file.exists() or self.record().owns_tokenizer:
                return True
        except InputError:
            pass
        if Tokenizer.load(str(self.tokenizer_file), tokenizer.eos_token).fingerprint() != tokenizer.fingerprint():
            raise InputError(f"{self.tokenizer_file} is in the way; pass it as --tokenizer, or change --out_dir")
        return False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock_file.open("ab").close()
        except OSError as error:
            raise InputError(f"cannot write in {self.path}: {error.strerror}; change --out_dir") from None
        with locked(self.lock_file, f"{self.path} is in use by another job; stop it or change --out_dir"):
            yield

    def begin(self, step: int, record: Record, config: Config, tokenizer: Tokenizer) -> None:
        """Store the settings, and clear the way for the checkpoints after `step`."""
        with writing(self.path):
            format.remove_unfinished(self.checkpoints.root)
            self.checkpoints.set_aside(step, "damaged")
            write_json(self.record_file, {"format": VERSION} | asdict(record))
            if record.owns_tokenizer:
                write_text(self.tokenizer_file, tokenizer.definition)
            write_text(self.config_file, yaml.safe_dump(stored_settings(config), sort_keys=False, allow_unicode=True))

    def clear(self) -> None:
        """Remove an earlier run's results, and nothing else. `begin` replaces its other files."""
        with writing(self.path):
            self.checkpoints.clear()
            self.incidents.clear()
            for file in (self.metrics.path, self.usage_file, self.picture_file):
                file.unlink(missing_ok=True)
