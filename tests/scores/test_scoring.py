"""Likelihoods and scores, against `transformers` on one sequence at a time."""

import math
import random

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from minilm import Attention, Config, Decoder, InputError, load, score
from minilm.data.tokenizer import Tokenizer
from minilm.runtime.devices import HOST
from minilm.runtime.group import Runtime
from minilm.scores.likelihood import Request, likelihoods
from minilm.scores.prompts import Question
from minilm.scores.scoring import EncodedTask
from tests.foreign import byte_fallback_tokenizer, saved_llama
from tests.helpers import DEEPSEEK, TINY, randomise
from tests.scores.parts import log_likelihood, phrase, quiz_rows, quiz_scores, write_rows

ALONE = Runtime.alone(HOST)


@pytest.fixture(scope="module", params=["byte-level", "with a start token"])
def llama(request, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    is_plain = request.param == "byte-level"
    saved_llama(folder, tokenizers.Tokenizer.from_str(tokenizer.definition) if is_plain else byte_fallback_tokenizer())
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return load(folder), (theirs, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("length", [512, 24])
def test_a_quiz_gets_the_references_scores_from_our_model_and_from_any_module(llama, tmp_path, length):
    (ours, tokenizer), theirs = llama
    file = write_rows(tmp_path / "quiz.jsonl", rows := quiz_rows(40))
    expected = quiz_scores(*theirs, rows, length)
    for model in (ours, theirs[0]):
        found = score(model, tokenizer, file, max_seq_len=length)["quiz"]
        assert (found.pop("truncated") > 0) == (length == 24)
        assert found == pytest.approx(expected, rel=1e-5)


def test_each_continuation_has_the_references_likelihood(llama):
    (model, tokenizer), theirs = llama
    rng = random.Random(0)
    contexts = ["", "the cat ", "the cat\n\n", "猫", *(phrase(rng, 200) for _ in range(4))]
    pairs = [(context, f" {phrase(rng, 8)}") for context in contexts for _ in range(3)]
    found = EncodedTask([Question([pair], 0) for pair in pairs], tokenizer, 300).likelihoods(model, ALONE, 512)
    for (each,), pair in zip(found, pairs, strict=True):
        assert each == pytest.approx(log_likelihood(*theirs, *pair, 300), abs=1e-4)


def small(**changes):
    return randomise(Decoder(Config(**TINY | {"vocab_size": 3} | changes))).eval()


MODELS = [small(), small(use_moe=True), small(**DEEPSEEK), small(use_flash_attn=False)]
SEQUENCES = st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=2, max_size=40), st.integers(1, 40)), min_size=1)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(MODELS), SEQUENCES, st.sampled_from([1, 2000]))
def test_sequences_that_share_beginnings_get_what_each_would_alone(model, sequences, tokens_at_once):
    requests = [Request(tuple(tokens), min(scored, len(tokens) - 1)) for tokens, scored in sequences]
    found = likelihoods(model, requests, ALONE, tokens_at_once)
    for tokens, scored in requests:
        logits, targets = model(torch.tensor([tokens[:-1]]))[0, -scored:].detach(), list(tokens[-scored:])
        total = logits.log_softmax(-1)[range(scored), targets].sum().item()
        assert found[tokens, scored] == pytest.approx((total, logits.argmax(-1).tolist() == targets), abs=1e-4)


def test_a_context_is_computed_once_and_only_answers_reach_the_output_layer(monkeypatch):
    model, context, embedded, projected = small(vocab_size=50), tuple(range(5, 35)), [], []
    embed, linear = Decoder.embed, torch.nn.functional.linear

    def counting(x, weight, *rest):
        projected.extend([len(x)] * (len(weight) == 50))
        return linear(x, weight, *rest)

    monkeypatch.setattr(Decoder, "embed", lambda self, tokens: embedded.append(tokens.numel()) or embed(self, tokens))
    monkeypatch.setattr(torch.nn.functional, "linear", counting)
    likelihoods(model, [Request((*context, first, 4), 2) for first in range(4)], ALONE, 1000)
    assert (embedded, projected) == ([30 + 4], [8])


