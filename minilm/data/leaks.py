"""Finding the documents that validation shares with training, and giving each to one of the two."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from tqdm import tqdm

from minilm.config.settings import Config
from minilm.data import order
from minilm.data.choices import DataRecord, EarlierSource
from minilm.data.digests import Digests, digests_of, is_a_part, passages
from minilm.data.encoding import encode_pieces
from minilm.data.items import Item, Parsed, Piece, Skipped, Tokens, in_chunks
from minilm.data.order import BlockCorpus
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer

_DIGESTED_BYTES = 64 << 20  # of each source of validation files, unless an evaluation reads more


def keep_apart(
    config: Config,
    tokenizer: Tokenizer | None,
    record: DataRecord,
    training: list[Source],
    validation: list[Source],
    reopen: Callable[[EarlierSource], tuple[Source, Source] | None],
    resumes: bool,
) -> DataRecord:
    """Give each shared document to validation, unless the run has trained on it already or cannot do without it."""
    kept_out, trained = (set(Digests.from_text(each)) for each in (record.kept_out, record.trained))
    digester = _Digester(training, tokenizer, config.eval_tokens)
    given: set[int] = set()
    held_out: set[int] = set()
    fresh: set[int] = set()  # what the new sources hold out
    for source in validation:
        found = digester.of(source) - kept_out - trained
        (held_out if source.choices.holds_out else given).update(found)
        fresh.update(found if source.choices.holds_out and not source.is_known else ())

    # A branch cannot validate on what its parent runs have trained on.
    earlier, is_unsure = [], False
    for each in record.earlier:
        read = next((source for source in training if each.choices.is_of(source.fingerprint)), None)
        if read is None and (given or held_out) and (reopened := reopen(each)):
            read, its_validation = reopened
            held_out |= digester.of(its_validation) - kept_out - trained
        seen = _occurring(Digests(given | held_out), read, config.seed, each.windows)
        trained |= fresh if seen is None else seen
        is_unsure |= seen is None
        is_replaced = all(read is not source for source in training) and len(fresh & (seen or set())) > len(fresh) / 10
        earlier.append(each._replace(validates=each.validates or is_replaced))

    # The data may be a parent run's in other files. And keeping more out would change a resumed run's batches.
    for source in training if is_unsure or resumes else ():
        trained |= _occurring(Digests(given - trained), source, config.seed) or set()
    for source in training:
        trained |= _too_common(source, Digests(held_out - given - trained))
    trained |= {digester.aliases[digest] for digest in trained & digester.aliases.keys()}
    return replace(
        record,
        earlier=earlier,
        kept_out=Digests(kept_out | (given | held_out) - trained).to_text(),
        trained=Digests(trained - kept_out).to_text(),
    )


class _Digester:
    """A maker of digests for validation data, as text or as ids, whichever the training data has."""

    def __init__(self, training: Sequence[Source], tokenizer: Tokenizer | None, eval_tokens: int) -> None:
        self._kinds, self._tokenizer = {source.tokenised for source in training}, tokenizer
        texts = (source.split(source.usual_sample) for source in training if not source.tokenised)
        self._has_parts = any(is_a_part(item) for items in texts for item in items)
        self._greetings = set().union(*map(_greetings, training))
        self._evaluated_bytes = 16 * eval_tokens or 10**18  # at most
        self.aliases: dict[int, int] = {}  # from the digest of ids to that of their text, or the other way round

    def of(self, source: Source) -> set[int]:
        digests: set[int] = set()
        shares = source.shares()
        for share in shares:
            room = max(self._evaluated_bytes, _DIGESTED_BYTES if source.files else 0) / len(shares)
            for chunk in in_chunks(share(), int(min(room, order.WINDOW_BYTES)) + 1):
                items = [item for item in chunk if not isinstance(item, Skipped)]
                items += _joined(items)
                digests.update(chain.from_iterable(map(digests_of, items)), self._in_the_other_form(items, source))
                if self._has_parts or any(map(is_a_part, items)):
                    texts = (item.text for item in items if isinstance(item, Piece))
                    digests.update(digest for text in texts for digest, _, _ in passages(text))
                room -= sum(item.size for item in chunk)
                if room <= 0:
                    break
        return digests - self._greetings - {0}  # 0 is the digest of a blank text

    def _in_the_other_form(self, items: Sequence[Any], source: Source) -> list[int]:
        tokenizer = self._tokenizer
        if not (tokenizer and items and self._kinds - {source.tokenised}):
            return []
        others: list[Item]
        if source.tokenised:
            others = [Piece(tokenizer.decode(item.ids.tolist(), skip_special_tokens=True), True, 0) for item in items]
        else:
            others = [Tokens(encode_pieces([item], tokenizer)[0], True, 0, "", "", 0) for item in items]
        aliases = {digests_of(other)[0]: digests_of(item)[0] for other, item in zip(others, items, strict=True)}
        self.aliases |= aliases
        return list(aliases)


def _greetings(source: Source) -> set[int]:
    """Return the digests of prompts, such as "Hi", that begin many otherwise different conversations."""
    records = [item for item in source.usual_sample if isinstance(item, Parsed)]
    counts = Counter(
        digest for prompts in {tuple(digests_of(each)) for each in records} for digest in set(prompts[:-1])
    )
    return {digest for digest, count in counts.items() if count > max(5, len(records) / 100)}


def _joined(items: Sequence[Any]) -> list[Piece]:
    """Join the pieces of each long text, since they may have been cut within a line."""
    texts: list[list[Piece]] = []
    for piece in filter(is_a_part, items):
        texts += [[]] if piece.starts_document or not texts else []
        texts[-1].append(piece)
    return [Piece("".join(piece.text for piece in text), text[-1].ends_document, 0) for text in texts if text[1:]]


def _too_common(source: Source, held_out: Digests) -> set[int]:
    """Return the digests that must be trained on, so that no more than a tenth of the source is kept out.

    Such are a prompt that every record has, and the documents of a corpus that is a few of them over and over.
    """
    sample = source.split(source.usual_sample) if held_out else []
    sizes: Counter[int] = Counter()
    for digest, size in held_out.found_in(sample):
        sizes[digest] += size
    room, common = sum(item.size for item in sample) / 10, set()
    for digest, size in reversed(sizes.most_common()):
        room -= size
        if room < 0:
            common.add(digest)
    return common


def _occurring(digests: Digests, source: Source | None, seed: int, windows: int = 10**12) -> set[int] | None:
    """Return the digests that occur in the source's first windows, or None if it is gone or too large to search."""
    if not digests:
        return set()
    if source is None or min(windows * order.WINDOW_BYTES, source.corpus.size or 10**18) > order.MAX_PASS_BYTES:
        return None
    corpus = source.corpus
    epoch: Iterator[order.Window] = (
        corpus.windows(0, 1, seed, 1) if isinstance(corpus, BlockCorpus) else corpus.windows(None, seed, 1)
    )
    read = tqdm(islice(epoch, windows), "looking for what was trained on", unit=" windows", disable=None, delay=2)
    return {digest for window in read for digest, _ in digests.found_in(source.split(window.items))}
