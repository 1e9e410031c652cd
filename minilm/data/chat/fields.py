"""Which field of a record plays which part in its conversation. A field's name tells that, or else the user does."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from minilm.data.chat.cleaning import as_typed, decoded, has_filler_nulls, plain
from minilm.data.chat.conversations import Builder, Conversation, Parts, Unusable, as_text, is_blank, normal_name
from minilm.data.chat.multiple_choice import COLUMN_NAMES, choices_to_add
from minilm.data.chat.turns import (
    REASONING,
    as_turns,
    is_a_mark,
    is_off,
    marks_as_unwanted,
    refuse_broken_turns,
    with_marks_of,
)
from minilm.data.chat.unused import UsedText, strings_in
from minilm.data.formats.records import Broken, Field, NoTextField, Record
from minilm.data.items import MARKED, MAX_RECORD_BYTES, TOO_LONG, Item, Parsed, Skipped
from minilm.errors import BadPicture, InputError, brief

# The parts, most by LLaMA-Factory's names, and the fields that usually hold them.
USUAL_NAMES: dict[str, Sequence[str]] = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt"),
    "prompt": ("instruction", "prompt", "question", "query"),
    "query": ("context", "contexts", "passage", "passages", "paragraph", "article", "document", "input", "inputs"),
    "choices": ("choices", "options", "answer_choices"),
    "choice": COLUMN_NAMES,
    "reasoning": REASONING,
    "response": ("output", "completion", "response", "answer", "answers", "target", "targets"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_messages"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "rejected_messages"),
    **{name: (name,) for name in ("history", "tools", "videos", "audios")},
    "images": ("images",),
}
SEEN_NAMES = {"images": ("images", "image"), "videos": ("videos", "video")}  # by a model that sees
# What `--text_field a+b` names, by stage and number of fields.
_NAMED = {
    "sft": {1: ("messages",), 2: ("prompt", "response"), 3: ("prompt", "query", "response")},
    "dpo": {2: ("chosen", "rejected"), 3: ("prompt", "chosen", "rejected")},
}
_LISTS = ("contexts", "passages", "answers")
_PICTURES_COUNT = 16  # their bytes count this much less towards a window, which would otherwise hold few records


class LostProse(Unusable):
    def __init__(self, names: Sequence[str], advice: str) -> None:
        super().__init__(f"has text in {', '.join(map(brief, names))} that would not be trained on")
        self.advice = advice


@dataclass(frozen=True)
class Shape:
    """How one file's records are read. `columns` and `tags` are as in LLaMA-Factory's dataset_info.json."""

    stage: str
    columns: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    sees: bool = False  # whether the model takes pictures
    folder: Path | None = None  # where they are looked for if they are not beside the data file
    added: Sequence[str] = ()  # fields that join the question
    ignored: Sequence[str] = ()
    is_described: bool = False  # whether the user has said which fields count, so that any others may go unused

    @classmethod
    def named(cls, stage: str, text_field: str | None) -> "Shape":
        """From `--text_field`: fields by their parts as `a+b`, then any of `+added` and `-ignored`, with commas."""
        entries = re.split(r",\s*(?=[+-])", text_field) if text_field else []
        keys = [key.strip() for key in entries.pop(0).split("+")] if entries and entries[0][:1] not in "+-" else []
        if keys and len(keys) not in _NAMED[stage]:
            forms = " or ".join("+".join(names).upper() for names in _NAMED[stage].values())
            raise InputError(f"under {stage}, --text_field is {forms}, not {brief(text_field)}; `,+NAME` adds a field")
        added, ignored = ([each[1:].strip() for each in entries if each[:1] == sign] for sign in "+-")
        columns = dict(zip(_NAMED[stage].get(len(keys), ()), keys, strict=True))
        return cls(stage, columns, added=added, ignored=ignored, is_described=bool(keys))

    def choose(self, values: Sequence[Any], source: Path | str) -> Field:
        """Refuses a file of which none of the first records has a known shape."""
        records = [value for value in values if isinstance(value, Mapping)]
        keys = list(dict.fromkeys(str(key) for record in records for key in record))
        by_part = self.keys_by_part(keys)
        found = {part for part, own in by_part.items() if own}
        is_listed = self.stage == "sft" and not records and any(isinstance(value, list) for value in values)
        if self.stage not in _stages(found) and not is_listed and not all(isinstance(v, Broken) for v in values):
            raise _refusal(self.stage, source, keys, is_lone=len(values) == 1)
        for part in self.columns.keys() & {"messages", "prompt", "response"} - found if records else ():
            raise InputError(f"{source} has no field {brief(self.columns[part])}, only {keys[:20]}")
        return Field(tuple((key,) for own in by_part.values() for key in own), convert=self.to_item)

    @cached_property
    def names(self) -> dict[str, Sequence[str]]:
        """A field that was named for one part stands for no other, and a named prompt for no other conversation."""
        taken = set(map(normal_name, [*self.columns.values(), *self.added, *self.ignored]))
        usual = USUAL_NAMES | (SEEN_NAMES if self.sees else {}) | ({"messages": ()} if "prompt" in self.columns else {})
        names: dict[str, Sequence[str]] = {part: [n for n in own if n not in taken] for part, own in usual.items()}
        names |= {part: [normal_name(name)] for part, name in self.columns.items()}
        return names | {"query": [*names["query"], *map(normal_name, self.added)]}

    def keys_by_part(self, present: Iterable[Any]) -> dict[str, list[Any]]:
        keys = tuple(present)
        if keys not in self._known_keys:
            if len(self._known_keys) > 1000:
                self._known_keys.clear()
            names = [(normal_name(key), key) for key in keys]
            return self._known_keys.setdefault(
                keys,
                {part: [key for n in own for name, key in names if name == n] for part, own in self.names.items()},
            )
        return self._known_keys[keys]

    @cached_property
    def _known_keys(self) -> dict[tuple[Any, ...], dict[str, list[Any]]]:
        return {}

    def to_item(self, record: Record, source: Path | str, unit: str) -> Item:
        place, value, size = record
        advice = ""
        try:
            value = {"messages": value} if isinstance(value, list) else value
            if not isinstance(value, Mapping):
                raise Unusable(value.reason if isinstance(value, Broken) else "not an object")
            conversations, unused = self.read(value, is_from_arrow=unit == "row")
            held = self._attach_pictures(conversations[0], value, source) if self.sees else 0
            length = len(json.dumps(conversations, ensure_ascii=False, default=str).encode()) + held // _PICTURES_COUNT
            if length <= MAX_RECORD_BYTES:
                return Parsed(conversations, size or length, source, unit, place, unused)
            reason = TOO_LONG
        except (Unusable, BadPicture) as error:
            reason, advice = str(error), error.advice if isinstance(error, LostProse) else ""
        except UnicodeEncodeError:
            reason = "half of a surrogate pair"
        except RecursionError:
            reason = "nested too deeply"
        return Skipped(reason, source, unit, place, size, large=reason == TOO_LONG, advice=advice)

    def read(self, record: Mapping[Any, Any], is_from_arrow: bool) -> tuple[list[Conversation], tuple[str, ...]]:
        """The record's conversations, and the names of its fields that are not in them."""
        keys = self.keys_by_part(record)
        fields = self._cleaned(record, keys, is_from_arrow)
        if self._is_unwanted(fields):
            raise Unusable(MARKED)
        conversations = Builder(self.stage, self.tags, self.sees).conversations(self._parts(fields, keys))
        turns = (turn for value in fields.values() if _is_turns(value) for turn in value)
        if not all(side.trained for side in conversations) and any(turn.get("weight") == 0 for turn in turns):
            raise Unusable(MARKED)
        if self.stage == "dpo" and any(all(is_blank(s.messages[at]) for at in s.trained) for s in conversations):
            raise Unusable("the chosen or the rejected answer is blank")
        return conversations, self._unused(record, fields, keys, UsedText(conversations))

    def _cleaned(self, record: Mapping[Any, Any], keys: dict[str, list[Any]], is_from_arrow: bool) -> dict[Any, Any]:
        """Without what is ignored; with "" for a blank; and with lists as lists, even if they were saved as text."""
        ignored = set(map(normal_name, self.ignored))
        fields = {key: as_typed(value) for key, value in plain(record).items()}
        fields = _without(fields, ignored) if ignored else fields
        plural = [key for key in keys["query"] + keys["response"] if normal_name(key) in _LISTS]
        for key in [*keys["messages"], *keys["history"], *keys["choices"], *keys["tools"], *keys["images"], *plural]:
            fields[key] = decoded(fields.get(key, ""))
        for key in keys["tools"]:
            turns = (value for value in fields.values() if isinstance(value, list))
            fields[key] = plain(fields[key], is_from_arrow or any(map(has_filler_nulls, turns)))

        # A text to read or to write may well be a dialogue in JSON. It is turns only where nothing else makes sense.
        def turns_of(key: Any) -> list[dict[str, Any]] | None:
            return as_turns(fields.get(key), self.tags.get("role_tag"), is_from_arrow)

        for key in [*keys["messages"], *keys["chosen"], *keys["rejected"], *keys["prompt"]]:
            refuse_broken_turns(fields.get(key))
            fields[key] = turns_of(key) or fields.get(key, "")
        for key in keys["query"] if not any(fields[key] for key in keys["prompt"]) else ():
            fields[key] = turns_of(key) or fields.get(key, "")
        has_turns = any(map(_is_turns, fields.values()))
        for key in keys["response"]:
            found = turns_of(key)
            if found and (has_turns or not isinstance(fields[key], str) or found[0].get("role") == "assistant"):
                fields[key] = found
        for key in keys["messages"]:
            fields[key] = with_marks_of(fields, fields[key]) if _is_turns(fields[key]) else fields[key]
        return fields

    def _is_unwanted(self, fields: Mapping[Any, Any]) -> bool:
        by_name = {normal_name(key): value for key, value in fields.items()}
        label = by_name.get("kto_tag", by_name.get("label"))
        # Beside a question's `answer` or an instruction's `output`, a label of 0 is more likely a class.
        is_bad = str(label).lower() == "false" or (is_off(label) and not by_name.keys() & {"answer", "output"})
        return (is_bad and self.stage == "sft") or any(marks_as_unwanted(*each) for each in by_name.items())

    def _parts(self, fields: Mapping[Any, Any], keys: dict[str, list[Any]]) -> Parts:
        """The texts of a question are joined. Of any other part the first is taken."""
        values = {part: [fields[key] for key in own if not _is_empty(fields[key])] for part, own in keys.items()}
        for part in (
            "system",
            "query",
            "reasoning",
            "chosen",
            "rejected",
        ):  # pandas' blank, once it has been made a string
            values[part] = [value for value in values[part] if value != "nan"]
        parts: Parts = {part: next(iter(own), None) for part, own in values.items()}
        parts["response"] = _as_answer(next(iter(values["response"]), "" if keys["response"] else None))
        if self.stage == "dpo" and not keys["chosen"]:  # ms-swift's pair is a conversation and a worse last answer
            parts["chosen"], parts["messages"] = (
                parts["messages"],
                parts["messages"][:-1] if parts["messages"] else None,
            )

        listed = next(filter(_is_turns, values["prompt"] + values["query"]), None)
        texts = list(dict.fromkeys(_as_prose(value) for value in values["prompt"] if value is not listed))
        texts = [text for text in texts if not any(text in other and text != other for other in texts)]
        parts["prompt"] = listed or "\n".join(texts)
        parts["query"] = list(dict.fromkeys(_as_prose(value) for value in values["query"] if value is not listed))
        choices = parts["choices"] or {key: fields[key] for key in keys["choice"]}
        if choices:
            question = "\n".join([*strings_in(parts["prompt"]), *strings_in(parts["messages"]), *parts["query"]])
            parts["query"] += filter(None, [choices_to_add(choices, question, parts["response"])])

        # Some data sets only say here whether there is any, with a word such as "on".
        reasoning = _as_prose(parts["reasoning"]) if isinstance(parts["reasoning"], str | list) else ""
        parts["reasoning"] = None if re.fullmatch(r"[A-Za-z_-]*", reasoning) else reasoning
        return parts

    def _unused(
        self, record: Mapping[Any, Any], fields: Mapping[Any, Any], keys: dict[str, list[Any]], used: UsedText
    ) -> tuple[str, ...]:
        """Raises if prose is among them."""
        known = {key for own in keys.values() for key in own}
        pictures = {key for part in ("images", "videos", "audios") for key in keys[part]}
        other_answers = {*keys["chosen"], *keys["rejected"]} if self.stage == "sft" else set()
        lost: dict[str, bool] = {}  # whether each can be added to the question
        unused = [str(key) for key in record if key not in fields]
        for key, value in fields.items():
            if key in pictures or _is_empty(value) or is_a_mark(normal_name(key), value):
                continue
            is_turns = key in known and _is_turns(value)
            entries = [each for turn in value for each in turn.items()] if is_turns else [(key, value)]
            within = [str(name) for name, each in entries if used.loses_prose(each, str(name))]
            if within and not self.is_described and key not in other_answers:
                is_one_key = is_turns and not {"content", "value"} & set(within)
                lost |= dict.fromkeys(within, False) if is_one_key else {str(key): not _is_turns(value)}
            is_text = isinstance(value, str) or key in keys["choices"]
            if within or key not in known or (is_text and not any(map(used.has, strings_in(value)))):
                unused.append(str(key))
        if lost:
            raise LostProse(list(lost), self._advice(lost, keys["prompt"][:1] * (not keys["messages"])))
        return tuple(unused)

    def _advice(self, lost: dict[str, bool], question: list[str]) -> str:
        def flag(*entries: str) -> str:
            given = [*(f"+{name}" for name in self.added), *(f"-{name}" for name in self.ignored)]
            return f"give --text_field {shlex.quote(','.join([*entries, *given]))}"

        ways = ["to use it, move it into a message's content"]
        if any(lost.values()):
            ways = ["to add it to the question, " + flag(*("-+"[can] + name for name, can in lost.items()))]
        if question and self.stage == "sft" and list(lost.values()) == [True]:
            ways.append("if it is the answer, " + flag(f"{question[0]}+{next(iter(lost))}"))
        return " ; ".join([*ways, "to leave it out, " + flag(*(f"-{name}" for name in lost))])

    def _attach_pictures(self, conversation: Conversation, record: Mapping[Any, Any], source: Path | str) -> int:
        """Gives the bytes of those that the record holds itself."""
        from minilm.vision.records import attach

        listed = (decoded(plain(record[key])) for key in self.keys_by_part(record)["images"])
        folders = [source.parent if isinstance(source, Path) else Path(), *([self.folder] if self.folder else [])]
        pictures = attach(conversation.messages, next(filter(None, listed), None), folders)
        return sum(len(each.content) for each in pictures if isinstance(each.content, bytes))


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not value


