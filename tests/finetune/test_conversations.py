"""Every shape of record, from every kind of source."""

import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from minilm import Config, InputError, Trainer
from minilm.data.items import Skipped
from minilm.data.sources import open_sources
from minilm.finetune.chat.conversations import Conversation
from minilm.finetune.chat.fields import Shape
from tests.finetune.parts import conversations, turns, write_records
from tests.helpers import column

SYSTEM = {"role": "system", "content": "S"}
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": "猫"}}}
ALPACA = [{"instruction": f'Say "{n}",\nplease', "input": "ñ" * (n % 2), "output": f"it is {n}"} for n in range(30)]


def read(record, stage="sft", text_field=None):
    item = Shape.named(stage, text_field).to_item((1, record, 1), "file", "line")
    return item.reason if isinstance(item, Skipped) else item.value


def read_all(*paths, stage="sft", **settings):
    (source,) = open_sources(Config(data_path=list(paths), stage=stage, **settings), "data_path")
    return [item.describe() if isinstance(item, Skipped) else item.value for item in source.corpus.items()]


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("Q\nI", "A")},
        {"id": 7, "Messages ": json.dumps(turns("Q\nI", "A"))},
        turns("Q\nI", "A"),
        {"messages": turns([{"type": "text", "text": "Q\n"}, {"type": "text", "text": "I"}], "A")},
        {"messages": [each | {"tool_calls": None, "reasoning_content": ""} for each in turns("Q\nI", "A")]},
        {"conversations": turns("Q\nI", "A")},
        {"conversations": sharegpt(("human", "Q\nI"), ("gpt", "A")), "system": "", "tools": ""},
        {"instruction": "Q", "input": "I", "output": "A", "history": []},
        {"instruction": "Q\nI", "input": None, "output": "A", "messages": None},
        {"prompt": "Q\nI", "completion": "A"},
        {"prompt": turns("Q\nI"), "completion": [{"role": "assistant", "content": "A"}]},
        {"question": "Q\nI", "answer": "A"},
    ],
    ids=str,
)
def test_every_shape_is_the_same_conversation(record):
    assert read(record) == [Conversation(turns("Q\nI", "A"), None, [1])]


@pytest.mark.parametrize(
    "record",
    [
        {  # OpenAI's
            "tools": [TOOL],
            "messages": [
                *(SYSTEM, *turns("Q")),
                {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"x": "猫"}'}}]},
                *({"role": "tool", "content": "T"}, {"role": "assistant", "content": "A"}),
            ],
        },
        {  # MiniMind's
            "conversations": [
                *(SYSTEM | {"tools": json.dumps([TOOL])}, *turns("Q")),
                {"role": "assistant", "content": "", "tool_calls": json.dumps([CALL["function"]])},
                *({"role": "tool", "content": "T"}, {"role": "assistant", "content": "A"}),
            ],
        },
        {
            "system": "S",
            "tools": json.dumps([FUNCTION]),
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "T"), ("gpt", "A")
            ),
        },
    ],
    ids=["OpenAI", "MiniMind", "ShareGPT"],
)
def test_tools_in_every_shape(record):
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    messages = [SYSTEM, *turns("Q"), calling, {"role": "tool", "content": "T"}, {"role": "assistant", "content": "A"}]
    assert read(record) == [Conversation(messages, [TOOL], [2, 4])]


@pytest.mark.parametrize(
    ("record", "trained"),
    [
        ({"instruction": "c", "output": "d", "history": [["a", "b"]], "system": "S"}, [2, 4]),
        ({"prompt": turns("a", "b", "c"), "completion": "d"}, [3]),
        ({"messages": [each | {"weight": int(each["content"] == "d")} for each in turns("a", "b", "c", "d")]}, [3]),
        ({"messages": turns("a", " ", "c", 4, "e")}, [3]),
    ],
)
def test_which_answers_are_learnt(record, trained):
    assert read(record)[0].trained == trained


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
        {"chosen": turns("Q", "good"), "rejected": turns("Q", "bad")},
        {"prompt": "Q", "chosen": turns("Q", "good"), "rejected": turns("Q", "bad"), "messages": turns("Q", "good")},
        {"prompt": turns("Q"), "chosen": turns("Q", "good")[1:], "rejected": turns("Q", "bad")[1:]},
        {
            "conversations": sharegpt(("human", "Q")),
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
    ],
    ids=str,
)
def test_every_shape_is_the_same_pair(record):
    assert read(record, "dpo") == [Conversation(turns("Q", answer), None, [1]) for answer in ("good", "bad")]


