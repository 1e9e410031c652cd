"""run.json: a run's settings, and all else that a later job needs in order to resume it."""

import uuid
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from minilm.config.model import model_config
from minilm.config.settings import FIXED, HOOKS, SETTINGS, Config, coerce, reads_examples, reusable_settings
from minilm.config.spec import FROM_ZERO, Extension, Recipe, Start, stored_recipe
from minilm.data.choices import DataRecord
from minilm.data.special_tokens import AS_TEXT

FORMAT = 3  # `migrate.py` turns the earlier ones into this


class KeptSource(NamedTuple):
    """A source that a branch goes on reading from where its parent was."""

    place: int  # its index in the parent's mix
    read: int  # tokens so far
    taken: int  # rows that its position counts as used


@dataclass(frozen=True, kw_only=True)
class Branch:
    """What a run has taken over from its parent by `--branch_from`."""

    parent: str  # its folder
    parent_id: str
    start: Start
    ended_epochs: int
    settings: dict[str, Any]  # the parent's
    sources: list[KeptSource | None] = field(default_factory=list)  # one for each source of the branch; None if new
    is_same_mix: bool = False
    ancestry: str = ""  # a digest of the parent's `lineage`


@dataclass(kw_only=True)
class RunRecord:
    settings: dict[str, Any]  # as the last job resolved them
    defaults: dict[str, Any]  # the value of each setting that was left out when the run began
    recipe: Recipe
    auto: dict[str, dict[str, str]]  # what `auto` became, by kind of device
    vision: str | None = None  # see `ModelConfig`

    steps: int  # the length of the schedule
    epoch_tokens: int | None  # estimated, where the size is known
    data_tokens: int | None = None  # see `Spec`
    extensions: list[Extension] = field(default_factory=list)

    data: DataRecord
    fingerprints: dict[str, str]  # of the tokenizer, and of whatever else the stage reads beside the data
    owns_tokenizer: bool = True  # False if the user's tokenizer.json was in the folder first

    branch: Branch | None = None
    # What exports need and training does not: the `tokenizer`'s roles and chat template; a pretrained model's
    # `context`, `token_ids` and `generation`; whether pretraining had a `document_mask`; and how a `chat` turn ends.
    inherited: dict[str, Any] = field(default_factory=dict)
    base: dict[str, str] = field(default_factory=dict)  # `source` and `checksum` of a model that the run still needs
    trained_tokens: list[int] = field(default_factory=list)  # see `Spec`
    hooks: dict[str, Any] = field(default_factory=dict)  # a description of each custom part, and the `rate_ratio`
    follows_llama_factory: bool = True  # whether a config file written for LLaMA-Factory brings its defaults
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:21])  # by which trackers know the run

    @property
    def start(self) -> Start:
        return self.branch.start if self.branch else FROM_ZERO

    def config(self) -> Config:
        config = Config(**self.settings, _vision=self.vision)
        if config.parse_special_tokens is False and self.defaults.get("parse_special_tokens") is False:
            config.parse_special_tokens = None  # nobody chose it, so it says nothing of other data
        return config

    def fixed(self) -> dict[str, Any]:
        return fixed_parts(self.config(), self.data, self.fingerprints)

    def shown_settings(self) -> dict[str, Any]:
        """Return the settings for config.yaml and reports, with any custom parts in place of the built-in ones."""
        config, hooks = self.config(), self.hooks
        settings = reusable_settings(config) | {name: hooks[name] for name in HOOKS if name in hooks}
        if "optimizer_fn" in hooks:
            rates = {name: settings[name] for name in ("learning_rate", "min_lr")}
            handed = rates | ({"optimizer": config.optimizer} if config.optimizer != Config.optimizer else {})
            settings |= {name: float(f"{(rate or 0) * hooks['rate_ratio']:.6g}") for name, rate in rates.items()}
            settings |= {"optimizer": hooks["optimizer_fn"], "optimizer_fn": handed}
        return settings

    def passed_on(self) -> dict[str, Any]:
        """Return what a run that starts from this one inherits. Its exports and evaluations use the same values."""
        config = self.config()
        added = {"context": max(self.inherited.get("context", 0), config.max_seq_len)}
        if not reads_examples(config):  # a mask between examples says nothing about running text
            added["document_mask"] = config.document_mask
        return self.inherited | added

    def lineage(self) -> dict[str, Any]:
        """Return what shapes the run beside its settings, and is the same for any seed."""
        found: dict[str, Any] = {
            "data_path": self.data.identity(self.config()),
            "tokenizer": self.fingerprints["tokenizer"],
            "hooks": self.hooks,
            "extensions": [each.step for each in self.extensions],
        }
        if self.branch:
            found |= {"step": self.start.step, "ancestry": self.branch.ancestry}
            found["parent"] = self.branch.settings | {"seed": None}
        return found

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT} | asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunRecord":
        """Build a record from its JSON. Raise a TypeError, KeyError or ValueError if minilm cannot have written it."""
        parts: dict[str, Any] = {
            "recipe": stored_recipe(stored["recipe"]),
            "data": DataRecord.from_json(stored["data"]),
            "extensions": [Extension(*each) for each in stored["extensions"]],
        }
        if branch := stored["branch"]:
            sources = [each and KeptSource(*each) for each in branch["sources"]]
            parts["branch"] = Branch(**branch | {"start": Start(*branch["start"]), "sources": sources})
        record = cls(**stored | parts)
        _check(record)
        return record


