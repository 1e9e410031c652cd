"""The initial values of the weights. Each tensor is drawn from the run's seed and its own name."""

import re
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from minilm.config.spec import NEW_RUNS, Recipe
from minilm.model.layers import declared_roles

_OUR_NAMES = re.compile(
    r"\b(embed_tokens|lm_head|([qkvo]|gate|up|down)_proj|mlp\.gate|shared_expert_gate)(\.weight|\.bias|$)"
)


def initial_value(
    name: str, shape: torch.Size, init: str, seed: int, recipe: Recipe, rows: slice = slice(None)
) -> Tensor:
    """Return some `rows` of a tensor's initial value. It depends on the seed and the name, and not on any sharding."""
    wanted = range(shape[0])[rows]
    if init in ("ones", "zeros", "signs"):
        values = torch.full((shape[0],), float(init != "zeros"))
        if init == "signs" and recipe.alternate_last_gain:
            values[1::2] = -1
        return values[rows].view(-1, *[1] * (len(shape) - 1)).expand(-1, *shape[1:])

    # Each block of rows has a seed of its own. So a rank draws only those that it holds, and on several threads.
    per_block = max(1, recipe.drawn_together // shape[1:].numel())
    starts = range(wanted.start // per_block * per_block, wanted.stop, per_block)
    std = recipe.projection_std * shape[-1] ** -0.5 if init == "projection" else recipe.embedding_std_at(shape[-1])
    drawn = torch.empty(max(0, min(starts.start + len(starts) * per_block, shape[0]) - starts.start), *shape[1:])

    def draw(start: int) -> None:
        key = f"{seed} {name} {start}" if start else f"{seed} {name}"
        generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
        drawn[start - starts.start :][:per_block].normal_(generator=generator).mul_(std)

    with ThreadPoolExecutor() as pool:
        list((pool.map if len(starts) > 1 else map)(draw, starts))
    return drawn[wanted.start - starts.start :][: len(wanted)]


@torch.no_grad()
def initialise_in_place(model: nn.Module, seed: int) -> None:
    """Initialise the parameters that have a `Role` or are named like ours. Any other keeps what its layer gave it."""
    roles = declared_roles(model)
    for name, parameter in model.named_parameters():
        if name in roles and roles[name].init != "ones":  # a norm has set its own, and a subclass may have changed it
            parameter.copy_(initial_value(name, parameter.shape, roles[name].init, seed, NEW_RUNS))
        elif name not in roles and _OUR_NAMES.search(name):
            parameter.copy_(initial_value(name, parameter.shape, _init_by_name(name), seed, NEW_RUNS))


def _init_by_name(name: str) -> str:
    if "norm" in name:
        return "ones"
    if any(part in name for part in ("bias", "o_proj", "down_proj")):
        return "zeros"
    return "projection" if "_proj" in name else "embedding"
