"""A source that has been opened: its documents, and what is known of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from minilm.data import order
from minilm.data.choices import Choices
from minilm.data.digests import Digests
from minilm.data.encoding import split_ids
from minilm.data.files import FileWatch, as_split
from minilm.data.items import Item, Parsed, Part, Piece, Skipped, Tokens, in_chunks
from minilm.data.order import BlockCorpus, StreamedCorpus
from minilm.data.special_tokens import SpecialTokens
from minilm.data.splits import VALIDATION
from minilm.data.unpacking import is_worth_unpacking, unpack

_SAMPLES: "WeakKeyDictionary[BlockCorpus | StreamedCorpus, list[Item]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Source:
    name: str
    corpus: BlockCorpus | StreamedCorpus
    fingerprint: str  # identifies the data, wherever it is stored
    weight: float = 1  # its share of the tokens; those of a mix add up to 1
    choices: Choices = field(default_factory=Choices)
    is_known: bool = False  # whether `choices` are those that the run stored

    files: list[Path] = field(default_factory=list)
    passed_over: dict[Path, str] = field(default_factory=dict)  # the files that are not read, each with the reason
    part_sizes: list[float] = field(default_factory=list)  # in bytes as stored, if it lies on this machine
    watch: FileWatch = field(default_factory=FileWatch)
    pictures: FileWatch = field(default_factory=FileWatch)  # of the files that its records name
    notices: dict[str, str] = field(default_factory=dict)  # what its readers have to tell the user

    tokenised: bool = False
    special_tokens: SpecialTokens = field(default_factory=SpecialTokens)
    without: Digests = field(default_factory=Digests)  # documents left out to keep training and validation apart

    open_validation: "Callable[[], Source] | None" = None  # set if the source has a validation split
    by_file: list[list[Part]] = field(default_factory=list)  # the parts of each validation file that gets a share
    paths_by_file: list[str] = field(default_factory=list)  # for each of those files, the path that the user gave

    @property
    def validates_on_its_split(self) -> bool:
        """Whether the source's validation split is used, provided that `val_path` is not given."""
        return bool(self.open_validation) and not self.choices.holds_out

    def with_choices(self, **changes: Any) -> "Source":
        return replace(self, choices=replace(self.choices, **changes))

    def shuffled_whole(self) -> "Source":
        """Return the source, unpacked if its documents would otherwise come nearly in their stored order."""
        corpus, unpacks = self.corpus, self.choices.unpacks
        if isinstance(corpus, StreamedCorpus):
            unpacks = is_worth_unpacking(self.part_sizes) and not corpus.fits_a_buffer if unpacks is None else unpacks
            corpus = corpus.cut_anew(partial(unpack, name=self.name)) if unpacks else corpus
        return replace(self, corpus=corpus).with_choices(unpacks=bool(unpacks))

    def split(self, items: Sequence[Item]) -> list[Item]:
        """Cut the items wherever a special token in text, or an end token among ids, ends a document."""
        found: list[Item] = []
        has_special_tokens, end_id = bool(self.special_tokens.tokens), self.special_tokens.end_id
        for item in items:
            if isinstance(item, Tokens) and item.unindexed and end_id is not None:
                found += split_ids(item, end_id)
            elif has_special_tokens and isinstance(item, Piece):
                found += self.special_tokens.split(item)
            else:
                found.append(item)
        return found

    def documents(self, items: Sequence[Item]) -> list[Item]:
        return self.without.remove_from(self.split(items))[0]

    def shares(self) -> list[Callable[[], Iterator[Item]]]:
        """Return a reader of documents for each file with its own share of the validation, or else one for all."""

        def read(readers: Sequence[Callable[[], Iterator[Item]]]) -> Iterator[Item]:
            items = chain.from_iterable(reader() for reader in readers)
            return chain.from_iterable(map(self.documents, in_chunks(items, order.BLOCK_BYTES)))

        by_file = [[part.read for part in parts] for parts in self.by_file]
        return [partial(read, readers) for readers in by_file or [[self.corpus.items]]]

    def sample(self, size: int) -> list[Item]:
        """Return a sample of about `size` bytes, the same whatever the run's seed."""
        return next(in_chunks(self.corpus.shuffled(), size), [])

    @property
    def usual_sample(self) -> list[Item]:
        if self.corpus not in _SAMPLES:
            _SAMPLES[self.corpus] = self.sample(order.SAMPLE_BYTES)
        return _SAMPLES[self.corpus]

    @property
    def unused_fields(self) -> list[str]:
        """The names of the fields that are not trained on, in a sample of the conversations."""
        return sorted({name for item in self.usual_sample if isinstance(item, Parsed) for name in item.unused})

    def first(self, count: int, groups: Sequence[Sequence[Part]]) -> "Source":
        """Return the source with only the first `count` records of each group of its parts."""

        def read(parts: Sequence[Part]) -> Iterator[Item]:
            return islice(chain.from_iterable(part.read() for part in parts), count)

        rows = [sum(1 for _ in read(parts)) for parts in groups]
        parts = [
            Part(partial(read, own), rows=n, tokenised=self.tokenised) for own, n in zip(groups, rows, strict=True)
        ]
        return replace(self, corpus=StreamedCorpus(parts), part_sizes=[], by_file=[], paths_by_file=[])

    def has_documents(self) -> bool:
        sample = islice(self.corpus.shuffled(), 10_000)
        return any(not isinstance(each, Skipped) for item in sample for each in self.documents([item]))

    def remarks(self, validates: bool = False) -> list[str]:
        """List what was decided without the user. With `validates`, the validation split is not called unread."""
        reasons: dict[str, list[Path]] = {}
        for file, why in self.passed_over.items():
            if not (validates and why == as_split(VALIDATION)):
                reasons.setdefault(why, []).append(file)
        omissions = [f"{len(files):,} file(s) {why}, such as {files[0].name}" for why, files in reasons.items()]
        remarks = [f"{self.name}: passed over {'; '.join(omissions)}"] if omissions else []
        if self.unused_fields:
            remarks.append(f"{self.name}: unused fields: {', '.join(name[:40] for name in self.unused_fields[:20])}")
        return remarks + ([f"{self.name}: reading {self.special_tokens}"] if self.special_tokens.places else [])
