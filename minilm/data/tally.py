"""Counting the records that had to be skipped, and refusing data that has too many."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from minilm.data.items import Item, Skipped
from minilm.errors import InputError, log

_EXAMPLES = 5


@dataclass(frozen=True)
class Tally:
    records: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # by reason
    examples: list[str] = field(default_factory=list)  # the first few, with file and line
    size: int = 0  # bytes in the records
    lost: int = 0  # bytes in the large ones among those skipped

    @classmethod
    def of(cls, items: Sequence[Item], examples: int = _EXAMPLES, patience: float = 1 << 30) -> "Tally":
        skipped = sorted(
            (item for item in items if isinstance(item, Skipped)), key=lambda item: (item.source, item.place)
        )
        reasons = dict(Counter(item.reason for item in skipped))
        lost = sum(item.size for item in skipped if item.large)
        described = [item.describe(patience) for item in skipped[:examples]]
        return cls(len(items), reasons, described, sum(item.size for item in items), lost)

    @property
    def usable(self) -> int:
        return self.records - sum(self.skipped.values())

    @property
    def examples_wanted(self) -> int:
        return _EXAMPLES - len(self.examples)

    def __add__(self, other: "Tally") -> "Tally":
        skipped = dict(Counter(self.skipped) + Counter(other.skipped))
        examples = (self.examples + other.examples)[:_EXAMPLES]
        return Tally(self.records + other.records, skipped, examples, self.size + other.size, self.lost + other.lost)

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        return f"{sum(self.skipped.values()):,} of {self.records:,} records read were skipped ({reasons})"

    def check(self, limit: float, share_read: float = 1) -> None:
        """Stop at ten bad records and over `limit` of the whole data, of which `share_read` has been seen."""
        skipped = sum(self.skipped.values())
        too_many = skipped >= 10 and skipped * share_read > limit * self.records
        if too_many or self.lost * share_read > limit * self.size:
            raise InputError(
                f"{self}, which is over {100 * limit:g}% of the data, such as {self.examples[0]}; "
                "mend the data, or raise --max_bad_records to go on without them"
            )

    def require_documents(self, name: str) -> None:
        if not self.usable:
            detail = f": {self}, such as {self.examples[0]}" if self.records else ""
            raise InputError(f"{name} holds no usable document{detail}")

    def warn(self, already: int = 0) -> None:
        for example in self.examples[already:]:
            log.warning("skipped %s", example)
