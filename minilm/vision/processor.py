"""The tokens and the pixels that stand for a picture.

The image processor is that of `transformers`, in its form that needs only Pillow. Their whole processor is not used,
since Qwen's needs torchvision.
"""

import math
from typing import Any

import torch
import transformers

from minilm.errors import BadPicture, InputError, first_line
from minilm.vision.config import PROCESSOR_FILES, VisionConfig
from minilm.vision.pictures import Picture

USUAL_MAX_PIXELS = 512 * 512
# This is put before a chat template that takes only text, and turns each message's parts into text.
_PARTS_AS_TEXT = """
{%- set plain = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set text %}
        {%- if message.content is string %}{{- message.content }}{%- else %}
            {%- for part in message.content or [] %}{{- part.text if part.type == 'text' else 'TOKEN' }}{%- endfor %}
        {%- endif %}
    {%- endset %}
    {%- set plain.messages = plain.messages + [dict(message, content=text)] %}
{%- endfor %}
{%- set messages = plain.messages -%}
""".lstrip()


def showing_pictures(template: str, token: str) -> str:
    return _PARTS_AS_TEXT.replace("TOKEN", token) + template


class Processor:
    def __init__(self, vision: VisionConfig) -> None:
        self.vision, self._tower = vision, vision.tower_config
        settings = vision.processor_settings
        if not settings:
            raise InputError(f"the model has no {PROCESSOR_FILES[0]}, which says how its pictures are prepared")
        kind = {"qwen3": "Qwen2VL", "idefics3": "Idefics3"}.get(vision.family)
        name = str(settings.get("image_processor_type", f"{kind}ImageProcessor")).removesuffix("Fast")
        try:
            self._inner = getattr(transformers, f"{name.removesuffix('Pil')}Pil").from_dict(dict(settings))
        except Exception as error:
            raise InputError(f"the model's {PROCESSOR_FILES[0]} cannot be used: {first_line(error)}") from None

    def text(self, size: tuple[int, int], token: str) -> str:
        """Return the text that replaces the placeholder `token` for a picture of this width and height."""
        if self.vision.family == "qwen3":
            try:
                patches = self._inner.get_number_of_image_patches(size[1], size[0], {})
            except ValueError:
                raise BadPicture("a picture is over 200 times as long as it is wide") from None
            return token * (patches // self._inner.merge_size**2)
        patches = (self._tower.image_size // self._tower.patch_size) ** 2
        if self.vision.family == "llava":
            has_class_token = self._tower.model_type.startswith("clip")
            drops_first = self.vision.config["vision_feature_select_strategy"] != "full"
            return token * (patches + has_class_token - drops_first)

        # Idefics3 shows a large picture in tiles, row by row, and then all of it in one tile.
        edge, tile = "<fake_token_around_image>", token * (patches // self.vision.config["scale_factor"] ** 2)
        rows, columns = self._inner.get_number_of_image_patches(size[1], size[0], {})[1:]
        lines = [[f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)] for r in range(rows)]
        tiles = "".join(f"{''.join(line)}\n" for line in lines) + "\n" if lines else ""
        return f"{tiles}{edge}<global-img>{tile}{edge}"

    def pixels(self, picture: Picture) -> dict[str, torch.Tensor]:
        """Read a picture, and return the tower's inputs for it."""
        made: Any = self._inner(images=[picture.read()], return_tensors="pt")
        return {name: made[name] for name in ("pixel_values", "image_grid_thw") if name in made}

    @property
    def most_tokens(self) -> int:
        """The most tokens that any picture can take."""
        side = math.isqrt(self._inner.size["longest_edge"]) if self.vision.family == "qwen3" else 1024
        return self.text((side, side), "\0").count("\0")

    def limited(self, max_pixels: int) -> VisionConfig:
        """Return the vision config with pictures limited to `max_pixels`. A LLaVA has one fixed size anyway."""
        settings, size = self.vision.processor_settings, self._inner.size
        if self.vision.family == "qwen3":
            settings = {key: value for key, value in settings.items() if key not in ("min_pixels", "max_pixels")}
            limit = {name: min(size[name], max_pixels) for name in ("shortest_edge", "longest_edge")}
        elif self.vision.family == "idefics3":
            tile = self._inner.max_image_size["longest_edge"]
            limit = {"longest_edge": min(size["longest_edge"], tile * max(1, math.isqrt(max_pixels) // tile))}
        else:
            return self.vision
        return self.vision.with_processor(settings | {"size": limit})
