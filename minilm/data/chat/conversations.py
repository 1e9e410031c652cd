"""From a record in any of the usual shapes to OpenAI's messages. The record's keys tell its shape."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from minilm.data.formats.records import Broken, Field, NoTextField, Record
from minilm.data.items import MAX_RECORD_BYTES, TOO_LONG, Item, Parsed, Skipped
from minilm.errors import BadPicture, InputError, brief

Message = dict[str, Any]

# What a record may hold, by LLaMA-Factory's names, and the keys under which it is usually found.
_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question"),
    "query": ("input", "context"),
    "response": ("output", "completion", "response", "answer"),
    **{name: (name,) for name in ("chosen", "rejected", "system", "history", "tools", "videos", "audios")},
    "images": ("images",),
}
_SEEN = _COLUMNS | {"images": ("images", "image"), "videos": ("videos", "video")}  # by a model that sees
_PICTURES_COUNT = 16  # their bytes count this much less towards a window, which would otherwise hold few records
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    "function_call": "function_call",
}
# What `--text_field a+b` names, by stage and number of fields.
_NAMED = {
    "sft": {1: ("messages",), 2: ("prompt", "response"), 3: ("prompt", "query", "response")},
    "dpo": {2: ("chosen", "rejected"), 3: ("prompt", "chosen", "rejected")},
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    trained: list[int]  # the places of the answers to learn


class _Unusable(Exception):
    """Its text is the reason under which the record is counted."""


@dataclass(frozen=True)
class Shape:
    """How one file's records are read. `columns` and `tags` are as in LLaMA-Factory's dataset_info.json."""

    stage: str
    columns: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    sees: bool = False  # whether the model takes pictures
    folder: Path | None = None  # where they are looked for if they are not beside the data file

    @classmethod
    def named(cls, stage: str, text_field: str | None) -> "Shape":
        keys = [key.strip() for key in text_field.split("+")] if text_field else []
        if keys and len(keys) not in _NAMED[stage]:
            forms = " or ".join("+".join(names).upper() for names in _NAMED[stage].values())
            raise InputError(f"under {stage}, --text_field is {forms}, not {brief(text_field)}")
        return cls(stage, dict(zip(_NAMED[stage].get(len(keys), ()), keys, strict=True)))

    def choose(self, values: Sequence[Any], source: Path | str) -> Field:
        """Refuses a file of which none of the first records has a known shape."""
        records = [value for value in values if isinstance(value, Mapping)]
        keys = list(dict.fromkeys(str(key) for record in records for key in record))
        found = {part for part in _COLUMNS if self._keys(part, keys)}
        is_listed = self.stage == "sft" and not records and any(isinstance(value, list) for value in values)
        if self.stage not in _stages(found) and not is_listed and not all(isinstance(v, Broken) for v in values):
            raise _refusal(self.stage, source, keys, is_lone=len(values) == 1)
        for part in self.columns.keys() & {"messages", "prompt", "response"} - found if records else ():
            raise InputError(f"{source} has no field {brief(self.columns[part])}, only {keys[:20]}")
        return Field(tuple((key,) for part in _COLUMNS for key in self._keys(part, keys)), convert=self.to_item)

    def _keys(self, part: str, present: Any) -> list[str]:
        """A key that was named for one part stands for no other, and a named prompt for no other conversation."""
        known = (_SEEN if self.sees else _COLUMNS)[part]
        is_replaced = part == "messages" and "prompt" in self.columns
        usual = [] if is_replaced else [key for key in known if key not in self.columns.values()]
        wanted = [self.columns[part]] if part in self.columns else usual
        return [key for name in wanted for key in present if str(key).strip().lower() == name.strip().lower()]

    def to_item(self, record: Record, source: Path | str, unit: str) -> Item:
        place, value, size = record
        try:
            conversations = self._conversations({"messages": value} if isinstance(value, list) else value)
            held = self._attach_pictures(conversations[0], value, source) if self.sees else 0
            length = len(json.dumps(conversations, ensure_ascii=False, default=str).encode()) + held // _PICTURES_COUNT
            if length <= MAX_RECORD_BYTES:
                return Parsed(conversations, size or length, source, unit, place)
            reason = TOO_LONG
        except (_Unusable, BadPicture) as error:
            reason = str(error)
        except UnicodeEncodeError:
            reason = "half of a surrogate pair"
        except RecursionError:
            reason = "nested too deeply"
        return Skipped(reason, source, unit, place, size, large=reason == TOO_LONG)

    def _attach_pictures(self, conversation: Conversation, record: Any, source: Path | str) -> int:
        """Gives the bytes of those that the record holds itself."""
        from minilm.vision.records import attach

        keys = self._keys("images", record) if isinstance(record, Mapping) else []
        folders = [source.parent if isinstance(source, Path) else Path(), *([self.folder] if self.folder else [])]
        pictures = attach(conversation.messages, next(filter(None, map(record.__getitem__, keys)), None), folders)
        return sum(len(each.content) for each in pictures if isinstance(each.content, bytes))

    def _conversations(self, record: Any) -> list[Conversation]:
        """One; or under DPO the chosen and the rejected."""
        if not isinstance(record, Mapping):
            raise _Unusable(record.reason if isinstance(record, Broken) else "not an object")
        parts: dict[str, Any] = {}
        for part in _COLUMNS:  # a table has every column in every row, though empty
            values = [record[key] for key in self._keys(part, record) if record[key] is not None]
            parts[part] = next((value for value in values if value != "" and value != []), next(iter(values), None))
        if parts["videos"] or parts["audios"]:
            raise _Unusable("has a video or a sound")
        if parts["images"] and not self.sees:
            raise _Unusable("has a picture, which only sft of a model that sees takes (see --vision_tower)")
        prompt = self._prompt(parts)
        if self.stage == "dpo":
            return self._pair(prompt, parts)
        if parts["messages"]:
            return [_conversation(prompt, parts, first=0)]
        if parts["response"] is None:
            raise _Unusable("has neither messages nor an answer")
        if not prompt and not parts["system"]:
            raise _Unusable("has an answer and no question")
        # The earlier answers of Alpaca's history are learnt, as in LLaMA-Factory. Those within a prompt are not.
        first = len(prompt) if isinstance(parts["prompt"], list) else 0
        return [_conversation(prompt + self._messages(parts["response"], "assistant"), parts, first)]

    def _prompt(self, parts: dict[str, Any]) -> list[Message]:
        if parts["messages"]:
            return self._messages(_from_json(parts["messages"], list))
        if isinstance(parts["prompt"], list):
            return self._messages(parts["prompt"])
        history = _from_json(parts["history"] or [], list)
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise _Unusable("history is not pairs of a question and an answer")
        messages = [
            {"role": role, "content": _text(text)}
            for turn in history
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        question = "\n".join(filter(None, (_text(parts["prompt"]), _text(parts["query"]))))
        return [*messages, {"role": "user", "content": question}] if question else messages

    def _pair(self, prompt: list[Message], parts: dict[str, Any]) -> list[Conversation]:
        sides = []
        for side in (parts["chosen"], parts["rejected"]):
            if side is None or side == []:
                raise _Unusable("lacks the chosen or the rejected answer")
            messages = self._messages(_from_transcript(side), "assistant")
            sides.append(prompt + messages if messages[0]["role"] == "assistant" else messages)
        shortest = min(map(len, sides))
        first = next((at for at in range(shortest) if sides[0][at] != sides[1][at]), shortest - 1)
        if not first or any(messages[first]["role"] != "assistant" for messages in sides):
            raise _Unusable("chosen and rejected do not answer one prompt")
        return [_conversation(messages, parts, first, may_be_empty=True) for messages in sides]

    def _messages(self, value: Any, role: str = "") -> list[Message]:
        if role and not isinstance(value, list | Mapping):
            return [{"role": role, "content": _text(value)}]
        return [self._message(each) for each in (value if isinstance(value, list) else [value])]

    def _message(self, given: Any) -> Message:
        if not isinstance(given, Mapping):
            raise _Unusable("a message is not an object")

        def first_of(*keys: str | None) -> Any:
            return next((given[key] for key in keys if given.get(key) is not None), None)

        own_roles = {tag: _ROLES.get(name.removesuffix("_tag")) for name, tag in self.tags.items()}
        if "function_tag" in self.tags:
            own_roles[self.tags["function_tag"]] = "function_call"
        speaker = str(first_of(self.tags.get("role_tag"), "role", "from"))
        role = own_roles.get(speaker) or _ROLES.get(speaker.strip().lower())
        if role is None:
            raise _Unusable("a message has no known role")
        content, calls = (
            first_of(self.tags.get("content_tag"), "content", "value"),
            first_of("tool_calls", "function_call"),
        )
        if content is None and not calls:
            raise _Unusable("a message has no content")
        if role == "function_call":  # ShareGPT's
            role, content, calls = "assistant", "", content
        if role == "tool" and isinstance(content, Mapping):
            content = json.dumps(content, ensure_ascii=False, default=str)
        pictures: list[Any] = []
        if self.sees:
            from minilm.vision.records import with_placeholders

            content, pictures = with_placeholders(content)
        extras = {
            "pictures": pictures,
            "reasoning_content": _text(first_of("reasoning_content", "reasoning", "thinking")),
            "tool_calls": calls and [_tool_call(call) for call in _one_or_more(calls)],
            "is_context": first_of("weight", "loss_weight") == 0,
            **{key: given.get(key) for key in ("name", "tool_call_id", "tools")},
        }
        return {"role": role, "content": _text(content)} | {key: value for key, value in extras.items() if value}


def _conversation(
    messages: list[Message], parts: dict[str, Any], first: int, may_be_empty: bool = False
) -> Conversation:
    """The answers from the place `first` on are learnt."""
    tools = parts["tools"] or next((message["tools"] for message in messages if "tools" in message), None)  # MiniMind's
    has_own_system = messages and messages[0]["role"] == "system"
    system = [{"role": "system", "content": _text(parts["system"])}] if parts["system"] and not has_own_system else []
    trained = [
        len(system) + at
        for at, message in enumerate(messages)
        if at >= first and message["role"] == "assistant" and "is_context" not in message
        if may_be_empty or message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}
    ]
    plain = [{key: value for key, value in each.items() if key not in ("tools", "is_context")} for each in messages]
    return Conversation(system + plain, [_tool(each) for each in _one_or_more(tools or [])] or None, trained)


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if type(content) in (int, float):  # as an answer to a sum may be saved
        return str(content)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [
            part.get("text", part.get("value")) if part.get("type", "text") == "text" else None for part in content
        ]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    raise _Unusable("has content that is not text")


def _from_json(value: Any, kind: Any) -> Any:
    """Tables and MiniMind's files hold lists and objects as strings."""
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        raise _Unusable("broken JSON within a field") from None
    if not isinstance(value, kind):
        raise _Unusable("a field holds the wrong kind of value")
    return value