def _is_turns(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(each, Mapping) for each in value) and bool(value[0].keys() & {"role", "from", "weight"})


def _without(value: Any, names: set[str]) -> Any:
    """Less those fields of a record, and of its turns."""
    fields = {key: each for key, each in value.items() if normal_name(key) not in names}
    for key, each in fields.items():
        if isinstance(turns := decoded(each), list) and turns and all(isinstance(turn, Mapping) for turn in turns):
            kept = [{name: part for name, part in turn.items() if normal_name(name) not in names} for turn in turns]
            fields[key] = each if kept == turns else kept
    return fields


def _as_prose(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    is_parts = isinstance(value, list) and all(isinstance(each, Mapping) and "type" in each for each in value)
    if isinstance(value, list | Mapping | bool) and not is_parts:
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value)


def _as_answer(value: Any) -> Any:
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):  # SQuAD's, of which each is right
        return next(iter(value["text"]), "")
    return value if value is None or _is_turns(value) else _as_prose(value)


def _stages(parts: set[str]) -> list[str]:
    has_answers = "messages" in parts or bool("response" in parts and parts & {"prompt", "query"})
    is_pair = "rejected" in parts and bool(parts & {"chosen", "messages"})
    # Beside a pair, `messages` is as often the prompt alone as a conversation to learn.
    return [stage for stage, fits in (("dpo", is_pair), ("sft", has_answers)) if fits]


def stage_for(keys: Sequence[str]) -> str | None:
    """The stage that reads records with these keys, if any does."""
    return next(iter(_stages({part for part, own in Shape("sft").keys_by_part(keys).items() if own})), None)


def _refusal(stage: str, source: Path | str, keys: list[str], is_lone: bool) -> NoTextField:
    wanted = "conversations" if stage == "sft" else "preference pairs"
    other = stage_for(keys) or ("pretrain" if "text" in keys or not keys else None)
    advice = f"it is data for `minilm {other}`"
    if other in (None, stage):
        advice = "name its fields with --text_field " + "+".join(_NAMED[stage][2 if stage == "sft" else 3]).upper()
    error = NoTextField(f"{source} holds no {wanted} in a known shape, and has the fields {keys[:20]}; {advice}")
    error.is_metadata, error.stage = is_lone, other
    return error
