"""Reward functions: the two that are built in, the user's, and calling them as TRL does."""

import asyncio
import importlib.util
import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from minilm.errors import InputError, brief, first_line, suggestion
from minilm.files import user_path
from minilm.finetune.grpo.prompts import Prompt

Reward = Callable[..., Any]

# A minus after a word or a number is a hyphen or a subtraction.
_NUMBER = re.compile(r"((?<![\w)])[-\u2212])?\$?(\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d)(?<![\w.]))(\.\d+|/0*[1-9]\d*)?")


def exact(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 to a completion that is the record's answer, but for white space around it and any reasoning before it."""
    pairs = zip(map(_reply, completions), answer, strict=True)
    return [None if right is None else float(reply == _reply(str(right))) for reply, right in pairs]


def number(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 to a completion that comes to the same number as the record's answer."""
    pairs = zip(map(_reply, completions), (_result(str(each)) for each in answer), strict=True)
    return [None if right is None else float(_result(reply) == right) for reply, right in pairs]


def _reply(completion: Any) -> str:
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition("</think>")[2].strip()


def _result(text: str) -> Fraction | None:
    """Return the number after GSM8K's ####, or else the last one. Thousands may have commas."""
    _, mark, after = text.rpartition("####")
    found = (_NUMBER.findall(after)[:1] if mark else []) or _NUMBER.findall(text)[-1:]
    for sign, whole, part in found:
        return Fraction(f"{'-' * bool(sign)}0{whole.replace(',', '')[:1000]}{part[:1000]}")
    return None


BUILT_IN: dict[str, Reward] = {"exact": exact, "number": number}


def load_reward(entry: str) -> Reward:
    """Return the function that an entry of `--reward` names. This runs the user's file."""
    if entry in BUILT_IN:
        return BUILT_IN[entry]
    file, _, name = entry.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"--reward takes exact, number or FILE.py:FUNCTION, not {brief(entry)}")
    try:
        module = _run_file(user_path(file).resolve())
    except Exception as error:
        raise InputError(f"--reward {file} cannot be run: {type(error).__name__}: {first_line(error)}") from error
    if not callable(getattr(module, name, None)):
        raise InputError(f"--reward {file} has no function {brief(name)}{suggestion(name, vars(module))}")
    return getattr(module, name)


def _run_file(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"minilm_reward_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import the files beside it, as a script may
    spec.loader.exec_module(module)
    return module


class Answer(NamedTuple):
    prompt: Prompt
    ids: list[int]  # with the token that ended it, if one did
    text: str
    has_stopped: bool


def name_of(function: Reward) -> str:
    function = getattr(function, "func", function)  # of a `partial`
    return getattr(function, "__name__", type(function).__name__)


def apply_reward(function: Reward, groups: Sequence[Sequence[Answer]], **others: Any) -> list[float | None]:
    """Return a number or None for each answer. If the function fails, find a prompt that it fails on."""
    answers = [answer for group in groups for answer in group]

    def failure(problem: str, answer: Answer) -> InputError:
        return InputError(f"the reward {name_of(function)} {problem}, on the prompt {brief(answer.prompt.question)}")

    try:
        values = _call(function, answers, others)
    except Exception as error:
        for group in groups if groups[1:] else ():
            apply_reward(function, [group], **others)
        raise failure(f"raised {type(error).__name__} ({first_line(error)[:200]})", answers[0]) from error
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(answers):
        gave = f"{len(values)} value(s)" if isinstance(values, list | tuple) else brief(values)
        raise failure(f"gave {gave} for {len(answers)} completions", answers[0])
    for value, answer in zip(values, answers, strict=True):
        if not (value is None or (hasattr(value, "__float__") and math.isfinite(value))):
            raise failure(f"gave {brief(value)} and no finite number", answer)
    return [None if value is None else float(value) for value in values]


def _call(function: Reward, answers: Sequence[Answer], others: dict[str, Any]) -> Any:
    names = dict.fromkeys(name for answer in answers for name in answer.prompt.columns)
    arguments = {name: [answer.prompt.columns.get(name) for answer in answers] for name in names}
    arguments["prompts"] = [answer.prompt.given for answer in answers]
    arguments["completion_ids"] = [answer.ids for answer in answers]
    arguments["completions"] = [
        each.text if isinstance(each.prompt.given, str) else [{"role": "assistant", "content": each.text}]
        for each in answers
    ]
    arguments = {name: [deepcopy(each) for each in values] for name, values in arguments.items()} | others
    takes = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in takes.values()):
        arguments = {name: value for name, value in arguments.items() if name in takes}
    result = function(**arguments)
    return asyncio.run(result) if inspect.iscoroutine(result) else result