def _one_or_more(value: Any) -> list[Any]:
    value = _from_json(value, list | Mapping)
    return [_from_json(each, Mapping) for each in (value if isinstance(value, list) else [value])]


def _tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """With its arguments as a mapping: most templates would encode a string a second time."""
    function = _from_json(call.get("function") or call, Mapping)
    if not isinstance(function.get("name"), str):
        raise _Unusable("a tool call has no name")
    arguments = _from_json(function.get("arguments") or function.get("parameters") or {}, Mapping)
    known = {"id": call["id"]} if call.get("id") else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _from_transcript(side: Any) -> Any:
    """Anthropic's HH-RLHF has each side as one text."""
    if not isinstance(side, str) or not side.startswith("\n\nHuman: "):
        return side
    parts = re.split(r"\n\n(Human|Assistant): ?", side)[1:]
    return [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def _stages(parts: set[str]) -> list[str]:
    has_answers = "messages" in parts or bool("response" in parts and parts & {"prompt", "query"})
    is_pair = {"chosen", "rejected"} <= parts
    # Beside a pair, `messages` is as often the prompt alone as a conversation to learn.
    return [stage for stage, fits in (("dpo", is_pair), ("sft", has_answers)) if fits]


def stage_for(keys: Sequence[str]) -> str | None:
    """The stage that reads records with these keys, if any does."""
    return next(iter(_stages({part for part in _COLUMNS if Shape("sft")._keys(part, keys)})), None)


def _refusal(stage: str, source: Path | str, keys: list[str], is_lone: bool) -> NoTextField:
    wanted = "conversations" if stage == "sft" else "preference pairs"
    other = stage_for(keys) or ("pretrain" if "text" in keys or not keys else None)
    advice = f"it is data for `minilm {other}`"
    if other in (None, stage):
        advice = "name its fields with --text_field " + "+".join(_NAMED[stage][2 if stage == "sft" else 3]).upper()
    error = NoTextField(f"{source} holds no {wanted} in a known shape, and has the fields {keys[:20]}; {advice}")
    error.is_metadata, error.stage = is_lone, other
    return error