def _check(record: RunRecord) -> None:
    record.fixed()
    branch = record.branch or Branch(parent="", parent_id="", start=FROM_ZERO, ended_epochs=0, settings={})
    for name, value in [*record.defaults.items(), *branch.settings.items()]:
        if name in SETTINGS:
            coerce(name, value)
    inherited, choices = record.inherited, [*record.data.sources, *record.data.val_sources]
    base = [record.base[name] for name in ("source", "checksum") if record.base or record.settings.get("lora_rank")]
    values_by_type: list[tuple[Any, list[Any]]] = [
        (str, [record.id, record.fingerprints["tokenizer"], record.settings["eos_token"]]),
        (str, [*base, *record.base.values()]),
        (str, [branch.parent, branch.parent_id, *(each.fingerprint for each in choices)]),
        (int, [record.steps, record.epoch_tokens or 0, record.settings["vocab_size"], inherited.get("context", 0)]),
        (int, [*branch.start, branch.ended_epochs, *(number for each in branch.sources if each for number in each)]),
        (int, [*record.trained_tokens, *(each.seq_len for each in choices)]),
        (int | float, [record.hooks.get("rate_ratio", 1), *(n or 0 for each in record.extensions for n in each)]),
        (str | None, [record.vision]),
        (bool, [record.owns_tokenizer]),
        (dict, [inherited.get(name, {}) for name in ("tokenizer", "token_ids", "generation", "chat")]),
    ]
    if not all(isinstance(value, kind) for kind, values in values_by_type for value in values):
        raise TypeError
    if not 0 < record.steps < 1e30 or not 0 <= (record.epoch_tokens or 0) < 1e30:
        raise ValueError
    for chosen in record.auto.values():
        if chosen["dtype"] not in ("float32", "bfloat16", "float16") or chosen["compile"] not in ("true", "false"):
            raise ValueError


def fixed_parts(config: Config, data: DataRecord, fingerprints: dict[str, str]) -> dict[str, Any]:
    """Return everything that must stay the same when a run is resumed, under the names that error messages use."""
    fixed = {name: getattr(config, name) for name in FIXED} | asdict(model_config(config))
    fixed |= {"teacher": None} | fingerprints
    if not fixed.pop("_vision"):  # which follows from the rest
        del fixed["image_max_pixels"]
    found = any(place != AS_TEXT for each in data.sources for place in each.special_tokens.values())
    parses = config.parse_special_tokens
    return fixed | {
        "bos_token": None if config.bos_token == "none" else config.bos_token,
        "parse_special_tokens": found and "where they frame documents" if parses is None else parses,
        "data_path": data.identity(config),
        "text_field": config.text_field or "text",
        "global_batch_size": config.global_batch_size,
    }


def stops_of(inherited: dict[str, Any]) -> list[int]:
    """Return the ids that end generation, besides the tokenizer's end token."""
    stops = inherited.get("generation", {}).get("eos_token_id")
    stops = [*(stops if isinstance(stops, list) else [stops]), inherited.get("chat", {}).get("end_of_turn")]
    return [each for each in stops if each is not None]
