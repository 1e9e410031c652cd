"""No text of a record is lost, what is marked is not learnt, and the container leaves no trace."""

import json
import re
import shlex

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm.data.items import MARKED
from minilm.finetune.chat.conversations import Conversation
from minilm.finetune.chat.fields import USUAL_NAMES
from tests.finetune.parts import turns, write_records
from tests.finetune.test_conversations import SYSTEM, read, read_all

NOTE = "The ferry does not run on Sundays."


def thinking(reasoning, question="Q", answer="A"):
    return [*turns(question), {"role": "assistant", "content": answer, "reasoning_content": reasoning}]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"System Prompt": "S", "question": "Q", "response": "A"}, [SYSTEM, *turns("Q", "A")]),
        ({"systemMessage": "S", "messages": turns("Q", "A")}, [SYSTEM, *turns("Q", "A")]),
        ({"instruction": "I", "question": "Q", "answer": "A"}, turns("I\nQ", "A")),
        ({"instruction": "I", "input": "Q", "context": "C", "output": "A"}, turns("I\nC\nQ", "A")),
        ({"instruction": "Spell cat", "input": "cat", "output": "A"}, turns("Spell cat\ncat", "A")),
        ({"prompt": "Asked: Q", "question": "Q", "answer": "A"}, turns("Asked: Q", "A")),
        ({"query": "Q", "passages": ["C", "D"], "answer": "A"}, turns("Q\nC\nD", "A")),
        ({"messages": turns("Q", "A"), "context": "C"}, turns("Q\nC", "A")),
        ({"messages": turns("Q"), "response": "A"}, turns("Q", "A")),
        ({"input": turns("Q"), "output": "A", "reasoning": "on"}, turns("Q", "A")),
        ({"prompt": [SYSTEM, *turns("Q")], "completion": turns("Q", "A")}, [SYSTEM, *turns("Q", "A")]),
        ({"question": "Q", "choices": ["x", "y"], "answer": "B"}, turns("Q\nA. x\nB. y", "B")),
        ({"question": "Q", "options": "['x', 'y']", "answer": "y"}, turns("Q\nA. x\nB. y", "y")),
        ({"question": "Q", "A": "x", "B": "y", "answer": "B"}, turns("Q\nA. x\nB. y", "B")),
        (
            {"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answer": "2"},
            turns("Q\n1. x\n2. y", "2"),
        ),
        ({"question": "x or y?", "choices": "['x' 'y']", "answer": "A"}, turns("x or y?\nA. x\nB. y", "A")),
        ({"question": "Q (A) x (B) y", "choices": ["x", "y"], "answer": "A"}, turns("Q (A) x (B) y", "A")),
        ({"question": "1 or 2?", "options": ["A)1", "B)2"], "answer": "A"}, turns("1 or 2?\nA)1\nB)2", "A")),
        ({"question": "Q", "opa": "x", "opb": "y", "answer": "A"}, turns("Q\nA. x\nB. y", "A")),
        ({"question": "Q", "choices": [{"label": "i", "text": "x"}], "answer": "i"}, turns("Q\ni. x", "i")),
        (
            {"question": "Q", "answers": "{'text': array(['A', 'a'], dtype=object), 'answer_start': array([3, 9])}"},
            turns("Q", "A"),
        ),
        ({"input": "Q", "target": {"name": "é"}}, turns("Q", '{"name": "é"}')),
        ({"question": "Q", "answer": 2.0}, turns("Q", "2")),
        ({"prompt": "\n\nHuman: Q\n\nAssistant:", "response": "A"}, turns("Q", "A")),
        ({"Question": "Q", "Complex_CoT": "So far.", "Response": "A"}, thinking("So far.")),
        ({"messages": [*turns("Q"), {"role": "assistant", "content": "A", "thought": "R"}]}, thinking("R")),
        (
            {"messages": turns("Q", [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}])},
            thinking("R"),
        ),
        ({"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]}, turns(*"abcd")),
        ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, [SYSTEM, *turns("Q", "A")]),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, turns("Q", "A")),
        ({"messages": repr(turns("it's", "A"))}, turns("it's", "A")),
        ({"instruction": "Q", "output": json.dumps(turns("a", "b"))}, turns("Q", json.dumps(turns("a", "b")))),
    ],
    ids=str,
)
def test_what_has_a_usual_name_is_used(record, messages):
    assert read(record)[0].messages == messages


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [SYSTEM, *turns("Q")], "chosen": turns("Q", "good"), "rejected": turns("Q", "bad")},
        {"system": "S", "prompt": "Q", "chosen": json.dumps(turns("Q", "good")), "rejected": repr(turns("Q", "bad"))},
        {"prompt": json.dumps([SYSTEM, *turns("Q")]), "chosen": "good", "rejected": "bad"},
        {"messages": [SYSTEM, *turns("Q", "good")], "rejected_response": "bad"},
    ],
    ids=str,
)
def test_a_pair_keeps_its_system_message(record):
    assert read(record, "dpo") == [Conversation([SYSTEM, *turns("Q", each)], None, [2]) for each in ("good", "bad")]


