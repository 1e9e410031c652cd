"""The items that readers yield, which are documents and skipped records, and the tally that limits the latter."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from minilm.errors import InputError, log
from minilm.files import reading

MAX_RECORD_BYTES = 32 << 20  # a record must be read whole
TOO_LONG = f"longer than {MAX_RECORD_BYTES >> 20} MiB (a text file may be)"
BLANK, BROKEN_QUOTING = "empty text", "broken quoting"
# The reasons for which fine-tuning leaves out a valid record.
LEFT_OUT = BEYOND_A_ROW, NO_TARGET, LOSES_TOOL_CALLS, MARKED = (
    "too long for --max_seq_len",
    "with no target",
    "whose tool calls the chat template drops",
    "marked as not to be learnt",
)


@dataclass(frozen=True)
class Reading:
    """The options for reading a source's files."""

    text_field: str | None = None
    encoding: str | None = None
    quoting: str = "auto"
    max_samples: int | None = None
    piece_size: int = 256  # bytes in a piece of a long document
    end_tokens: Mapping[str, str] = field(default_factory=dict)  # as `SpecialTokens.document_ends` gives them
    end_id: int | None = None  # after which an array of ids is best cut
    text_suffixes: Sequence[str] | None = None  # of the files that are plain text, if not the usual ones
    as_release_1: bool = False  # a stored run must get the same documents again, even where they are the wrong ones
    choose: Callable[[Sequence[Any], Path | str], Any] | None = None  # chooses the `Field` of records that are not text
    notices: dict[str, str] = field(default_factory=dict)  # for the user, the first of each kind

    def notice(self, kind: str, message: str) -> None:
        self.notices.setdefault(kind, message)

    def notice_old_reading(self, problem: str) -> None:
        self.notice("old", f"{problem}. This run reads it as it did when it began; a new one would not")

    def refuse(self, problem: str, advice: str) -> None:
        """Refuse data that could only be read by guessing. A run that release 1 began gets a notice instead."""
        if not self.as_release_1:
            raise InputError(f"{problem}; {advice}")
        self.notice_old_reading(problem)


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool
    size: int  # bytes of its source, once that is unpacked
    starts_document: bool = True
    marks: tuple[tuple[int, str], ...] = ()  # special tokens, each with its place in `text`, which does not spell them


class Tokens(NamedTuple):
    """A piece that is tokenised already, with its end token if it has one."""

    ids: np.ndarray
    ends_document: bool
    size: int
    source: Path | str
    unit: str  # of `place`
    place: int
    unindexed: bool = False  # whether only the end tokens within it tell where documents end


class Skipped(NamedTuple):
    reason: str
    source: Path | str
    unit: str  # of `place`: line, row, or byte where the reader began in the middle of the file
    place: int
    size: int
    large: bool = False  # whether it may be much of the data, and so counts by its size as well
    advice: str = ""  # the flag that would make it readable; one such record in a sample stops the command

    def describe(self, max_scan_bytes: float = 1 << 30) -> str:
        """Say where and why the record was skipped. A byte offset up to `max_scan_bytes` becomes a line number."""
        if self.unit != "byte" or self.place > max_scan_bytes:
            return f"{self.source}, {self.unit} {self.place}: {self.reason}"
        with reading(self.source), Path(self.source).open("rb") as file:
            chunks = (file.read(min(1 << 20, self.place - at)) for at in range(0, self.place, 1 << 20))
            line = 1 + sum(chunk.count(b"\n") for chunk in chunks)
        return f"{self.source}, line {line}: {self.reason}"


class Parsed(NamedTuple):
    """A record for fine-tuning, which may yet be left out when it is encoded."""

    value: Any
    size: int
    source: Path | str
    unit: str
    place: int
    unused: tuple[str, ...] = ()  # the names of its fields that are not trained on

    def skipped(self, reason: str) -> Skipped:
        return Skipped(reason, self.source, self.unit, self.place, self.size)


Item = Piece | Tokens | Parsed | Skipped


