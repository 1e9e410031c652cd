"""From conversations to tokens and their targets, and from those to rows that hold whole examples."""

import re
import secrets
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import tokenizers

from minilm.data.items import BEYOND_A_ROW, NO_TARGET, Item, Parsed, Skipped
from minilm.data.tokenizer import any_of
from minilm.errors import BadPicture, InputError
from minilm.finetune.chat.answers import FEW_ANSWERS, Rendered, texts
from minilm.finetune.chat.conversations import Conversation, Message
from minilm.finetune.chat.prerendered import Prerendered
from minilm.finetune.chat.template import ChatTemplate, Unrenderable

_TEXTS_AT_ONCE = 256  # a token with its offsets takes a hundred bytes


class Text(NamedTuple):
    """A token sequence that the model reads by itself. Its last token is only a target, never an input."""

    ids: np.ndarray
    is_target: np.ndarray
    side: int  # of a preference pair: 0 for the chosen, 1 for the rejected
    pictures: tuple[tuple[Any, int], ...] = ()  # as in `Rendered`
    prompt: Any = None  # under GRPO, the `Prompt` that it begins with
    weight: float = 1  # under GRPO, of its targets in the loss


# An example must lie in one row. It is one text, or under DPO all the texts of a pair.
Example = list[Text]
Row = list[Example]


def length(example: Example) -> int:
    return sum(len(text.ids) - 1 for text in example)


def count_targets(example: Example) -> int:
    return sum(int(text.is_target.sum()) for text in example)


