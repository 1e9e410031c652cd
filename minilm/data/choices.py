"""The choices that a run makes when it first opens its data, stored so that every later job reads it alike."""

import base64
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minilm.config.settings import Config


@dataclass(frozen=True)
class Choices:
    """The choices for reading one source. A field that is None is yet to be decided."""

    fingerprint: str = ""  # of the source that they are for; empty if that is unknown
    seq_len: int = 0  # the context length for which its long documents are cut
    special_tokens: dict[str, str] = field(default_factory=dict)  # where each stands, unless the flag decides
    unpacks: bool | None = None
    holds_out: bool | None = None
    picks_files: bool = True  # whether other splits and copies are left out of its files
    cuts_at_ends: bool = True  # whether an array of ids is cut at its end tokens
    text_suffixes: list[str] | None = None  # of its text files, if not the usual ones
    reads_every_field: bool = True  # of a conversation's record
    held_out_share: float | None = None
    as_release_1: bool = False  # release 1 misread some files, and a run that it began must get the same documents

    def is_of(self, fingerprint: str) -> bool:
        return self.fingerprint in ("", fingerprint)


class EarlierSource(NamedTuple):
    """A source that the run trained on before it branched."""

    settings: dict[str, Any]  # only those that are needed to open it
    choices: Choices
    windows: int  # how many of its windows were begun
    validates: bool = False  # whether the run keeps its validation data, since a new source has the same documents


@dataclass(frozen=True)
class DataRecord:
    sources: list[Choices] = field(default_factory=list)
    val_sources: list[Choices] = field(default_factory=list)  # of `val_path`
    weights: list[float] = field(default_factory=list)  # of `sources`, which add up to 1
    trains_on_all: bool = False  # whether the validation data comes from elsewhere, so that nothing need be held out
    from_python: bool = False  # whether a program handed the data to the trainer
    earlier: list[EarlierSource] = field(default_factory=list)
    kept_out: str = ""  # the `Digests` of what is never trained on
    trained: str = ""  # the `Digests` of validation documents that are trained on instead
    compared: str | None = None  # the fingerprints of the data for which those two were found

    @property
    def mix(self) -> list[tuple[str, str]]:
        """Return each source's weight, rounded, and its fingerprint."""
        return [(f"{weight:.6g}", each.fingerprint) for weight, each in zip(self.weights, self.sources, strict=True)]

    def identity(self, config: Config) -> str:
        """Describe all about the training data that may not change when a run is resumed."""
        names = [f"{weight} of {name}" if len(self.sources) > 1 else name for weight, name in self.mix]
        how = [
            f"{name} {getattr(config, name)}" for name in ("encoding", "split", "max_samples") if getattr(config, name)
        ]
        how += ["quoting none"] if config.quoting == "none" else []
        return ", ".join([" and ".join(names), *how, "all" if self.trains_on_all else "less a part held out"])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataRecord":
        if any(len(base64.b64decode(stored[name])) % 8 for name in ("kept_out", "trained")):
            raise ValueError
        lists: dict[str, Any] = {
            name: [Choices(**each) for each in stored[name]] for name in ("sources", "val_sources")
        }
        lists["earlier"] = [EarlierSource(each[0], Choices(**each[1]), *each[2:]) for each in stored["earlier"]]
        return cls(**stored | lists)