class RangeReader(Protocol):
    """A reader that yields the items that *start* in a range of bytes, so adjacent ranges yield each item once."""

    path: Path
    size: int
    tokenised: bool  # whether it gives `Tokens`

    def read(self, start: int, stop: int) -> Iterator[Item]: ...


class Part(NamedTuple):
    """A part of the data that must be read from its start, such as a compressed file, a row group or a shard."""

    read: Callable[[], Iterator[Item]]
    size: int = 0  # in bytes as stored; a part gives either this or `rows`
    rows: float = 0
    expansion: Callable[[], float] | None = None  # measures bytes read per byte stored
    tokenised: bool = False  # whether it gives `Tokens`


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    chunk, room = [], size
    for item in items:
        chunk.append(item)
        room -= item.size
        if room <= 0:
            yield chunk
            chunk, room = [], size
    if chunk:
        yield chunk


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")


_EXAMPLES = 5
_QUOTING_ADVICE = "; if its quotes are only text, give --quoting none"


@dataclass(frozen=True)
class Tally:
    """A count of the records read so far, and of those skipped. Checkpoints store it."""

    records: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # by reason
    examples: list[str] = field(default_factory=list)  # the first few, with file and line
    size: int = 0  # bytes in the records
    lost: int = 0  # bytes in the large ones among those skipped
    kept_out: int = 0  # documents that are not among the records, or not whole, since they are validated on

    @classmethod
    def of(cls, items: Sequence[Item], examples: int = _EXAMPLES, max_scan_bytes: float = 1 << 30) -> "Tally":
        skipped = sorted(
            (item for item in items if isinstance(item, Skipped)), key=lambda item: (item.source, item.place)
        )
        reasons = dict(Counter(item.reason for item in skipped))
        lost = sum(item.size for item in skipped if item.large)
        # Blank rows may be everywhere. They must not crowd out the others, nor have each window search for its line.
        blank = next((item for item in skipped if item.reason == BLANK), None)
        shown = [item for item in skipped if item.reason != BLANK or item is blank][:examples]
        described = [item.describe(1 << 20 if item is blank else max_scan_bytes) for item in shown]
        return cls(len(items), reasons, described, sum(item.size for item in items), lost)

    @property
    def usable(self) -> int:
        return self.records - sum(self.skipped.values())

    @property
    def examples_wanted(self) -> int:
        return _EXAMPLES - len(self.examples)

    @property
    def _damage(self) -> list[str]:
        return [example for example in self.examples if not example.endswith(BLANK)]

    def __add__(self, other: "Tally") -> "Tally":
        skipped = dict(Counter(self.skipped) + Counter(other.skipped))
        examples = (self.examples + (other._damage if BLANK in self.skipped else other.examples))[:_EXAMPLES]
        sums = self.size + other.size, self.lost + other.lost, self.kept_out + other.kept_out
        return Tally(self.records + other.records, skipped, examples, *sums)

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        return f"{sum(self.skipped.values()):,} of {self.records:,} records read were skipped ({reasons})"

    def check(self, limit: float, fraction_read: float = 1) -> None:
        """Raise if ten or more bad records, or any large ones, exceed `limit` of the whole data.

        `fraction_read` is how much of the data this tally covers.
        """
        bad = sum(count for reason, count in self.skipped.items() if reason not in (BLANK, *LEFT_OUT))
        too_many = bad >= 10 and bad * fraction_read > limit * self.records
        if too_many or self.lost * fraction_read > limit * self.size:
            raise InputError(
                f"{self}, which is over {100 * limit:g}% of the data, such as {(self._damage or self.examples)[0]}; "
                "mend the data, or raise --max_bad_records to go on without them"
                + (_QUOTING_ADVICE if BROKEN_QUOTING in self.skipped else "")
            )

    def require_documents(self, name: str) -> None:
        if not self.usable:
            detail = f": {self}, such as {self.examples[0]}" if self.records else ""
            raise InputError(f"{name} holds no usable document{detail}")

    def warn(self, already: int = 0) -> None:
        for example in self.examples[already:]:
            if not example.endswith(BLANK):
                log.warning("skipped %s%s", example, _QUOTING_ADVICE if example.endswith(BROKEN_QUOTING) else "")
