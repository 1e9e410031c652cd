"""From the one token that a chat template shows for a picture to all that stand for it, and on to a batch's pixels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice

import numpy as np

from minilm.batch import Shown
from minilm.data.chat.conversations import Message
from minilm.data.chat.template import Rendered, Unrenderable
from minilm.data.tokenizer import Tokenizer
from minilm.errors import BadPicture, MinilmError
from minilm.vision.pictures import Picture
from minilm.vision.processor import Processor
from minilm.vision.records import pictures_in
from minilm.vision.sight import Sight


class Placeholders:
    def __init__(self, sight: str, tokenizer: Tokenizer) -> None:
        self._processor, entries = Processor(Sight.parse(sight)), tokenizer.entries()
        self._token = self._processor.sight.placeholder(entries, tokenizer.added_tokens)
        self._id = entries[self._token]

    def expand(self, texts: list[Rendered], messages: Sequence[Message]) -> list[Rendered]:
        """The texts show ever more of the `messages`, and the last shows them all."""
        pictures = pictures_in(messages)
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
        """Those of one row, with their pixels."""
        places = iter(np.flatnonzero(tokens == self._id).tolist())
        spans = [list(islice(places, count)) for _, count in pictures]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(self._read, [picture for picture, _ in pictures], spans))

    def _read(self, picture: Picture, places: list[int]) -> Shown:
        try:
            made = self._processor.pixels(picture)
        except BadPicture as error:
            raise MinilmError(f"the picture {picture.name} has changed while it was in use: {error}") from None
        grid = made["image_grid_thw"][0].tolist() if "image_grid_thw" in made else ()
        return Shown(places, made["pixel_values"], tuple(grid))
