"""Reading a picture from a file or from bytes, so that it comes out as a person sees it."""

import base64
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from minilm.errors import BadPicture, brief

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # some others run a program to be read
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


@dataclass(frozen=True)
class Picture:
    """A picture's file or bytes. Its pixels are read on demand, since those of a whole window would fill the memory."""

    name: str  # the same wherever the data lies
    content: Path | bytes = field(repr=False)
    checksum: int | None = None  # of its file, once it is in an example

    @classmethod
    def of(cls, given: Any, folders: Sequence[Path]) -> "Picture":
        """Make a picture from a path in one of the `folders`, a data URL, bytes, a `datasets` cell or a PIL image."""
        if isinstance(given, Mapping):
            given = given.get("bytes") or given.get("path") or given.get("url")
        if isinstance(given, Image.Image):
            with _decoding():
                _check_size(given)
                _as_seen(given).save(saved := io.BytesIO(), "PNG", compress_level=1)
            given = saved.getvalue()
        if isinstance(given, str) and given.startswith("data:"):
            with _decoding():
                given = base64.b64decode(given.partition(",")[2])
        if isinstance(given, bytes):
            return cls(hashlib.sha256(given).hexdigest()[:16], given)
        if not isinstance(given, str | os.PathLike):
            raise BadPicture("a picture is neither a path nor bytes")
        name = os.fspath(given).removeprefix("file://")
        if re.match(r"\w\w+://", name):
            raise BadPicture("a picture is a URL, and none is fetched")
        paths = [folder / os.path.expanduser(each) for folder in folders for each in (name, name.replace("\\", "/"))]  # noqa: PTH111 (pathlib's may raise)
        return cls(brief(name), next(filter(os.path.isfile, paths), paths[0]))

    def as_it_is_now(self) -> "Picture":
        """Return the picture with its file's current checksum, or with None if it has no file."""
        if isinstance(self.content, Path) and os.path.isfile(self.content):  # noqa: PTH113 (pathlib's may raise)
            with _decoding():
                return replace(self, checksum=zlib.crc32(self.content.read_bytes()))
        return replace(self, checksum=None)

    def size(self) -> tuple[int, int]:
        """Return the upright width and height. The picture is decoded, since only that finds a truncated file."""
        with self._opened() as image:
            width, height = image.size
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            if image.format == "JPEG":
                image.load()
                return (height, width) if image.getexif().get(0x0112) in _TURNED else (width, height)
            return _as_seen(image).size

    def read(self) -> Image.Image:
        with self._opened() as image:
            return _as_seen(image)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        if isinstance(self.content, Path) and not os.path.isfile(self.content):  # noqa: PTH113 (pathlib's may raise)
            raise BadPicture("a picture's file is missing")
        source = io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content
        with _decoding(), Image.open(source, formats=_FORMATS) as image:
            _check_size(image)
            yield image


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise BadPicture(f"a picture has over {MAX_PIXELS:,} pixels") from None
    except Exception:  # each decoder has its own ways to fail
        raise BadPicture("a picture is broken, or in no usual format") from None


def _as_seen(image: Image.Image) -> Image.Image:
    """Return the image upright, in RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # otherwise a saved copy would be rotated again
    return image
