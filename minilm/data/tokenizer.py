"""Text to ids and back, on top of `tokenizers`."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from minilm.data.formats.text import next_cut
from minilm.data.items import Item, Piece, Skipped, Tokens
from minilm.errors import InputError
from minilm.files import download, is_hub_name, user_path

# In order of preference, where neither the user nor a tokenizer_config.json names one.
EOS_TOKENS = ("<|im_end|>", "<|endoftext|>", "</s>", "<|end_of_text|>")
TRAINING_BYTES = 32 << 20  # how much of a corpus a new tokenizer learns from


# Tokenising takes about a hundred times a text's size in memory, and one text takes one core.
_LONG_TEXT, _CHUNK, _CHUNKS_AT_ONCE = 1 << 20, 1 << 16, 32


class Tokenizer:
    """Adds nothing to a text and removes nothing, and a special token's spelling in it stays text."""

    def __init__(self, definition: str, eos_token: str | None = None) -> None:
        """`definition` is the content of a tokenizer.json."""
        self.definition = definition
        self._inner = inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_truncation()
        inner.no_padding()
        if isinstance(inner.model, models.BPE):
            inner.model.dropout = None
        vocabulary = inner.get_vocab()
        self.vocab_size = max(vocabulary.values(), default=-1) + 1

        eos_token = eos_token or next((token for token in EOS_TOKENS if token in vocabulary), None)
        if eos_token is None or eos_token not in vocabulary:
            added = [token.content for token in inner.get_added_tokens_decoder().values()]
            raise InputError(
                f"the tokenizer has no end-of-document token {eos_token or 'with a usual name'}; "
                f"name one with --eos_token (it has the special tokens: {' '.join(added[:10]) or 'none'})"
            )
        self.eos_token, self.eos_id = eos_token, vocabulary[eos_token]
        if self.eos_id in inner.get_added_tokens_decoder():
            inner.add_special_tokens([eos_token])  # some files do not mark it as special
        inner.encode_special_tokens = True

    @classmethod
    def load(cls, source: str, eos_token: str | None = None) -> "Tokenizer":
        """From a tokenizer.json, a folder that holds one, or a name on the Hugging Face hub."""
        path = download(source, "tokenizer.json", "tokenizer_config.json") if is_hub_name(source) else user_path(source)
        path = path / "tokenizer.json" if path.is_dir() else path
        try:
            definition = path.read_text(encoding="utf-8-sig")
            return cls(definition, eos_token or _declared_eos(path.with_name("tokenizer_config.json")))
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read the tokenizer {path}: {error.strerror}; check --tokenizer") from None
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InputError(f"{path} is not a tokenizer.json of the `tokenizers` library: {error}") from None

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, eos_token: str | None = None) -> "Tokenizer":
        """Byte-level BPE. A small corpus may fill fewer than `vocab_size` entries."""
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        if vocab_size <= len(alphabet):
            raise InputError(f"vocab_size {vocab_size} cannot hold every byte and the end token; use 257 or more")
        eos_token = eos_token or "<|endoftext|>"
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size, special_tokens=[eos_token], initial_alphabet=alphabet, show_progress=False
        )
        inner.train_from_iterator(texts, trainer)
        return cls(inner.to_str(), eos_token)

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def decode_stream(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """The text that `ids` add to `prompt`, holding back the bytes of an unfinished character."""
        stream = decoders.DecodeStream(ids=prompt, skip_special_tokens=False)
        for token in ids:
            text = stream.step(self._inner, token)
            if text:
                yield text

    def entries(self) -> dict[str, int]:
        return self._inner.get_vocab()

    def fingerprint(self) -> str:
        """Tells tokenizers apart, whatever the layout of their files."""
        canonical = json.dumps(json.loads(self.definition), sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def _declared_eos(path: Path) -> str | None:
    if not path.exists():
        return None
    try:
        token = json.loads(path.read_bytes()).get("eos_token")
    except (ValueError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a JSON object; mend it, or give --eos_token") from None
    return token.get("content") if isinstance(token, dict) else token


def usable_pieces(items: Iterable[Item]) -> list[Piece | Tokens]:
    return [item for item in items if not isinstance(item, Skipped)]


def encode_pieces(pieces: Sequence[Piece | Tokens], tokenizer: Tokenizer) -> tuple[np.ndarray, list[int]]:
    """All ids, with an end token after each document of text; and how many each piece has."""
    tokens = [piece for piece in pieces if isinstance(piece, Tokens)]
    if tokens:  # a source has only one kind
        return _checked(tokens, tokenizer.vocab_size), [len(piece.ids) for piece in tokens]
    texts = [piece.text for piece in pieces if isinstance(piece, Piece)]
    short = iter(tokenizer.encode_batch([text for text in texts if len(text) <= _LONG_TEXT]))
    encoded = [next(short) if len(text) <= _LONG_TEXT else list(_encode_long(text, tokenizer)) for text in texts]
    for piece, ids in zip(pieces, encoded, strict=True):
        if piece.ends_document:
            ids.append(tokenizer.eos_id)
    lengths = list(map(len, encoded))
    return np.fromiter(chain.from_iterable(encoded), np.int32, sum(lengths)), lengths


def _encode_long(text: str, tokenizer: Tokenizer) -> Iterator[int]:
    cuts = [0, *(next_cut(text, near, _CHUNK // 2) for near in range(_CHUNK, len(text), _CHUNK)), len(text)]
    for first in range(0, len(cuts) - 1, _CHUNKS_AT_ONCE):
        ends = cuts[first : first + _CHUNKS_AT_ONCE + 1]
        yield from chain.from_iterable(tokenizer.encode_batch([text[a:b] for a, b in pairwise(ends)]))


def _checked(pieces: list[Tokens], vocab_size: int) -> np.ndarray:
    ids = np.concatenate([piece.ids for piece in pieces])
    if ids.min() < 0 or ids.max() >= vocab_size:
        piece, wrong = next((p, each) for p in pieces for each in p.ids.tolist() if not 0 <= each < vocab_size)
        raise InputError(
            f"{piece.source}, sequence {piece.sequence}: id {wrong} is beyond the tokenizer's vocabulary of "
            f"{vocab_size:,}; give --tokenizer the one that made the file"
        )
    return ids.astype(np.int32)
