"""The files of a run folder. A file is replaced or removed only if minilm can tell that it wrote it."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from minilm.config.extra import QuotingDumper
from minilm.config.settings import Config
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.files import RUN_FILE, locked, reading, staging_folder, user_path, write_json, write_text, writing
from minilm.run import checkpoint
from minilm.run.manager import CheckpointManager
from minilm.run.metrics import History, MetricsLog
from minilm.run.migrate import upgraded
from minilm.run.record import FORMAT, RunRecord
from minilm.run.state import STATE_FILE

# A pattern near the start of each file, which tells minilm's from a user's file of the same name.
_SIGNATURES = {
    "config.yaml": rb"(?ms)\A(?=.*^max_seq_len:)(?=.*^experts_per_token:)(?=.*^use_flash_attn:)",
    # A step's line; or all that a crash left of the first one.
    "metrics.jsonl": rb'"grad_norm": [^,]+, "lr": [^,]+, "tokens": \d+, "step_time_ms"|\A(\{"step"[^}\n]*|\0*)\Z',
    "samples.jsonl": rb'\A\{"step": \d+, "prompt": ',
    "usage.json": rb'\A\{\s*"step": \d+,\s*"memory"',
    # 720 x 408 pixels, straight from Matplotlib. One that was saved again by an editor is the user's.
    "loss.png": rb"(?s)IHDR\0\0\x02\xd0\0\0\x01\x98.{13}tEXtSoftware\0Matplotlib",
}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path).absolute()
        self.record_file, self.config_file = self.path / RUN_FILE, self.path / "config.yaml"
        self.tokenizer_file, self.lock_file = self.path / "tokenizer.json", self.path / ".lock"
        self.usage_file, self.picture_file = self.path / "usage.json", self.path / "loss.png"
        self.samples_file = self.path / "samples.jsonl"
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.checkpoints = CheckpointManager(self.path / "checkpoints")
        self.incidents = CheckpointManager(self.path / "incidents")

    def record(self) -> RunRecord:
        if not os.path.isdir(self.path) or RUN_FILE not in self._names():  # noqa: PTH112 (pathlib's may raise)
            raise InputError(f"{self.path} is not a run folder; give the out_dir of a training run")
        with reading(self.record_file):
            stored = self.record_file.read_bytes()
        try:
            content = json.loads(stored)
            version = content["format"]
            is_newer = version > FORMAT and "id" in content
            record = None if is_newer else RunRecord.from_json(upgraded(stored, self.config_file))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise InputError(
                f"{self.record_file} is damaged, or is another program's; restore it, or use another folder"
            ) from None
        if record is None:
            raise InputError(f"{self.path} has format {version}, which is newer than this minilm; upgrade it")
        return record

    def reference_file(self, run_id: str) -> Path:
        """Return the file of a reference model's scores. Its name has the run's id, so it cannot be a user's file."""
        return self.path / f"reference-{re.sub('[^0-9a-z]', '', run_id)}.npz"

    def kept(self, what: str, run_id: str) -> Path:
        """Return the folder in which the run keeps its `base` model, or its `parent`'s checkpoint."""
        return self.path / f"{what}-{re.sub('[^0-9a-z]', '', run_id)}"

    def drop_kept(self, what: str, run_id: str) -> None:
        """Remove a `kept` folder. It is renamed first, so that a crash never leaves half of it under its real name."""
        folder = self.kept(what, run_id)
        with writing(folder):
            shutil.rmtree(staging_folder(folder), ignore_errors=True)
            if folder.exists():
                shutil.rmtree(folder.rename(staging_folder(folder)))

    def _names(self) -> list[str]:
        with reading(self.path):
            return [file.name for file in self.path.iterdir()]

    def config(self) -> Config:
        return self.whole_record().config()

    def whole_record(self) -> RunRecord:
        """Return the run's record, and refuse one that lacks some of the settings."""
        record = self.record()
        if "learning_rate" not in record.settings:  # earlier formats had only a few of the settings
            raise InputError(f"{self.config_file} is missing or damaged; restore it")
        return record

    def tokenizer(self) -> Tokenizer:
        record = self.record()
        config = record.config()
        parses = bool(config.parse_special_tokens)
        tokenizer = Tokenizer.load(str(self.tokenizer_file), config.eos_token, config.bos_token, parses)
        tokenizer.settings = record.inherited.get("tokenizer", {})
        if tokenizer.fingerprint() != record.fingerprints["tokenizer"]:
            raise InputError(f"{self.tokenizer_file} is not the tokenizer that the run used; restore it")
        return tokenizer

    def history(self) -> History:
        """Read the run's settings and metrics so far. The run may still be training."""
        record, series = self.whole_record(), self.metrics.columns()
        settings = record.shown_settings()
        if "loss" not in series:
            raise InputError(f"{self.metrics.path} has no step yet, or has been removed")
        usage = _read_usage(self.usage_file)
        return History(self.path, settings, record.steps, series, usage, record.lineage(), record.id, record.branch)

    def best_checkpoint(self) -> tuple[int, float]:
        """Return the step and validation loss of the best checkpoint, the newest of equals; or else 0 and infinity."""
        steps = set(self.checkpoints.steps())
        lines = self.metrics.read(1, max(steps, default=0))
        losses = [(line["step"], line.get("val_loss")) for line in lines if line["step"] in steps]
        known = [(step, loss) for step, loss in reversed(losses) if isinstance(loss, float)]
        return min(known, key=lambda each: each[1], default=(0, math.inf))

    def require_shared(self) -> None:
        """Refuse a folder that this rank cannot see. Call it once the main rank has seen or written run.json."""
        if not self.record_file.exists():
            raise InputError(f"{self.path} is missing on some nodes; --out_dir must be on a shared file system")

    def state_of_progress(self) -> tuple[list[int], int]:
        """Return a value that changes whenever a job trains here."""
        if not os.path.exists(self.record_file):  # noqa: PTH110 (pathlib's may raise)
            return [], 0
        return self.checkpoints.steps(), self.metrics.path.stat().st_size if self.metrics.path.exists() else 0

    def holds_a_run(self) -> bool:
        """Tell whether there is something to resume. A run that never finished a step has nothing to lose."""
        return any(self.state_of_progress())

    def require_usable(self, resumes: bool) -> None:
        """Refuse a folder in which a run could not write, or would replace a user's file. This changes nothing."""
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file; give --out_dir a folder")
        if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
            raise InputError(f"cannot write in {existing}: Permission denied; change --out_dir")
        if self.lock_file.exists():
            with self.locked():
                pass
        files = [self.config_file, self.metrics.path, self.usage_file]
        checkpoints = [self.checkpoints.path(step) for step in self.checkpoints.steps()]
        if not os.path.lexists(self.record_file):
            for path in [*files, self.picture_file, *checkpoints]:
                if os.path.lexists(path):
                    raise _in_the_way(path)
            return

        self.record()
        for file in files:
            self.require_ours(file)
        if self.incidents.root.is_file():
            raise _in_the_way(self.incidents.root)
        for folder in checkpoints:
            if not checkpoint.is_ours(folder):
                raise _in_the_way(folder)
            if not resumes and checkpoint.users_file(folder):
                raise _in_the_way(checkpoint.users_file(folder))

    def is_ours(self, file: Path) -> bool:
        """Tell whether minilm may replace or remove one of the files that a run writes."""
        if not os.path.lexists(file):
            return True
        with reading(file), file.open("rb") as opened:
            start = opened.read(1 << 16)
        return not start or bool(re.search(_SIGNATURES[file.name], start))  # an empty one has nothing to lose

    def require_ours(self, file: Path) -> None:
        if not self.is_ours(file):
            raise _in_the_way(file)

    def owns_tokenizer(self, tokenizer: Tokenizer) -> bool:
        """Tell whether a new run may write tokenizer.json. A user's file may stay there if it is the one in use."""
        if not self.tokenizer_file.exists() or self._wrote_the_tokenizer():
            return True
        if Tokenizer.load(str(self.tokenizer_file), tokenizer.eos_token).fingerprint() != tokenizer.fingerprint():
            raise InputError(f"{self.tokenizer_file} is in the way; pass it as --tokenizer, or change --out_dir")
        return False

    def _wrote_the_tokenizer(self) -> bool:
        try:
            self.tokenizer()
            return self.record().owns_tokenizer
        except InputError:
            return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock_file.open("ab").close()
        except OSError as error:
            raise InputError(f"cannot write in {self.path}: {error.strerror}; change --out_dir") from None
        with locked(self.lock_file, f"{self.path} is in use by another job; stop it or change --out_dir"):
            yield

    def begin(self, step: int, record: RunRecord, tokenizer: Tokenizer) -> None:
        """Store the settings, and clear the way for the checkpoints after `step`."""
        with writing(self.path):
            checkpoint.remove_unfinished(self.checkpoints.root)
            self.checkpoints.set_aside(step, "damaged")
            write_json(self.record_file, record.to_json())
            if record.owns_tokenizer:
                write_text(self.tokenizer_file, tokenizer.definition)
            settings = record.shown_settings()
            write_text(self.config_file, yaml.dump(settings, Dumper=QuotingDumper, sort_keys=False, allow_unicode=True))

    def write_usage(self, step: int, memory: list[dict[str, int]], expert_load: list[list[float]]) -> None:
        """Write usage.json, with the figures per rank or per expert, which do not fit in a line of metrics."""
        with writing(self.usage_file):
            write_json(self.usage_file, {"step": step, "memory": memory, "expert_load": expert_load})

    def samples(self) -> list[dict[str, Any]]:
        """Read the samples that the run has generated, each with its `step`, `prompt` and `text`."""
        if not self.samples_file.exists() or not self.is_ours(self.samples_file):
            return []
        try:
            lines = map(json.loads, self.samples_file.read_bytes().splitlines())
            return [
                each | {"step": int(each["step"]), "prompt": str(each["prompt"]), "text": str(each["text"])}
                for each in lines
            ]
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise InputError(f"{self.samples_file} is damaged; restore or remove it") from None

    def add_samples(self, samples: list[dict[str, Any]]) -> None:
        """Add one step's samples to the file, replacing any that a killed job wrote at that step or later."""
        earlier = [each for each in self.samples() if each["step"] < samples[0]["step"]]
        lines = [json.dumps(each, ensure_ascii=False) + "\n" for each in earlier + samples]
        with writing(self.samples_file):
            write_text(self.samples_file, "".join(lines))

    def clear(self) -> None:
        """Remove an earlier run's results, and nothing else. `begin` replaces its other files."""
        with writing(self.path):
            if not self.record_file.exists():
                return
            self.checkpoints.clear()
            self.incidents.clear()
            run_id = self.record().id
            self.reference_file(run_id).unlink(missing_ok=True)
            self.drop_kept("base", run_id)
            self.drop_kept("parent", run_id)
            for file in (self.metrics.path, self.usage_file, self.picture_file, self.samples_file):
                if self.is_ours(file):
                    file.unlink(missing_ok=True)
            if self._wrote_the_tokenizer():  # once run.json is replaced, nothing would show that
                self.tokenizer_file.unlink()


