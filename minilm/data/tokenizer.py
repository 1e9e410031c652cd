"""The tokenizer, which turns text into ids and back with the `tokenizers` library."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models

from minilm.errors import InputError, brief
from minilm.files import download, is_hub_name, reading, user_path

# The end tokens to look for, best first, if neither the user nor a tokenizer_config.json names one.
EOS_TOKENS = ("<|im_end|>", "<|endoftext|>", "</s>", "<|end_of_text|>")
# The special tokens that a new tokenizer reserves after its end token, for chat and pictures. The spelling is Qwen's.
RESERVED = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)

_BROKEN = "\ufffd"  # what invalid or incomplete UTF-8 decodes to
_MOST_HELD = 32  # tokens that wait for a character to end


class Tokenizer:
    """A tokenizer whose `encode` never adds special tokens, pads or truncates."""

    def __init__(
        self,
        definition: str,
        eos_token: str | None = None,
        bos_token: str | None = None,
        parse_special_tokens: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Build a tokenizer from the text of a tokenizer.json, and the `settings` in the files beside it."""
        self.definition, self.settings = definition, dict(settings or {})
        self._inner = inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_truncation()
        inner.no_padding()
        if isinstance(inner.model, models.BPE):
            inner.model.dropout = None
        vocabulary, added = inner.get_vocab(), inner.get_added_tokens_decoder()
        self.vocab_size = max(vocabulary.values(), default=-1) + 1
        some = " ".join(token.content for token in list(added.values())[:10]) or "none"

        is_ours = tuple(map(inner.id_to_token, range(1, 1 + len(RESERVED)))) == RESERVED
        usual = [inner.id_to_token(0)] if is_ours else [token for token in EOS_TOKENS if token in vocabulary]
        eos_token = eos_token or spelling(self.settings.get("eos_token")) or next(iter(usual), None)
        if eos_token is None or eos_token not in vocabulary:
            raise InputError(
                f"the tokenizer has no end-of-document token {eos_token or 'with a usual name'}; "
                'name one as "eos_token" in a tokenizer_config.json beside it, or with --eos_token if the command '
                f"has that flag (it has the special tokens: {some})"
            )
        self.eos_token, self.eos_id = eos_token, vocabulary[eos_token]
        self.bos_token = None if bos_token == "none" else bos_token
        if self.bos_token and self.bos_token not in vocabulary:
            raise InputError(f"the tokenizer has no --bos_token {brief(bos_token)} (it has the special tokens: {some})")
        self.bos_id = vocabulary[self.bos_token] if self.bos_token else None

        if self.eos_id in added:
            inner.add_special_tokens([eos_token])  # some files do not mark it as special
        self.added_tokens = [token.content for token in added.values()]
        self.special_tokens = [token.content for token in inner.get_added_tokens_decoder().values() if token.special]
        self.parses_special_tokens = parse_special_tokens
        inner.encode_special_tokens = not parse_special_tokens  # that is, as text

    @classmethod
    def load(
        cls, source: str, eos_token: str | None = None, bos_token: str | None = None, parse_special_tokens: bool = False
    ) -> "Tokenizer":
        """Load a tokenizer.json, a folder that holds one, or a tokenizer on the Hugging Face hub."""
        path = download(source, *FILES) if is_hub_name(source) else user_path(source)
        path = path / "tokenizer.json" if path.is_dir() else path
        try:
            definition = path.read_text(encoding="utf-8-sig")
            return cls(definition, eos_token, bos_token, parse_special_tokens, read_settings(path.parent, eos_token))
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read the tokenizer {path}: {error.strerror}; check --tokenizer") from None
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InputError(f"{path} is not a tokenizer.json of the `tokenizers` library: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition, self.eos_token, self.bos_token, self.parses_special_tokens, self.settings)

    def parsing(self, special_tokens: bool) -> "Tokenizer":
        return Tokenizer(self.definition, self.eos_token, self.bos_token, special_tokens, self.settings)

    def with_offsets(self, parse_special_tokens: bool) -> tokenizers.Tokenizer:
        """Return a copy of the underlying tokenizer that adds no tokens and does not trim their offsets."""
        inner = self.parsing(parse_special_tokens)._inner
        inner.post_processor = None
        return inner

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def ids_of_special(self, token: str) -> list[int]:
        """Return a list with the id of a special token, or an empty list if the tokenizer lacks it."""
        found = self._inner.token_to_id(token) if token == self.eos_token or token in self.added_tokens else None
        return [] if found is None else [found]

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt as a document begins in training: behind the start token, if there is one.

        An empty prompt without a start token becomes the end token.
        """
        ids = self.encode(text)
        start = [] if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id]
        return start + ids or [self.eos_id]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def decode_stream(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """Yield the text that `ids` add to `prompt`. Bytes wait until they make a character, or else become U+FFFD.

        `tokenizers` has a DecodeStream, but with byte fallback it raises at a stray byte.
        """
        # Some decoders drop a text's first space, so later tokens are decoded behind a word that is then cut off.
        word, before = self.encode("a"), self.encode("a") if prompt else []
        held: list[int] = []

        def text_of(part: list[int]) -> str:
            return self.decode(before + part)[len(self.decode(before)) :]

        for token in ids:
            held.append(token)
            # With byte fallback a stray byte spoils all that it is decoded with, so try the last few alone as well.
            cuts = [0, *range(max(1, len(held) - 4), len(held))]
            cut = next((cut for cut in cuts if not text_of(held[cut:]).endswith(_BROKEN)), None)
            if cut is not None:
                text, held = text_of(held[:cut]) + text_of(held[cut:]), []
            elif len(held) > _MOST_HELD:
                text, held = text_of(held[:-3]), held[-3:]
            else:
                continue
            before = word
            if text:
                yield text
        if held:
            yield text_of(held)

    def measure(self, text: str, ids: Sequence[int]) -> tuple[int, int]:
        """Count the bytes of `text`, and those that its `ids` lose to unknown tokens, lower-casing and the like."""
        if self.parses_special_tokens:
            text = re.sub(any_of(self.special_tokens), "", text)
        back = self.decode(ids, skip_special_tokens=True)
        missing = Counter(text) - Counter(back) if back != text else {}
        return len(text.encode()), sum(len(character.encode()) * times for character, times in missing.items())

    def start_token(self) -> str | None:
        """Return the token that `transformers` would put before a text, if any."""
        encoding = self._inner.encode("a", add_special_tokens=True)
        if encoding.special_tokens_mask[:1] == [1]:
            return encoding.tokens[0]
        has_no_rule = self._inner.post_processor is None
        return spelling(self.settings.get("bos_token")) if has_no_rule and self.settings.get("add_bos_token") else None

    def entries(self) -> dict[str, int]:
        return self._inner.get_vocab()

    def fingerprint(self) -> str:
        """Return a hash that tells tokenizers apart, however their JSON is formatted."""
        canonical = json.dumps(json.loads(self.definition), sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def any_of(tokens: Iterable[str]) -> str:
    """Return a regular expression that matches any of the tokens, the longest first."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def spelling(token: Any) -> str | None:
    """Return a special token's text, which older files of `transformers` wrap in an object."""
    return token.get("content") if isinstance(token, dict) else token


def read_settings(folder: Path, eos_token: str | None) -> dict[str, Any]:
    """Read the special tokens' roles and the chat template from the files beside a tokenizer.json."""
    settings: dict[str, Any] = {}
    names = "special_tokens_map.json", "tokenizer_config.json", "chat_template.json"  # the last is a processor's
    for path in filter(Path.exists, (folder / name for name in names)):
        try:
            with reading(path):
                settings |= json.loads(path.read_bytes(), parse_constant=lambda _: None).items()
        except (ValueError, AttributeError, RecursionError):
            if not eos_token:
                raise InputError(f"{path} is not a JSON object; mend it, or give --eos_token") from None
    if (folder / "chat_template.jinja").exists():
        settings["chat_template"] = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    return settings


def roles_in(settings: dict[str, Any], with_class: bool = False) -> dict[str, Any]:
    """Return the tokenizer's settings that an export keeps. A `transformers` class may split text otherwise than we."""
    kept = r"\w+(?<!_bos)(?<!_eos)_token|(additional|extra)_special_tokens|chat_template|padding_side"
    if with_class and "auto_map" not in settings:
        kept += "|tokenizer_class|legacy|add_prefix_space|clean_up_tokenization_spaces"
    return {name: value for name, value in settings.items() if re.fullmatch(kept, name)}


def template_of(settings: dict[str, Any]) -> str | None:
    """Return the chat template among a tokenizer's settings, if there is one."""
    template = settings.get("chat_template")
    if isinstance(template, list):  # several, each with a name
        named = {each.get("name"): each.get("template") for each in template if isinstance(each, dict)}
        template = named.get("default")
    return template if isinstance(template, str) and template.strip() else None
