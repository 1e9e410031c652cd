"""`python -m bench.sampling`: minilm and `transformers`' `generate` sample in turn, from the same float32 weights."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from bench.timing import seconds, show, spread
from minilm import Config, Decoder, load
from minilm.config.model import model_config
from minilm.model.generate import generate_rows
from minilm.model.layers import Kernels, use_kernels
from minilm.pretrained.huggingface import to_config
from minilm.runtime.devices import describe, find_device, tune_process

SMOLLM2_135M = "--vocab_size 49152 --dim 576 --n_layers 30 --n_heads 9 --n_kv_heads 3 --ffn_dim 1536 --no_qk_norm"
TEMPERATURE, PROMPT_TOKENS = 0.8, 16


def both_models(name: str | None, device: torch.device) -> tuple[Decoder, Any]:
    if name:
        theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return load(name, str(device))[0], theirs.to(device)
    shape = model_config(Config.from_args(SMOLLM2_135M.split()))
    with device:
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**to_config(shape)))
    with torch.device("meta"):
        ours = Decoder(shape)
    ours.to_empty(device=device).load_state_dict(theirs.model.state_dict())
    use_kernels(ours, Kernels.fastest(describe(device), "float32"))
    return ours, theirs.eval()


def contestants(ours: Decoder, theirs: Any, rows: int, top_p: float) -> list[Callable[[int], object]]:
    """Return two functions that sample so many tokens for each row. No token stops a row, so both do equal work."""
    vocab_size, context = ours.config.vocab_size, ours.config.max_seq_len
    ids = torch.randint(vocab_size, (rows, PROMPT_TOKENS), device=theirs.device)
    prompts = ids.tolist()
    theirs.generation_config = transformers.GenerationConfig(
        do_sample=True, temperature=TEMPERATURE, top_k=0, top_p=top_p
    )
    theirs.config.eos_token_id = None
    return [
        lambda tokens: list(generate_rows(ours, prompts, vocab_size, tokens, TEMPERATURE, 0, top_p, context=context)),
        lambda tokens: theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens).tolist(),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or folder; by default random weights of SmolLM2-135M's shape")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 32], help="the sizes of the batches")
    parser.add_argument("--tokens", type=int, default=32, help="to sample for each prompt")
    parser.add_argument("--top_p", type=float, default=0.95)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="of the CPU")
    options = parser.parse_args()
    tune_process()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    device = find_device(options.device)
    models = both_models(options.model, device)
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}; median (least to most)")
    print("| Prompts | minilm, tokens/s | transformers, tokens/s | Ratio |\n|--:|--:|--:|--:|")
    for rows in options.prompts:
        both = contestants(*models, rows, options.top_p)
        for each in both:
            each(2)  # to warm up
        rounds = [[seconds(partial(each, options.tokens), device) for each in both] for _ in range(options.rounds)]
        speeds = [
            show(spread([rows * options.tokens / took for took in own]), ".1f") for own in zip(*rounds, strict=True)
        ]
        print(f"| {rows} | {' | '.join(speeds)} | {show(spread([theirs / ours for ours, theirs in rounds]))} |")


if __name__ == "__main__":
    main()
