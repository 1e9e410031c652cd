"""What a run settles about its data when it first opens it, and stores so that every later job reads it alike."""

import base64
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Choices:
    """How one source is read. None is yet to be decided."""

    fingerprint: str = ""  # of the source that they are for; empty if that is unknown
    seq_len: int = 0  # for which its long documents are cut
    markers: dict[str, str] = field(default_factory=dict)  # the place of each, unless `--parse_special_tokens` decides
    unpacks: bool | None = None
    holds_out: bool | None = None
    picks_files: bool = True  # whether other splits and copies are left out of its files
    cuts_at_ends: bool = True  # whether an array of ids is cut at its end tokens
    text_suffixes: list[str] | None = None  # of its text files, if not the usual ones
    reads_every_field: bool = True  # of a conversation's record
    held_out_share: float | None = None

    def is_of(self, fingerprint: str) -> bool:
        return not self.fingerprint or fingerprint in self.fingerprint


# What releases 1 and 2 did with every source.
EARLY_CHOICES = Choices(
    unpacks=False,
    picks_files=False,
    cuts_at_ends=False,
    text_suffixes=[".txt", ".md", ".markdown"],
    reads_every_field=False,
    held_out_share=0.01,
)


class EarlierSource(NamedTuple):
    """One that was trained on before the run branched."""

    settings: dict[str, Any]  # that open it, and nothing else
    choices: Choices
    windows: int  # that were begun
    validates: bool = False  # whether the run keeps its validation data, since a new source has the same documents


@dataclass(frozen=True)
class DataRecord:
    sources: list[Choices] = field(default_factory=list)
    val_sources: list[Choices] = field(default_factory=list)  # of `val_path`
    earlier: list[EarlierSource] = field(default_factory=list)
    kept_out: str = ""  # the `Digests` of what is never trained on
    trained: str = ""  # and of what was to be validated on, but is trained on
    compared: str | None = None  # the fingerprints of the data for which those two were found

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataRecord":
        sources, val_sources = ([Choices(**each) for each in stored[name]] for name in ("sources", "val_sources"))
        earlier = [EarlierSource(each[0], Choices(**each[1]), *each[2:]) for each in stored["earlier"]]
        kept_out, trained = stored["kept_out"], stored["trained"]
        if len(base64.b64decode(kept_out)) % 8 or len(base64.b64decode(trained)) % 8:
            raise ValueError
        return cls(sources, val_sources, earlier, kept_out, trained, stored["compared"])
