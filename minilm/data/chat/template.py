"""A chat template, and where in its text the assistant speaks.

Few templates mark that, so it is found by rendering the conversation with and without each answer.
"""

import json
import os
import re
from datetime import date
from typing import Any, NamedTuple, NoReturn

import tokenizers
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minilm.data.chat.conversations import Conversation, Message
from minilm.data.items import LOSES_TOOL_CALLS
from minilm.data.tokenizer import FILES, Tokenizer, any_of, read_settings, spelling
from minilm.errors import InputError, brief, first_line
from minilm.files import download, is_hub_name, reading, user_path

CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()

_PROBE = "\ufdd0"  # Unicode keeps it out of all text
_QUESTION, _ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}


class Unrenderable(Exception):
    """Its text is the reason under which the conversation is counted."""


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where each begins, and where its end of turn ends
    pictures: tuple[tuple[Any, int], ...] = ()  # each with the number of tokens that stand for it


class ChatTemplate:
    """That of the tokenizer's settings. A run gives the day on which it began, so that its batches never change."""

    def __init__(self, tokenizer: Tokenizer, today: date | None = None) -> None:
        self.tokenizer, self.text = tokenizer, template_of(tokenizer.settings) or ""
        self._markers = re.compile(any_of(token for token in tokenizer.added_tokens if token.strip()))
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        named = {name: spelling(value) for name, value in tokenizer.settings.items() if name.endswith("_token")}
        named |= {"eos_token": tokenizer.eos_token, "bos_token": tokenizer.bos_token or named.get("bos_token") or ""}
        functions = {"raise_exception": _raise, "strftime_now": (today or date.today()).strftime}
        # `transformers`' generation tags mark what is found here anyway, so each pair becomes a plain block.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", self.text)
        try:
            self._template = environment.from_string(source, globals=named | functions)
            self._wants_parts = False
            try:
                self._find_end_of_turn()
            except Unrenderable:  # some templates of models that see take content only as a list of parts
                self._wants_parts = True
                self._find_end_of_turn()
        except (TemplateError, Unrenderable, RecursionError, SyntaxError) as error:
            raise InputError(f"the chat template cannot be used: {first_line(error)}; check --chat_template") from None

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompting: bool = False) -> str:
        variables = {"tools": tools, "documents": None, "add_generation_prompt": prompting}
        messages = list(map(_with_parts, messages)) if self._wants_parts else messages
        try:
            try:
                return self._template.render(variables, messages=messages)
            except TypeError:  # DeepSeek's adds a call's arguments to a string
                return self._template.render(variables, messages=list(map(_with_arguments_as_text, messages)))
        except Exception as error:  # a template is a program, and may raise anything
            raise Unrenderable(f"refused by the chat template ({first_line(error)[:100]})") from None

    def _find_end_of_turn(self) -> None:
        """Sets `end_token`; the `_trailer` that is cut off behind an answer; and an `_ending` to put there instead."""
        self._has_prompt = self.render([_QUESTION], prompting=True) != self.render([_QUESTION])
        _, found, tail = self.render([_QUESTION, _ANSWER]).partition(_PROBE)
        if not found:
            raise Unrenderable("it does not show the assistant's content")
        marker = self._markers.search(tail)
        if marker:
            # Cohere's closes the answer with one marker, and then the turn with the model's end token.
            eos = re.escape(self.tokenizer.eos_token)
            closing = re.compile(f"(?:{self._markers.pattern})*?({eos})").match(tail, marker.start())
            self.end_token = closing[1] if closing else marker[0]
            self._trailer, self._ending = tail[(closing or marker).end() :], ""
            return
        # GLM's has no end of turn but the next speaker's marker, and one of plain text has none at all.
        following = self.render([_QUESTION, _ANSWER, _QUESTION]).partition(_PROBE)[2]
        marker = re.match(rf"\s*({self._markers.pattern})", following)
        self.end_token = marker[1] if marker else self.tokenizer.eos_token
        self._trailer, self._ending = tail[len(tail.rstrip()) :], marker[0] if marker else self.end_token

    @property
    def shows_reasoning(self) -> bool:
        return _PROBE in self.render([_QUESTION, _ANSWER | {"content": "Hello", "reasoning_content": _PROBE}])

    def shows_pictures(self, token: str) -> bool:
        try:
            return token in self.render([_QUESTION | {"content": [{"type": "image"}]}])
        except Unrenderable:
            return False

    def texts(self, conversation: Conversation) -> list[Rendered]:
        """Usually one. Where a template rewrites history, as Qwen3's drops old reasoning, an answer gets its own."""
        found: list[Rendered] = []
        for place in reversed(conversation.trained):
            text, start = self._up_to_answer(conversation, place)
            longer = next((each for each in found if each.text.startswith(text)), None)
            if longer:
                longer.answers.insert(0, (start, len(text)))
            else:
                found.insert(0, Rendered(text, [(start, len(text))]))
        return found

    def _up_to_answer(self, conversation: Conversation, place: int) -> tuple[str, int]:
        """The text up to the end of that turn, and where the assistant begins to speak in it."""
        history, answer, tools = conversation.messages[:place], conversation.messages[place], conversation.tools
        text = self.render([*history, answer], tools)
        prompt = self.render(history, tools, prompting=True) if history and self._has_prompt else None
        if prompt is None or not text.startswith(prompt):  # then it begins where another answer would differ
            other = self.render([*history, _ANSWER], tools)
            prompt = os.path.commonprefix([text, other])  # noqa: RUF071 (these are no paths)
        start = len(prompt)
        start = next(
            (each.start() for each in self._markers.finditer(text) if each.start() < start < each.end()), start
        )

        names = [call["function"]["name"] for call in answer.get("tool_calls", [])]
        without_calls = {key: value for key, value in answer.items() if key != "tool_calls"}
        if names and (
            any(name not in text[start:] for name in names) or text == self.render([*history, without_calls], tools)
        ):
            raise Unrenderable(LOSES_TOOL_CALLS)
        return text.removesuffix(self._trailer) + self._ending, start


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
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def template_of(settings: dict[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):  # several, each with a name
        named = {each.get("name"): each.get("template") for each in template if isinstance(each, dict)}
        template = named.get("default")
    return template if isinstance(template, str) and template.strip() else None


def is_jinja(given: str) -> bool:
    return "{{" in given or "{%" in given


def read_template(given: str) -> str:
    """`--chat_template` is Jinja itself, a file of it, a tokenizer_config.json, or a model's folder or hub name."""
    if is_jinja(given):
        return given
    path = (
        download(given, "tokenizer_config.json", *FILES[2:])
        if "/" in given and is_hub_name(given)
        else user_path(given)
    )
    try:
        with reading(f"--chat_template {given}"):
            if path.is_dir():
                settings = read_settings(path, None)
            elif path.suffix.lower() == ".json":
                settings = dict(json.loads(path.read_bytes()))
            else:
                settings = {"chat_template": path.read_text(encoding="utf-8-sig")}
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read --chat_template {given}: {first_line(error)}") from None
    template = template_of(settings)
    if not template or not is_jinja(template):
        raise InputError(f"--chat_template {brief(given)} holds no template in Jinja")
    return template


def with_template(tokenizer: Tokenizer, template: str | None) -> Tokenizer:
    """Without a `template` it gets ChatML, and those of its markers that it lacks."""
    definition = tokenizer.definition
    if template is None:
        template = "{{- bos_token }}\n" + CHATML if tokenizer.bos_token else CHATML
        if not set(CHATML_MARKERS) <= set(tokenizer.special_tokens):
            grown = tokenizers.Tokenizer.from_str(definition)
            grown.add_special_tokens(list(CHATML_MARKERS))
            definition = grown.to_str()
    settings = tokenizer.settings | {"chat_template": template}
    return Tokenizer(definition, tokenizer.eos_token, tokenizer.bos_token, tokenizer.parses_special_tokens, settings)