@pytest.mark.parametrize(
    ("stage", "record", "reason"),
    [
        ("dpo", {"prompt": "Q", "chosen": " ", "rejected": "bad"}, "blank"),
        ("dpo", {"chosen": turns("Q", "good"), "rejected": turns("Q", "")}, "blank"),
        ("dpo", {"prompt": "Q", "chosen": float("nan"), "rejected": "bad"}, "lacks the chosen"),
        ("dpo", {"prompt": "Q", "chosen": json.dumps(turns("Q", "good"))[:-9], "rejected": "bad"}, "broken JSON"),
        ("sft", {"question": "Q", "choices": ["x", "y"], "answer": 1}, "from 0 or from 1"),
        ("sft", {"question": "Q", "choices": ["1", "2"], "answer": 1.0}, "from 0 or from 1"),
        ("sft", {"question": "Q", "A": "x", "B": "y", "answer": "0"}, "from 0 or from 1"),
        ("sft", {"messages": turns("Q", "A"), "loss_mask": [0, 0, 1]}, "one mark for each turn"),
    ],
    ids=str,
)
def test_what_would_be_learnt_wrongly_is_a_bad_record(stage, record, reason):
    assert reason in read(record, stage)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sets(st.sampled_from([name for names in USUAL_NAMES.values() for name in names[:2]] + ["x"]), max_size=4))
def test_under_any_names_prose_is_used_or_the_record_is_refused(names):
    names -= {*USUAL_NAMES["chosen"], *USUAL_NAMES["rejected"]}  # which sft is not to learn
    extra = {name: f"This is what the field {name} holds." for name in sorted(names)}
    for record in ({"question": "Q", "answer": "A"}, {"messages": [SYSTEM, *turns("Q", "A")]}):
        found = read(record | extra)
        assert isinstance(found, str) or all(text in str(found) for text in extra.values())


