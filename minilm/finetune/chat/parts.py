"""From a record's fields to its parts: one question, one answer, and so on, however many fields each is spread over."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from minilm.finetune.chat.cleaning import decoded, has_filler_nulls, plain
from minilm.finetune.chat.conversations import Parts, as_text, normal_name, strings_in
from minilm.finetune.chat.multiple_choice import choices_to_add
from minilm.finetune.chat.turns import as_turns, is_turns, refuse_broken_turns, with_marks_of

Fields = dict[Any, Any]
Keys = dict[str, list[Any]]  # for each part, the keys of the record's fields that hold it

_LISTS = ("contexts", "passages", "answers")


def without(fields: Fields, ignored: Sequence[str]) -> Fields:
    """Return the record without the `ignored` fields, which are dropped from its turns too."""
    if not ignored:
        return fields
    names = set(map(normal_name, ignored))
    fields = {key: each for key, each in fields.items() if normal_name(key) not in names}
    for key, each in fields.items():
        if isinstance(turns := decoded(each), list) and all(isinstance(turn, Mapping) for turn in turns):
            kept = [{name: part for name, part in turn.items() if normal_name(name) not in names} for turn in turns]
            fields[key] = each if kept == turns else kept
    return fields


def with_lists(fields: Fields, keys: Keys, role_key: str | None, is_from_arrow: bool) -> Fields:
    """Return the record with lists that were saved as text decoded, and with its turns in OpenAI's spelling."""
    fields = dict(fields)
    plural = [key for key in keys["query"] + keys["response"] if normal_name(key) in _LISTS]
    for key in [*keys["messages"], *keys["history"], *keys["choices"], *keys["tools"], *keys["images"], *plural]:
        fields[key] = decoded(fields[key])
    for key in keys["tools"]:
        lists = (value for value in fields.values() if isinstance(value, list))
        fields[key] = plain(fields[key], is_from_arrow or any(map(has_filler_nulls, lists)))

    # A text to read or to write may well be a dialogue in JSON. It counts as turns only where nothing else makes sense.
    asking = keys["prompt"] if any(fields[key] != "" for key in keys["prompt"]) else keys["query"]
    for key in [*keys["messages"], *keys["chosen"], *keys["rejected"], *asking]:
        refuse_broken_turns(fields[key])
        turns = as_turns(fields[key], role_key, is_from_arrow)
        if turns:
            fields[key] = with_marks_of(fields, turns) if key in keys["messages"] else turns
    has_turns = any(map(is_turns, fields.values()))
    for key in keys["response"]:
        turns = as_turns(fields[key], role_key, is_from_arrow)
        if turns and (has_turns or not isinstance(fields[key], str) or turns[0].get("role") == "assistant"):
            fields[key] = turns
    return fields


def parts_of(fields: Fields, keys: Keys, stage: str) -> Parts:
    """Return a record's parts. The fields of a question are joined; any other part takes its first field."""
    values = {part: [fields[key] for key in own if not is_empty(fields[key])] for part, own in keys.items()}
    # A blank cell of pandas becomes "nan" as a string.
    for part in ("system", "query", "reasoning", "chosen", "rejected"):
        values[part] = [value for value in values[part] if value != "nan"]
    parts: Parts = {part: own[0] if own else None for part, own in values.items()}
    parts["response"] = _as_answer(values["response"][0]) if values["response"] else "" if keys["response"] else None
    if stage == "dpo" and not keys["chosen"] and is_turns(parts["messages"]):
        # ms-swift's pair is a conversation and a worse last answer.
        parts["chosen"], parts["messages"] = parts["messages"], parts["messages"][:-1]

    listed = next(filter(is_turns, values["prompt"] + values["query"]), None)
    texts = list(dict.fromkeys(_as_prose(value) for value in values["prompt"] if value is not listed))
    texts = [text for text in texts if not any(text in other and text != other for other in texts)]
    parts["prompt"] = listed or "\n".join(texts)
    parts["query"] = list(dict.fromkeys(_as_prose(value) for value in values["query"] if value is not listed))
    if choices := parts["choices"] or {key: fields[key] for key in keys["choice"]}:
        question = "\n".join(strings_in([parts["prompt"], parts["messages"], parts["query"]]))
        parts["query"] += filter(None, [choices_to_add(choices, question, parts["response"])])

    # Some data sets only say here whether there is reasoning, with a word such as "on".
    reasoning = _as_prose(parts["reasoning"]) if isinstance(parts["reasoning"], str | list) else ""
    parts["reasoning"] = None if re.fullmatch(r"[A-Za-z_-]*", reasoning) else reasoning
    return parts


def is_empty(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not value


def _as_prose(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    is_parts = isinstance(value, list) and all(isinstance(each, Mapping) and "type" in each for each in value)
    if isinstance(value, list | Mapping | bool) and not is_parts:
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value)


def _as_answer(value: Any) -> Any:
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):  # SQuAD lists several right answers
        return next(iter(value["text"]), "")
    return value if is_turns(value) else _as_prose(value)
