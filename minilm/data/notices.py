"""Warnings before training, about problems that a source's sample shows and that no default can mend."""

from collections.abc import Iterator, Sequence

from minilm.data import order
from minilm.data.items import BLANK, Item, Piece, Tally, Tokens
from minilm.data.order import StreamedCorpus
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer
from minilm.errors import log

_NOTABLE_LOSS = 0.001  # of the bytes


def warn_about(sources: Sequence[Source], tokenizer: Tokenizer | None, trains: bool = False) -> None:
    for source in sources:
        sample = source.usual_sample
        found = [*source.notices.values(), *_blank_rows(source.name, sample)]
        if tokenizer:
            found += [*_lost_text(source, tokenizer), *_another_end_token(source.name, sample, tokenizer)]
        for notice in [*found, *(_stored_order(source) if trains else ())]:
            log.warning("%s", notice)


def _stored_order(source: Source) -> Iterator[str]:
    if isinstance(source.corpus, StreamedCorpus) and source.corpus.is_shuffled_locally:
        yield (
            f"{source.name} is streamed, so it is shuffled within {order.BUFFER_BYTES >> 20} MiB and any "
            "part held out comes from its start. If it is sorted, by topic say, it is trained in that order; "
            "`minilm prepare` makes files that are shuffled whole"
        )


def _blank_rows(name: str, sample: Sequence[Item]) -> Iterator[str]:
    share = Tally.of(sample, examples=0).skipped.get(BLANK, 0) / max(len(sample), 1)
    if share > 0.5:
        yield f"{share:.0%} of the rows sampled from {name} are blank; if their text is elsewhere, give --text_field"


def _lost_text(source: Source, tokenizer: Tokenizer) -> Iterator[str]:
    pieces = [] if source.tokenised else [item for item in source.split(source.usual_sample) if isinstance(item, Piece)]
    texts = [piece.text[:4096] for piece in pieces[:: len(pieces) // 256 + 1]]
    sizes = list(map(tokenizer.measure, texts, tokenizer.encode_batch(texts)))
    share = sum(lost for _, lost in sizes) / max(1, sum(size for size, _ in sizes))
    if share > _NOTABLE_LOSS:
        yield (
            f"the tokenizer loses {share:.1%} of the bytes in a sample of {source.name}, as unknown tokens or by "
            "rewriting them, and each counts as 8 bits in bits per byte; give a --tokenizer that can spell this text"
        )


def _another_end_token(name: str, sample: Sequence[Item], tokenizer: Tokenizer) -> Iterator[str]:
    """Warn if no document ends with the end token, the only sign of a wrong tokenizer whose vocabulary fits."""
    pieces = [item for item in sample if isinstance(item, Tokens) and (item.ends_document or item.unindexed)]
    if pieces and not any(tokenizer.eos_id in (piece.ids if piece.unindexed else piece.ids[-1:]) for piece in pieces):
        yield (
            f"no document sampled from {name} ends with {tokenizer.eos_token} (id {tokenizer.eos_id}), "
            "and none is added; check --tokenizer and --eos_token"
        )
