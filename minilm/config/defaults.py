"""What a new run on an accelerator takes where the user has said nothing. On a CPU the settings' own defaults stand."""

import math
from dataclasses import replace
from typing import Any

from minilm.config.hardware import Hardware
from minilm.config.model import model_config
from minilm.config.settings import Config, has_no_batch_flag, is_given
from minilm.config.spec import epoch_limit

_INTERVALS = {"eval_interval": "5m", "save_interval": "10m"}  # a step may take a millisecond, or a minute
_ENOUGH_STEPS = 1000
_SMALLEST_BATCH = 2048  # tokens


def device_defaults(config: Config, hardware: Hardware, epoch_tokens: int | None = None) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    if not hardware.is_host:
        chosen = {name: time for name, time in _INTERVALS.items() if not is_given(config, name)}
    if has_no_batch_flag(config) and config.stage != "pretrain":
        from minilm.config.tuning import default_batch

        chosen |= default_batch(config, epoch_tokens)
    elif has_no_batch_flag(config) and hardware.has_caching_allocator:
        chosen["global_batch_size"] = _global_batch_size(config, epoch_tokens)
    return chosen


def with_defaults(config: Config, chosen: dict[str, Any]) -> Config:
    """A global batch that the user did not choose has to work at any number of processes."""
    return replace(config, **chosen, _batch_may_be_padded=config._batch_may_be_padded or "global_batch_size" in chosen)


def _global_batch_size(config: Config, epoch_tokens: int | None) -> int:
    """The power of two of sequences that is nearest to parameters^(2/3) tokens.

    That is about what DeepSeek LLM's fit of the best batch (Bi et al., 2024) gives at 20 tokens a parameter.
    """
    length = config.max_seq_len
    sequences = 2 ** max(0, round(math.log2(model_config(config).parameters ** (2 / 3) / length)))
    tokens = min((epoch_tokens or 0) * (epoch_limit(config) or 0) or math.inf, config.max_tokens or math.inf)
    steps = min(_ENOUGH_STEPS, config.max_steps or _ENOUGH_STEPS)
    while sequences > 1 and sequences * length > max(tokens / steps, 2 * _SMALLEST_BATCH - 1):
        sequences //= 2
    return min(sequences, 1 << 20)
