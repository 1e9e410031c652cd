"""Formulas that decide which settings are worth a dry run, and in what order. No reported memory comes from them."""

from minilm.config import Config, ModelConfig
from minilm.config.settings import model_config
from minilm.targets import Target

NODE = 8  # devices
_BETWEEN_NODES = 50e9  # bytes a second for each device
_BEST_SHARE, _HALF_SPEED_TOKENS = 0.5, 1024
_RECOMPUTING = {"none": 0, "selective": 0.12, "full": 0.3}
_HIDDEN = 0.5


def assumptions(target: Target) -> str:
    return (
        f"Step times are estimates, for ranking. They assume {_BEST_SHARE:.0%} of {target.flops / 1e12:g} TFLOP/s, and "
        f"half that at {_HALF_SPEED_TOKENS:,} tokens a micro-batch; {_RECOMPUTING['selective']:.0%} and "
        f"{_RECOMPUTING['full']:.0%} more work for selective and full recomputation; links of {target.link / 1e9:g} "
        f"GB/s within a node of {NODE} and {min(target.link, _BETWEEN_NODES) / 1e9:g} between nodes; and "
        f"{_HIDDEN:.0%} of the communication hidden behind computation."
    )


def step_seconds(config: Config, target: Target) -> float:
    """`config` has nothing left to derive, and a `world_size`."""
    shape, ranks, tokens = model_config(config), config.world_size or 1, config.batch_size * config.max_seq_len
    work = _micro_steps(config) * tokens * shape.flops_per_token * (1 + _RECOMPUTING[config.recompute])
    rate = target.flops * _BEST_SHARE * tokens / (tokens + _HALF_SPEED_TOKENS)
    # For each parameter: DDP's all-reduce of float32; FSDP's two gathers and a reduce-scatter in each micro-step.
    sent = 8 if config.parallel == "ddp" else _micro_steps(config) * (2 * _width(config) + 4)
    link = target.link if ranks <= NODE else min(target.link, _BETWEEN_NODES)
    return work / rate + (1 - _HIDDEN) * sent * sum(_parameters(shape)) * (ranks - 1) / ranks / link


def least_bytes(config: Config) -> int:
    """Below the peak, so that what it rules out would not have fitted."""
    shape, ranks, width = model_config(config), config.world_size or 1, _width(config)
    (in_blocks, outside), shards = _parameters(shape), ranks if config.parallel == "fsdp" else 1
    gradients = 4 * (in_blocks + outside) // shards
    state = (8 * in_blocks + 4 * in_blocks * (config.optimizer == "adamw") + 12 * outside) // shards

    dim, kv_dim, ffn_dim = shape.dim, shape.n_kv_heads * shape.head_dim, shape.ffn_dim * shape.mlps_per_token
    kept = {"none": 6 * dim + 2 * kv_dim + 2 * ffn_dim, "selective": 3 * dim + ffn_dim, "full": dim}[config.recompute]
    tokens = config.batch_size * config.max_seq_len
    passing = width * tokens * kept * shape.n_layers + 4 * shape.vocab_size * (dim + 2 * min(tokens, dim))  # the loss
    if shards > 1:
        passing += width * (outside + in_blocks // shape.n_layers)  # gathered
    gradients_stay = _micro_steps(config) > 1 or ranks > shards
    return state + (gradients + passing if gradients_stay else max(gradients, passing))


def _micro_steps(config: Config) -> int:
    return (config.global_batch_size or 0) // (config.batch_size * (config.world_size or 1))


def _width(config: Config) -> int:
    return 4 if config.dtype == "float32" else 2


def _parameters(shape: ModelConfig) -> tuple[int, int]:
    """The matrices' in the blocks, and outside them."""
    mlps = shape.n_experts + shape.n_shared_experts if shape.use_moe else 1
    block = shape.dim * (2 * shape.dim + 2 * shape.n_kv_heads * shape.head_dim + 3 * mlps * shape.ffn_dim)
    return shape.n_layers * block, shape.vocab_size * shape.dim * (1 if shape.tie_embeddings else 2)
