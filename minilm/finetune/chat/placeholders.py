"""Expanding the one token that a chat template shows for a picture into all its tokens, and reading its pixels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice

import numpy as np

from minilm.batch import Shown
from minilm.data.files import changed_in_use
from minilm.data.tokenizer import Tokenizer
from minilm.finetune.chat.answers import Rendered
from minilm.finetune.chat.conversations import Message
from minilm.finetune.chat.template import Unrenderable
from minilm.vision.config import VisionConfig
from minilm.vision.pictures import Picture
from minilm.vision.processor import Processor
from minilm.vision.records import pictures_in


class Placeholders:
    def __init__(self, vision: str, tokenizer: Tokenizer) -> None:
        self._processor = Processor(VisionConfig.parse(vision))
        self._token, self._id = self._processor.vision.placeholder(tokenizer)

    def expand(self, texts: list[Rendered], messages: Sequence[Message]) -> list[Rendered]:
        """Expand each picture's placeholder. The texts show ever more of the `messages`, and the last shows all."""
        pictures = [picture.as_it_is_now() for picture in pictures_in(messages)]
        if texts[-1].text.count(self._token) != len(pictures):
            raise Unrenderable(f"the chat template does not show one {self._token} for each picture")
        longer = [self._processor.text(picture.size(), self._token) for picture in pictures]
        return [self._expand(text, pictures, longer) for text in texts]

    def _expand(self, rendered: Rendered, pictures: list[Picture], longer: list[str]) -> Rendered:
        first, *pieces = rendered.text.split(self._token)
        text = first + "".join(stand_in + piece for stand_in, piece in zip(longer, pieces, strict=False))
        growth = [0, *accumulate(len(each) - len(self._token) for each in longer)]

        def moved(place: int) -> int:
            return place + growth[rendered.text.count(self._token, 0, place)]

        counts = [each.count(self._token) for each in longer[: len(pieces)]]
        answers = [(moved(start), moved(end)) for start, end in rendered.answers]
        return Rendered(text, answers, tuple(zip(pictures, counts, strict=False)))

    def shown(self, tokens: np.ndarray, pictures: Sequence[tuple[Picture, int]]) -> list[Shown]:
        """Return the pictures of one row, with their tokens' places and their pixels."""
        places = iter(np.flatnonzero(tokens == self._id).tolist())
        spans = [list(islice(places, count)) for _, count in pictures]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(self._read, [picture for picture, _ in pictures], spans))

    def _read(self, picture: Picture, places: list[int]) -> Shown:
        try:
            made = self._processor.pixels(picture)
        finally:  # a change also explains why it cannot be read
            if picture.as_it_is_now() != picture:
                raise changed_in_use(picture.content)
        grid = made["image_grid_thw"][0].tolist() if "image_grid_thw" in made else ()
        return Shown(places, made["pixel_values"], tuple(grid))
