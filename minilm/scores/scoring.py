"""From a task's questions to its scores: the accuracy with its standard error, and the right answers' bits per byte."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from minilm.data.tokenizer import Tokenizer
from minilm.data.validation import bits_per_byte
from minilm.runtime.group import Runtime
from minilm.scores.likelihood import Likelihood, Progress, Request, likelihoods, shared_length
from minilm.scores.prompts import Question

TOKENS_AT_ONCE = 1024  # outside a run


class EncodedTask:
    """A task's questions as tokens, for a model whose context has `max_seq_len` of them."""

    def __init__(self, questions: Sequence[Question], tokenizer: Tokenizer, max_seq_len: int) -> None:
        self.questions = questions
        self._choices = [_encode(question, tokenizer, max_seq_len) for question in questions]
        self._bytes = self._lost_bytes = 0  # of the right answers
        for question, choices in zip(questions, self._choices, strict=True):
            context, answer = question.choices[question.answer]
            self._bytes += len((context + answer).removeprefix(context.rstrip()).encode())
            self._lost_bytes += tokenizer.measure(answer.strip(), choices[question.answer].ids)[1]

    def likelihoods(
        self, model: nn.Module, runtime: Runtime, tokens_at_once: int, progress: Progress = iter
    ) -> list[list[Likelihood]]:
        """Return the likelihood of each question's choices. Every rank must call this."""
        requests = [request for choices in self._choices for choice in choices for request in choice.requests]
        found = likelihoods(model, requests, runtime, tokens_at_once, progress)

        def joined(choice: _Choice) -> Likelihood:
            # A choice that the tokenizer drops altogether cannot be chosen.
            parts = [found[request] for request in choice.requests] or [Likelihood(-math.inf, False)]
            return Likelihood(sum(part.total for part in parts), all(part.is_greedy for part in parts))

        return [list(map(joined, choices)) for choices in self._choices]

    def scores(self, found: Sequence[Sequence[Likelihood]]) -> dict[str, float]:
        answered = list(zip(self.questions, found, strict=True))
        credits, count = [_credit(*each, per_character=False) for each in answered], len(answered)
        accuracy = statistics.fmean(credits)
        variance = sum((credit - accuracy) ** 2 for credit in credits) / (count - 1) if count > 1 else math.nan
        right = [own[question.answer].total for question, own in answered]
        loss = -sum(total for total in right if total != -math.inf)  # the others count as lost bytes
        return {
            "accuracy": accuracy,
            "accuracy_norm": statistics.fmean(_credit(*each, per_character=True) for each in answered),
            "stderr": math.sqrt(variance / count),
            "chance": statistics.fmean(1 / len(own) if own[1:] else 0 for own in found),
            "bpb": bits_per_byte(loss, self._bytes, self._lost_bytes),
            "count": count,
            "truncated": sum(any(choice.is_cut for choice in choices) for choices in self._choices),
        }


class _Choice(NamedTuple):
    ids: list[int]  # of the continuation
    requests: list[Request]  # one, unless the continuation alone is longer than the model's context
    is_cut: bool


def _encode(question: Question, tokenizer: Tokenizer, max_seq_len: int) -> list[_Choice]:
    # White space belongs to the next word's token, and a token may span the join. So encode the two together.
    contexts = {context: tokenizer.encode_prompt(context.rstrip()) for context in dict(question.choices)}
    choices = []
    for context, continuation in question.choices:
        ids = tokenizer.encode_prompt(context + continuation)
        start = shared_length(contexts[context], ids)
        if not start:  # nothing comes before the first token, so it follows the end of a document
            ids, start = [tokenizer.eos_id, *ids], 1
        requests = [
            Request(tuple(ids[:end][-max_seq_len - 1 :]), min(end - start, max_seq_len))
            for end in range(len(ids), start, -max_seq_len)
        ]
        choices.append(_Choice(ids[start:], requests, is_cut=len(ids) > max_seq_len + 1))
    return choices


def _credit(question: Question, found: Sequence[Likelihood], per_character: bool) -> float:
    """Return 1 if the model prefers the right choice. Choices that tie share it; of equal ones, the first has it."""
    if any(math.isnan(each.total) for each in found):
        return math.nan
    if len(found) == 1:
        return found[0].is_greedy
    values = [each.total for each in found]
    if per_character:  # not counting the space before the choice
        lengths = [len(continuation) - 1 for _, continuation in question.choices]
        values = [value / length if length else -math.inf for value, length in zip(values, lengths, strict=True)]
    best = {
        question.choices.index(question.choices[place]) for place, value in enumerate(values) if value == max(values)
    }
    return (question.answer in best) / len(best)
