"""One pass over conversations or pairs, for `minilm inspect`: what would be trained on, and what left out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from minilm.data import order
from minilm.data.items import Skipped, Tally
from minilm.data.source import Source
from minilm.data.survey import Pass
from minilm.finetune.chat.examples import Encoder, Example, Text, count_targets, length, pack, usable

_SAMPLES, _NAMED = 3, 10  # the examples that are shown, and the skipped records that are named for each reason


@dataclass
class ExampleSurvey:
    encoder: Encoder
    seq_len: int | None  # None without a tokenizer, since the lengths are then unknown

    tally: Tally = field(default_factory=Tally)
    named: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    lengths: Counter[int] = field(default_factory=Counter)
    targets: int = 0
    rows: int = 0
    samples: list[str] = field(default_factory=list)

    def read(self, sources: Sequence[Source], progress: bool | None = None) -> Iterator[Example]:
        """Yield the sources' examples, and count them on the way."""
        for whole in (Pass(source, progress) for source in sources):
            for items in whole.chunks(lambda chunk: self.encoder.examples(chunk, self.seq_len)):
                for item in items:
                    if isinstance(item, Skipped) and len(self.named[item.reason]) < _NAMED:
                        self.named[item.reason].append(item.describe(math.inf))
                examples = usable(items)
                self.lengths.update(map(length, examples))
                self.targets += sum(map(count_targets, examples))
                if self.seq_len:
                    self.rows += len(pack([examples[at] for at in order.permutation(len(examples))], self.seq_len))
                self.samples = self.samples or [self.marked(text) for each in examples[:_SAMPLES] for text in each]
                yield from examples
            self.tally += whole.tally

    def marked(self, text: Text) -> str:
        """Decode a text's tokens, with the targets in brackets."""
        parts = []
        before: list[int] = []
        for is_target, tokens in groupby(zip(text.ids.tolist(), text.is_target, strict=True), lambda each: each[1]):
            ids = [token for token, _ in tokens]
            spelt = "".join(self.encoder.template.tokenizer.decode_stream(before, ids))
            parts.append(f"⟦{spelt}⟧" if is_target else spelt)
            before = ids
        return "".join(parts)

    def to_json(self) -> dict[str, Any]:
        tokens = sum(size * count for size, count in self.lengths.items())
        measured = {
            "tokens": tokens,
            "trained_tokens": self.targets,
            "longest": max(self.lengths, default=0),
            "rows": self.rows,
            "padding": 1 - tokens / (self.rows * self.seq_len) if self.rows and self.seq_len else None,
        }
        return {
            "documents": self.tally.usable,
            "examples": self.lengths.total(),
            **(measured if self.seq_len else dict.fromkeys(measured)),
            "max_seq_len": self.seq_len,
            "skipped": self.tally.skipped,
            "skipped_examples": [place for places in self.named.values() for place in places],
            "samples": self.samples,
        }
