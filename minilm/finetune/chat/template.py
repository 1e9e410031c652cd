"""A model's chat template: rendering it, and finding out its conventions by rendering a few short conversations."""

import json
import re
from contextlib import suppress
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minilm.data.items import LOSES_TOOL_CALLS
from minilm.data.tokenizer import Tokenizer, any_of, spelling, template_of
from minilm.errors import InputError, first_line
from minilm.finetune.chat.conversations import REASONING, Message

_PROBE = "\ufdd0"  # a Unicode noncharacter, so no real text has it
QUESTION, ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}
_SYSTEM, _REPLY = {"role": "system", "content": _PROBE}, {"role": "assistant", "content": "Hello"}
_FUNCTION = {"name": "greet", "description": _PROBE, "parameters": {"type": "object", "properties": {}}}
_CALL = _REPLY | {"tool_calls": [{"id": "a" * 9, "type": "function", "function": {"name": "greet", "arguments": {}}}]}
_RESULT = {"role": "tool", "name": "greet", "tool_call_id": "a" * 9, "content": _PROBE}


class Unrenderable(Exception):
    """The template cannot show a conversation. The message is the reason under which the conversation is counted."""


class ChatTemplate:
    """A tokenizer's chat template. A run passes the day on which it began as `today`, so its batches never change.

    For the same reason, a run that release 2 began passes `as_release_2`, which renders messages as that release did.
    """

    def __init__(self, tokenizer: Tokenizer, today: date | None = None, as_release_2: bool = False) -> None:
        self.tokenizer, self.text, self.as_release_2 = tokenizer, template_of(tokenizer.settings) or "", as_release_2
        self.special_tokens = re.compile(any_of(token for token in tokenizer.added_tokens if token.strip()))
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        named = {name: spelling(value) for name, value in tokenizer.settings.items() if name.endswith("_token")}
        named |= {"eos_token": tokenizer.eos_token, "bos_token": tokenizer.bos_token or named.get("bos_token") or ""}
        functions = {"raise_exception": _raise, "strftime_now": (today or date.today()).strftime}
        # `transformers`' generation tags mark what is found here anyway, so each pair becomes a plain block.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", self.text)
        tag = re.search(r"</([\w:]*th(?:ink|ought)\w*)>", self.text)
        self.thought_tags = (f"<{tag[1]}>", tag[0]) if tag else ("<think>", "</think>")
        self.reasoning_key: str | None = None
        self._wants_parts, self._has_system = False, True
        try:
            self._template = environment.from_string(source, globals=named | functions)
            try:
                self._find_end_of_turn()
            except Unrenderable:  # some templates of vision-language models take content only as a list of parts
                self._wants_parts = True
                self._find_end_of_turn()
        except (TemplateError, Unrenderable, RecursionError, SyntaxError) as error:
            raise InputError(f"the chat template cannot be used: {first_line(error)}; check --chat_template") from None
        self._find_conventions(str(named["bos_token"]))

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompting: bool = False) -> str:
        variables = {"tools": tools, "documents": None, "add_generation_prompt": prompting}
        messages = messages if self._has_system else _with_system_in_the_question(messages)
        messages = list(map(self._with_its_reasoning_key, messages)) if self.reasoning_key else messages
        messages = list(map(_with_parts, messages)) if self._wants_parts else messages
        try:
            try:
                return self._template.render(variables, messages=messages)
            except TypeError:  # DeepSeek's template adds a call's arguments to a string
                return self._template.render(variables, messages=list(map(_with_arguments_as_text, messages)))
        except Exception as error:  # a template is a program, and may raise anything
            raise Unrenderable(f"refused by the chat template ({first_line(error)[:100]})") from None

    def _find_end_of_turn(self) -> None:
        """Set `end_token`, the `_trailer` that is cut off after an answer, and the `_ending` that replaces it."""
        self.asked, self.answered = self.render([QUESTION], prompting=True), self.render([QUESTION, ANSWER])
        self.has_prompt = self.asked != self.render([QUESTION])
        _, found, tail = self.answered.partition(_PROBE)
        if not found:
            raise Unrenderable("it does not show the assistant's content")
        special = self.special_tokens.search(tail)
        if special:
            # Cohere's template closes the answer with one special token, and then the turn with the model's end token.
            eos = re.escape(self.tokenizer.eos_token)
            closing = re.compile(f"(?:{self.special_tokens.pattern})*?({eos})").match(tail, special.start())
            self.end_token = closing[1] if closing else special[0]
            self._trailer, self._ending, self._ending_of_a_call = tail[(closing or special).end() :], "", ""
            return
        # GLM's template ends a turn only by the next speaker's special token, and one of plain text not at all.
        following = self.render([QUESTION, ANSWER, QUESTION]).partition(_PROBE)[2]
        special = re.match(rf"\s*({self.special_tokens.pattern})", following)
        self.end_token = special[1] if special else self.tokenizer.eos_token
        self._trailer, self._ending = tail[len(tail.rstrip()) :], special[0] if special else self.end_token
        self._ending_of_a_call = self._ending
        if special and not self.as_release_2:
            with suppress(Unrenderable):
                called = self.render([QUESTION, _CALL]).removesuffix(self._trailer)
                special = re.match(special.re, self.render([QUESTION, _CALL, _RESULT]).removeprefix(called))
                self._ending_of_a_call = special[0] if special else self._ending

    def _find_conventions(self, bos_token: str) -> None:
        self.start_token = bos_token if self.asked.startswith(bos_token) else ""
        asked = self.asked.removeprefix(bos_token)
        self.before_question, _, self.after_question = asked.rpartition(QUESTION["content"])
        if self.as_release_2:
            return
        keys = (key for key in REASONING if self._shows([QUESTION, _REPLY | {key: _PROBE}]))
        self.reasoning_key = next(keys, None)
        self._shows_later_systems = self._shows([QUESTION, _REPLY, _SYSTEM, QUESTION])
        self._shows_results = self._shows([QUESTION, _CALL, _RESULT])
        self._has_system = self._shows([_SYSTEM, QUESTION])

    def _shows(self, messages: list[Any], tools: list[Any] | None = None, probe: str = _PROBE) -> bool:
        try:
            text = self.render(messages, tools, prompting=messages[-1]["role"] != "assistant")
        except Unrenderable:
            return False
        return probe in text or json.dumps(probe)[1:-1] in text

    @property
    def shows_tools(self) -> bool:
        return self._shows([QUESTION], [{"type": "function", "function": _FUNCTION}])

    def require_shown(self, messages: list[Message]) -> None:
        """Refuse a conversation with a part that the template would leave out."""
        roles = {message["role"] for message in messages[1:]}
        if "tool" in roles and not self._shows_results:
            raise Unrenderable(LOSES_TOOL_CALLS)
        if "system" in roles and not self._shows_later_systems:
            raise Unrenderable("has a later system message, which the chat template does not show")

    def shows_pictures(self, token: str) -> bool:
        return self._shows([QUESTION | {"content": [{"type": "image"}]}], probe=token)

    def reasoning_of(self, answer: Message) -> str:
        """Return an answer's reasoning, from `reasoning_content` or from between the tags in its content."""
        inline = answer["content"].rpartition(self.thought_tags[1])[0]
        return str(answer.get("reasoning_content") or inline.strip().removeprefix(self.thought_tags[0])).strip()

    def _with_its_reasoning_key(self, message: Message) -> Message:
        opens, closes = self.thought_tags
        if message["role"] != "assistant":
            return message
        if closes not in self.text and message["content"].lstrip().startswith(opens) and closes in message["content"]:
            # The template marks reasoning in another way, as gpt-oss's does with a channel.
            content = message["content"].rpartition(closes)[2].lstrip()
            message = message | {"reasoning_content": self.reasoning_of(message), "content": content}
        reasoning = message.get("reasoning_content")
        return message | {str(self.reasoning_key): reasoning} if reasoning else message

    def ended(self, text: str, calls_a_tool: bool) -> str:
        """Make a rendered conversation end with the token at which the model is to stop."""
        return text.removesuffix(self._trailer) + (self._ending_of_a_call if calls_a_tool else self._ending)

    def before_a_special_token(self, text: str, end: int) -> str:
        """Return the text up to `end`, or up to the start of a special token that would be cut there."""
        return text[: next((m.start() for m in self.special_tokens.finditer(text) if m.start() < end < m.end()), end)]


def _with_system_in_the_question(messages: list[Message]) -> list[Message]:
    """Move the system message into the first question, for a template that has no system role."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, asked, *rest = messages
    start, content = system["content"] + "\n\n", asked["content"]
    content = start + content if isinstance(content, str) else [{"type": "text", "text": start}, *content]
    return [asked | {"content": content}, *rest]


def _with_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _to_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Dump JSON without escaping HTML, which Jinja's `tojson` would do."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
