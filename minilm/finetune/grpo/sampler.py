"""Sampling from the model that is being trained."""

from collections.abc import Collection, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from minilm.finetune.lora import add_adapters
from minilm.model.attention import KVCache
from minilm.model.decoder import Decoder
from minilm.model.generate import generate_rows, next_logits, sample
from minilm.model.layers import use_kernels
from minilm.trainer.step import TrainState

_AT_ONCE = 64  # answers, which bounds the cache


class Sampler:
    """A whole, plain model with the present weights in the run's dtype. Every rank must construct this.

    FSDP gathers the weights once, and not for each token. So a rank can stop when its own answers have ended.
    """

    @torch.no_grad()
    def __init__(self, state: TrainState) -> None:
        self._spec, trained, dtype = state.spec, state.model, getattr(torch, state.spec.dtype)
        with torch.device("meta"):
            self._model = Decoder(self._spec.model)
        if self._spec.config.lora_rank:
            add_adapters(self._model, self._spec)
        for name, weight in (dict(trained.module.named_buffers()) | trained.parameters).items():
            is_cast = weight.requires_grad and not name.endswith(".gate.weight")  # a router computes in float32
            weight = weight.detach().to(dtype) if is_cast else weight.detach()
            weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
            owner, _, attribute = name.rpartition(".")
            value = nn.Parameter(weight, requires_grad=False) if name in trained.parameters else weight
            setattr(self._model.get_submodule(owner), attribute, value)
        self._model.compute_dtype = dtype
        use_kernels(self._model, trained.module.loss.kernels)  # type: ignore[union-attr, arg-type]

    def answers(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], vocab_size: int, stops: Collection[int]
    ) -> list[list[int]]:
        """Sample an answer to each prompt, from the whole distribution. One that stops ends with its stop token."""
        config, found = self._spec.config, []
        for start in range(0, len(prompts), _AT_ONCE):
            own = slice(start, start + _AT_ONCE)
            steps = generate_rows(
                self._model,
                prompts[own],
                vocab_size,
                config.max_new_tokens or 0,
                config.temperature,
                seed=seeds[own],
                context=config.max_seq_len,
                stops=stops,
            )
            for row in zip(*steps, strict=True):
                end = next((place + 1 for place, token in enumerate(row) if token in stops), len(row))
                found.append(list(row[:end]))
        return found

    @torch.no_grad()
    def rehearse(self) -> None:
        """Take the memory that the longest prompts and their answers would, for a dry run."""
        spec, config = self._spec, self._spec.config
        rows = min(_AT_ONCE, spec.micro_steps * spec.batch_size * config.num_generations)
        tokens = torch.zeros(rows, max(1, config.max_seq_len + 1 - (config.max_new_tokens or 0)), dtype=torch.long)
        cache = [KVCache(config.max_seq_len + 1, torch.zeros(rows, dtype=torch.long)) for _ in self._model.layers]
        sample(next_logits(self._model, tokens, cache), config.temperature, 0, 1, [torch.Generator()] * rows)
