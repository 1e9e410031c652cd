"""How a benchmark's row becomes a prompt. The formats are those of lm-evaluation-harness, with no examples."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minilm.finetune.chat.cleaning import literal

Row = Mapping[str, Any]  # by the columns' names in lower case


class Question(NamedTuple):
    """With several choices the model must prefer the right one. With only one, it must write that one exactly."""

    choices: list[tuple[str, str]]  # each a context and its continuation
    answer: int


class BadRow(Exception):
    """Its argument is the reason, by which skipped records are counted."""


def choose_one(context: str, options: Sequence[str], answer: int | None) -> Question:
    if len(options) < 2:
        raise BadRow("fewer than two choices")
    if answer not in range(len(options)):
        raise BadRow("no valid answer")
    return Question([(context, f" {option}") for option in options], answer or 0)


def ask(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def piqa(row: Row) -> Question:
    options = [text(row.get(name)) for name in ("sol1", "sol2")]
    return choose_one(ask(required(row, "goal")), options, index_of(row.get("label"), "01"))


def sciq(row: Row) -> Question:
    options = [text(row.get(f"distractor{number}")) for number in "123"] + [required(row, "correct_answer")]
    return choose_one(f"{text(row.get('support')).lstrip()}\n{ask(required(row, 'question'))}", options, 3)


def hellaswag(row: Row) -> Question:
    def plain(marked: str) -> str:  # WikiHow's passages have marks such as [step]
        return re.sub(r"\[.*?\]", "", marked.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = f"{required(row, 'activity_label')}: {required(row, 'ctx_a')} {text(row.get('ctx_b')).capitalize()}"
    endings = literal(row.get("endings"))
    options = [plain(text(each)) for each in endings] if isinstance(endings, list) else []
    return choose_one(plain(context), options, index_of(row.get("label"), range(len(options))))


def winogrande(row: Row) -> Question:
    """Score the rest of the sentence after each option, so that a rare name is no disadvantage."""
    before, gap, after = required(row, "sentence").partition("_")
    answer = index_of(row.get("answer"), "12")
    if not gap or answer is None:
        raise BadRow("no valid answer" if gap else "no _ in the sentence")
    return Question([(before + required(row, name), f" {after.strip()}") for name in ("option1", "option2")], answer)


def sentence_pair(row: Row) -> Question:
    names = ("sentence_good", "sentence_bad") if "sentence_good" in row else ("good", "bad")
    return choose_one("", [required(row, name).strip() for name in names], 0)


def last_word(row: Row) -> Question:
    context, _, word = required(row, "text").rstrip().rpartition(" ")
    if not context.strip():
        raise BadRow("no space before the last word")
    return Question([(context, f" {word}")], 0)


def continuation(row: Row) -> Question:
    return Question([(required(row, "context").rstrip(), f" {required(row, 'continuation').strip()}")], 0)


def ceval(row: Row, subject: str) -> Question:
    lines = [required(row, "question").strip(), *(f"{letter}. {text(row.get(letter.lower()))}" for letter in "ABCD")]
    heading = f"以下是中国关于{subject}的单项选择题，请选出其中的正确答案。"
    return choose_one("\n".join([heading, "", *lines, "答案："]), "ABCD", index_of(row.get("answer"), "ABCD"))


def text(cell: Any) -> str:
    """Return a cell as text. A table with gaps makes its whole numbers floats, and the gaps NaN."""
    if isinstance(cell, Mapping | list):
        raise BadRow("a list or an object in the place of text")
    if isinstance(cell, float) and (cell != cell or cell.is_integer()):
        return str(int(cell)) if cell.is_integer() else ""
    return "" if cell is None else cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def required(row: Row, name: str) -> str:
    if not text(row.get(name)).strip():
        raise BadRow(f"no {name}")
    return text(row[name])


def index_of(cell: Any, labels: Sequence[Any]) -> int | None:
    """Return the place of the first label that the cell names, in any case and as B, (B) or B., or 2.0 for 2."""
    given = re.sub(r"^\(?(\w+?)(\.0|[.)])?$", r"\1", _plain(cell))
    return next((index for index, label in enumerate(labels) if _plain(label) == given), None)


def _plain(cell: Any) -> str:
    return unicodedata.normalize("NFKC", text(cell)).strip().casefold()  # a Chinese keyboard types wide letters
