"""Which field of a record plays which part in its conversation. A field's name tells that, or else the user does."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from minilm.data.formats.records import Broken, Field, NoTextField, Record
from minilm.data.items import MARKED, MAX_RECORD_BYTES, TOO_LONG, Item, Parsed, Skipped
from minilm.errors import BadPicture, InputError, brief
from minilm.finetune.chat.cleaning import as_typed, decoded, plain
from minilm.finetune.chat.conversations import REASONING, Builder, Conversation, Unusable, is_blank, normal_name
from minilm.finetune.chat.multiple_choice import COLUMN_NAMES
from minilm.finetune.chat.parts import Fields, Keys, parts_of, with_lists, without
from minilm.finetune.chat.turns import is_turns, is_unwanted
from minilm.finetune.chat.unused import LostProse, unused_fields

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
SEEN_NAMES = {"images": ("images", "image"), "videos": ("videos", "video")}  # for a vision-language model
# What `--text_field a+b` names, by stage and number of fields.
_NAMED = {
    "sft": {1: ("messages",), 2: ("prompt", "response"), 3: ("prompt", "query", "response")},
    "grpo": {1: ("prompt",), 2: ("prompt", "response"), 3: ("prompt", "query", "response")},
    "dpo": {2: ("chosen", "rejected"), 3: ("prompt", "chosen", "rejected")},
}
_PICTURES_COUNT = 16  # divides the bytes that pictures count towards a window, or it would hold few records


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
        """Build a shape from `--text_field`: the parts' fields as `a+b`, then any `,+added` and `,-ignored`."""
        entries = re.split(r",\s*(?=[+-])", text_field) if text_field else []
        keys = [key.strip() for key in entries.pop(0).split("+")] if entries and entries[0][:1] not in "+-" else []
        if keys and len(keys) not in _NAMED[stage]:
            forms = " or ".join("+".join(names).upper() for names in _NAMED[stage].values())
            raise InputError(f"under {stage}, --text_field is {forms}, not {brief(text_field)}; `,+NAME` adds a field")
        added, ignored = ([each[1:].strip() for each in entries if each[:1] == sign] for sign in "+-")
        columns = dict(zip(_NAMED[stage].get(len(keys), ()), keys, strict=True))
        return cls(stage, columns, added=added, ignored=ignored, is_described=bool(keys))

    def choose(self, values: Sequence[Any], source: Path | str) -> Field:
        """Return how to read a file, given its first records. Refuse the file if none of them has a known shape."""
        records = [value for value in values if isinstance(value, Mapping)]
        keys = list(dict.fromkeys(str(key) for record in records for key in record))
        by_part = self.keys_by_part(keys)
        found = {part for part, own in by_part.items() if own}
        is_listed = self.stage != "dpo" and not records and any(isinstance(value, list) for value in values)
        has_prompts = self.stage == "grpo" and found & {"messages", "prompt", "query"}
        fits = self.stage in _stages(found) or is_listed or has_prompts
        if not fits and not all(isinstance(value, Broken) for value in values):
            raise _refusal(self.stage, source, keys, is_lone=len(values) == 1)
        for part in self.columns.keys() & {"messages", "prompt", "response"} - found if records else ():
            raise InputError(f"{source} has no field {brief(self.columns[part])}, only {keys[:20]}")
        return Field(tuple((key,) for own in by_part.values() for key in own), convert=self.to_item)

    def keys_by_part(self, present: Iterable[Any]) -> Keys:
        keys: Keys = {part: [] for part in [*USUAL_NAMES, *self.columns]}
        known = [(*self._places[name], key) for key in present if (name := normal_name(key)) in self._places]
        for _, part, key in sorted(known):
            keys[part].append(key)
        return keys

    @cached_property
    def _places(self) -> dict[str, tuple[int, str]]:
        """For each field name, its priority within its part, and that part. A named prompt hides `messages`."""
        taken = set(map(normal_name, [*self.columns.values(), *self.added, *self.ignored]))
        usual = USUAL_NAMES | (SEEN_NAMES if self.sees else {}) | ({"messages": ()} if "prompt" in self.columns else {})
        names = {part: [name for name in own if name not in taken] for part, own in usual.items()}
        names |= {part: [normal_name(name)] for part, name in self.columns.items()}
        names["query"] += map(normal_name, self.added)
        return {name: (rank, part) for part, own in names.items() for rank, name in enumerate(own)}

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

    def cleaned(self, record: Mapping[Any, Any], is_from_arrow: bool) -> tuple[Fields, Keys]:
        """Return the record as a clean JSONL file would have it, and the keys that hold each part."""
        fields = without({key: as_typed(value) for key, value in plain(record).items()}, self.ignored)
        keys = self.keys_by_part(fields)
        return with_lists(fields, keys, self.tags.get("role_tag"), is_from_arrow), keys

    def read(self, record: Mapping[Any, Any], is_from_arrow: bool) -> tuple[list[Conversation], tuple[str, ...]]:
        """Return the record's conversations, and the names of the fields that they do not use."""
        fields, keys = self.cleaned(record, is_from_arrow)
        if is_unwanted(fields, heeds_label=self.stage == "sft"):
            raise Unusable(MARKED)
        conversations = Builder(self.stage, self.tags, self.sees).conversations(parts_of(fields, keys, self.stage))
        turns = (turn for value in fields.values() if is_turns(value) for turn in value)
        if not all(side.trained for side in conversations) and any(turn.get("weight") == 0 for turn in turns):
            raise Unusable(MARKED)
        if self.stage == "dpo" and any(all(is_blank(s.messages[at]) for at in s.trained) for s in conversations):
            raise Unusable("the chosen or the rejected answer is blank")

        unused, lost = unused_fields(fields, keys, conversations)
        if lost and not self.is_described:
            given = [*(f"+{name}" for name in self.added), *(f"-{name}" for name in self.ignored)]
            is_a_question = self.stage == "sft" and keys["prompt"] and not keys["messages"]
            raise LostProse(lost, given, question=keys["prompt"][0] if is_a_question else None)
        return conversations, (*unused, *(str(key) for key in record if key not in fields))

    def _attach_pictures(self, conversation: Conversation, record: Mapping[Any, Any], source: Path | str) -> int:
        """Put the record's pictures into its messages, and return the size in bytes of those that it embeds."""
        from minilm.vision.records import attach

        listed = (decoded(plain(record[key])) for key in self.keys_by_part(record)["images"])
        folders = [source.parent if isinstance(source, Path) else Path(), *([self.folder] if self.folder else [])]
        pictures = attach(conversation.messages, next(filter(None, listed), None), folders)
        return sum(len(each.content) for each in pictures if isinstance(each.content, bytes))


