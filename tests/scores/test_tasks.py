"""Files of questions, as people and data sets write them. The expected prompts are lm-evaluation-harness's."""

import csv
import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from minilm import Config, InputError
from minilm.scores.prompts import Question
from minilm.scores.tasks import open_tasks
from tests.scores.parts import quiz_rows, write_rows


def read(file, **settings):
    (questions,) = open_tasks([str(file)], Config(**settings)).values()
    return questions


def typed(tmp_path, text, name="quiz.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def asked(question, options, answer):
    return Question([(f"Question: {question}\nAnswer:", f" {option}") for option in options], answer)


QUIZ = [asked("Sky?", ["blue", "red", "tan"], 0), asked("Blood?", ["blue", "tan", "red"], 2), asked("Ice?", "xy", 1)]
ROWS = "Sky?,blue,red,tan,{}\nBlood?,blue,tan,red,{}\nIce?,x,y,,{}\n"


@pytest.mark.parametrize(
    "text",
    [
        "question,A,B,C,answer\n" + ROWS.format(*"ACB"),
        "Question ,Option A,Option B,Option C,Correct Answer\n" + ROWS.format("a)", "(C)", " b. "),
        "question,choice1,choice2,choice3,label\n" + ROWS.format(*"021"),
        "question,choice_0,choice_1,choice_2,gold\n" + ROWS.format("1.0", "3.0", "2.0"),
        "prompt,A,B,C,correct\n" + ROWS.format("Blue", "red", "B"),
        "题目,选项A,选项B,选项C,答案\n" + ROWS.format(*"ACB"),
        "\ufeffMy quiz;;;;\r\n\r\n" + ("question,A,B,C,answer\n" + ROWS.format(*"ACB")).replace(",", " ;"),
        "answer,C,B,A,question\nA,tan,red,blue,Sky?\nC,red,tan,blue,Blood?\nC,y,,x,Ice?\n",
        """question,choices,answer\nSky?,"['blue', 'red', 'tan']",0\nBlood?,"['blue', 'tan', 'red']",2\n"""
        'Ice?,"[""x"", ""y""]",1\n',
    ],
)
def test_a_spreadsheet_gives_the_same_questions_however_it_is_written(tmp_path, text):
    assert read(typed(tmp_path, text)) == QUIZ


@pytest.mark.parametrize(
    ("choices", "options"),
    [
        ("['x' 'y'\n 'z']", "xyz"),
        ("{'text': array(['x', 'y'], dtype=object), 'label': array(['A', 'B'], dtype=object)}", "xy"),
        ("[-1, 2, 'none']", ["-1", "2", "none"]),
    ],
)
def test_choices_are_read_as_pandas_prints_them(tmp_path, choices, options):
    assert read(typed(tmp_path, f'question,choices,answer\nWhy?,"{choices}",B\n')) == [asked("Why?", options, 1)]


def test_every_format_gives_the_same_questions(tmp_path):
    rows = quiz_rows(5)
    expected = [asked(row["question"], row["choices"], row["choices"].index(row["answer"])) for row in rows]
    lines = write_rows(tmp_path / "a.jsonl", rows).read_bytes()
    typed(tmp_path, gzip.compress(lines), "b.jsonl.gz")
    typed(tmp_path, json.dumps(rows, indent=1).encode("utf-16"), "c.json")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "d.parquet")
    with (tmp_path / "E.v2.tsv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="\t").writerows([rows[0], *(row.values() for row in rows)])
    both = {"train": datasets.Dataset.from_list(quiz_rows(3, seed=1)), "test": datasets.Dataset.from_list(rows)}
    datasets.DatasetDict(both).save_to_disk(tmp_path / "f")
    found = open_tasks(sorted(map(str, tmp_path.iterdir())), Config())
    assert found == dict.fromkeys(["E.v2", *"abcdf"], expected)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"question": "Why?", "choices": {"text": ["x ", "y", "z"], "label": list("123")}, "answerKey": "2"},
            asked("Why?", ["x ", "y", "z"], 1),
        ),
        ({"question": "Why?", "options": {"A": "x", "B": "y"}, "answer": "y"}, asked("Why?", "xy", 1)),
        ({"question": "1+1?", "choices": [5, 2.0, 9], "answer": "B"}, asked("1+1?", "529", 1)),
        ({"question": "Why?", "wrong 1": "x", "wrong 2": "y", "answer": "z"}, asked("Why?", "xyz", 2)),
        ({"goal": "Why?", "sol1": "x ", "sol2": "y", "label": 1}, asked("Why?", ["x ", "y"], 1)),
        (
            {"question": "Why?", "correct_answer": "d", "support": " So."}
            | {"distractor3": "c", "distractor1": "a", "distractor2": "b"},
            Question([("So.\nQuestion: Why?\nAnswer:", f" {each}") for each in "abcd"], 3),
        ),
        (
            {"activity_label": "Tea", "ctx_a": "[header] Brew [title] Boil it.", "ctx_b": "she", "label": "1"}
            | {"endings": ["pours. [step] Slowly. ", "sings."]},
            Question([("Tea: Brew. Boil it. She", " pours. Slowly."), ("Tea: Brew. Boil it. She", " sings.")], 1),
        ),
        (
            {"sentence": "The cup broke as _ fell.", "option1": "it", "option2": "he", "answer": "1"},
            Question([("The cup broke as it", " fell."), ("The cup broke as he", " fell.")], 0),
        ),
        ({"sentence_good": "I am.", "sentence_bad": "I is."}, Question([("", " I am."), ("", " I is.")], 0)),
        ({"id": 4, "text": 'He said\n"no more'}, Question([('He said\n"no', " more")], 0)),
        ({"context": "New ", "continuation": "York City"}, Question([("New", " York City")], 0)),
    ],
)
def test_a_data_sets_row_becomes_its_prompt(tmp_path, row, expected):
    assert read(write_rows(tmp_path / "task.jsonl", [row])) == [expected]