def find_run(source: str) -> tuple[RunFolder, Path | None] | None:
    """Return the run that `source` is or belongs to, and the checkpoint if it names one; or else None."""
    path = user_path(source)
    if (path / RUN_FILE).exists():
        return RunFolder(source), None
    if not ((path / checkpoint.MANIFEST).exists() and (path / STATE_FILE).exists()):
        return None
    run = RunFolder(path.resolve().parent.parent)
    if not run.record_file.exists():
        raise InputError("it is a checkpoint without its run, which has the tokenizer; put it back")
    return run, path.resolve()


def keeper_of(path: Path) -> Path | None:
    """Return the run folder whose kept base model or parent checkpoint contains `path`, or None."""
    kept = [each for each in (path, *path.parents) if re.fullmatch(r"(base|parent)-[0-9a-f]{21}", each.name)]
    return kept[-1].parent if kept else None


def _in_the_way(path: Path | None) -> InputError:
    return InputError(f"{path} is in the way, and no run of minilm wrote it; move it or change --out_dir")


def _read_usage(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        usage = json.loads(path.read_bytes())
        memory = [{name: int(size) for name, size in rank.items()} for rank in usage["memory"]]
        load = np.array(usage["expert_load"] or [[]], dtype=float, ndmin=2)
        return {"step": int(usage["step"]), "memory": memory, "expert_load": load}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"{path} is damaged; restore or remove it") from None