@pytest.mark.parametrize(
    ("record", "can_be_added"),
    [
        ({"question": "Q", "answer": "A", "side note": NOTE}, True),
        ({"question": "Q", "answer": "A", "hint": "渡轮星期天不开。", "extra": {"notes": [NOTE]}}, True),
        ({"messages": turns("Q", "A"), "prompt": NOTE}, True),
        ({"messages": [*turns("Q"), {"role": "assistant", "content": "A", "aside": {"said": NOTE}}]}, False),
        ({"prompt": "Q", "chosen": turns("Q", "a"), "rejected": turns("Q", "b"), "rubric": NOTE}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_left_over_prose_stops_and_the_advice_works(minilm, bases, tmp_path, record, can_be_added, suffix):
    path, stage = tmp_path / f"data{suffix}", "dpo" if "chosen" in record else "sft"
    pq.write_table(pa.Table.from_pylist([record]), path) if suffix == ".parquet" else write_records(path, [record])
    train = [stage, "--init_from", bases / "tied", "--data_path", path, "--out_dir", tmp_path / "run", "--max_steps", 1]
    status, _, error = minilm(*train)
    assert status == 2 and not (tmp_path / "run").exists()
    assert minilm("inspect", "--data_path", path)[::2] == (2, error)

    *adding, leaving = (shlex.split(each)[0] for each in re.findall(r"--text_field ('[^']*'|\S+)", error))
    assert bool(adding) == can_be_added
    for value in [*adding, leaving]:
        status, out, _ = minilm("inspect", *train[1:5], "--text_field", value, "--dump")
        assert status == 0 and (NOTE in out) == (value != leaving)
    assert minilm(*train, "--text_field", leaving)[0] == 0


def test_what_describes_a_record_is_listed_as_unused(minilm, bases, tmp_path):
    about = {"id": "a-1", "source": NOTE, "category": "high school european history", "score": 0.5, "hint": "red"}
    records = [{"instruction": f"Say {n}.", "output": f"It is {n}."} | about for n in range(9)]
    records = [each | {"text": f"Below is a task.\n{each['instruction']}\n{each['output']}"} for each in records]
    flags = ["--init_from", bases / "tied", "--data_path", write_records(tmp_path / "data.jsonl", records)]
    status, out, _ = minilm("sft", *flags, "--out_dir", tmp_path / "run", "--max_steps", 1)
    assert status == 0 and "unused fields: category, hint, id, score, source, text" in out
    assert json.loads(minilm("inspect", *flags, "--json")[1])["unused_fields"] == sorted([*about, "text"])


MARKS = [{"weight": 0}, {"loss": False}, {"loss": "0"}, {"train": False}, {"training": "False"}, {"masked": True}]


@pytest.mark.parametrize("mark", [*MARKS, {"loss_weight": 0.0}, {"train_detail": [{"train": False}]}], ids=str)
def test_a_marked_turn_is_read_and_not_learnt(mark):
    first, second, *rest = turns(*"abcd")
    assert read({"messages": [first, second | mark, *rest]}) == [Conversation(turns(*"abcd"), None, [3])]
    assert read({"messages": [first, second | mark]}) == MARKED


def test_a_record_may_list_a_mark_for_each_turn():
    assert read({"messages": turns(*"abcd"), "loss_mask": "[0, 0, 0, 1]"}) == [Conversation(turns(*"abcd"), None, [3])]


@pytest.mark.parametrize("mark", [*MARKS, {"label": False}, {"label": "FALSE"}, {"label": 0}], ids=str)
def test_a_marked_record_is_left_out(mark):
    assert read({"prompt": "Q", "completion": "A"} | mark) == MARKED


@pytest.mark.parametrize("field", [{"label": 0}, {"label": True}, {"loss": 0.3}, {"weight": None}, {"train": ""}])
def test_a_class_or_a_score_is_no_mark(field):
    assert read({"instruction": "Q", "output": "A"} | field) == [Conversation(turns("Q", "A"), None, [1])]


def calling(name, arguments):
    tool = {
        "type": "function",
        "function": {"name": name, "parameters": {key: {"type": "string"} for key in arguments}},
    }
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {"tools": [tool], "messages": [*turns("Q"), call]}


UNEVEN = [calling("tide", {"port": "Aby"}), calling("ferry", {"route": "7"}), {"messages": thinking("R", '"Q"', "12")}]


@pytest.mark.parametrize("way", ["Parquet", "Parquet to JSONL", "pandas to CSV", "pandas to JSONL", "datasets"])
def test_the_container_leaves_no_trace(tmp_path, way):
    table, path = pa.Table.from_pylist(UNEVEN), tmp_path / "data.parquet"
    if way == "Parquet":
        pq.write_table(table, path)
    elif way == "Parquet to JSONL":
        path = write_records(tmp_path / "data.jsonl", table.to_pylist())
    elif way == "pandas to CSV":
        pd.DataFrame(UNEVEN).to_csv(path := tmp_path / "data.csv")
    elif way == "pandas to JSONL":
        path = write_records(tmp_path / "data.jsonl", pd.DataFrame(UNEVEN).to_dict("records"))
    else:
        clean = write_records(tmp_path / "clean.jsonl", UNEVEN)
        datasets.Dataset.from_json(str(clean), cache_dir=str(tmp_path / "cache")).to_parquet(path)
    assert read_all(path) == read_all(write_records(tmp_path / "clean.jsonl", UNEVEN))


def test_a_parquet_file_that_pandas_has_saved_as_csv(tmp_path):
    pa.Table.from_pylist([{"messages": turns("Q\n R", "it's")}]).to_pandas().to_csv(tmp_path / "data.csv")
    assert read_all(tmp_path / "data.csv") == [[Conversation(turns("Q\n R", "it's"), None, [1])]]


def test_a_null_that_is_an_argument_stays(tmp_path):
    ((found,),) = read_all(write_records(tmp_path / "data.jsonl", [calling("tide", {"port": None})]))
    assert found.messages[1]["tool_calls"][0]["function"]["arguments"] == {"port": None}
