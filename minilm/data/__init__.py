from minilm.data.corpus import Corpus, open_corpora, open_corpus
from minilm.data.stream import BatchStream, Position, estimate_tokens
from minilm.data.validation import ValidationSet

__all__ = [
    "BatchStream",
    "Corpus",
    "Position",
    "ValidationSet",
    "estimate_tokens",
    "open_corpora",
    "open_corpus",
]
