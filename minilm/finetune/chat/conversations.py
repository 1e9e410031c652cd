"""From the parts of a record, such as its question and its answer, to OpenAI's messages."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

Message = dict[str, Any]
Parts = dict[str, Any]  # what a record holds, by the names of `fields.USUAL_NAMES`

REASONING = (
    *("reasoning_content", "reasoning", "thinking", "think", "thought", "thoughts", "rationale"),
    *("cot", "complex_cot", "chain_of_thought", "reasoning_trace", "reasoning_steps", "thinking_trajectories"),
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    "function_call": "function_call",
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    trained: list[int]  # the places of the answers to learn


class Unusable(Exception):
    """A record cannot be used. The message is the reason under which the record is counted."""


@lru_cache(maxsize=4096)
def normal_name(key: Any) -> str:
    """Normalise a field's name, so that `System Prompt`, `systemPrompt` and `system_prompt` are the same."""
    return re.sub(r"[\s-]+|(?<=[a-z]{3})(?=[A-Z][a-z])", "_", str(key).strip()).lower()


@dataclass(frozen=True)
class Builder:
    """Builds conversations from a record's parts. `tags` are as in LLaMA-Factory's dataset_info.json."""

    stage: str
    tags: Mapping[str, str] = field(default_factory=dict)
    sees: bool = False  # whether the model takes pictures

    def conversations(self, parts: Parts) -> list[Conversation]:
        """Return the record's one conversation, or under DPO the chosen and the rejected one."""
        if parts["videos"] or parts["audios"]:
            raise Unusable("has a video or a sound")
        if parts["images"] and not self.sees:
            raise Unusable("has a picture, which only sft of a model that sees takes (see --vision_tower)")
        prompt = self._prompt(parts)
        if self.stage == "dpo":
            return self._pair(prompt, parts)
        if parts["messages"] and (not parts["response"] or (prompt[-1:] and prompt[-1]["role"] == "assistant")):
            messages, first = prompt, 0
        elif parts["response"] is None:
            raise Unusable("has neither messages nor an answer")
        elif not prompt and not parts["system"]:
            raise Unusable("has an answer and no question")
        else:
            messages = self.continued(prompt, self._messages(parts["response"], "assistant"), parts)
            # The earlier answers of Alpaca's history are learnt, as in LLaMA-Factory. Those within a prompt are not.
            first = len(prompt) if parts["messages"] or isinstance(parts["prompt"], list) else 0
        return [_conversation(_with_reasoning(messages, parts["reasoning"]), parts, first)]

    def continued(self, prompt: list[Message], answer: list[Message], parts: Parts) -> list[Message]:
        """Join a prompt and its answer, which may be a conversation that repeats the prompt or its last turns."""
        if not answer or answer[0]["role"] in ("assistant", "tool"):
            return prompt + answer
        answer = _with_passages(answer, parts["query"])
        for start in range(len(prompt)):
            if prompt[start:] == answer[: len(prompt) - start]:
                return prompt[:start] + answer
        return [each for each in prompt[:1] if each["role"] == "system" != answer[0]["role"]] + answer

    def _prompt(self, parts: Parts) -> list[Message]:
        if parts["messages"] or isinstance(parts["prompt"], list):
            listed = _from_json(parts["messages"] or parts["prompt"], list)
            return _with_passages(self._messages(listed), parts["query"])
        history = _from_json(parts["history"] or [], list)
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise Unusable("history is not pairs of a question and an answer")
        messages = [
            {"role": role, "content": as_text(text)}
            for turn in history
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        question = "\n".join(filter(None, map(as_text, [parts["prompt"], *parts["query"]])))
        return [*messages, {"role": "user", "content": question}] if question else messages

    def _pair(self, prompt: list[Message], parts: Parts) -> list[Conversation]:
        sides = []
        for side in (parts["chosen"], parts["rejected"]):
            if side is None or side == []:
                raise Unusable("lacks the chosen or the rejected answer")
            sides.append(self.continued(prompt, self._messages(from_transcript(side), "assistant"), parts))
        shortest = min(map(len, sides))
        first = next((at for at in range(shortest) if sides[0][at] != sides[1][at]), shortest - 1)
        if not first or any(messages[first]["role"] != "assistant" for messages in sides):
            raise Unusable("chosen and rejected do not answer one prompt")
        return [_conversation(messages, parts, first, may_be_empty=True) for messages in sides]

    def _messages(self, value: Any, role: str = "") -> list[Message]:
        if role and not isinstance(value, list | Mapping):
            return [{"role": role, "content": as_text(value)}]
        return [self._message(each) for each in (value if isinstance(value, list) else [value])]

    def _message(self, given: Any) -> Message:
        if not isinstance(given, Mapping):
            raise Unusable("a message is not an object")

        def first_of(*keys: str | None) -> Any:
            return next((given[key] for key in keys if given.get(key) is not None), None)

        own_roles = {tag: _ROLES.get(name.removesuffix("_tag")) for name, tag in self.tags.items()}
        if "function_tag" in self.tags:
            own_roles[self.tags["function_tag"]] = "function_call"
        speaker = str(first_of(self.tags.get("role_tag"), "role", "from"))
        role = own_roles.get(speaker) or _ROLES.get(speaker.strip().lower())
        if role is None:
            raise Unusable("a message has no known role")
        content = first_of(self.tags.get("content_tag"), "content", "value")
        calls = first_of("tool_calls", "function_call")
        if content is None and not calls:
            raise Unusable("a message has no content")
        if role == "function_call":  # a role in ShareGPT
            role, content, calls = "assistant", "", content
        if role == "tool" and isinstance(content, Mapping):
            content = json.dumps(content, ensure_ascii=False, default=str)
        pictures: list[Any] = []
        if self.sees:
            from minilm.vision.records import with_placeholders

            content, pictures = with_placeholders(content)
        extras = {
            "pictures": pictures,
            "reasoning_content": as_text(first_of("reasoning_content", "reasoning", "thinking")),
            "tool_calls": calls and [_tool_call(call) for call in _one_or_more(calls)],
            "is_context": first_of("weight", "loss_weight") == 0,
            **{key: given.get(key) for key in ("name", "tool_call_id", "tools")},
        }
        return {"role": role, "content": as_text(content)} | {key: value for key, value in extras.items() if value}


def _with_passages(messages: list[Message], passages: list[str]) -> list[Message]:
    """Append to the first question the passages that the messages do not have yet."""
    questions = [message["content"] for message in messages if message["role"] != "assistant"]
    new = [text for text in passages if not any(text.strip() in question for question in questions)]
    for place, message in enumerate(messages):
        if new and message["role"] == "user":
            joined = message | {"content": "\n".join([message["content"], *new])}
            return [*messages[:place], joined, *messages[place + 1 :]]
    return messages


def _with_reasoning(messages: list[Message], reasoning: str | None) -> list[Message]:
    """Give a record's reasoning to its last answer, unless that has reasoning already."""
    if not reasoning or not messages or messages[-1]["role"] != "assistant":
        return messages
    if reasoning.strip() in messages[-1]["content"]:
        return messages
    thought = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()
    return [*messages[:-1], {"reasoning_content": thought} | messages[-1]]


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(each)


def is_blank(message: Message) -> bool:
    return not message["content"].strip() and not message.keys() & {"tool_calls", "reasoning_content"}


def _conversation(messages: list[Message], parts: Parts, first: int, may_be_empty: bool = False) -> Conversation:
    """Build a conversation in which the answers from index `first` on are learnt."""
    # MiniMind lists the tools within a message.
    tools = parts["tools"] or next((message["tools"] for message in messages if "tools" in message), None)
    has_own_system = messages and messages[0]["role"] == "system"
    system = [{"role": "system", "content": as_text(parts["system"])}] if parts["system"] and not has_own_system else []
    trained = [
        len(system) + at
        for at, message in enumerate(messages)
        if at >= first and message["role"] == "assistant" and "is_context" not in message
        if may_be_empty or not is_blank(message)
    ]
    plain = [{key: value for key, value in each.items() if key not in ("tools", "is_context")} for each in messages]
    return Conversation(system + plain, [_tool(each) for each in _one_or_more(tools or [])] or None, trained)


def as_text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if type(content) in (int, float):  # the answer to a sum may be saved as a number
        return str(content)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [
            part.get("text", part.get("value")) if part.get("type", "text") == "text" else None for part in content
        ]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    raise Unusable("has content that is not text")


def _from_json(value: Any, kind: Any) -> Any:
    """Return a value of this `kind`, parsed if it is a string: tables and MiniMind's files hold JSON as strings.

    Unlike `cleaning.decoded`, it takes only JSON: a run of release 2 must go on skipping the records that it did.
    """
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        raise Unusable("broken JSON within a field") from None
    if not isinstance(value, kind):
        raise Unusable("a field holds the wrong kind of value")
    return value


def _one_or_more(value: Any) -> list[Any]:
    value = _from_json(value, list | Mapping)
    return [_from_json(each, Mapping) for each in (value if isinstance(value, list) else [value])]


def _tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call in OpenAI's form, with a mapping as its arguments: most templates would encode a string again."""
    function = _from_json(call.get("function") or call, Mapping)
    if not isinstance(function.get("name"), str):
        raise Unusable("a tool call has no name")
    arguments = _from_json(function.get("arguments") or function.get("parameters") or {}, Mapping)
    known = {"id": call["id"]} if call.get("id") else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def from_transcript(side: Any) -> Any:
    """Split a transcript of Anthropic's HH-RLHF into turns. Return any other value unchanged."""
    if not isinstance(side, str) or not side.startswith("\n\nHuman: "):
        return side
    parts = re.split(r"\n\n(Human|Assistant): ?", side)[1:]
    return [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
