"""Converting other tools' turns to OpenAI's spelling: their loss marks, their reasoning, and whole exchanges."""

import re
from collections.abc import Mapping
from typing import Any

from minilm.errors import brief
from minilm.finetune.chat.cleaning import decoded, has_filler_nulls, plain
from minilm.finetune.chat.conversations import REASONING, Unusable, as_text, from_transcript, normal_name

# Where one of these is 0 or false, or `masked` is true, the turn or the record is not to be learnt.
_SWITCHES = re.compile(r"(loss_|sample_)?weight|loss(_scale)?|(step_)?loss_mask|(do_)?train(ing|able)?|learn")
_MASKED = ("masked", "mask")
# The keys of a turn that holds a question and its answer, as Firefly's and XTuner's do.
_ASKING = ("human", "user", "input", "question", "query", "prompt", "instruction")
_ANSWERING = ("assistant", "gpt", "bot", "output", "answer", "response")
_CALL = "\n\nAssistant:"  # the ending of a transcript that is a prompt
_BEGINS_AS_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


def is_a_mark(name: str, value: Any) -> bool:
    """Tell whether a field is a yes or no to learning the record. A weight of 0.5 is neither, and goes unused."""
    if name == "label":
        return str(value).lower() == "true"
    return bool(_SWITCHES.fullmatch(name) or name in _MASKED) and str(value).lower() in ("true", "false", "1", "0")


def _is_off(value: Any) -> bool:
    """Tell whether a value is a no, a zero or negative, as JSON, a table or Python spells it."""
    return isinstance(value, str | int | float) and bool(re.fullmatch(r"false|no|0|0\.0|-[\d.]+", str(value).lower()))


def _marks_as_unwanted(name: str, value: Any) -> bool:
    if name in _MASKED:
        return str(value).lower() in ("true", "1") and (name == "masked" or value is True)
    return bool(_SWITCHES.fullmatch(name)) and _is_off(value)


def is_unwanted(record: Mapping[Any, Any], heeds_label: bool) -> bool:
    by_name = {normal_name(key): value for key, value in record.items()}
    label = by_name.get("kto_tag", by_name.get("label")) if heeds_label else None
    # Beside a question's `answer` or an instruction's `output`, a label of 0 is more likely a class.
    is_bad = str(label).lower() == "false" or (_is_off(label) and not by_name.keys() & {"answer", "output"})
    return is_bad or any(_marks_as_unwanted(*each) for each in by_name.items())


def is_turns(value: Any) -> bool:
    """Tell whether a value is a list of turns, as `as_turns` returns them."""
    is_listed = isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)
    return is_listed and bool(value[0].keys() & {"role", "from", "weight"})


def as_turns(value: Any, role_key: str | None, is_from_arrow: bool) -> list[dict[str, Any]] | None:
    """Return the value as turns in OpenAI's spelling, or None if it neither is nor spells a list of turns."""
    found = decoded(from_transcript(value.removesuffix(" ").removesuffix(_CALL) if isinstance(value, str) else value))
    found = [found] if isinstance(found, Mapping) else list(map(decoded, found)) if isinstance(found, list) else []
    if not found or not all(isinstance(turn, Mapping) for turn in found):
        return None
    is_filled = is_from_arrow or has_filler_nulls(found)
    turns = [each for turn in found for each in _by_speaker(plain(turn, is_filled), role_key)]
    if not any(turn.keys() & {role_key, "role", "from"} for turn in turns):
        return None
    return list(map(_respelt, turns))


def with_marks_of(record: Mapping[Any, Any], turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give a weight of 0 to the turns that are switched off in a field that lists one mark for each turn."""
    for key, value in record.items():
        if _SWITCHES.fullmatch(normal_name(key)) and isinstance(marks := decoded(value), list):
            if len(marks) != len(turns):
                raise Unusable(f"its {brief(key)} does not have one mark for each turn")
            turns = [turn | {"weight": 0} if _is_off(mark) else turn for turn, mark in zip(turns, marks, strict=True)]
    return turns


def refuse_broken_turns(value: Any) -> None:
    if isinstance(value, str) and _BEGINS_AS_TURNS.match(value) and decoded(value) is value:
        raise Unusable("broken JSON within a field")


def _by_speaker(turn: dict[str, Any], role_key: str | None) -> list[dict[str, Any]]:
    if turn.keys() & {role_key, "role", "from"}:
        return [turn]
    rest = {normal_name(key): value for key, value in turn.items()}
    speakers = {"system": ("system",), "user": _ASKING, "assistant": _ANSWERING}
    keys = {role: next((key for key in names if rest.get(key) is not None), None) for role, names in speakers.items()}
    said = {role: rest.pop(key) for role, key in keys.items() if key}
    turns = [{"role": role, "content": text} for role, text in said.items() if text != "" or role == "assistant"]
    return [*turns[:-1], rest | turns[-1]] if turns else [turn]


def _respelt(turn: dict[str, Any]) -> dict[str, Any]:
    if turn.keys() <= {"role", "content", "from", "value"} and not isinstance(turn.get("content"), list):
        return turn
    by_name = {normal_name(key): value for key, value in turn.items()}
    reasoning = next((by_name[name] for name in REASONING if isinstance(by_name.get(name), str) and by_name[name]), "")
    # Axolotl marks parts of a turn. Only whole turns are learnt, so a mark on any part holds for all of it.
    listed = (by_name.get(name) for name in ("content", "train_detail", "train_details"))
    marked = [by_name, *(part for parts in listed if isinstance(parts, list) for part in parts)]
    is_context = _is_off(by_name.get("label")) or any(
        _marks_as_unwanted(name, value) for each in marked if isinstance(each, Mapping) for name, value in each.items()
    )
    return _with_parts_apart(turn | {"reasoning_content": reasoning, "weight": int(not is_context)})


def _with_parts_apart(turn: dict[str, Any]) -> dict[str, Any]:
    """Move the reasoning and the tool calls out of the content's parts, where some tools list them."""
    if not isinstance(turn.get("content"), list):
        return turn
    content, thoughts, calls = [], [turn["reasoning_content"]], []
    for part in turn["content"]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in REASONING:
            thoughts.append(as_text(part.get(kind) or part.get("text") or part.get("value")))
        elif kind == "tool_call" and "value" in part:
            calls.append(part["value"])
        else:
            content.append(part)
    reasoning = "\n".join(filter(None, thoughts))
    return turn | {"content": content, "reasoning_content": reasoning} | ({"tool_calls": calls} if calls else {})
