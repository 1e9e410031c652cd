"""Checking that a record's prose has all gone into its conversation, whatever the record's shape."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from minilm.errors import brief
from minilm.finetune.chat.cleaning import decoded
from minilm.finetune.chat.conversations import Conversation, Unusable, normal_name, strings_in
from minilm.finetune.chat.parts import Fields, Keys, is_empty
from minilm.finetune.chat.turns import is_a_mark, is_turns

# A field with such a name is metadata, however long its value is.
_METADATA = re.compile(
    r"(.*_)?(ids?|uu?id|hash|url|link|path|file|filename|sources?|origin|dataset|subset|split|categor(y|ies)|subcategory"
    r"|domain|topics?|subject|tags?|type|kind|level|difficulty|lang|language|licen[cs]e|model|author|name|date|time"
    r"|timestamp|scores?|ratings?)"
)
_IDEOGRAPH = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # a character of a script without spaces
_SENTENCE_END = re.compile(r"[^\W\d][.!?][\"')\u201d]?\s*\Z|[\u3002\uff01\uff1f]")


class LostProse(Unusable):
    """A record has prose that would not be trained on. `advice` says which `--text_field` would mend that.

    `given` are that flag's entries so far, and `question` is the field that holds the question, if any.
    """

    def __init__(self, lost: Mapping[str, bool], given: Sequence[str], question: str | None) -> None:
        super().__init__(f"has text in {', '.join(map(brief, lost))} that would not be trained on")

        def flag(*entries: str) -> str:
            return f"give --text_field {shlex.quote(','.join([*entries, *given]))}"

        ways = ["to use it, move it into a message's content"]
        if any(lost.values()):
            ways = ["to add it to the question, " + flag(*(("+" if can else "-") + name for name, can in lost.items()))]
        if question and list(lost.values()) == [True]:
            ways.append("if it is the answer, " + flag(f"{question}+{next(iter(lost))}"))
        self.advice = " ; ".join([*ways, "to leave it out, " + flag(*(f"-{name}" for name in lost))])


def unused_fields(
    fields: Fields, keys: Keys, conversations: Sequence[Conversation]
) -> tuple[list[str], dict[str, bool]]:
    """Return the unused fields' names, and for each field with lost prose whether it could join the question."""
    used, known = _UsedText(conversations), {key for own in keys.values() for key in own}
    pictures = [*keys["images"], *keys["videos"], *keys["audios"]]
    not_to_learn = [*keys["chosen"], *keys["rejected"]] if len(conversations) == 1 else []
    unused: list[str] = []
    lost: dict[str, bool] = {}
    for key, value in fields.items():
        if key in pictures or is_empty(value) or is_a_mark(normal_name(key), value):
            continue
        has_turns = key in known and is_turns(value)
        entries = [each for turn in value for each in turn.items()] if has_turns else [(key, value)]
        with_prose = [str(name) for name, each in entries if used.loses_prose(each, str(name))]
        if with_prose and key not in not_to_learn:
            is_within_turns = has_turns and not {"content", "value"} & set(with_prose)
            lost |= dict.fromkeys(with_prose, False) if is_within_turns else {str(key): not is_turns(value)}
        is_text = isinstance(value, str) or key in keys["choices"]
        if with_prose or key not in known or (is_text and not any(map(used.has, strings_in(value)))):
            unused.append(str(key))
    return unused, lost


def _is_prose(text: str) -> bool:
    """Tell whether a text is a sentence, has several lines, or is too long for a label."""
    words = len(text.split(maxsplit=6)) + len(_IDEOGRAPH.findall(text[:200])) / 2
    return words >= 6 or (words >= 2 and ("\n" in text.strip() or bool(_SENTENCE_END.search(text))))


class _UsedText:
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
        """Tell whether the field `name` holds prose that the conversations lack."""
        if isinstance(value, Mapping):
            return any(self.loses_prose(each, str(key)) for key, each in value.items())
        if isinstance(value, list):
            return any(self.loses_prose(each, name) for each in value)
        if not isinstance(value, str) or value in self._strings or not _is_prose(value):
            return False
        if _METADATA.fullmatch(normal_name(name)) or self.has(value):
            return False
        inner = decoded(value)
        return not self._is_a_rendering(value) if inner is value else self.loses_prose(inner, name)

    def _is_a_rendering(self, text: str) -> bool:
        """Tell whether a text only repeats the record in some template, as Alpaca's `text` does."""
        question_and_answer = self._question_and_answer
        lines = (line for turn in question_and_answer for line in turn.splitlines())
        return len(question_and_answer) == 2 and all(line.strip() in text for line in lines)
