"""The defaults that depend on the stage and on the device. On a CPU, pretraining keeps those of `Config`."""

import math

from minilm.config.hardware import Hardware
from minilm.config.model import model_config
from minilm.config.settings import SETTINGS, Config, Layer, has_no_batch_flag, is_given, with_defaults
from minilm.errors import InputError
from minilm.leaves import STAGES

_INTERVALS = {"eval_interval": "5m", "save_interval": "10m"}  # a step may take a millisecond, or a minute
_ENOUGH_STEPS = 1000
_SMALLEST_BATCH = 2048  # tokens


def with_stage_defaults(config: Config) -> Config:
    """Fill in the stage's defaults, and refuse any setting that belongs only to other stages."""
    stage = STAGES[config.stage]
    for name in sorted(SETTINGS.keys() - stage.flags):
        owners, value = [f"`minilm {each}`" for each in STAGES if name in STAGES[each].flags], getattr(config, name)
        if owners and is_given(config, name) and value not in (SETTINGS[name].default, []):
            raise InputError(f"--{'no_' * (value is False)}{name} belongs to {' and '.join(owners)}; omit it")
    return with_defaults(config, Layer.TASK, stage.defaults)


def with_device_intervals(config: Config, hardware: Hardware) -> Config:
    return config if hardware.is_host else with_defaults(config, Layer.DEVICE, _INTERVALS)


def with_device_batch(config: Config, hardware: Hardware, epoch_tokens: int | None = None) -> Config:
    if not has_no_batch_flag(config) or not hardware.has_caching_allocator:
        return config
    return with_defaults(config, Layer.DEVICE, {"global_batch_size": _global_batch_size(config, epoch_tokens)})


def _global_batch_size(config: Config, epoch_tokens: int | None) -> int:
    """Return the number of sequences, a power of two, nearest to parameters^(2/3) tokens, or fewer on little data.

    That is about what DeepSeek LLM's fit of the best batch (Bi et al., 2024) gives at 20 tokens a parameter.
    """
    length = config.max_seq_len
    sequences = 2 ** max(0, round(math.log2(model_config(config).parameters ** (2 / 3) / length)))
    epoch = epoch_tokens or math.inf
    # Steps say nothing of tokens until the batch is chosen, so without a length in tokens the run counts as one pass.
    tokens = min(filter(None, [config.epochs and config.epochs * epoch, config.max_tokens]), default=epoch)
    steps = min(_ENOUGH_STEPS, config.max_steps or _ENOUGH_STEPS)
    largest = min(epoch, max(tokens / steps, 2 * _SMALLEST_BATCH - 1))
    while sequences > 1 and sequences * length > largest:
        sequences //= 2
    return min(sequences, 1 << 20)
