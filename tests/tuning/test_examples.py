"""Which tokens are trained on under any template, and how examples are packed."""

from collections import Counter
from datetime import date

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm import InputError
from minilm.data.chat.examples import Text, length, pack, usable
from minilm.data.items import LOSES_TOOL_CALLS, NO_TARGET
from tests.helpers import WORDS
from tests.tuning import parts
from tests.tuning.parts import MARKERS, encoded, encoder_for, marked, turns

TWO_TURNS = {"messages": turns("a", "b", "c", "d")}
REASONED = {"messages": [each | {"reasoning_content": "r"} for each in turns("a", "b", "c", "d")]}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": "<é>"}'}}]}
CALLING = {"messages": [*turns("a"), CALL, {"role": "tool", "content": "t"}, {"role": "assistant", "content": "b"}]}


def turn(role, text):
    return f"<|open|>{role}\n{text}"


A, C, BOT = turn("user", "a<|close|>\n"), turn("user", "c<|close|>\n"), turn("assistant", "")
CALLED = f'{A}{BOT}⟦[f {{"x": "<é>"}}]<|close|>⟧\n<|open|>user\nt<|close|>\n{BOT}⟦b<|close|>⟧'


@pytest.mark.parametrize(
    ("template", "record", "texts"),
    [
        ("PLAIN", TWO_TURNS, [f"<|open|>system\nBe brief.<|close|>\n{A}{BOT}⟦b<|close|>⟧\n{C}{BOT}⟦d<|close|>⟧"]),
        ("TOOLS", CALLING, [CALLED]),
        ("STRING_ARGUMENTS", CALLING, [CALLED]),
        (
            "FORGETFUL",
            REASONED,
            [f"{A}{BOT}⟦<think>r</think>b<|close|>⟧", f"{A}{BOT}b<|close|>\n{C}{BOT}⟦<think>r</think>d<|close|>⟧"],
        ),
        ("CLOSES_THOUGHT", {"messages": REASONED["messages"][:2]}, [f"{A}{BOT}<think>⟦r</think>b<|close|>⟧"]),
        ("CLOSES_THOUGHT", {"messages": turns("a", "b")}, [f"{A}{BOT}<think></think>⟦b<|close|>⟧"]),
        (
            "TRIMS",
            {"messages": turns(" a ", "\nx\n")},
            [f"{date.today().year}<|open|>user: a<|close|><|open|>assistant: ⟦x<|close|>⟧"],
        ),
        ("ENDLESS", TWO_TURNS, ["<|user|>a<|bot|>⟦b<|user|>⟧c<|bot|>⟦d<|user|>⟧"]),
        ("UNMARKED", {"messages": turns("a", "b")}, ["user: a\n\nassistant:⟦ b<|endoftext|>⟧"]),
        ("PLAIN", CALLING, LOSES_TOOL_CALLS),
        ("PLAIN", {"messages": turns("a")}, NO_TARGET),
        ("TRIMS", {"messages": turns("a") + turns("a", "b")}, "refused by the chat template (roles must alternate)"),
    ],
)
def test_the_answers_and_their_ends_are_the_targets(marked_tokenizer, template, record, texts):
    assert marked(encoder_for(marked_tokenizer, getattr(parts, template)), record) == texts


def test_chatml_keeps_tools_and_reasoning(tokenizer):
    record = {"tools": [{"name": "f"}], "messages": [*turns("a"), CALL | {"reasoning_content": "r"}]}
    assert marked(encoder_for(tokenizer, None), record) == [
        '<|im_start|>system\n<tools>\n{"type": "function", "function": {"name": "f"}}\n</tools><|im_end|>\n'
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n⟦<think>\nr\n</think>\n\n"
        '<tool_call>\n{"name": "f", "arguments": {"x": "<é>"}}\n</tool_call><|im_end|>⟧'
    ]


def test_a_token_that_crosses_into_the_answer_is_a_target(marked_tokenizer):
    assert len(marked_tokenizer.encode(" cat")) == 1
    (text,) = marked(encoder_for(marked_tokenizer, parts.TRIMS), {"messages": turns("a", "cat")})
    assert text.endswith("assistant:⟦ cat<|close|>⟧")


@pytest.fixture(scope="module")
def ours_and_theirs(marked_tokenizer, bases):
    return encoder_for(marked_tokenizer, parts.PLAIN), transformers.AutoTokenizer.from_pretrained(bases / "chat")


def contents(*pieces):
    message = st.lists(st.sampled_from([*WORDS, " ", "\n", "{{ 1 }}", "😀", *pieces]), max_size=6).map("".join)
    return st.lists(message.filter(str.strip), min_size=2, max_size=6).map(lambda each: each[: len(each) // 2 * 2])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(contents())
def test_ids_and_targets_are_those_of_transformers(ours_and_theirs, said):
    encoder, theirs = ours_and_theirs
    found = theirs.apply_chat_template(turns(*said), return_assistant_tokens_mask=True)
    ((text,),) = usable(encoded(encoder, {"messages": turns(*said)}))
    assert text.ids.tolist() == found["input_ids"][:-1]  # all but the newline behind the last turn
    assert text.is_target.tolist() == found["assistant_masks"][:-1]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(contents(*MARKERS, "<|endoftext|>", "<|clo", "se|>"))
def test_a_markers_spelling_stays_text(ours_and_theirs, said):
    encoder, theirs = ours_and_theirs
    ((text,),) = usable(encoded(encoder, {"messages": turns(*said)}))
    special = [token for token in theirs.convert_ids_to_tokens(text.ids.tolist()) if token.startswith("<|")]
    assert special == ["<|open|>", "<|close|>"] * (1 + len(said))
    assert theirs.decode(text.ids) + "\n" == theirs.apply_chat_template(turns(*said), tokenize=False)
    assert theirs.decode(text.ids[text.is_target]) == "".join(f"{answer}<|close|>" for answer in said[1::2])


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__[1] }}", "{{ messages.append(1) }}", "{% include 'other' %}", "{{ 'nothing' }}"],
)
def test_a_template_can_only_show_the_messages(tokenizer, template):
    with pytest.raises(InputError, match="the chat template cannot be used"):
        encoder_for(tokenizer, template)


def examples_of(lengths):
    return [[Text(np.full(size + 1, number), np.ones(size + 1, bool), 0)] for number, size in enumerate(lengths)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 64), max_size=60))
def test_every_example_lies_whole_in_one_row(lengths):
    rows = pack(examples_of(lengths), 64)
    assert all(0 < sum(map(length, row)) <= 64 for row in rows)
    assert Counter(example[0].ids[0] for row in rows for example in row) == Counter(range(len(lengths)))


def test_rows_are_nearly_full():
    lengths = np.random.default_rng(0).lognormal(5, 0.4, 2000).astype(int).clip(1, 512).tolist()
    assert sum(lengths) / (512 * len(pack(examples_of(lengths), 512))) > 0.97
