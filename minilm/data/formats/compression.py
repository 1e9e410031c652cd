"""Compressed files, known by their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from minilm.errors import InputError

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
}


def compression_of(start: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, start)), None)


@contextmanager
def unpacked(raw: IO[bytes], path: Path, compression: str | None) -> Iterator[Any]:
    if compression is None:
        yield raw
        return
    kinds: dict[str, Any] = {"bzip2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor, "zstd": _zstd_decompressor}
    try:
        with gzip.open(raw) if compression == "gzip" else io.BufferedReader(_Streams(raw, kinds[compression])) as file:
            yield file
    except EOFError:
        raise InputError(f"{path} is a truncated {compression} archive; download or copy it again") from None
    except InputError:
        raise
    except Exception as error:  # each decompressor has a kind of its own
        raise InputError(f"{path} is a damaged {compression} archive ({error}); download or copy it again") from None


class _Streams(io.RawIOBase):
    """One compressed stream after another. `bz2.open` and `lzma.open` stop without a word at one that starts badly."""

    def __init__(self, raw: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self._raw, self._new, self._stream = raw, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data
                while not (data := data.lstrip(b"\0")):  # xz may pad between streams
                    if not (data := self._raw.read(1 << 16)):
                        return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._raw.read(1 << 16)):
                raise EOFError
            if out := self._stream.decompress(data, len(buffer)):
                buffer[: len(out)] = out
                return len(out)


def _zstd_decompressor() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    largest_window = zstd.DecompressionParameter.window_log_max  # public dumps are packed with `--long=31`
    return zstd.ZstdDecompressor(options={largest_window: largest_window.bounds()[1]})
