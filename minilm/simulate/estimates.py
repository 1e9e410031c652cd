"""Formulas that decide which settings are worth a dry run, and in what order. No reported memory comes from them."""

import math

from minilm.config.hardware import Target
from minilm.config.model import ModelConfig
from minilm.config.spec import Spec

NODE = 8  # devices
_BETWEEN_NODES = NODE * 50e9  # bytes a second. Rings leave a node side by side, each by one device's own adapter
_BEST_MFU, _HALF_SPEED_TOKENS = 0.5, 1024
_RECOMPUTING = {"none": 0, "selective": 0.12, "full": 0.3}
_HIDDEN = 0.5
_IN_FLOAT32 = 0.5  # TF32 has half the rate


def assumptions(target: Target) -> str:
    return (
        f"Step times are estimates. They assume {_BEST_MFU:.0%} of {target.flops / 1e12:g} TFLOP/s, and "
        f"half that at {_HALF_SPEED_TOKENS:,} tokens a micro-batch; {_RECOMPUTING['selective']:.0%} and "
        f"{_RECOMPUTING['full']:.0%} more work for selective and full recomputation; links of {target.link / 1e9:g} "
        f"GB/s within a node of {NODE} and {min(target.link, _BETWEEN_NODES) / 1e9:g} between nodes; and "
        f"{_HIDDEN:.0%} of the communication hidden behind computation."
    )


def step_seconds(spec: Spec, target: Target) -> float:
    shape, layout = spec.model, spec.layout
    micro_steps, tokens = spec.micro_steps, spec.batch_size * shape.max_seq_len // layout.cp
    work = tokens * shape.flops_per_token * (1 + _RECOMPUTING[spec.config.recompute]) / (layout.tp * layout.pp)
    rate = target.flops * _BEST_MFU * tokens / (tokens + _HALF_SPEED_TOKENS)
    rate *= _IN_FLOAT32 if spec.dtype == "float32" and not target.hardware.is_host else 1
    link = target.link if layout.world_size <= NODE else min(target.link, _BETWEEN_NODES)
    bubble = (layout.pp - 1) * layout.pp / layout.stages  # in micro-steps
    return (micro_steps + bubble) * work / rate + (1 - _HIDDEN) * bytes_sent(spec) / link


def bytes_sent(spec: Spec) -> float:
    """Estimate the mean bytes that a rank sends in a step, with ring collectives. Omit Muon and recomputation."""
    shape, layout, width, micro_steps = spec.model, spec.layout, _bytes_per_value(spec), spec.micro_steps
    tp, cp, ep, pp, shards = layout.tp, layout.cp, layout.ep, layout.pp, layout.shard_size
    hidden = micro_steps * spec.batch_size * shape.max_seq_len * shape.dim * width / cp  # all of a step's, at one place
    layers, (in_blocks, outside, in_experts) = shape.n_layers / pp, _parameters(shape)
    spread, holders = in_experts * (ep > 1), layout.expert_shards

    def others(ranks: int) -> float:
        return 1 - 1 / ranks

    def data_parallel(parameters: float, shards: int, replicas: int, regathered: float) -> float:
        gathers = 1 if layout.zero2 else micro_steps * (1 + regathered)
        scattered = others(shards) * (gathers * width + micro_steps * 4)
        return parameters * (scattered + 2 * others(replicas) * 4 / shards)

    replicas, regathered = layout.dp_cp // shards, 1 - 1 / layers  # the last block stays gathered
    data = data_parallel(in_blocks - spread, shards, replicas, regathered) + data_parallel(outside, shards, replicas, 0)
    experts = data_parallel(spread / ep, holders // ep, layout.stage_ranks // holders, regathered)
    sparse = len(shape.moe_layers) / pp
    has_two_ends = layout.holder(layout.stages - 1) > 0
    tied_gradient = 2 * 4 * outside / (pp * tp * shards) if has_two_ends and shape.tie_embeddings else 0

    per_head = hidden / tp * layers * shape.attention_dim / shape.dim
    kv_heads = math.lcm(shape.n_kv_heads // tp, cp) * tp
    context = others(cp) * per_head * 4 * (shape.n_heads + kv_heads)
    if layout.cp_method == "ring":  # keys and values go round twice, and their gradients once, in float32
        context = per_head * 2 * shape.n_kv_heads * (2 * (cp - 1) + cp * 4 / width)
    halves = 2 * layers - sparse * (ep > 1 and not shape.n_shared_experts)  # each has a gather and a scatter, and back
    crossings = layout.stages - 1 - (layout.pp_schedule == "dualpipev")
    by_axis = {
        "data": (data / tp + experts) / pp,
        "tp": others(tp) * hidden * 4 * (halves + 1 / pp),
        "cp": context,
        "ep": others(ep) * hidden / tp * sparse * 4 * shape.experts_per_token,
        "pp": 2 * crossings / pp * hidden / tp + tied_gradient,
    }
    return sum(by_axis.values())


def least_bytes(spec: Spec) -> int:
    """Return a lower bound on the peak memory, so that settings that it rules out would not have fitted."""
    shape, layout, width = spec.model, spec.layout, _bytes_per_value(spec)
    (in_blocks, outside, in_experts), tp, pp, shards = _parameters(shape), layout.tp, layout.pp, layout.shard_size
    # Count the average stage, since the fullest holds at least as much.
    held = ((in_blocks - in_experts) // (shards * tp) + in_experts // layout.expert_shards) // pp
    held_outside = outside // (shards * tp * pp)
    gradients = 4 * (held + held_outside)
    state = 8 * held + 4 * held * (spec.config.optimizer == "adamw") + 12 * held_outside
    if spec.config.lora_rank:  # the adapters are small
        gradients, state = 0, (held // 2 if spec.config.quantize == "nf4" else width * held) + width * held_outside

    dim, kv_dim, ffn_dim = shape.dim, shape.n_kv_heads * shape.head_dim, shape.mlp_width(shape.experts_per_token)
    ffn_dim //= shape.n_layers
    kept = {"none": 6 * dim + 2 * kv_dim + 2 * ffn_dim, "selective": 3 * dim + ffn_dim, "full": dim}[
        spec.config.recompute
    ]
    tokens = spec.batch_size * shape.max_seq_len // layout.cp
    head_gradient = 0 if spec.config.lora_rank else dim
    in_the_loss = 4 * shape.vocab_size * (head_gradient + 2 * min(tokens, dim))
    passing = width * tokens * kept * shape.n_layers + in_the_loss
    if shards > 1:  # what is gathered
        blocks = in_blocks - in_experts + in_experts // layout.ep
        gathered = blocks if layout.zero2 else blocks // shape.n_layers
        passing += width * outside + (gathered // 2 if spec.config.quantize == "nf4" else width * gathered)
    passing //= tp * pp
    gradients_stay = spec.micro_steps > 1 or (layout.dp_cp > 1 and not layout.divides_weights)
    return state + (gradients + passing if gradients_stay else max(gradients, passing))


def _bytes_per_value(spec: Spec) -> int:
    return 4 if spec.dtype == "float32" else 2


def _parameters(shape: ModelConfig) -> tuple[int, int, int]:
    """Count the parameters in the blocks, those outside them, and those of the former that are in routed experts."""
    in_experts = 3 * shape.dim * shape.ffn_dim * shape.n_experts * len(shape.moe_layers)
    outside = shape.vocab_size * shape.dim * (1 if shape.tie_embeddings else 2)
    return shape.parameters - outside, outside, in_experts