@pytest.mark.parametrize(
    ("rows", "ways"),
    [
        (["x,y,z,1", "x,y,z,2"], "counting from 0 or counting from 1"),
        (["x,y,z,0", "x,y,z,1", "x,y,z,3", "x,y,z,3"], "counting from 1 or counting from 0"),
        (["3,1,2,3", "2,3,1,3"], "as the choices' texts or counting from 1"),
    ],
)
def test_answers_that_can_be_read_in_two_ways_are_not_guessed_at(tmp_path, rows, ways):
    with pytest.raises(
        InputError, match=f"quiz.csv: the answers in 'answer' can be read {ways}; write them as letters"
    ):
        read(typed(tmp_path, "question,A,B,C,answer\n" + "".join(f"Why?,{row}\n" for row in rows)))


def test_sums_whose_answers_are_their_results_are_read_so(tmp_path):
    text = "question,A,B,C,answer\n1+1,5,4,2,2\n" + "3+4,7,1,2,7\n" * 2
    assert [question.answer for question in read(typed(tmp_path, text))] == [2, 0, 0]


@pytest.mark.parametrize("answer", ["", "D", "C", "-1", "3", "A and B", "nan"])
def test_a_row_with_no_valid_answer_is_a_bad_record(tmp_path, caplog, answer):
    file = typed(tmp_path, f"question,A,B,C,answer\nWhy?,x,y,,{answer}\n" + "Why?,x,y,z,0\n" * 5)
    assert read(file) == [asked("Why?", "xyz", 0)] * 5
    assert caplog.messages == [f"skipped {file}, line 2: no valid answer"]


def test_many_bad_records_stop_the_command_unless_they_are_allowed(tmp_path):
    rows = [{"goal": "Why?", "sol1": "x", "sol2": "y", "label": label} for label in [-1] * 10 + [0] * 10]
    with pytest.raises(InputError, match=r"10 of 20 records read were skipped \(10 no valid answer"):
        read(file := write_rows(tmp_path / "test.jsonl", rows))
    assert len(read(file, max_bad_records=0.6)) == 10


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.csv", "question,answer\nWhy?,So.\n", r"has the columns \['question', 'answer'\], which make no task"),
        ("q.jsonl", '{"text": "a fine film", "label": 1}\n', "which make no task"),
        ("q.jsonl", '{"question": "a", "choices": "x|y", "answer": "x"}\n', "line 1: choices that are not a list"),
        pytest.param("q.csv", "question,choices,answer\nWhy?," + "[" * 100_000 + ",A\n", "too deeply", id="deep"),
        ("q.jsonl", '{"good": "a", "Good": "b", "bad": "c"}\n', "differ only in case"),
        ("q.jsonl", '{"good": "a \\ud800", "bad": "c"}\n', "half of a surrogate pair"),
        ("q.csv", "question,A,B,answer\n", "holds no usable"),
        ("q.txt", "没有空格\n", "no space before the last word"),
    ],
)
def test_a_file_that_is_no_task_gets_one_message(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(typed(tmp_path, text, name))


@pytest.mark.parametrize(("name", "message"), [("arc-easy", "did you mean arc_easy"), ("x.csv", "does not exist")])
def test_a_mistyped_name_gets_a_hint(name, message):
    with pytest.raises(InputError, match=message):
        read(name)


def test_a_limit_takes_a_sample_from_the_whole_file_and_a_larger_one_holds_it(tmp_path):
    file = str(write_rows(tmp_path / "quiz.jsonl", quiz_rows(100)))
    everything, few, more = (open_tasks([file], Config(), limit=limit)["quiz"] for limit in (None, 10, 30))
    assert more[:10] == few and len(more) == 30 and max(map(everything.index, few)) > 50


def test_files_of_the_same_name_are_told_apart_by_their_paths(tmp_path):
    files = [str(write_rows(tmp_path / f"quiz.{suffix}", quiz_rows(2))) for suffix in ("jsonl", "ndjson")]
    assert list(open_tasks(files, Config())) == files