def test_a_custom_layer_that_ignores_the_mask_is_scored_on_plain_sequences():
    class Causal(Attention):
        def attend(self, q, k, v, mask):
            return super().attend(q, k, v, None)

    plain, custom = small(), randomise(Decoder(Config(**TINY, vocab_size=3), attention=Causal))
    requests = [Request((0, 1, first, second, 2), 3) for first in range(3) for second in range(3)]
    expected, found = (likelihoods(model, requests, ALONE, 100) for model in (plain, custom))
    assert all(found[each] == pytest.approx(expected[each], abs=1e-5) for each in requests) and custom.training


class Constant(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = nn.Parameter(logits)

    def forward(self, tokens):
        return self.logits.expand(*tokens.shape, -1)


def test_an_answer_longer_than_the_context_is_scored_whole(tokenizer, tmp_path):
    file = write_rows(tmp_path / "long.jsonl", [{"good": "the cat sees " * 20, "bad": "a dog"}])
    model = Constant(torch.randn(300, generator=torch.Generator().manual_seed(0)))
    short, whole = (score(model, tokenizer, file, max_seq_len=length)["long"] for length in (7, 500))
    assert short["bpb"] == pytest.approx(whole["bpb"]) and (short["truncated"], whole["truncated"]) == (1, 0)


def test_a_model_that_prefers_nothing_is_at_chance_and_a_broken_one_has_no_score(tokenizer, tmp_path):
    file = write_rows(tmp_path / "pairs.jsonl", [{"good": "the cat", "bad": "cat the"}] * 5)
    assert score(Constant(torch.zeros(300)), tokenizer, file)["pairs"]["accuracy"] == 0.5
    assert math.isnan(score(Constant(torch.full([300], torch.nan)), tokenizer, file)["pairs"]["accuracy"])


def test_a_last_word_is_right_only_if_the_model_would_write_all_of_it(tokenizer, tmp_path):
    (cat,) = tokenizer.encode(" cat")
    file = tmp_path / "ends.txt"
    file.write_text("the dog sees a cat\r\n\r\nthe cat sees a dog\r\nthe dog likes catx\r\nsmall red cat \r\n")
    found = score(Constant(torch.eye(300)[cat]), tokenizer, file)["ends"]
    assert (found["accuracy"], found["chance"], found["count"]) == (0.5, 0, 4)


def test_a_token_that_spans_the_join_is_paid_for():
    merges = tokenizers.models.BPE({"</s>": 0, "a": 1, " ": 2, "b": 3, "a ": 4, "a b": 5}, [("a", " "), ("a ", "b")])
    task = EncodedTask([Question([("a", " b")], 0)], Tokenizer(tokenizers.Tokenizer(merges).to_str()), 8)
    assert task.likelihoods(Constant(torch.zeros(6)), ALONE, 8)[0][0].total == pytest.approx(-math.log(6))


def test_a_choice_that_the_tokenizer_drops_does_not_win():
    only_a = tokenizers.Tokenizer(tokenizers.models.BPE({"</s>": 0, "a": 1}, []))
    task = EncodedTask([Question([("a", " z"), ("a", " aaa")], 0)], Tokenizer(only_a.to_str()), 8)
    found = task.scores(task.likelihoods(Constant(torch.zeros(2)), ALONE, 8))
    assert (found["accuracy"], found["bpb"]) == (0, 8 / 2)


@pytest.mark.parametrize(("keywords", "message"), [({"limit": 0}, "limit must be"), ({"max_seq_len": 1}, "at least 2")])
def test_bad_keywords_are_refused(tokenizer, keywords, message):
    with pytest.raises(InputError, match=message):
        score(small(), tokenizer, "blimp", **keywords)
