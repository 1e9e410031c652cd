"""`--sample_prompt`: what the model writes at each evaluation."""

from typing import Any

from minilm.model.generate import generate_rows
from minilm.run.job import Job
from minilm.trainer.step import TrainState

_TOKENS = 64


def write_samples(job: Job, state: TrainState, prompts: list[list[int]]) -> list[dict[str, Any]]:
    """Continue the prompts. Every rank must call this.

    The seed is always the same, so what differs between two samples comes from the model.
    """
    spec, tokenizer, stops = job.spec, job.tokenizer, job.stops
    # Ranks that share weights must call the model equally often, so none stops early.
    steps = generate_rows(
        state.model.module,
        prompts,
        tokenizer.vocab_size,
        _TOKENS,
        0.8,
        top_p=0.95,
        seed=0,
        context=spec.model.max_seq_len,
    )
    with state.runtime.seeded(spec.config.seed, 0):  # a custom layer may draw random numbers even in evaluation
        rows = list(zip(*steps, strict=True))
    samples = []
    for prompt, ids, row in zip(spec.config.sample_prompt, prompts, rows, strict=True):
        end = next((place for place, token in enumerate(row) if token in stops), len(row))
        samples.append({"step": state.step, "prompt": prompt, "text": "".join(tokenizer.decode_stream(ids, row[:end]))})
    return samples