def test_answers_that_both_sides_share_belong_to_the_prompt():
    sides = read({"chosen": turns("a", "b", "c", "good"), "rejected": turns("a", "b", "c", "bad")}, "dpo")
    assert [side.trained for side in sides] == [[3], [3]]


@pytest.mark.parametrize(
    ("stage", "record", "reason"),
    [
        ("sft", "text", "not an object"),
        ("sft", {"instruction": "Q"}, "neither messages nor an answer"),
        ("sft", {"instruction": "", "input": None, "output": "A"}, "no question"),
        ("sft", {"messages": "[{"}, "broken JSON"),
        ("sft", {"messages": ["Q", "A"]}, "a message is not an object"),
        ("sft", {"messages": [{"role": "narrator", "content": "Q"}]}, "no known role"),
        ("sft", {"messages": turns("Q", None)}, "no content"),
        ("sft", {"messages": turns([{"type": "image"}], "A")}, "not text"),
        ("sft", {"messages": turns("<image>", "A"), "images": ["a.png"]}, "a picture"),
        ("sft", {"messages": turns("\ud83d", "A")}, "surrogate"),
        ("sft", {"prompt": "Q", "output": "A", "history": ["a", "b"]}, "history"),
        ("dpo", {"prompt": "Q", "chosen": "A"}, "lacks the chosen or the rejected"),
        ("dpo", {"chosen": turns("Q", "A"), "rejected": turns("R", "B")}, "do not answer one prompt"),
        ("dpo", {"chosen": "A", "rejected": "B"}, "do not answer one prompt"),
    ],
    ids=ascii,
)
def test_what_cannot_be_used_has_a_reason(stage, record, reason):
    assert reason in read(record, stage)


def test_fields_can_be_named(tmp_path):
    record = {"problem": "Q", "solution": "A", "answer": "42", "messages": turns("other", "other")}
    assert read(record, text_field="problem+solution") == [Conversation(turns("Q", "A"), None, [1])]
    with pytest.raises(InputError, match=r"\['problem', 'solution'\].*--text_field PROMPT\+RESPONSE"):
        read_all(write_records(tmp_path / "own.jsonl", [{"problem": "Q", "solution": "A"}] * 2))
    with pytest.raises(InputError, match="no field 'instructon'"):  # though `input` alone would make a question
        read_all(write_records(tmp_path / "alpaca.jsonl", ALPACA), text_field="instructon+output")


def save(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=7)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1), encoding="utf-8-sig")
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(write_records(path, records).read_bytes()))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]), delimiter={".csv": ",", ".tsv": "\t"}[path.suffix])
            writer.writeheader()
            writer.writerows(
                {key: value if isinstance(value, str) else json.dumps(value) for key, value in each.items()}
                for each in records
            )
    return path


@pytest.mark.parametrize("suffix", [".json", ".jsonl.gz", ".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize("records", [ALPACA, conversations(30)], ids=["Alpaca", "messages"])
def test_every_format_gives_the_same(tmp_path, records, suffix):
    assert read_all(save(tmp_path / f"data{suffix}", records)) == list(map(read, records))


def test_a_data_set_by_name(tmp_path):
    records = conversations(30)
    save(tmp_path / "train.parquet", records)
    assert read_all(f"hf:{tmp_path}") == list(map(read, records))


def test_rows_from_python_train_as_a_file_does(tuning, tmp_path):
    records = conversations(6)
    one_batch = {"max_steps": 2, "global_batch_size": 8, "epochs": 2}
    from_file = tuning(name="file", data_path=write_records(tmp_path / "six.jsonl", records), **one_batch)
    from_rows = tuning(data_path=(), **one_batch)
    Trainer(from_file).fit()
    Trainer(from_rows, data=records).fit()
    assert column(from_rows, "loss")[0] == pytest.approx(column(from_file, "loss")[0], rel=1e-5)


def test_a_bad_record_is_named_by_its_line(tmp_path):
    path = write_records(tmp_path / "data.jsonl", [*conversations(2), {"messages": turns("Q", None)}])
    assert read_all(path)[2] == f"{path}, line 3: a message has no content"
