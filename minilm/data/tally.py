"""Counting the records that had to be skipped, and refusing data that has too many."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from minilm.data.readers import Piece, Skipped
from minilm.errors import InputError

log = logging.getLogger(__name__)

_EXAMPLES = 5


@dataclass(frozen=True)
class Tally:
    records: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # by reason
    examples: list[str] = field(default_factory=list)  # the first few, with file and line

    @classmethod
    def of(cls, items: Sequence[Piece | Skipped], examples: int = _EXAMPLES) -> "Tally":
        skipped = sorted((item for item in items if isinstance(item, Skipped)), key=lambda item: item[1:])
        reasons = dict(Counter(item.reason for item in skipped))
        return cls(len(items), reasons, [str(item) for item in skipped[:examples]])

    @property
    def examples_wanted(self) -> int:
        return _EXAMPLES - len(self.examples)

    def __add__(self, other: "Tally") -> "Tally":
        skipped = dict(Counter(self.skipped) + Counter(other.skipped))
        return Tally(self.records + other.records, skipped, (self.examples + other.examples)[:_EXAMPLES])

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        return f"{sum(self.skipped.values()):,} of {self.records:,} records read were skipped ({reasons})"

    def check(self, limit: float, share_read: float = 1) -> None:
        """Stop at ten bad records and over `limit` of the whole data, of which `share_read` has been seen."""
        skipped = sum(self.skipped.values())
        if skipped >= 10 and skipped > limit * self.records / share_read:
            raise InputError(
                f"{self}, which is over {100 * limit:g}%, such as {self.examples[0]}; "
                "mend the data, or raise --max_bad_records to go on without them"
            )

    def require_documents(self, flag: str) -> None:
        if self.records == sum(self.skipped.values()):
            detail = f": {self}, such as {self.examples[0]}" if self.records else ""
            raise InputError(f"--{flag} holds no usable document{detail}; give JSONL or text in UTF-8")

    def warn(self, already: int = 0) -> None:
        for example in self.examples[already:]:
            log.warning("skipped %s", example)
