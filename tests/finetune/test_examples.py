"""Which tokens are trained on under any template, and how examples are packed."""

import re
from collections import Counter
from datetime import date

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm import InputError
from minilm.data.items import LOSES_TOOL_CALLS, NO_TARGET
from minilm.finetune.chat.examples import Text, length, pack, usable
from tests.finetune import parts
from tests.finetune.parts import MARKERS, encoded, encoder_for, marked, turns
from tests.helpers import WORDS

TWO_TURNS = {"messages": turns("a", "b", "c", "d")}
REASONED = {"messages": [each | {"reasoning_content": "r"} for each in turns("a", "b", "c", "d")]}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": "<é>"}'}}]}
CALLING = {"messages": [*turns("a"), CALL, {"role": "tool", "content": "t"}, {"role": "assistant", "content": "b"}]}
INLINE = {"messages": turns("a", "<think>\nr\n</think>\n\nb")}
WITH_SYSTEM = {"system": "s", **TWO_TURNS}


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
        ("STRIPS_THOUGHT", INLINE, [f"{A}{BOT}<think>\n⟦r\n</think>\n\nb<|close|>⟧"]),
        ("STRIPS_THOUGHT", {"messages": REASONED["messages"][:2]}, [f"{A}{BOT}<think>\n⟦r\n</think>\n\nb<|close|>⟧"]),
        ("STRIPS_THOUGHT", {"messages": turns("a", "<b>")}, [f"{A}{BOT}<think>\n⟦</think>\n\n<b><|close|>⟧"]),
        ("TOOLS", {"messages": REASONED["messages"][:2]}, [f"{A}{BOT}⟦<think>\nr\n</think>\n\nb<|close|>⟧"]),
        ("CHANNELS", INLINE, [f"{A}{BOT}⟦<|bot|>r<|bot|>b<|user|>⟧"]),
        ("CHANNELS", {"messages": [*turns("a"), CALL | {"tool_calls": CALL["tool_calls"] * 2}]}, LOSES_TOOL_CALLS),
        (
            "MOVES_SYSTEM",
            WITH_SYSTEM,
            [
                f"<|open|>user\ns a<|close|>\n{BOT}⟦b<|close|>⟧",
                f"{A}{BOT}b<|close|>\n<|open|>user\ns c<|close|>\n{BOT}⟦d<|close|>⟧",
            ],
        ),
        (
            "TRIMS",
            {"system": "s", "messages": turns("a", "x")},
            [f"{date.today().year}<|open|>user: s\n\na<|close|><|open|>assistant: ⟦x<|close|>⟧"],
        ),
        ("TOOLS", {"prompt": A + BOT, "completion": "b<|close|>\n"}, [f"{A}{BOT}⟦b<|close|>⟧"]),
        ("TOOLS", {"prompt": A, "completion": f"{BOT}b"}, [f"{A}{BOT}⟦b<|close|>⟧"]),
        ("TOOLS", {"prompt": A, "completion": "b"}, [f"{A}{BOT}⟦b<|close|>⟧"]),
        *[
            (
                "TOOLS",
                {"prompt": A + BOT, "completion": said},
                "is in the chat template already, and its answer is blank or has several turns",
            )
            for said in ("<|close|>\n", f"b<|close|>\n{C}{BOT}d<|close|>")
        ],
        ("TOOLS", {"prompt": "a", "completion": "b<|endoftext|>"}, [f"{A}{BOT}⟦b<|close|>⟧"]),
        (
            "TOOLS",
            {"prompt": "<s>[INST] a [/INST]", "completion": "b"},
            "is in another chat template already; give that one as --chat_template",
        ),
        ("PLAIN", CALLING, LOSES_TOOL_CALLS),
        ("PLAIN", {"messages": turns("a")}, NO_TARGET),
        ("TRIMS", {"messages": turns("a") + turns("a", "b")}, "refused by the chat template (roles must alternate)"),
    ],
)
def test_the_answers_and_their_ends_are_the_targets(marked_tokenizer, template, record, texts):
    assert marked(encoder_for(marked_tokenizer, getattr(parts, template)), record) == texts


@pytest.mark.parametrize("name", ["PLAIN", "FORGETFUL", "STRIPS_THOUGHT", "MOVES_SYSTEM", "CHANNELS", "ENDLESS"])
@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("ab"), st.booleans()), min_size=11, max_size=14))
def test_each_answer_follows_the_prompt_that_transformers_gives(marked_tokenizer, ours_and_theirs, name, exchanges):
    template, messages = getattr(parts, name), [{"role": "system", "content": "s"}]
    for question, answer, is_learnt in [*exchanges, ("a", "b", True)]:
        messages += [*turns(question), {"role": "assistant", "content": answer, "weight": int(is_learnt)}]
    asking = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    places = [place for place, message in enumerate(messages) if message.get("weight")]
    expected = [ours_and_theirs[1].apply_chat_template(messages[:place], **asking) for place in places]
    texts = marked(encoder_for(marked_tokenizer, template), {"messages": messages})
    assert [re.sub("[⟦⟧]", "", text[: found.start()]) for text in texts for found in re.finditer("⟦", text)] == expected


@pytest.mark.parametrize(("name", "seq_len", "answers"), [("PLAIN", None, 1000), ("FORGETFUL", 1024, 0)])
def test_the_work_on_2000_turns_is_in_proportion_to_them(marked_tokenizer, monkeypatch, name, seq_len, answers):
    encoder, rendered = encoder_for(marked_tokenizer, getattr(parts, name)), []
    render = encoder.template.render
    monkeypatch.setattr(encoder.template, "render", lambda *a, **k: rendered.append(len(a[0])) or render(*a, **k))
    items = encoded(encoder, {"messages": turns(*map(str, range(2000)))}, seq_len=seq_len)
    assert sum(rendered) < 25 * 2000
    assert sum(np.diff(text.is_target.astype(int)).clip(0).sum() for (text,) in usable(items)) == answers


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
    said = [f"{each}." for each in said]  # an answer's own end token is not learnt twice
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
