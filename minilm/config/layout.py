"""How a job's processes divide the model and the batch. It needs no torch, so a bad layout is refused at once."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from minilm.config.model import ModelConfig, divisors, model_config
from minilm.config.settings import DEGREES, Config, Layer, layer_of, may_pad_batch
from minilm.errors import InputError


@dataclass(frozen=True)
class Layout:
    """The degrees of parallelism. Ranks count through tp, cp, dp, then pp, so the busiest links join neighbours."""

    world_size: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1  # takes no ranks of its own: it divides the experts among the ranks of a pipeline stage
    pp: int = 1
    shard_size: int = 1  # how many of the `dp_cp` ranks hold one copy of the weights between them
    zero2: bool = False  # sharded weights stay gathered for a whole step
    cp_method: str = "ulysses"
    pp_schedule: str = "1f1b"

    @property
    def dp(self) -> int:
        """The data-parallel degree: into how many parts the global batch is cut."""
        return self.dp_cp // self.cp

    @property
    def dp_cp(self) -> int:
        """The number of ranks that compute with the same weights, and average their gradients."""
        return self.stage_ranks // self.tp

    @property
    def stage_ranks(self) -> int:
        return self.world_size // self.pp

    @property
    def divides_weights(self) -> bool:
        """Whether the weights are divided among the ranks, so that no rank holds them all."""
        return max(self.tp, self.ep, self.pp, self.shard_size) > 1

    @property
    def axes(self) -> dict[str, int]:
        """The degree of each axis that is in use, other than data parallelism."""
        return {name: getattr(self, name) for name in ("tp", "cp", "ep", "pp") if getattr(self, name) > 1}

    def dp_rank(self, rank: int) -> int:
        return rank % self.stage_ranks // (self.tp * self.cp)

    @property
    def expert_shards(self) -> int:
        """The number of ranks that share one copy of the experts. Under `ep`, the ranks of `tp` hold whole experts."""
        return self.shard_size * self.tp if self.shard_size > 1 or self.ep == 1 else self.ep

    def pp_rank(self, rank: int) -> int:
        return rank // self.stage_ranks

    @property
    def stages(self) -> int:
        return self.pp if self.pp_schedule == "1f1b" else 2 * self.pp

    def holder(self, stage: int) -> int:
        """Return the `pp_rank` that holds a stage. DualPipeV places stages in a V, and the others round-robin."""
        return min(stage, self.stages - 1 - stage) if self.pp_schedule == "dualpipev" else stage % self.pp

    def layers(self, pp_rank: int, n_layers: int) -> dict[int, range]:
        """Return a rank's layers by stage. Extra layers go to the first stages, since the last computes the loss."""
        each, extra = divmod(n_layers, self.stages)
        own = [stage for stage in range(self.stages) if self.holder(stage) == pp_rank]
        return {at: range(at * each + min(at, extra), (at + 1) * each + min(at + 1, extra)) for at in own}

    def micro_steps_from(self, least: int) -> int:
        """Return the smallest number of micro-batches, at least `least`, that the pipeline's schedule accepts."""
        if self.pp_schedule == "interleaved":
            return self.pp * math.ceil(least / self.pp)
        return max(least, self.stages)

    def micro_batch_sizes(self, sequences: int) -> list[int]:
        """Return the micro-batch sizes that divide a rank's `sequences` and suit the pipeline's schedule."""
        return [size for size in divisors(sequences) if self.micro_steps_from(sequences // size) * size == sequences]

    def __str__(self) -> str:
        ways = {"cp": self.cp_method, "pp": self.pp_schedule}
        parts = [f"{axis} {size} {ways.get(axis, '')}" for axis, size in self.axes.items()]
        parts = [part.removesuffix(Layout.cp_method).removesuffix(Layout.pp_schedule).strip() for part in parts]
        if self.dp_cp > 1:
            name = "ddp" if self.shard_size == 1 else "zero2" if self.zero2 else "fsdp"
            groups = f" in groups of {self.shard_size}" if 1 < self.shard_size < self.dp_cp else ""
            parts.insert(0, f"{name} over {self.dp_cp} processes{groups}")
        return ", ".join(parts) or "one process"


def layout_of(config: Config, world_size: int) -> Layout:
    shape = model_config(config)
    degrees = {name: getattr(config, name) for name in DEGREES}
    problem = _problem(config, shape, world_size, degrees)
    if problem:
        raise InputError(f"{problem}; {_nearest(config, shape, world_size, degrees)}")
    return _layout(config, world_size, **degrees)


def _layout(config: Config, world_size: int, shard_size: int | None, tp: int, cp: int, ep: int, pp: int) -> Layout:
    shard_size = shard_size or (1 if config.parallel == "ddp" else world_size // (tp * pp))
    ways = config.cp_method if cp > 1 else Layout.cp_method, config.pp_schedule if pp > 1 else Layout.pp_schedule
    return Layout(world_size, tp, cp, ep, pp, shard_size, config.parallel == "zero2", *ways)


def _problem(config: Config, shape: ModelConfig, world_size: int, degrees: dict[str, Any]) -> str | None:
    tp, cp, ep, pp = (degrees[name] for name in ("tp", "cp", "ep", "pp"))
    if world_size % (tp * cp * pp):
        flags = " ".join(f"--{name} {degrees[name]}" for name in ("tp", "cp", "pp") if degrees[name] > 1)
        return f"{flags} takes a multiple of {tp * cp * pp} processes, not {world_size}"
    layout = _layout(config, world_size, **degrees)
    shards, dp_cp = layout.shard_size, layout.dp_cp
    holders = tp * (shards if shards > 1 else dp_cp)
    is_ring, length, heads = layout.cp_method == "ring", shape.max_seq_len, shape.n_heads // tp
    split_width = shape.ffn_dim * (shape.n_shared_experts if ep > 1 else 1)
    dense_width = shape.intermediate_size or 0
    two_each = f" with two stages for each rank under {layout.pp_schedule}" if layout.stages > pp else ""
    rules = [
        (dp_cp % shards, f"--shard_size {shards} does not divide the {dp_cp} data-parallel rank(s)"),
        (shape.n_kv_heads % tp, f"--tp {tp} does not divide n_kv_heads {shape.n_kv_heads}"),
        (split_width % tp, f"--tp {tp} does not divide ffn_dim {shape.ffn_dim}"),
        (dense_width % tp, f"--tp {tp} does not divide intermediate_size {dense_width}"),
        (shape.vocab_size < tp * tp, f"--tp {tp} is too many for vocab_size {shape.vocab_size}"),
        (heads % cp and not is_ring, f"--cp {cp} does not divide a rank's {heads} head(s) (--cp_method ring need not)"),
        (length % (tp * cp), f"tp x cp = {tp * cp} does not divide max_seq_len {length}"),
        (length % (2 * cp) and is_ring, f"a ring's 2 x cp = {2 * cp} chunks do not divide max_seq_len {length}"),
        (shape._vision and tp * pp > 1, "a model that sees takes neither --tp nor --pp"),
        (config.eval_tasks and tp * cp * pp > 1, "--eval_tasks works with none of --tp, --cp and --pp"),
        (ep > 1 and not shape.use_moe, f"--ep {ep} needs --use_moe"),
        (shape.n_experts % ep, f"--ep {ep} does not divide n_experts {shape.n_experts}"),
        (holders % ep, f"--ep {ep} does not divide the {holders} rank(s) that it spreads experts over"),
        (layout.stages > shape.n_layers, f"--pp {pp}{two_each} exceeds n_layers {shape.n_layers}"),
    ]
    return next((message for broken, message in rules if broken), None)


def _nearest(config: Config, shape: ModelConfig, world_size: int, given: dict[str, Any]) -> str:
    """Return advice that names the nearest valid layout.

    It changes the fewest degrees by the smallest factors. In a tie the larger degrees win, as they need less memory.
    """
    used = {name: size for name, size in given.items() if size != DEGREES[name]}

    def distance(sizes: dict[str, int]) -> tuple[int, float, int]:
        factors = [abs(math.log(sizes[name] / size)) for name, size in used.items()]
        return sum(map(bool, factors)), round(sum(factors), 6), -math.prod(sizes.values())

    def candidates(size: int) -> list[int]:
        """Return only the divisors near `size`, since five axes of a large job have millions of combinations."""
        by_distance = sorted(divisors(world_size), key=lambda divisor: abs(math.log(divisor / size)))
        return sorted({1, *by_distance[: int(20_000 ** (1 / len(used)))]})

    choices = (dict(zip(used, sizes, strict=True)) for sizes in product(*map(candidates, used.values())))
    valid = [sizes for sizes in sorted(choices, key=distance) if not _problem(config, shape, world_size, given | sizes)]
    flags = valid[0]
    for sizes in valid:  # prefer one under which the batch divides too
        with suppress(InputError):
            layout = _layout(config, world_size, **given | sizes)
            micro, _ = batch_sizes(config, layout, at_most=config.batch_size)
            per_rank = (config.global_batch_size or 0) // layout.dp
            flags = sizes | ({"batch_size": micro} if per_rank % config.batch_size else {})
            break
    return f"the nearest layout for {world_size} process(es) is " + " ".join(f"--{k} {v}" for k, v in flags.items())


def batch_sizes(config: Config, layout: Layout, at_most: int | None = None) -> tuple[int, int]:
    """Return the sequences in a rank's micro-batch, and those in an optimizer step over all ranks.

    With `at_most`, the micro-batch is the largest up to that which divides the step, whatever `batch_size` says.
    """
    micro = at_most or config.batch_size
    if may_pad_batch(config) and config.global_batch_size and config.accumulation_steps is None:
        return _padded_micro_batch(micro, config.global_batch_size, layout), config.global_batch_size
    # A file or a parent run has to work at any number of processes, so its micro-batch may shrink too.
    may_shrink = bool(at_most) or layer_of(config, "batch_size") in (Layer.FILE, Layer.PARENT)
    micro, total = _sizes_as_given(config, micro, layout.dp, may_shrink)
    per_rank = total // layout.dp
    sizes = [size for size in layout.micro_batch_sizes(per_rank) if size <= micro]
    if not sizes:
        steps = layout.micro_steps_from(math.ceil(per_rank / micro))
        total = math.ceil(layout.micro_steps_from(per_rank) / micro) * micro * layout.dp
        total = total if layout.micro_batch_sizes(total // layout.dp) else steps * micro * layout.dp
        more = f"--global_batch_size {total}" if config.global_batch_size else f"--accumulation_steps {steps}"
        needs = "a sequence for each stage"
        if layout.pp_schedule != "1f1b":
            needs = f"{layout.stages} sequences" if layout.pp_schedule == "dualpipev" else f"a multiple of {layout.pp}"
            needs = f"{needs} under {layout.pp_schedule}"
        raise InputError(f"--pp {layout.pp} needs {needs}, but gets {per_rank} sequence(s) a step; use {more}")
    return max(sizes), total  # any cut of a batch gives the same gradient


def _padded_micro_batch(largest: int, total: int, layout: Layout) -> int:
    """Return the micro-batch size for a global batch that is padded with filler sequences if it does not divide."""
    per_rank = math.ceil(total / layout.dp)
    exact = [size for size in layout.micro_batch_sizes(per_rank) if size <= largest]
    if exact and per_rank * layout.dp == total:
        return max(exact)
    largest = max(1, min(largest, per_rank // layout.micro_steps_from(1)))
    return math.ceil(per_rank / layout.micro_steps_from(math.ceil(per_rank / largest)))


def _sizes_as_given(config: Config, micro: int, ranks: int, may_shrink: bool) -> tuple[int, int]:
    accumulation, total = config.accumulation_steps, config.global_batch_size
    if total is None:
        return micro, micro * (accumulation or 1) * ranks
    if total % ranks:
        raise InputError(
            f"global_batch_size {total} does not divide among {ranks} processes that share a batch; "
            f"use a multiple of {ranks}, or one of {divisors(total)} processes"
        )
    fitting = max(size for size in divisors(total // ranks) if size <= micro)
    if fitting != micro and not may_shrink:
        raise InputError(
            f"global_batch_size {total} does not divide into {ranks} process(es) with batch_size {micro}; "
            f"use --batch_size {fitting}, or a global batch that is a multiple of {micro * ranks}"
        )
    if accumulation is not None and fitting * accumulation * ranks != total:
        raise InputError(
            f"global_batch_size {total} is not batch_size {fitting} x accumulation_steps {accumulation} x "
            f"{ranks} process(es); give only one of global_batch_size and accumulation_steps"
        )
    return fitting, total
