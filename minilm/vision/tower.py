"""The module that shows pictures to a decoder: a frozen tower, a projector, and the places where their output goes."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
import transformers
from einops import rearrange
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from minilm.batch import Batch, CountedBatch, Shown
from minilm.vision.config import VisionConfig


class Seen(NamedTuple):
    x: Tensor  # the embeddings, with the pictures' features in place of their placeholders
    rotary: Tensor
    additions: list[Tensor]  # Qwen adds features from within its tower to the outputs of the first layers


class Vision(nn.Module):
    def __init__(self, described: str, dim: int) -> None:
        super().__init__()
        vision = VisionConfig.parse(described)
        self.vision, config, device = vision, vision.tower_config, torch.empty(0).device
        # On the meta device its weights will be read later, and memory that is never written is never taken.
        with torch.device("cpu"), no_init_weights() if device.type == "meta" else nullcontext():
            self.tower: Any = _tower_class(vision, config)._from_config(config, dtype=torch.float32)
        # No checkpoint has these buffers, and a model that comes from the meta device has lost their values.
        self._constants = dict(self.tower.named_non_persistent_buffers())
        self.tower.requires_grad_(False).eval().to(device)

        self.projector = nn.Sequential()  # Qwen's projector is a part of its tower
        self.width, self.depths = config.hidden_size, 1  # of what `encode` gives
        if vision.family == "qwen3":
            self.width, self.depths = dim, 1 + len(config.deepstack_visual_indexes)
        elif vision.family == "idefics3":
            self.width *= vision.config["scale_factor"] ** 2
            self.projector.append(nn.Linear(self.width, dim, bias=False))
        else:
            bias = vision.config["multimodal_projector_bias"]
            self.projector.extend([nn.Linear(self.width, dim, bias), nn.GELU(), nn.Linear(dim, dim, bias)])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tower.eval()
        return self

    def forward(self, decoder: Any, x: Tensor, positions: Tensor, batch: Batch | None, seen: int) -> Seen:
        """Put the pictures' features into `x`, this rank's part of the embeddings, after `seen` tokens in a cache."""
        cut, shape = decoder.context_slice, (len(x), positions.shape[1])
        rows = batch.pictures if isinstance(batch, CountedBatch) else ()
        held = getattr(cut, "spans", lambda time: [range(seen, seen + time)])(shape[1])
        shown = [(row, each) for row, own in enumerate(rows) for each in own if _reaches(each, held)]

        # Without a picture the projector runs on nothing. So every rank has a gradient for it, and none is waited for.
        with torch.autocast(x.device.type, x.dtype, enabled=x.dtype != torch.float32):
            features = [self.encode(each, x.device).to(x.dtype) for _, each in shown]
            features = self.projector(torch.cat([x.new_zeros(self.depths, 0, self.width), *features], dim=1))
        places = [row * shape[1] + place - seen for row, each in shown for place in each.places]
        index = torch.tensor(places, dtype=torch.long).to(x.device, non_blocking=True)

        def in_place(values: Tensor) -> Tensor:
            flat = values.new_zeros(shape[0] * shape[1], values.shape[1]).index_copy(0, index, values)
            return cut(flat.view(*shape, -1))

        x = torch.where(in_place(index.new_ones(len(index), 1, dtype=torch.bool)), in_place(features[0].to(x.dtype)), x)
        additions = [in_place(each) for each in features[1:]] if shown else []
        if not (self.vision.sections and batch and any(rows)):
            return Seen(x, decoder.rotary(cut(positions), x.dtype), additions)
        shifts = _position_shifts(rows, batch.document_lengths(), seen + shape[1], self.tower.spatial_merge_size)
        positions = positions[..., None] + shifts[:, seen:].to(x.device, non_blocking=True)
        return Seen(x, self._rotary(decoder.rotary, cut(positions), x.dtype), additions)

    @torch.no_grad()
    def encode(self, picture: Shown, device: torch.device) -> Tensor:
        """Return one picture's features as [depths, tokens, width].

        Encoding one at a time bounds the memory, and rounds alike under any layout.
        """
        for name, values in self._constants.items():
            self.tower.get_buffer(name).copy_(values, non_blocking=True)
        pixels = picture.pixels.to(device, non_blocking=True)
        if self.vision.family == "qwen3":
            out = self.tower(pixels, grid_thw=torch.tensor([picture.grid], device=device))
            return torch.stack([out.pooler_output, *out.deepstack_features])
        if self.vision.family == "idefics3":  # it joins squares of neighbouring patches into one token
            patches, scale = self.tower(pixels[0]).last_hidden_state, self.vision.config["scale_factor"]
            side = round(patches.shape[1] ** 0.5) // scale
            return rearrange(patches, "tile (h i w j) d -> 1 (tile h w) (i j d)", h=side, w=side, i=scale)
        by_layer = self.tower(pixels, output_hidden_states=True).hidden_states
        return by_layer[self.vision.config["vision_feature_layer"]][:, -len(picture.places) :]

    def _rotary(self, rotary: nn.Module, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Return Qwen's RoPE, whose frequencies follow time, height and width in turn, and past the sections time."""
        assert self.vision.sections
        by_time, *others = (rotary(axis, dtype) for axis in positions.unbind(dim=-1))
        frequency = torch.arange(by_time.shape[-1], device=by_time.device) % (by_time.shape[-1] // 2)
        for axis, other in enumerate(others, 1):
            by_time = other.where((frequency % 3 == axis) & (frequency < 3 * self.vision.sections[axis]), by_time)
        return by_time


def _tower_class(vision: VisionConfig, config: Any) -> Any:
    if vision.family == "idefics3":
        return transformers.Idefics3VisionTransformer
    return getattr(transformers, type(config).__name__.replace("Config", "Model"))


def _reaches(picture: Shown, spans: Sequence[range]) -> bool:
    return any(picture.places[0] < span.stop and picture.places[-1] >= span.start for span in spans)


def _position_shifts(
    rows: Sequence[Sequence[Shown]], lengths: Sequence[Sequence[int]], time: int, merge: int
) -> Tensor:
    """Return what Qwen adds to each token's position on its three axes, as [batch, time, 3].

    A picture's tokens share one time, and count its rows and columns. The text after it goes on from its longer side.
    """
    shifts = torch.zeros(len(rows), time, 3, dtype=torch.long)
    for row, pictures in enumerate(rows):
        for picture in pictures:
            start, count, width = picture.places[0], len(picture.places), picture.grid[2] // merge
            end = next(end for end in accumulate(lengths[row] if lengths else [time]) if end > start)
            within = torch.arange(count)
            on_axes = torch.stack([0 * within, within // width, within % width], dim=1)
            shifts[row, start : start + count] += on_axes - within[:, None]
            shifts[row, start + count : end] += max(width, count // width) - count
    return shifts
