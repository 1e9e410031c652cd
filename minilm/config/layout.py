"""How a job's processes divide the model and the batch. It needs no torch, so a bad layout is refused at once."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from minilm.config.model import ModelConfig, divisors
from minilm.config.settings import DEGREES, Config, learning_rates, model_config
from minilm.errors import InputError


@dataclass(frozen=True)
class Layout:
    """Ranks count through tp, then cp, then the shares of the batch, then pp: neighbours talk the most."""

    world_size: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1  # takes no ranks of its own: it divides the experts among those of a stage's `copies`
    pp: int = 1
    shards: int = 1  # of the `copies`, how many hold one between them

    @property
    def data_ranks(self) -> int:
        """The shares of a batch."""
        return self.copies // self.cp

    @property
    def copies(self) -> int:
        """The ranks that compute with the same weights."""
        return self.stage_ranks // self.tp

    @property
    def stage_ranks(self) -> int:
        return self.world_size // self.pp

    @property
    def cuts_weights(self) -> bool:
        """Otherwise every rank holds them all."""
        return max(self.tp, self.ep, self.pp, self.shards) > 1

    @property
    def axes(self) -> dict[str, int]:
        """Those in use, beside data parallelism."""
        return {name: size for name in ("tp", "cp", "ep", "pp") if (size := getattr(self, name)) > 1}

    def data_rank(self, rank: int) -> int:
        return rank % self.stage_ranks // (self.tp * self.cp)

    def stage(self, rank: int) -> int:
        return rank // self.stage_ranks

    def layers(self, stage: int, n_layers: int) -> range:
        """What does not divide goes to the first stages, since the last has the loss to compute."""
        each, extra = divmod(n_layers, self.pp)
        return range(stage * each + min(stage, extra), (stage + 1) * each + min(stage + 1, extra))

    def describe(self, parallel: str) -> str:
        name = "ddp" if self.shards == 1 else "zero2" if parallel == "zero2" else "fsdp"
        groups = f" in groups of {self.shards}" * (1 < self.shards < self.copies)
        parts = [f"{name} over {self.copies} processes{groups}"] * (self.copies > 1)
        return ", ".join(parts + [f"{axis} {size}" for axis, size in self.axes.items()]) or "one process"


def layout_of(config: Config, world_size: int) -> Layout:
    shape, given = model_config(config), {name: getattr(config, name) for name in DEGREES}
    if problem := _problem(config, shape, world_size, given):
        raise InputError(f"{problem}; {_nearest(config, shape, world_size, given)}")
    return _layout(config, world_size, **given)


def _layout(config: Config, world_size: int, shard_size: int | None, tp: int, cp: int, ep: int, pp: int) -> Layout:
    shards = shard_size or (1 if config.parallel == "ddp" else world_size // (tp * pp))
    return Layout(world_size, tp, cp, ep, pp, shards)


def _problem(config: Config, shape: ModelConfig, world_size: int, degrees: dict[str, Any]) -> str | None:
    tp, cp, ep, pp = (degrees[name] for name in ("tp", "cp", "ep", "pp"))
    if world_size % (tp * cp * pp):
        flags = " ".join(f"--{name} {degrees[name]}" for name in ("tp", "cp", "pp") if degrees[name] > 1)
        return f"{flags} takes a multiple of {tp * cp * pp} processes, not {world_size}"
    layout = _layout(config, world_size, **degrees)
    shards, copies = layout.shards, layout.copies
    holders = shards if shards > 1 else copies
    rules = [
        (copies % shards, f"--shard_size {shards} does not divide the {copies} data-parallel rank(s)"),
        (shape.n_kv_heads % tp, f"--tp {tp} does not divide n_kv_heads {shape.n_kv_heads}"),
        (shape.ffn_dim % tp, f"--tp {tp} does not divide ffn_dim {shape.ffn_dim}"),
        (shape.vocab_size < tp * tp, f"--tp {tp} is too many for vocab_size {shape.vocab_size}"),
        (shape.n_heads // tp % cp, f"--cp {cp} does not divide a rank's {shape.n_heads // tp} head(s)"),
        (shape.max_seq_len % (tp * cp), f"tp x cp = {tp * cp} does not divide max_seq_len {shape.max_seq_len}"),
        (ep > 1 and not shape.use_moe, f"--ep {ep} needs --use_moe"),
        (ep > 1 and tp > 1, "--ep together with --tp is not supported"),
        (shape.n_experts % ep, f"--ep {ep} does not divide n_experts {shape.n_experts}"),
        (holders % ep, f"--ep {ep} does not divide the {holders} data-parallel rank(s) that it spreads experts over"),
        (pp > shape.n_layers, f"--pp {pp} exceeds n_layers {shape.n_layers}"),
    ]
    return next((message for broken, message in rules if broken), None)


def _nearest(config: Config, shape: ModelConfig, world_size: int, given: dict[str, Any]) -> str:
    """Changes as few of the given degrees as it can, by the smallest factors; of two, the larger needs less memory."""
    used = {name: size for name, size in given.items() if size != DEGREES[name]}

    def distance(sizes: dict[str, int]) -> tuple[int, float, int]:
        factors = [abs(math.log(sizes[name] / size)) for name, size in used.items()]
        return sum(map(bool, factors)), round(sum(factors), 6), -math.prod(sizes.values())

    choices = (dict(zip(used, sizes, strict=True)) for sizes in product(divisors(world_size), repeat=len(used)))
    valid = [sizes for sizes in sorted(choices, key=distance) if not _problem(config, shape, world_size, given | sizes)]
    for sizes in valid:
        with suppress(InputError):
            layout = _layout(config, world_size, **given | sizes)
            micro, _ = batch_sizes(replace(config, _batch_size_may_shrink=True), layout)
            share = (config.global_batch_size or 0) // layout.data_ranks
            valid[0] = sizes | ({"batch_size": micro} if share % config.batch_size else {})
            break
    return f"the nearest layout for {world_size} process(es) is " + " ".join(f"--{k} {v}" for k, v in valid[0].items())


def batch_sizes(config: Config, layout: Layout) -> tuple[int, int]:
    """Sequences per data-parallel rank and micro-step, and per optimizer step over all ranks."""
    micro, total = _sizes_as_given(config, layout.data_ranks)
    share = total // layout.data_ranks
    if share < layout.pp:
        total = math.ceil(layout.pp / micro) * micro * layout.data_ranks
        more = f"--global_batch_size {total}" if config.global_batch_size else f"--accumulation_steps {layout.pp}"
        raise InputError(f"--pp {layout.pp} needs a sequence for each stage, but gets {share} a step; use {more}")
    # A pipeline needs a micro-batch for each stage, and any cut of a batch gives the same gradient.
    return max(size for size in divisors(share) if size <= min(micro, share // layout.pp)), total


def _sizes_as_given(config: Config, ranks: int) -> tuple[int, int]:
    micro, accumulation, total = config.batch_size, config.accumulation_steps, config.global_batch_size
    if total is None:
        return micro, micro * (accumulation or 1) * ranks
    if total % ranks:
        raise InputError(
            f"global_batch_size {total} does not divide among {ranks} processes that share a batch; "
            f"use a multiple of {ranks}, or one of {divisors(total)} processes"
        )
    fitting = max(size for size in divisors(total // ranks) if size <= micro)
    if fitting != micro and not config._batch_size_may_shrink:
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


def micro_steps(config: Config, layout: Layout) -> int:
    micro, total = batch_sizes(config, layout)
    return total // (micro * layout.data_ranks)


def derived(config: Config, world_size: int) -> Config:
    """With the model's shape, the batch and the rates filled in."""
    (micro, total), (peak, final) = batch_sizes(config, layout_of(config, world_size)), learning_rates(config)
    batch: dict[str, Any] = {"batch_size": micro, "global_batch_size": total, "accumulation_steps": None}
    return replace(config, **asdict(model_config(config)) | batch, learning_rate=peak, min_lr=final)
