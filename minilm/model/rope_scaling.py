"""RoPE for a longer context than the model was first trained on.

A pair of features that turned many times within the original context keeps its frequency. One that hardly turned would
meet new angles, so it is slowed by `rope_factor`. Llama 3 and YaRN (Peng et al., 2023) blend the two differently.
"""

import math

import torch
from torch import Tensor

from minilm.config.model import ModelConfig


def scale(frequencies: Tensor, config: ModelConfig) -> Tensor:
    factor, length = config.rope_factor, config.rope_original_len
    slow, fast = config.rope_slow_turns, config.rope_fast_turns
    assert factor and length and slow and fast
    if config.rope_scaling == "llama3":
        turns = frequencies * length / (2 * math.pi)
        slowed = (fast - turns) / (fast - slow)
    else:

        def pair_that_makes(turns: float) -> float:
            return config.rotary_dim / 2 * math.log(length / (2 * math.pi * turns), config.rope_theta)

        first = max(math.floor(pair_that_makes(fast)), 0)
        last = min(math.ceil(pair_that_makes(slow)), config.rotary_dim - 1)
        slowed = (torch.arange(len(frequencies), device=frequencies.device) - first) / (last - first or 1e-3)
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1))
