"""Checking that a record's prose has all gone into its conversation, whatever the record's shape."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from minilm.data.chat.cleaning import decoded
from minilm.data.chat.conversations import Conversation, normal_name

# Such a field describes the record, however long it is.
_METADATA = re.compile(
    r"(.*_)?(ids?|uu?id|hash|url|link|path|file|filename|sources?|origin|dataset|subset|split|categor(y|ies)|subcategory"
    r"|domain|topics?|subject|tags?|type|kind|level|difficulty|lang|language|licen[cs]e|model|author|name|date|time"
    r"|timestamp|scores?|ratings?)"
)
_IDEOGRAPH = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # of the scripts that have no spaces
_SENTENCE_END = re.compile(r"[^\W\d][.!?][\"')\u201d]?\s*\Z|[\u3002\uff01\uff1f]")


def is_prose(text: str) -> bool:
    """Whether it is a sentence, has several lines, or is too long for a label."""
    words = len(text.split(maxsplit=6)) + len(_IDEOGRAPH.findall(text[:200])) / 2
    return words >= 6 or (words >= 2 and ("\n" in text.strip() or bool(_SENTENCE_END.search(text))))


class UsedText:
    """All the strings in a record's conversations."""

    def __init__(self, conversations: Sequence[Conversation]) -> None:
        self._strings = set(strings_in(conversations))
        last_turns = [message["content"].strip() for message in conversations[0].messages[-2:]]
        self._question_and_answer = last_turns if all(last_turns) else []

    def has(self, text: str) -> bool:
        if text in self._strings:
            return True
        forms = {text.strip(), json.dumps(text, ensure_ascii=False)}  # a tool's result is shown as JSON
        return any(form in each for each in self._strings for form in forms)

    def loses_prose(self, value: Any, name: str) -> bool:
        """Whether the field of this name has any that is not used."""
        if isinstance(value, Mapping):
            return any(self.loses_prose(each, str(key)) for key, each in value.items())
        if isinstance(value, list):
            return any(self.loses_prose(each, name) for each in value)
        if not isinstance(value, str) or value in self._strings or not is_prose(value):
            return False
        if _METADATA.fullmatch(normal_name(name)) or self.has(value):
            return False
        inner = decoded(value)
        return not self._is_a_rendering(value) if inner is value else self.loses_prose(inner, name)

    def _is_a_rendering(self, text: str) -> bool:
        """Whether it is the record once more in some template, as Alpaca's `text` is."""
        question_and_answer = self._question_and_answer
        lines = (line for turn in question_and_answer for line in turn.splitlines())
        return len(question_and_answer) == 2 and all(line.strip() in text for line in lines)


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(each)
