"""Multiple choice as people write it: a question, a column for each choice or a list of them, and the answer."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from minilm.errors import InputError
from minilm.finetune.chat.cleaning import literal
from minilm.scores.prompts import BadRow, Question, Row, ask, choose_one, index_of, required, text

# The usual names of each column, best first.
_QUESTION = ("question", "query", "prompt", "stem", "question_stem", "问题", "题目")
_PASSAGE = ("passage", "context", "support", "article")
_CHOICES = ("choices", "options", "answers", "选项")
_ANSWER = (
    *("answer", "correct_answer", "correct", "correct_option", "correct_choice", "right_answer", "answer_key"),
    *("answerkey", "answer_index", "answer_idx", "gold", "label", "target", "key", "答案", "正确答案"),
)
_ONE_CHOICE = re.compile(r"(?:option|choice|answer|选项)?_?([a-j]|\d\d?)")
_WRONG_CHOICE = re.compile(r"(distractor|wrong|incorrect)(_?answer)?_?\d*")

_BY_LABEL, _BY_TEXT = "as letters", "as the choices' texts"


class Columns(NamedTuple):
    question: str
    passage: str | None
    choices: list[str]  # one that holds a list, or one for each
    answer: str


def find_columns(names: Collection[str]) -> Columns | None:
    def first(usual: Sequence[str]) -> str | None:
        return next((name for name in usual if name in names), None)

    labels = {name: match[1].zfill(2) for name in names if (match := _ONE_CHOICE.fullmatch(name))}
    wrong = sorted(filter(_WRONG_CHOICE.fullmatch, names))
    question, answer, listed = first(_QUESTION), first(_ANSWER), first(_CHOICES)
    choices = [listed] if listed else wrong or (sorted(labels, key=labels.__getitem__) if len(labels) > 1 else [])
    return Columns(question, first(_PASSAGE), choices, answer) if question and answer and choices else None


def quiz(columns: Columns, rows: Sequence[Row] = (), name: str = "") -> Callable[[Row], Question]:
    """Return the function from a row to its question. All the `rows` together tell how the answers are written."""
    has_only_wrong_choices = _WRONG_CHOICE.fullmatch(columns.choices[0])
    ways = [] if has_only_wrong_choices else _ways_to_read(columns, rows, name)

    def to_question(row: Row) -> Question:
        options = _options(row, columns)
        if has_only_wrong_choices:
            options[columns.answer], answer = required(row, columns.answer).strip(), len(options)
        else:
            meanings = _meanings(row, columns)
            answer = next((meanings[way] for way in ways if way in meanings), -1)
        passage, question = text(row.get(columns.passage or "")).strip(), required(row, columns.question)
        if columns.choices[0] not in _CHOICES:  # typed into cells, where a space at the end does not show
            question, options = question.strip(), {label: option.strip() for label, option in options.items()}
        filled = {place: each for place, each in enumerate(options.values()) if each.strip()}  # a row may have fewer
        context = f"{passage}\n" * bool(passage) + ask(question)
        return choose_one(context, list(filled.values()), index_of(answer, list(filled)))

    return to_question


def _options(row: Row, columns: Columns) -> dict[str, str]:
    """Return the choices by their labels, which are letters unless the row has its own."""
    cells = [row.get(name) for name in columns.choices]
    choices = literal(cells[0]) if columns.choices[0] in _CHOICES else cells
    if isinstance(choices, list):
        return {chr(ord("A") + place): text(cell) for place, cell in enumerate(choices)}
    if not isinstance(choices, Mapping):
        raise BadRow("choices that are not a list")
    if isinstance(choices.get("label"), list) and isinstance(choices.get("text"), list):  # as ARC has them
        choices = dict(zip(map(text, choices["label"]), choices["text"], strict=False))
    return {str(label): text(cell) for label, cell in choices.items()}


def _meanings(row: Row, columns: Columns) -> dict[str, int]:
    """Return the place of the choice that the row's answer names, for each way of reading it that names one."""
    options, answer = _options(row, columns), text(row.get(columns.answer)).strip()
    texts = [option.strip() for option in options.values()]
    places = {_BY_LABEL: index_of(answer, list(options))}
    if not any(label.isdigit() for label in options):  # or else the row itself says how it counts
        places[_BY_TEXT] = texts.index(answer) if answer in texts else index_of(answer, texts)
        places |= {f"counting from {first}": index_of(answer, range(first, first + len(texts))) for first in (0, 1)}
    return {way: place for way, place in places.items() if place is not None and texts[place]}


def _ways_to_read(columns: Columns, rows: Sequence[Row], name: str) -> list[str]:
    """Return the way that suits the most rows, and then those that a row may fall back on. Refuse to guess."""
    found = []
    for row in rows:
        with suppress(BadRow, RecursionError):
            found.append(_meanings(row, columns))
    suited = {way: sum(way in each for each in found) for way in dict.fromkeys(way for each in found for way in each)}
    best, *others = sorted(suited, key=lambda way: -suited[way]) or [_BY_LABEL]
    ways = [best]
    for other in others:
        both = [each for each in found if best in each and other in each]
        if all(each[best] == each[other] for each in both):
            ways += [other] if other in (_BY_LABEL, _BY_TEXT) else []
        elif suited[best] - len(both) <= 3 * (suited[other] - len(both)):  # a slip or two must not decide
            raise InputError(
                f"{name}: the answers in {columns.answer!r} can be read {best} or {other}; "
                "write them as letters, with A for the first choice"
            )
    return ways
