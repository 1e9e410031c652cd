"""Sampling in batches: its distribution, and rows that end at different times."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from minilm import Config, Decoder
from minilm.model import generate as sampling
from minilm.model.attention import DotProductAttention, plain_attention
from minilm.model.generate import generate, generate_rows, sample
from tests.helpers import randomise

VOCABULARY, CONTEXT = 300, 24
PROMPTS = [[5, 6, 7], [9], list(range(20, 40)), [1, 2, 3, 4, 5, 6], [8, 8], [70, 3, 11]]
STOPS = range(0, VOCABULARY, 15)


def lively(**settings):
    model = Decoder(Config(vocab_size=VOCABULARY, dim=32, n_layers=2, n_heads=4, max_seq_len=CONTEXT, **settings))
    randomise(model)
    return model


def draws(logits, count, *settings):
    """Return `count` samples of each row, [count, rows]."""
    generators = [torch.Generator().manual_seed(0)] * (count * len(logits))
    return sample(logits.repeat(count, 1), *settings, generators).view(count, -1)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 0, 0.9), (2, 5, 1), (1.5, 6, 0.7), (1, 99, 0.5), (1, 0, 0)]
)
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p):
    logits = torch.randn(3, 12, generator=torch.Generator().manual_seed(1)) * torch.tensor([[0.3], [1], [2]])
    logits[1, 4] = -torch.inf
    scores = logits
    for warper in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 12), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected, count = scores.softmax(dim=-1) * 10_000, 10_000
    found = torch.nn.functional.one_hot(draws(logits, count, temperature, top_k, top_p), 12).sum(dim=0)
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected / count)).sqrt()).all()


def test_extreme_temperatures_and_logits():
    logits = torch.tensor([[1.0, 4, 2, 3]])
    assert draws(logits, 50, 1e-300, 0, 0.9).unique().tolist() == [1]
    assert draws(logits, 50, 1e30, 2, 1).unique().tolist() == [1, 3]
    diverged = torch.tensor([[0, torch.inf, 0, 0], [torch.nan] * 4, [-torch.inf] * 4, [0, 0, 99, 0]])
    assert draws(diverged, 5, 1, 0, 0.9)[:, 3].unique().tolist() == [2]


@pytest.mark.parametrize("top_k", [0, 5])
def test_a_draw_reads_nothing_from_the_device(top_k):
    """A tensor on the meta device has no values to read."""
    assert sample(torch.empty(2, 9, device="meta"), 0.8, top_k, 0.9, [None, None]).shape == (2, 1)


@pytest.mark.parametrize("steps_per_read", [1, 8])
@pytest.mark.parametrize("kind", ["shared heads", "latent", "uncached"])
def test_rows_that_end_leave_the_batch_and_change_no_other(monkeypatch, kind, steps_per_read):
    model = lively(kv_lora_rank=8) if kind == "latent" else lively(n_kv_heads=2)
    if kind == "uncached":
        model.register_forward_hook(lambda *_: None)
    options = {"seed": 0, "context": CONTEXT, "temperature": 3}
    alone = [[token for (token,) in generate_rows(model, [each], VOCABULARY, 40, **options)] for each in PROMPTS]
    ends = [next((place for place, token in enumerate(row) if token in STOPS), 39) for row in alone]
    assert len(set(ends)) > 3 and any(len(each) + end > CONTEXT for each, end in zip(PROMPTS, ends, strict=True))

    sizes = []
    monkeypatch.setattr(sampling, "_steps_per_read", lambda device: steps_per_read)
    monkeypatch.setattr(sampling, "sample", lambda logits, *rest: sizes.append(len(logits)) or sample(logits, *rest))
    steps = list(generate_rows(model, PROMPTS, VOCABULARY, 40, stops=STOPS, **options))
    assert steps == [
        [row[min(step, end)] for row, end in zip(alone, ends, strict=True)] for step in range(max(ends) + 1)
    ]
    assert sum(sizes) <= sum(end + steps_per_read for end in ends)


def test_one_prompt_streams_on_an_accelerator_too(monkeypatch):
    calls = []
    monkeypatch.setattr(sampling, "_steps_per_read", lambda device: 8)
    monkeypatch.setattr(sampling, "sample", lambda *args: calls.append(1) or sample(*args))
    assert [len(calls) for _ in generate(lively(), [1, 2], -1, VOCABULARY, 3)] == [1, 2, 3]


def test_rows_and_seeds_share_no_noise():
    """At this temperature the noise alone decides."""
    model, options = lively(), {"temperature": 1e9, "context": CONTEXT}
    batches = [
        generate_rows(model, [[1], [1], [2]], VOCABULARY, 6, seed=seed, **options) for seed in (0, 1, None, None)
    ]
    assert len({row for steps in batches for row in zip(*steps, strict=True)}) == 12


@pytest.mark.parametrize("mask_shape", [(1, 7), (2, 1, 1, 7), (6, 1, 7), (2, 6, 1, 7)])
def test_one_token_attends_as_with_a_copy_of_the_cache_for_each_head(mask_shape):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 6, 1, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 4)
    mask = (torch.rand(mask_shape) < 0.5) | (torch.arange(7) == 6)
    expected = plain_attention(q, k.repeat_interleave(3, dim=1), v.repeat_interleave(3, dim=1), mask)
    torch.testing.assert_close(DotProductAttention()(q, k, v, mask), expected)
