"""From a conversation to the texts to learn: for each answer, the prompt as it is at inference, and then the answer.

A finished conversation may be rendered differently from its prompts. Templates drop earlier reasoning, move the
system's message to the last question, or open a thought that they never show. So each prompt is rendered by itself.
"""

import os
import re
from typing import Any, NamedTuple

from minilm.data.items import LOSES_TOOL_CALLS
from minilm.finetune.chat.conversations import Conversation, Message
from minilm.finetune.chat.template import ANSWER, QUESTION, ChatTemplate, Unrenderable

FEW_ANSWERS = 8  # beyond this many, the work for each answer must not grow with the conversation


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where each begins, and where its end of turn ends
    pictures: tuple[tuple[Any, int], ...] = ()  # each with the number of tokens that stand for it


class _Answer(NamedTuple):
    """Where an answer lies in a rendered text."""

    within: Rendered
    start: int
    end: int


def texts(template: ChatTemplate, conversation: Conversation) -> list[Rendered]:
    """Render a conversation, usually as one text. An answer gets its own if the template rewrites its history.

    Qwen3's template does so, since it drops old reasoning.
    """
    messages, tools, trained = conversation.messages, conversation.tools, set(conversation.trained)
    if not template.as_release_2:
        template.require_shown(messages[: max(trained)])
    places = [at for at in range(max(trained) + 1) if messages[at]["role"] == "assistant"]
    found: list[Rendered] = []
    later: _Answer | None = None
    # The last answer comes first, since its text usually holds all the others.
    for number in reversed(range(places.index(min(trained)), len(places))):
        place, answer = places[number], None
        if later and number >= FEW_ANSWERS and not template.as_release_2:
            opening, recent = messages[: places[0]], messages[places[number - 2] : place + 1]
            answer = _find_before(later, template, opening, recent, tools)
        if place in trained:
            answer = answer or _find_or_add(found, *_up_to_answer(template, messages[: place + 1], tools))
            answer.within.answers.insert(0, (answer.start, answer.end))
        later = answer
    return found


def _find_or_add(found: list[Rendered], text: str, start: int) -> _Answer:
    """Place the answer that ends a `text` within a longer one that begins alike, or else add that text to `found`."""
    within = next((each for each in found if each.text.startswith(text)), None)
    if within is None:
        within = Rendered(text, [])
        found.insert(0, within)
    return _Answer(within, start, len(text))


def _find_before(
    later: _Answer, template: ChatTemplate, opening: list[Message], recent: list[Message], tools: Any
) -> _Answer | None:
    """Find the last `recent` turn before a `later` answer, or return None if its text renders those turns otherwise."""
    try:
        text, start = _up_to_answer(template, opening + recent, tools)
        shared = len(_common_start(text, template.render([*opening, ANSWER], tools)))
    except Unrenderable:
        return None
    longer = later.within.text
    at = longer.rfind(text[shared:], 0, later.start) - shared
    return _Answer(later.within, at + start, at + len(text)) if at >= 0 and longer.startswith(text[:shared]) else None


def _up_to_answer(template: ChatTemplate, messages: list[Message], tools: Any) -> tuple[str, int]:
    """Return the text up to the end of the last turn, and the offset at which the assistant's answer begins."""
    *history, answer = messages
    finished = template.render(messages, tools)
    if history and not template.as_release_2:
        prompt, said = _prompt_and_answer(template, history, answer, tools, finished)
    else:
        prompt = _shown_before(template, history, tools, finished)
        said = finished[len(prompt) :]

    calls = answer.get("tool_calls", [])
    if calls:
        fewer = [] if template.as_release_2 else calls[:-1]  # some templates show only the first
        other = {key: value for key, value in (answer | {"tool_calls": fewer}).items() if value or key == "content"}
        is_named = all(call["function"]["name"] in said for call in calls)
        if not is_named or finished == template.render([*history, other], tools):
            raise Unrenderable(LOSES_TOOL_CALLS)
    return template.ended(prompt + said, calls_a_tool=bool(calls)), len(prompt)


def _shown_before(template: ChatTemplate, history: list[Message], tools: Any, finished: str) -> str:
    """Return the part of the `finished` text that comes before its last answer."""
    prompt = template.render(history, tools, prompting=True) if history and template.has_prompt else None
    if prompt is None or not finished.startswith(prompt):  # then it begins where another answer would differ
        prompt = _common_start(finished, template.render([*history, ANSWER], tools))
    return template.before_a_special_token(finished, len(prompt))


def _prompt_and_answer(
    template: ChatTemplate, history: list[Message], answer: Message, tools: Any, finished: str
) -> tuple[str, str]:
    prompt = template.render(history, tools, prompting=True)
    (opens, closes), thought = template.thought_tags, template.reasoning_of(answer)
    if finished.startswith(prompt):
        said = finished[len(prompt) :]
    else:  # the answer is taken from a conversation that is too short for the template to rewrite it
        asked, said, other = template.asked, template.render([QUESTION, answer]), template.answered
        shared = template.before_a_special_token(asked, min(len(_common_start(asked, each)) for each in (said, other)))
        said, beyond = said[len(shared) :], asked[len(shared) :]
        if closes in beyond and closes in said and thought:
            prompt = prompt.removesuffix(beyond)  # as it is when the model is asked to think

    is_open = prompt.rstrip().endswith(opens)
    if is_open and said.lstrip().startswith(opens):
        said = said.lstrip().removeprefix(opens).lstrip("\n")
    if thought and not (thought in said and (template.reasoning_key or closes in said)):
        said = re.sub(rf"\A\s*({re.escape(opens)})?\s*{re.escape(closes)}", "", said)
        said = ("" if is_open else f"{opens}\n") + f"{thought}\n{closes}\n\n{said.lstrip()}"
    elif is_open and closes not in said:
        said = f"{closes}\n\n{said.lstrip()}"
    return prompt, said


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