def _stages(parts: set[str]) -> list[str]:
    has_answers = "messages" in parts or bool("response" in parts and parts & {"prompt", "query"})
    is_pair = "rejected" in parts and bool(parts & {"chosen", "messages"})
    # Beside a pair, `messages` is as often the prompt alone as a conversation to learn.
    return [stage for stage, fits in (("dpo", is_pair), ("sft", has_answers)) if fits]


def stage_for(keys: Sequence[str]) -> str | None:
    """Return the stage that reads records with these keys, or None if none does."""
    return next(iter(_stages({part for part, own in Shape("sft").keys_by_part(keys).items() if own})), None)


def _refusal(stage: str, source: Path | str, keys: list[str], is_lone: bool) -> NoTextField:
    wanted = {"sft": "conversations", "dpo": "preference pairs", "grpo": "prompts"}[stage]
    other = stage_for(keys) or ("pretrain" if "text" in keys or not keys else None)
    advice = f"it is data for `minilm {other}`"
    if other in (None, stage):
        advice = "name its fields with --text_field " + "+".join(_NAMED[stage][3 if stage == "dpo" else 2]).upper()
    error = NoTextField(f"{source} holds no {wanted} in a known shape, and has the fields {keys[:20]}; {advice}")
    error.is_metadata, error.stage = is_lone, other
    return error
