"""Opening what `--tasks` names: a benchmark on the hub, or a file whose columns tell what kind of task it is."""

import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minilm.config.settings import Config
from minilm.data.files import find_files
from minilm.data.formats import as_parts, inner_name, open_file
from minilm.data.formats.hub import open_hub, reading_the_hub
from minilm.data.formats.records import Broken, Field, NoTextField, Record
from minilm.data.items import Item, Parsed, Part, Piece, Reading, Skipped, Tally
from minilm.data.paths import is_hub
from minilm.errors import InputError, brief, is_valid_text, suggestion
from minilm.files import user_path
from minilm.scores import prompts
from minilm.scores.benchmarks import BENCHMARKS
from minilm.scores.prompts import BadRow, Question, Row
from minilm.scores.quiz import find_columns, quiz

Tasks = dict[str, list[Question]]  # by name

# The columns by which a file is known for a benchmark's, or for one like it.
_KINDS = [
    ({"goal", "sol1", "sol2", "label"}, prompts.piqa),
    ({"question", "distractor1", "distractor2", "distractor3", "correct_answer", "support"}, prompts.sciq),
    ({"activity_label", "ctx_a", "ctx_b", "endings", "label"}, prompts.hellaswag),
    ({"sentence", "option1", "option2", "answer"}, prompts.winogrande),
    ({"sentence_good", "sentence_bad"}, prompts.sentence_pair),
    ({"good", "bad"}, prompts.sentence_pair),
    ({"context", "continuation"}, prompts.continuation),
]


def open_tasks(entries: Sequence[str], config: Config, flag: str = "tasks", limit: int | None = None) -> Tasks:
    """Read the tasks, as `config` reads files. With a `limit`, each is a sample that depends on nothing else."""
    stems = {entry: _stem(entry) for entry in entries}
    tasks = {}
    for entry, stem in stems.items():
        items = list(_of_benchmark(entry) if entry in BENCHMARKS else _of_file(entry, config, flag))
        tally = Tally.of(items)
        tally.require_documents(f"--{flag} {entry}")
        tally.check(config.max_bad_records)
        tally.warn()
        questions = [item.value for item in items if isinstance(item, Parsed)]
        if limit:
            random.Random(0).shuffle(questions)
        tasks[stem if list(stems.values()).count(stem) == 1 else entry] = questions[:limit]
    return tasks


def _stem(entry: str) -> str:
    name = user_path(entry.removeprefix("hf:")).absolute().name
    return name[: len(inner_name(Path(name)).stem)] if user_path(entry).is_file() else name


def _of_benchmark(name: str) -> Iterator[Item]:
    for repository, configuration, split, prompt in tqdm(BENCHMARKS[name], f"reading {name}", delay=2, leave=False):
        source = f"hf:{repository}:{configuration or ''}:{split}"
        with reading_the_hub(source):
            import datasets

            rows = datasets.load_dataset(repository, configuration, split=split)  # not streamed, so it is cached
        for number, row in enumerate(rows, 1):
            yield _with_question(_parse((number, row, 0), source, "row"), prompt)


def _of_file(entry: str, config: Config, flag: str) -> Iterator[Item]:
    if re.fullmatch(r"[\w,-]+", entry) and not user_path(entry).exists():
        hint = suggestion(entry, BENCHMARKS) or f"; choose among {' '.join(BENCHMARKS)}"
        raise InputError(f"--{flag} {brief(entry)} is neither a file nor a known task{hint}")
    how = Reading(encoding=config.encoding, quoting=config.quoting, choose=_choose_columns)
    if is_hub(entry):
        files = [open_hub(entry, flag, how).parts]
    else:
        files = [as_parts(open_file(file, how)) for file in find_files([entry], flag).files]
    items = [item for parts in files for item in _records(parts, entry)]
    rows = [item.value for item in items if isinstance(item, Parsed)]
    names = {name for row in rows for name in row}
    prompt = _prompt_for(names, rows, entry) or prompts.last_word  # which finds each row bad
    return (_with_question(item, prompt) for item in items)


def _records(parts: list[Part], source: str) -> list[Item]:
    """Return a file's rows. Plain text comes in pieces, and has a passage on each line."""
    items = [item for part in parts for item in part.read()]
    lines = enumerate("".join(item.text for item in items if isinstance(item, Piece)).split("\n"), 1)
    passages = [_parse((number, line, 0), source, "line") for number, line in lines if line.strip()]
    return [item for item in items if isinstance(item, Parsed | Skipped)] + passages


def _prompt_for(names: Collection[str], rows: Sequence[Row], source: str) -> Callable[[Row], Question] | None:
    for needed, prompt in _KINDS:
        if needed <= set(names):
            return prompt
    if columns := find_columns(names):
        return quiz(columns, rows, source)
    # Text with a label or with choices is some other task, in which the last word is not what is asked.
    is_other = re.search(r"label|answer|choice|option|question", " ".join(names))
    return prompts.last_word if "text" in names and not is_other else None


def _choose_columns(values: Sequence[Any], source: Path | str) -> Field:
    """Check the first records, or a line that may be a table's header, and have whole records read."""
    keys = list(dict.fromkeys(str(key) for value in values if isinstance(value, Mapping) for key in value if key))
    names = {_plain(key): key for key in keys}
    if any(isinstance(value, Mapping) for value in values) and not _prompt_for(names, [], str(source)):
        raise NoTextField(
            f"{source} has the columns {keys[:20]}, which make no task; give question, A, B... and answer for "
            "multiple choice, good and bad for pairs of sentences, or only text for a passage's last word"
        )
    if len(names) < len(keys):
        raise InputError(f"{source} has columns whose names differ only in case or spaces; rename all but one")
    return Field(tuple((key,) for key in keys), convert=_parse)


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _parse(record: Record, source: Path | str, unit: str) -> Item:
    place, value, size = record
    value = {"text": value} if isinstance(value, str) else value
    if isinstance(value, Mapping):
        return Parsed({_plain(str(name)): cell for name, cell in value.items()}, size, source, unit, place)
    return Skipped(value.reason if isinstance(value, Broken) else "not an object", source, unit, place, size)


def _with_question(item: Item, prompt: Callable[[Row], Question]) -> Item:
    if not isinstance(item, Parsed):
        return item
    try:
        question = prompt(item.value)
    except BadRow as reason:
        return item.skipped(str(reason))
    except RecursionError:
        return item.skipped("nested too deeply")
    is_text = all(is_valid_text(context + continuation) for context, continuation in question.choices)
    return item._replace(value=question) if is_text else item.skipped("half of a surrogate pair")
