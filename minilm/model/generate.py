"""Sampling from any model, a token at a time, for several prompts at once."""

from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from minilm.batch import CountedBatch, Counts, Shown
from minilm.model.attention import KVCache
from minilm.model.custom import evaluating, is_all_ours, logits_in
from minilm.model.decoder import Decoder


def generate(
    model: Decoder,
    prompt: list[int],
    eos_id: int,
    vocab_size: int,
    max_new_tokens: int,
    context: int | None = None,
    other_stops: Collection[int] = (),
    **sampling: Any,
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`, until the document ends."""
    prompts = [prompt or [eos_id]]  # in training, a new document follows the end of another
    context = context or model.config.max_seq_len
    for (token,) in generate_rows(model, prompts, vocab_size, max_new_tokens, context=context, **sampling):
        if token == eos_id or token in other_stops:
            return
        yield token


@torch.no_grad()
def generate_rows(
    model: nn.Module,
    prompts: Sequence[list[int]],
    vocab_size: int,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    *,
    context: int,
    pictures: tuple[Sequence[Shown], ...] = (),
) -> Generator[list[int], None, None]:
    """Yield one token per prompt at each step, the same that it would get alone. The caller decides where each ends.

    The embedding may be larger than `vocab_size`. `pictures` go with a single prompt, which must leave room.
    """
    generators = [torch.Generator() for _ in prompts]
    for row, generator in enumerate(generators):  # a prompt that is given twice gets two different samples
        generator.manual_seed(generator.seed() if seed is None else seed + prompts[:row].count(prompts[row]))
    device, windows = next(model.parameters()).device, [prompt[-context:] for prompt in prompts]
    has_cache = isinstance(model, Decoder) and is_all_ours(model)  # a custom layer might ignore the cache
    cache: list[KVCache] = []
    with evaluating(model):
        for done in range(max_new_tokens):
            rows = [torch.tensor(window[-1:] if cache else window) for window in windows]
            if isinstance(model, Decoder) and has_cache:
                tokens = pad_sequence(rows, batch_first=True, padding_side="left").to(device)
                cache = cache or _new_cache(model, windows, min(max_new_tokens - done, context), device)
                batch = CountedBatch(tokens, tokens, counts=Counts(0, 0), pictures=pictures)
                logits = model._logits(model.run_blocks(model.embed(tokens), tokens, None, cache, batch)[0][:, -1])
            else:  # no token looks ahead, so none sees the padding
                logits = logits_in(model(pad_sequence(rows, batch_first=True).to(device)))
                logits = logits[range(len(rows)), [len(row) - 1 for row in rows]]

            logits = logits[:, :vocab_size].float().cpu()
            new = [sample(each, temperature, top_k, top_p, own) for each, own in zip(logits, generators, strict=True)]
            yield new
            for window, token in zip(windows, new, strict=True):
                window.append(token)
                if len(window) > context:  # the model has never seen a longer one, so it goes on from the later half
                    del window[: -(context // 2)]
                    cache = []


def _new_cache(model: Decoder, windows: list[list[int]], more: int, device: torch.device) -> list[KVCache]:
    longest = max(map(len, windows))
    padding = [longest - len(window) for window in windows]
    starts = torch.tensor(padding, device=device) if any(padding) else None
    return [KVCache(longest + more, starts) for _ in model.layers]


def sample(logits: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator) -> int:
    if temperature == 0 or not logits.max().isfinite():  # a model that has diverged has no probabilities
        return int(logits.argmax())
    logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = ((logits - logits[0]).double() / temperature).softmax(dim=0)
    probabilities[1:][probabilities.cumsum(dim=0)[:-1] >= top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
