"""The files of a run folder. Only those that minilm can show that it wrote are ever replaced or removed."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from minilm.config.settings import HOOKS, SETTINGS, Config, Start, coerce, stored_settings, stored_shape
from minilm.config.spec import Extension, Spec, stored_recipe
from minilm.data.choices import DataRecord
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.files import RUN_FILE, locked, reading, staging_folder, user_path, write_json, write_text, writing
from minilm.run import checkpoint
from minilm.run.manager import CheckpointManager
from minilm.run.metrics import History, MetricsLog
from minilm.run.migrate import upgraded

VERSION = 3  # `migrate` reads the earlier ones

# How minilm knows its own files from others of the same name: by what it finds near their start.
_SIGNATURES = {
    "config.yaml": rb"(?ms)\A(?=.*^max_seq_len:)(?=.*^experts_per_token:)(?=.*^use_flash_attn:)",
    # A step's line; or all that a crash left of the first one.
    "metrics.jsonl": rb'"grad_norm": [^,]+, "lr": [^,]+, "tokens": \d+, "step_time_ms"|\A(\{"step"[^}\n]*|\0*)\Z',
    "samples.jsonl": rb'\A\{"step": \d+, "prompt": ',
    "usage.json": rb'\A\{\s*"step": \d+,\s*"memory"',
    "loss.png": rb"IHDR\0\0\x02\xd0\0\0\x01\x98",  # 720 x 408 pixels
}


class Branch(NamedTuple):
    """What a run has taken over by `--branch_from`."""

    trunk: str  # its folder
    trunk_id: str
    step: int  # this and the next two are its `Start`
    tokens: int
    read: int
    ended_epochs: int
    settings: dict[str, Any]  # the trunk's
    # For each source that stays: its `index` in the trunk's mix, the tokens `read` of it so far,
    # and the rows that its position counts as `taken`.
    sources: list[dict[str, Any] | None]
    is_same_mix: bool = False
    ancestry: str = ""  # a digest of the trunk's `lineage`

    @property
    def start(self) -> Start:
        return Start(self.step, self.tokens, self.read)


@dataclass(kw_only=True)
class RunRecord:
    """run.json: what was settled when the run began."""

    fixed: dict[str, Any]  # the model, tokenizer, data, seed and so on, which may not change
    auto: dict[str, dict[str, str]]  # what `auto` became, by kind of device
    epoch_tokens: int | None  # estimated, where the size is known
    steps: int  # of the schedule
    tokenizer_source: str | None
    data: DataRecord
    owns_tokenizer: bool = True  # False if the user's tokenizer.json was in the folder first
    recipe: dict[str, Any] = field(default_factory=dict)  # a Recipe's fields
    defaults: dict[str, Any] = field(default_factory=dict)  # of the settings, when the run began
    reading: int = 1  # of the data. 1 is release 1's, which misreads some files that 2 refuses or reads rightly
    # For an export: the `tokenizer`'s roles and chat template; the origin's `context`, `token_ids` and `generation`;
    # whether pretraining had a `document_mask`; and after fine-tuning `chat`, with the token that ends a turn.
    inherited: dict[str, Any] = field(default_factory=dict)
    base: dict[str, str] = field(default_factory=dict)  # under LoRA or DPO, the origin's `source` and `checksum`
    branch: dict[str, Any] = field(default_factory=dict)  # a Branch's fields
    extensions: list[Any] = field(default_factory=list)  # each an Extension's fields
    # What a researcher's hooks made: by each one's name, a description; and `optimizer_fn`'s real `rate_ratio`.
    own: dict[str, Any] = field(default_factory=dict)
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:21])  # by which trackers know the run

    def __post_init__(self) -> None:
        """Raises a TypeError, KeyError or ValueError for what minilm would not have written."""
        stored_shape(self.fixed)
        stored_recipe(self.recipe)
        branch = Branch(**self.branch) if self.branch else Branch("", "", 0, 0, 0, 0, {}, [])
        for name, value in [*self.defaults.items(), *branch.settings.items()]:
            if name in SETTINGS:
                coerce(name, value)
        numbers = [number or 0 for each in self.extensions for number in Extension(*each)]
        needs_base = self.fixed.get("lora_rank")
        kinds: list[tuple[Any, Any]] = [
            *((self.fixed[name], str) for name in ("tokenizer", "eos_token", "data_path", "text_field", "optimizer")),
            *((self.fixed[name], int) for name in ("vocab_size", "seed", "global_batch_size")),
            (self.epoch_tokens, int | None),
            (self.steps, int),
            (self.tokenizer_source, str | None),
            (self.owns_tokenizer, bool),
            *((each, str) for each in (self.id, branch.trunk, branch.trunk_id)),
            *((each, int) for each in (*branch.start, branch.ended_epochs)),
            *((each[name], int) for each in branch.sources if each for name in ("index", "read", "taken")),
            *((each, int | float) for each in (*numbers, self.own.get("rate_ratio", 1))),
            (self.reading, int),
            *((each.fingerprint, str) for each in (*self.data.sources, *self.data.val_sources)),
            *((each.seq_len, int) for each in self.data.sources),
            *((self.fixed.get(name), str | None) for name in ("bos_token", "_sight")),
            (self.inherited.get("context", 0), int),
            *((self.inherited.get(name, {}), dict) for name in ("tokenizer", "token_ids", "generation", "chat")),
            *((self.base[name], str) for name in {"source", "checksum", *self.base} if self.base or needs_base),
        ]
        if not all(isinstance(value, kind) for value, kind in kinds):
            raise TypeError
        if not 0 < self.steps < 1e30 or not 0 <= (self.epoch_tokens or 0) < 1e30:
            raise ValueError
        for chosen in self.auto.values():
            if chosen["dtype"] not in ("float32", "bfloat16", "float16") or chosen["compile"] not in ("true", "false"):
                raise ValueError

    @property
    def start(self) -> Start:
        return Branch(**self.branch).start if self.branch else Start()

    def passed_on(self) -> dict[str, Any]:
        """What a run that starts from this one inherits, and what its exports and evaluations go by."""
        own = {"context": max(self.inherited.get("context", 0), self.fixed["max_seq_len"])}
        if self.fixed.get("stage", "pretrain") == "pretrain":  # fine-tuning's mask is for examples, not for plain text
            own["document_mask"] = self.fixed["document_mask"]
        return self.inherited | own

    def lineage(self) -> dict[str, Any]:
        """What shapes a run beside its settings, and is the same for any seed."""
        found = {name: self.fixed[name] for name in ("data_path", "tokenizer")} | {"own": self.own}
        found["extensions"] = [each[0] for each in self.extensions]
        if self.branch:
            found |= {name: self.branch[name] for name in ("step", "ancestry")}
            found["trunk"] = self.branch["settings"] | {"seed": None}
        return found


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path).absolute()
        self.record_file, self.config_file = self.path / RUN_FILE, self.path / "config.yaml"
        self.tokenizer_file, self.lock_file = self.path / "tokenizer.json", self.path / ".lock"
        self.usage_file, self.picture_file = self.path / "usage.json", self.path / "loss.png"
        self.samples_file = self.path / "samples.jsonl"
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.checkpoints, self.incidents = (
            CheckpointManager(self.path / "checkpoints"),
            CheckpointManager(self.path / "incidents"),
        )

    def record(self) -> RunRecord:
        if not os.path.isdir(self.path) or RUN_FILE not in self._names():  # noqa: PTH112 (pathlib's may raise)
            raise InputError(f"{self.path} is not a run folder; give the out_dir of a training run")
        with reading(self.record_file):
            stored = self.record_file.read_bytes()
        try:
            content = json.loads(stored)
            version = content.pop("format")
            is_newer = version > VERSION and "fixed" in content
            content = upgraded(content, version, run_id=hashlib.sha256(stored).hexdigest()[:21])
            record = None if is_newer else RunRecord(data=DataRecord.from_json(content.pop("data")), **content)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise InputError(
                f"{self.record_file} is damaged, or is another program's; restore it, or use another folder"
            ) from None
        if record is None:
            raise InputError(f"{self.path} has format {version}, which is newer than this minilm; upgrade it")
        return record

    def reference_file(self, run_id: str) -> Path:
        """DPO's. The run's id in the name shows that it is ours."""
        return self.path / f"reference-{re.sub('[^0-9a-z]', '', run_id)}.npz"

    def kept(self, what: str, run_id: str) -> Path:
        """The folder in which a run keeps its `base`, or its `trunk`'s checkpoint. The id shows that it is ours."""
        return self.path / f"{what}-{re.sub('[^0-9a-z]', '', run_id)}"

    def drop_kept(self, what: str, run_id: str) -> None:
        """It is renamed first, so that a crash leaves no half of it under its real name."""
        folder = self.kept(what, run_id)
        with writing(folder):
            shutil.rmtree(staging_folder(folder), ignore_errors=True)
            if folder.exists():
                shutil.rmtree(folder.rename(staging_folder(folder)))

    def _names(self) -> list[str]:
        with reading(self.path):
            return [file.name for file in self.path.iterdir()]

    def config(self) -> Config:
        if not self.config_file.exists():
            raise InputError(f"{self.config_file} is missing; restore it")
        config = Config.from_args(["--config", str(self.config_file)])
        record = self.record()
        config._sight = record.fixed.get("_sight")
        if not config.parse_special_tokens and record.defaults.get("parse_special_tokens", False) is False:
            config.parse_special_tokens = None  # False was the default then, and says nothing of other data
        return config

    def tokenizer(self) -> Tokenizer:
        record = self.record()
        fixed, parses = record.fixed, record.fixed.get("parse_special_tokens") is True
        tokenizer = Tokenizer.load(str(self.tokenizer_file), fixed["eos_token"], fixed.get("bos_token"), parses)
        tokenizer.settings = record.inherited.get("tokenizer", {})
        if tokenizer.fingerprint() != fixed["tokenizer"]:
            raise InputError(f"{self.tokenizer_file} is not the tokenizer that the run used; restore it")
        return tokenizer

    @contextmanager
    def newest_checkpoint(self) -> Iterator[Path]:
        """It stays for as long as it is being read, also in a run that is training."""
        with self.checkpoints.holding_newest() as path:
            if path is None:
                raise InputError(f"{self.path} has no checkpoint yet; let it train until its first save")
            yield path

    def history(self) -> History:
        """The run may still be going on."""
        record, series = self.record(), self.metrics.columns()
        settings = true_settings(self.config(), record)
        if "loss" not in series:
            raise InputError(f"{self.metrics.path} has no step yet, or has been removed")
        return History(self.path, settings, record.steps, series, _read_usage(self.usage_file), record.lineage())

    def require_shared(self) -> None:
        """For every rank to call, once the main one has seen or written run.json."""
        if not self.record_file.exists():
            raise InputError(f"{self.path} is missing on some nodes; --out_dir must be on a shared file system")

    def state_of_progress(self) -> tuple[list[int], int]:
        """Changes whenever a job trains here."""
        return self.checkpoints.steps(), self.metrics.path.stat().st_size if self.metrics.path.exists() else 0

    def run_to_resume(self, overwrite: bool) -> RunRecord | None:
        """None for a new run. Refuses a folder that cannot be used, and changes nothing."""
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
            return None

        record = self.record()
        # A run that never finished a step has nothing to lose, so it binds nobody to its settings.
        resumes = not overwrite and any(self.state_of_progress())
        for file in files:
            self.require_ours(file)
        if self.incidents.root.is_file():
            raise _in_the_way(self.incidents.root)
        for folder in checkpoints:
            if not checkpoint.is_ours(folder):
                raise _in_the_way(folder)
            if not resumes and checkpoint.foreign_file(folder):
                raise _in_the_way(checkpoint.foreign_file(folder))
        return record if resumes else None

    def is_ours(self, file: Path) -> bool:
        """Whether minilm may replace or remove one of the files that a run writes."""
        if not os.path.lexists(file):
            return True
        with reading(file), file.open("rb") as opened:
            start = opened.read(1 << 16)
        return not start or bool(re.search(_SIGNATURES[file.name], start))  # an empty one has nothing to lose

    def require_ours(self, file: Path) -> None:
        if not self.is_ours(file):
            raise _in_the_way(file)

    def owns_tokenizer(self, tokenizer: Tokenizer) -> bool:
        """Whether a new run may write tokenizer.json. A user's own may stay there if it is the one in use."""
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

    def begin(self, step: int, record: RunRecord, spec: Spec, tokenizer: Tokenizer) -> None:
        """Store the settings, and clear the way for the checkpoints after `step`."""
        with writing(self.path):
            checkpoint.remove_unfinished(self.checkpoints.root)
            self.checkpoints.set_aside(step, "damaged")
            write_json(self.record_file, {"format": VERSION} | asdict(record))
            if record.owns_tokenizer:
                write_text(self.tokenizer_file, tokenizer.definition)
            settings = true_settings(spec.as_config(), record)
            write_text(self.config_file, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def write_usage(self, step: int, memory: list[dict[str, int]], expert_load: list[list[float]]) -> None:
        """The figures that come by rank or by expert, and so do not fit in a line of metrics."""
        with writing(self.usage_file):
            write_json(self.usage_file, {"step": step, "memory": memory, "expert_load": expert_load})

    def samples(self) -> list[dict[str, Any]]:
        """Each has its `step`, `prompt` and `text`."""
        if not self.samples_file.exists() or not self.is_ours(self.samples_file):
            return []
        try:
            lines = map(json.loads, self.samples_file.read_bytes().splitlines())
            return [
                {"step": int(each["step"]), "prompt": str(each["prompt"]), "text": str(each["text"])} for each in lines
            ]
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise InputError(f"{self.samples_file} is damaged; restore or remove it") from None

    def add_samples(self, samples: list[dict[str, Any]]) -> None:
        """In the place of any that a killed job wrote at that step or later."""
        earlier = [each for each in self.samples() if each["step"] < samples[0]["step"]]
        with writing(self.samples_file):
            write_text(
                self.samples_file, "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in earlier + samples)
            )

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
            self.drop_kept("trunk", run_id)
            for file in filter(
                self.is_ours, (self.metrics.path, self.usage_file, self.picture_file, self.samples_file)
            ):
                file.unlink(missing_ok=True)
            if self._wrote_the_tokenizer():  # once run.json is replaced, nothing would show that
                self.tokenizer_file.unlink()


def keeper_of(path: Path) -> Path | None:
    """The run within whose kept base or trunk `path` lies, if there is one."""
    kept = [each for each in (path, *path.parents) if re.fullmatch(r"(base|trunk)-[0-9a-f]{21}", each.name)]
    return kept[-1].parent if kept else None


def stops_of(inherited: dict[str, Any]) -> list[int]:
    """The tokens that end what a model says, beside the tokenizer's end token."""
    stops = inherited.get("generation", {}).get("eos_token_id")
    stops = [*(stops if isinstance(stops, list) else [stops]), inherited.get("chat", {}).get("end_of_turn")]
    return [each for each in stops if each is not None]


def true_settings(config: Config, record: RunRecord) -> dict[str, Any]:
    """With what a researcher's hooks did in the place of the settings that they replace."""
    settings = stored_settings(config) | {name: record.own[name] for name in HOOKS if name in record.own}
    if "optimizer_fn" in record.own:
        rates = {name: settings[name] for name in ("learning_rate", "min_lr")}
        handed = rates | ({"optimizer": config.optimizer} if config.optimizer != Config.optimizer else {})
        settings |= {name: float(f"{(rate or 0) * record.own['rate_ratio']:.6g}") for name, rate in rates.items()}
        settings |= {"optimizer": record.own["optimizer_fn"], "optimizer_fn": handed}
    return settings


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
