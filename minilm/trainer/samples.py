"""`--sample_prompt`: what the model writes at each evaluation."""

from typing import Any

from minilm.model.generate import generate_rows
from minilm.run.setup import Setup
from minilm.trainer.step import TrainState

_TOKENS = 64


def write_samples(setup: Setup, state: TrainState) -> list[dict[str, Any]]:
    """Collective. The seed is always the same, so what differs between two samples comes from the model."""
    spec, tokenizer, packer = setup.spec, setup.tokenizer, setup.packer
    stops = [tokenizer.eos_id]
    if hasattr(packer, "encoder"):  # in fine-tuning a prompt is the user's message
        prompts = [packer.encoder.prompt([{"role": "user", "content": each}]) for each in spec.sample_prompt]
        stops.append(tokenizer.entries()[packer.encoder.template.end_token])
    else:
        prompts = [tokenizer.encode_prompt(each) for each in spec.sample_prompt]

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
    with state.runtime.seeded(spec.seed, 0):  # a researcher's layer may draw numbers even in evaluation
        rows = list(zip(*steps, strict=True))
    samples = []
    for prompt, ids, row in zip(spec.sample_prompt, prompts, rows, strict=True):
        end = next((place for place, token in enumerate(row) if token in stops), len(row))
        samples.append({"step": state.step, "prompt": prompt, "text": "".join(tokenizer.decode_stream(ids, row[:end]))})
    state.runtime.on_rank(0, lambda: setup.folder.add_samples(samples))
    return samples
