"""Sampling from any model, a token at a time, for several prompts at once."""

from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from minilm.batch import CountedBatch, Counts, Shown
from minilm.model.attention import KVCache
from minilm.model.custom import evaluating, is_all_ours, is_divided, logits_in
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
    stops = {eos_id, *other_stops}
    steps = generate_rows(
        model, prompts, vocab_size, max_new_tokens, context=context, stops=stops, streaming=True, **sampling
    )
    yield from (token for (token,) in steps if token not in stops)


@torch.no_grad()
def generate_rows(
    model: nn.Module,
    prompts: Sequence[list[int]],
    vocab_size: int,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | Sequence[int] | None = None,
    *,
    context: int,
    stops: Collection[int] = (),
    streaming: bool = False,
    pictures: tuple[Sequence[Shown], ...] = (),
) -> Generator[list[int], None, None]:
    """Yield one token per prompt at each step, the same that it would get alone.

    A row that reaches one of the `stops` leaves the batch, and repeats that token until all rows have ended.
    Unless `streaming`, an accelerator takes several steps before the host waits for their tokens.
    The embedding may be larger than `vocab_size`. `pictures` go with a single prompt, which must leave room.
    """
    device, windows = next(model.parameters()).device, [prompt[-context:] for prompt in prompts]
    generators = _generators(prompts, seed, device)
    # A custom layer might ignore the cache, and FSDP gathers the weights only in `forward`.
    has_cache = isinstance(model, Decoder) and is_all_ours(model) and not is_divided(model)
    steps_per_read = _steps_per_read(device) if has_cache and not streaming else 1
    cache: list[KVCache] = []
    rows = list(range(len(prompts)))  # the prompts that are still in the batch, in its order
    has_ended = [False] * len(prompts)
    with evaluating(model):
        while rows and max_new_tokens > 0:
            inputs = [torch.tensor(windows[row][-1:] if cache else windows[row]) for row in rows]
            tokens = pad_sequence(inputs, batch_first=True, padding_side="left" if has_cache else "right").to(device)
            if has_cache and not cache:
                cache = _new_cache(cast(Decoder, model), inputs, min(max_new_tokens, context), device)

            room, drawn = context + 1 - max(len(windows[row]) for row in rows), []
            for _ in range(min(steps_per_read, room, max_new_tokens)):
                if cache:
                    logits = next_logits(cast(Decoder, model), tokens, cache, pictures)
                else:  # no token looks ahead, so none sees the padding
                    logits = logits_in(model(tokens))[range(len(rows)), [len(each) - 1 for each in inputs]]
                tokens = sample(logits[:, :vocab_size], temperature, top_k, top_p, [generators[row] for row in rows])
                drawn.append(tokens)
            max_new_tokens -= len(drawn)

            for new in torch.cat(drawn, dim=1).T.tolist():
                for row, token in zip(rows, new, strict=True):
                    if not has_ended[row]:
                        has_ended[row] = token in stops
                        windows[row].append(token)
                yield [window[-1] for window in windows]
                if all(has_ended):
                    return
            for row in rows:
                # The model has never seen a longer window, so it goes on from the later half.
                if len(windows[row]) > context and not has_ended[row]:
                    windows[row], cache = windows[row][-(context // 2) :], []
            rows = _without_ended(rows, has_ended, cache, device)


def _generators(prompts: Sequence[list[int]], seed: Any, device: torch.device) -> list[torch.Generator]:
    """Return a generator for each row. From one seed, it depends on the prompt and on how often that came before."""
    seed = torch.Generator().seed() if seed is None else seed
    if not isinstance(seed, Sequence):  # integers hash alike in every process
        seed = [hash((seed, prompts[:row].count(prompt), *prompt)) for row, prompt in enumerate(prompts)]
    return [torch.Generator(device).manual_seed(each) for each in seed]


def _steps_per_read(device: torch.device) -> int:
    return 1 if device.type == "cpu" else 8


def _new_cache(model: Decoder, windows: list[Tensor], more: int, device: torch.device) -> list[KVCache]:
    longest = max(map(len, windows))
    padding = [longest - len(window) for window in windows]
    starts = torch.tensor(padding, device=device) if any(padding) else None
    return [KVCache(longest + more, starts) for _ in model.layers]


def next_logits(
    model: Decoder, tokens: Tensor, cache: list[KVCache], pictures: tuple[Sequence[Shown], ...] = ()
) -> Tensor:
    batch = CountedBatch(tokens, tokens, counts=Counts(0, 0), pictures=pictures)
    return model._logits(model.run_blocks(model.embed(tokens), tokens, None, cache, batch)[0][:, -1])


def _without_ended(rows: list[int], has_ended: list[bool], cache: list[KVCache], device: torch.device) -> list[int]:
    """Drop the rows that have ended. The last rows take their places, so that little of the cache moves."""
    going = [place for place, row in enumerate(rows) if not has_ended[row]]
    if len(going) == len(rows):
        return rows
    gaps = [place for place in range(len(going)) if has_ended[rows[place]]]
    moves = dict(zip(gaps, reversed(going), strict=False))
    targets, sources = torch.tensor([gaps, list(moves.values())], dtype=torch.long, device=device)
    for layer in cache:
        layer.shrink(len(going), sources, targets)
    return [rows[moves.get(place, place)] for place in range(len(going))]


def sample(
    logits: Tensor, temperature: float, top_k: int, top_p: float, generators: Sequence[torch.Generator]
) -> Tensor:
    """Draw tokens [rows, 1] from logits [rows, vocabulary]. Tokens that tie with the last one allowed are allowed too.

    Nothing here waits for the device, and even the NaN of a model that has diverged gives a valid token.
    """
    if temperature == 0:
        return logits.argmax(dim=-1, keepdim=True)
    logits = logits.float()
    logits = (logits - logits.amax(dim=-1, keepdim=True)).div_(max(temperature, 1e-30))  # float32 must not see a 0
    noise = torch.empty_like(logits)
    for row, generator in zip(noise, generators, strict=True):
        row.uniform_(1e-30, 1, generator=generator)
    # With Gumbel noise added, the largest logit is a sample. Unlike a search in running sums, rounding seldom moves it.
    scores = logits - noise.log_().neg_().log_()
    if top_k or top_p < 1:
        best = logits.topk(min(top_k, logits.shape[1])).values if top_k else _descending(logits)
        last = (best.softmax(dim=-1).cumsum(dim=-1)[:, :-1] < top_p).sum(dim=-1, keepdim=True)
        scores.masked_fill_(logits < best.gather(-1, last), -torch.inf)
    return scores.argmax(dim=-1, keepdim=True)


def _descending(values: Tensor) -> Tensor:
    if values.is_cpu:  # NumPy's sort is vectorised, and many times as fast
        return torch.from_numpy(np.sort(values.numpy())).flip(-1)
    return values.sort(descending=True).values