class Encoder:
    """Turns conversations into examples. A text is tokenised whole, since a token may span the prompt and the answer.

    A special token that a message spells must stay text, so it is hidden from the template behind a random number.
    """

    def __init__(self, template: ChatTemplate, vision: str | None = None) -> None:
        self.template, tokenizer = template, template.tokenizer
        self._prerendered = Prerendered(template)
        self.placeholders: Any = None
        if vision:
            from minilm.finetune.chat.placeholders import Placeholders

            self.placeholders = Placeholders(vision, tokenizer)
        self._inner = tokenizer.with_offsets(parse_special_tokens=True)
        secret = str(10**30 + secrets.randbelow(10**30))
        shown = () if template.as_release_2 else template.thought_tags  # these tags mark an answer's reasoning
        special = [token for token in tokenizer.special_tokens if token not in shown]
        self._hidden = {token: f"{secret}{index:06d}" for index, token in enumerate(special)}
        self._swapped = self._hidden | {number: token for token, number in self._hidden.items()}
        self._secret, self._special_tokens = secret, re.compile(any_of(self._hidden))
        self._either = re.compile(rf"{secret}\d{{6}}|{self._special_tokens.pattern}")

    def examples(self, items: Sequence[Item], seq_len: int | None) -> list[Item]:
        """Replace each record by its examples, or by the reason why it has none."""
        found: list[Item] = []
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            rendered = [self._render(item, seq_len) for item in items[start : start + _TEXTS_AT_ONCE]]
            flat = [text for item in rendered if isinstance(item, Parsed) for side in item.value for text in side]
            encoded = iter(self._encode(flat))
            for item in rendered:
                if isinstance(item, Parsed):
                    sides = [
                        [Text(*next(encoded), side, text.pictures) for text in each]
                        for side, each in enumerate(item.value)
                    ]
                    examples = [sides[0] + sides[1]] if sides[1:] else [[text] for text in sides[0]]
                    is_too_long = seq_len and max(map(length, examples)) > seq_len
                    item = item.skipped(BEYOND_A_ROW) if is_too_long else item._replace(value=examples)
                found.append(item)
        return found

    def longest(self, items: Sequence[Item]) -> list[int]:
        """Return the row length that each usable record needs. Its last few answers tell, having the most context."""
        last = [
            item._replace(value=[side._replace(trained=side.trained[-FEW_ANSWERS:]) for side in item.value])
            for item in items
            if isinstance(item, Parsed)
        ]
        return [max(map(length, item.value)) for item in self.examples(last, None) if isinstance(item, Parsed)]

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        """Return the token ids of the prompt that asks the model to answer `messages`."""
        return self.prompt_with_pictures(messages, tools).ids.tolist()

    def prompt_with_pictures(self, messages: list[Message], tools: list[Any] | None = None) -> Text:
        text = Rendered(self.template.render(self._hide(messages), self._hide(tools), prompting=True), [])
        (text,) = self.placeholders.expand([text], messages) if self.placeholders else [text]
        return Text(*self._encode([text])[0], 0, text.pictures)

    def _render(self, item: Item, seq_len: int | None) -> Item:
        if not require_conversation(item):
            return item
        if not all(side.trained for side in item.value):
            return item.skipped(NO_TARGET)
        has_many = any(len(side.trained) > FEW_ANSWERS for side in item.value)
        if seq_len and has_many and max(self.longest([item]), default=0) > seq_len:
            return item.skipped(BEYOND_A_ROW)  # before each answer has been given a text of its own
        try:
            sides = list(map(self._texts, item.value))
            if self.placeholders:
                shown = (side.messages[: side.trained[-1]] for side in item.value)
                sides = list(map(self.placeholders.expand, sides, shown))
            return item._replace(value=sides)
        except (Unrenderable, BadPicture) as error:
            return item.skipped(str(error))

    def _texts(self, side: Conversation) -> list[Rendered]:
        messages = side.messages
        if not self.template.as_release_2:
            if whole := self._prerendered.text_of(side):
                return [whole]
            messages = list(map(self._prerendered.without_end_token, messages))
        return texts(self.template, Conversation(self._hide(messages), self._hide(side.tools), side.trained))

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str) and not self.template.tokenizer.parses_special_tokens:
            return self._special_tokens.sub(lambda token: self._hidden[token[0]], value)
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(each) for key, each in value.items()}
        return [self._hide(each) for each in value] if isinstance(value, list) else value

    def _encode(self, rendered: list[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        usual = iter(self._inner.encode_batch([each.text for each in rendered if self._secret not in each.text]))
        return [
            self._encode_spelt_tokens(each) if self._secret in each.text else _with_targets(next(usual), each.answers)
            for each in rendered
        ]

    def _encode_spelt_tokens(self, rendered: Rendered) -> tuple[np.ndarray, np.ndarray]:
        """Encode a text whose messages spell special tokens, which stay text. The template's are hidden instead."""
        cuts = [0, *(cut for answer in rendered.answers for cut in answer), len(rendered.text)]
        parts = [self._either.sub(lambda m: self._swapped[m[0]], rendered.text[a:b]) for a, b in pairwise(cuts)]
        cuts = list(accumulate(map(len, parts)))
        inner, token_ids = self._by_numbers
        ids, is_target = _with_targets(inner.encode("".join(parts)), list(zip(cuts[:-1:2], cuts[1::2], strict=True)))
        return np.array([token_ids.get(each, each) for each in ids.tolist()], np.int32), is_target

    @cached_property
    def _by_numbers(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows each special token by its number and not its spelling, and a map to the true ids."""
        inner = self.template.tokenizer.with_offsets(parse_special_tokens=False)
        token_ids: dict[Any, int] = {}
        for true_id, token in inner.get_added_tokens_decoder().items():
            if token.content in self._hidden:
                options = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
                inner.add_tokens([tokenizers.AddedToken(self._hidden[token.content], **options)])
                token_ids[inner.token_to_id(self._hidden[token.content])] = true_id
        return inner, token_ids


def require_conversation(item: Item) -> TypeGuard[Parsed]:
    """Tell whether the item is a record that can be used, and refuse one of plain text."""
    if not isinstance(item, Parsed | Skipped):
        raise InputError("the data has plain text or token ids, and no conversations; `minilm pretrain` reads those")
    return isinstance(item, Parsed)


def _with_targets(encoding: tokenizers.Encoding, answers: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids, and which are targets: those that overlap an answer. Ids cannot tell: padding is often EOS."""
    starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    firsts, lasts = np.array([*answers, (1 << 62, 1 << 62)], np.int64).T
    is_target = ends > firsts[lasts.searchsorted(starts, side="right")]  # of the first answer that ends after its start
    is_target[:1] = False  # nothing comes before it
    return np.array(encoding.ids, np.int32), is_target


def usable(items: Sequence[Item]) -> list[Example]:
    return [example for item in items if isinstance(item, Parsed) for example in item.value]


def pack(examples: Sequence[Example], seq_len: int) -> list[Row]:
    """Pack examples into rows in their shuffled order, but close each row with the one or two that fill it best.

    Sorting them by length would pack no tighter, and would give each row examples of one kind.
    """
    lengths = list(map(length, examples))
    waiting: dict[int, dict[int, None]] = defaultdict(dict)  # by length, the places of those not yet packed
    for place, size in enumerate(lengths):
        waiting[size][place] = None
    sizes = sorted(waiting)

    def take(place: int) -> int:
        size = lengths[place]
        rows[-1].append(examples[place])
        del waiting[size][place]
        if not waiting[size]:
            del waiting[size]
            sizes.remove(size)
        return size

    rows: list[Row] = []
    room, reserve = 0, 2 * int(np.median(lengths or [0]))  # with room for two, some two are likely to fit exactly
    for place, size in enumerate(lengths):
        if room - size < reserve and place in waiting.get(size, ()):
            while sizes and sizes[0] <= room:
                room -= take(next(iter(waiting[_best_fit(sizes, room)])))
        if place in waiting.get(size, ()):
            if size > room:
                rows.append([])
                room = seq_len
            room -= take(place)
    return rows


def _best_fit(sizes: list[int], room: int) -> int:
    """Return the longest of the `sizes` that leave the least room, alone or together with a shorter one."""
    best, least = 0, room
    for place in reversed(range(bisect_right(sizes, room))):
        left = room - sizes[place]
        partner = min(bisect_right(sizes, left), place) - 1
        left -= sizes[partner] if partner >= 0 else 0
        if left < least:
            best, least = sizes[place], left
        if not least:
            break
    return best
