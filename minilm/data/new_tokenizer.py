"""Training a byte-level BPE tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from minilm.data.tokenizer import RESERVED, Tokenizer, any_of
from minilm.data.waiting import waiting
from minilm.errors import InputError

TRAINING_BYTES = 32 << 20  # how much of a corpus it learns from

# Each merge goes through every word that it occurs in, so text without spaces would take quadratic time.
_LONG_WORD = re.compile(r"[^\W\d]{64}|\d{64}|[^\w\s]{64}|\s{64}")


def train_tokenizer(
    texts: Iterable[str],
    vocab_size: int,
    eos_token: str | None = None,
    reserved: Sequence[str] = RESERVED,
    parse_special_tokens: bool = False,
) -> Tokenizer:
    """Train a tokenizer of at most `vocab_size` entries. A small corpus may fill fewer."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise InputError(f"vocab_size {vocab_size} cannot hold every byte and the end token; use 257 or more")
    special = list(dict.fromkeys([eos_token or "<|endoftext|>", *reserved]))
    if vocab_size < len(alphabet) + len(special):
        special = special[:1]
    if parse_special_tokens:  # their spellings will never be met as text
        texts = (part for text in texts for part in re.split(any_of(special), text))
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    with waiting(f"training a tokenizer of {vocab_size:,} entries"):
        inner.train_from_iterator((part for text in texts for part in _with_short_words(text)), trainer)
    return Tokenizer(inner.to_str(), special[0])


def _with_short_words(text: str) -> Iterator[str]:
    start = 0
    for word in _LONG_WORD.finditer(text):
        yield text[start : word.end()]
        start = word.end()
    yield text[start:]
