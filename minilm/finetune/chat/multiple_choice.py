"""A question's choices as lines of text, each with its letter."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from minilm.finetune.chat.conversations import Unusable

# The names of columns that hold one choice each.
COLUMN_NAMES = [
    *(prefix + letter for letter in "abcdefghij" for prefix in ("", "op", "option_", "choice_")),
    *(f"{prefix}{number}" for number in range(10) for prefix in ("option", "option_", "choice", "choice_")),
]


def choices_to_add(choices: Any, question: str, answer: Any) -> str:
    """Return the choices as lines to add to the question, or "" if it lists them already or there are none."""
    labels, texts = _labelled(choices)
    if texts and re.fullmatch("[0-9]{1,2}", str(answer)) and str(answer) not in labels and int(answer) <= len(texts):
        raise Unusable("its answer is a number, which may count its choices from 0 or from 1; write the letter")
    has_labels = not labels and all(re.match(r"\(?[A-Za-z][.):]", text) for text in texts)
    if isinstance(choices, str):
        lines = [choices]
    elif has_labels or len(texts) > len(labels or ascii_uppercase):
        lines = texts
    else:
        lines = [f"{label}. {text}" for label, text in zip(labels or ascii_uppercase, texts, strict=False)]
    bare = re.sub(r"[\s().:]", "", question)
    return "" if all(re.sub(r"[\s().:]", "", line) in bare for line in lines) else "\n".join(lines)


def _labelled(choices: Any) -> tuple[list[str], list[str]]:
    """Return the choices' labels, which are empty unless they are stored separately, and their texts."""
    if isinstance(choices, list) and all(isinstance(each, Mapping) and "text" in each for each in choices):
        choices = {key: [each[key] for each in choices if key in each] for key in ("label", "text")}
    if isinstance(choices, Mapping) and isinstance(choices.get("text"), list):  # as in ARC
        return list(map(str, choices.get("label") or [])), list(map(str, choices["text"]))
    if isinstance(choices, Mapping):
        own = {
            str(key).strip().lower().replace(" ", "_"): text for key, text in choices.items() if text not in (None, "")
        }
        if len(own) > 1 and all(key in COLUMN_NAMES or key.isdigit() for key in own):
            return [key if key.isdigit() else key[-1].upper() for key in own], list(map(str, own.values()))
    return [], list(map(str, choices)) if isinstance(choices, list) else []
