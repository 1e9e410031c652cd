"""What a fixed sample of each source tells before a run: whether it is usable, and text for a tokenizer."""

from collections.abc import Iterator, Sequence

from minilm.config import Config
from minilm.config.settings import DEFAULT_VOCAB_SIZE
from minilm.data import order
from minilm.data.items import Piece, Tokens
from minilm.data.sources import Source
from minilm.data.tally import Tally
from minilm.errors import InputError, log
from minilm.tokenizer import TRAINING_BYTES, Tokenizer


def check(sources: Sequence[Source], flag: str, max_bad_records: float, held_out: Sequence[Source] = ()) -> None:
    """Refuse data whose sample is bad, or of which nothing is left beside `held_out`."""
    for source in sources:
        tally = Tally.of(source.sample(order.SAMPLE_BYTES), examples=1)
        if not tally.usable and any(
            part.name == source.name and Tally.of(part.sample(1 << 20)).usable for part in held_out
        ):
            raise InputError(
                f"--{flag} {source.name} is too small to hold a document out; add data, or give --val_path"
            )
        tally.require_documents(f"--{flag} {source.name}")
        tally.check(max_bad_records, share_read=min(1, order.SAMPLE_BYTES / (source.corpus.size or 1)))


def _texts(sources: Sequence[Source], size: int) -> Iterator[str]:
    """About `size` bytes to train a tokenizer on."""
    if tokenised := next((source for source in sources if source.tokenised), None):
        raise InputError(f"{tokenised.name} holds token ids, not text; give --tokenizer the one that made them")
    samples = [source.sample(round(size * source.weight)) for source in sources]
    return (item.text for sample in samples for item in sample if isinstance(item, Piece))


def tokenizer_for(config: Config, sources: Sequence[Source]) -> Tokenizer:
    """The one that is named, or else a new one."""
    if config.tokenizer:
        return Tokenizer.load(config.tokenizer, config.eos_token)
    return Tokenizer.train(_texts(sources, TRAINING_BYTES), config.vocab_size or DEFAULT_VOCAB_SIZE, config.eos_token)


def warn_of_another_end_token(sources: Sequence[Source], tokenizer: Tokenizer) -> None:
    """Token files do not name their tokenizer, so this is the only sign of a wrong one that is large enough."""
    for source in sources:
        items = source.sample(order.SAMPLE_BYTES) if source.tokenised else []
        ends = {int(item.ids[-1]) for item in items if isinstance(item, Tokens) and item.ends_document}
        if ends and tokenizer.eos_id not in ends:
            log.warning(
                "no document sampled from %s ends with %s (id %d), and none is added; check --tokenizer",
                *(source.name, tokenizer.eos_token, tokenizer.eos_id),
            )
