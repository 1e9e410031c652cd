"""What a sample of the conversations tells before training: the row that fits them, and what will be left out."""

import math
from collections.abc import Sequence

from minilm.data import order
from minilm.data.items import BEYOND_A_ROW, LEFT_OUT, LOSES_TOOL_CALLS, MARKED, Parsed, Skipped, Tally
from minilm.data.order import BlockCorpus
from minilm.data.source import Source
from minilm.finetune.chat.examples import Encoder, length, pack, usable

_MOST_LEFT_OUT = 0.1
ENOUGH_STEPS = 200  # in an epoch
SHORTEST_ROW, USUAL_ROW, LONGEST_ROW = 128, 1024, 4096  # tokens in a row whose length is not given
_OTHER_TEMPLATE = "--chat_template takes one that shows tools, or a model that has one"
_MARGIN = 1.25  # for the examples that a sample has missed


class Sample:
    """A sample of one source's records, encoded for rows of up to `seq_len` tokens."""

    def __init__(self, source: Source, encoder: Encoder, seq_len: int | None) -> None:
        self.source, self._encoder = source, encoder
        self._records = source.documents(source.usual_sample)
        self._items = encoder.examples(self._records, seq_len)
        self.examples, self.tally = usable(self._items), Tally.of(self._items, examples=2)
        size = sum(item.size for item in source.usual_sample)
        is_exact = isinstance(source.corpus, BlockCorpus) or size == source.corpus.size
        self.is_all = size < order.SAMPLE_BYTES and is_exact
        self.scale = 1 if self.is_all else (source.corpus.size or math.inf) / max(size, 1)  # source over sample

    def epoch_tokens(self, seq_len: int, packing: bool) -> int | None:
        """Estimate the tokens in the whole mix's rows until this source ends, or return None if its size is unknown."""
        rows = len(pack(self.examples, seq_len) if packing else self.examples)
        return None if self.source.corpus.size is None else round(rows * self.scale / self.source.weight) * seq_len

    def notices(self) -> list[str]:
        """Return the warnings about the source, apart from those about records that are left out."""
        notices = list(self.source.notices.values())
        has_tools = any(item.value[0].tools for item in self._records if isinstance(item, Parsed))
        if has_tools and not self._encoder.template.shows_tools:
            notices.append(
                f"the chat template does not show the tools that {self.source.name} lists; {_OTHER_TEMPLATE}"
            )
        return notices

    def left_out(self) -> list[str]:
        return [self._left_out([reason]) for reason in self.tally.skipped]

    def refusal(self, max_bad_records: float) -> str | None:
        """Return an error message if too many records are left out to begin a run, and otherwise None."""
        reasons = [reason for reason in self.tally.skipped if reason in LEFT_OUT and reason != MARKED]
        share = sum(self.tally.skipped[reason] for reason in reasons) / max(self.tally.records, 1)
        if share <= max(_MOST_LEFT_OUT, max_bad_records):
            return None
        going_on = f"; to go on without them, give --max_bad_records {math.ceil(share * 100) / 100}"
        return self._left_out(reasons) + (going_on if self.tally.usable else "")

    def _left_out(self, reasons: Sequence[str]) -> str:
        skipped = {
            at: item for at, item in enumerate(self._items) if isinstance(item, Skipped) and item.reason in reasons
        }
        first = min(skipped.values(), key=lambda item: (-self.tally.skipped[item.reason], item.place))
        notice = f"{len(skipped):,} of {len(self._items):,} records {'in' if self.is_all else 'sampled from'} "
        notice += f"{self.source.name} are left out, such as {first.describe()}"
        if BEYOND_A_ROW in reasons:
            longest = max(self._encoder.longest([self._records[at] for at in skipped]))
            notice += f"; with --max_seq_len {_power_of_two(longest)} they would fit"
        if MARKED in reasons:
            notice += "; if its label is only a class, give --text_field -label"
        if LOSES_TOOL_CALLS in reasons:
            notice += f"; {_OTHER_TEMPLATE}"
        return notice


def fitting_length(
    samples: Sequence[Sample], validation: Sequence[Sample], limit: int, least: int = SHORTEST_ROW
) -> int:
    """Return a power of two that holds every example, up to `limit`. Little data gets short rows, for enough steps."""
    everything = [*samples, *validation]
    needed = [length(each) * (1 if sample.is_all else _MARGIN) for sample in everything for each in sample.examples]
    whole = [*samples, *(each for each in validation if each.source.choices.holds_out)]
    tokens = sum(sample.scale * sum(map(length, sample.examples)) for sample in whole if sample.examples)
    usual = _power_of_two(min(USUAL_ROW, tokens / ENOUGH_STEPS))
    return min(limit, max(least, usual, _power_of_two(max(needed, default=1))))


def _power_of_two(least: float) -> int:
    return 1 << math.ceil(math.log2(max(least, 1)))
