"""Reading a text file, whatever its compression, encoding and line ends.

Two parts are by hand because no library call gives the same documents, which stored runs count on: `_find_encoding`
and `_Streams`.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from minilm.data.items import Item, Part
from minilm.errors import InputError
from minilm.files import reading

ARCHIVE_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
}


_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_HEAD_BYTES = 64 << 10
BOM = "\ufeff"
UNDECODED = re.compile("[\ud800-\udfff]")  # the surrogates that stand for bytes that cannot be decoded


@dataclass(frozen=True)
class TextFile:
    path: Path
    compression: str | None
    encoding: str
    newline: str  # "\r" only where there is no "\n"

    @property
    def seeks(self) -> bool:
        return (self.compression, self.encoding, self.newline) == (None, "utf-8", "\n")

    @property
    def undecodable(self) -> str:
        return f"not {self.encoding.upper()} (give --encoding, such as cp1252)"

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Open the file as text, leaving its line ends and any BOM as they are."""
        with reading(self.path), self.path.open("rb") as raw, self._decoded(raw) as text:
            yield text

    def as_part(self, read: Callable[[], Iterator[Item]]) -> Part:
        same = self.compression is None and self.encoding == "utf-8"
        return Part(read, self.path.stat().st_size, expansion=None if same else self._expansion)

    @contextmanager
    def _decoded(self, raw: IO[bytes]) -> Iterator[IO[str]]:
        with _unpacked(raw, self.path, self.compression) as data:
            try:
                yield io.TextIOWrapper(data, self.encoding, _errors(self.encoding), newline=self.newline)
            except UnicodeError as error:
                raise InputError(f"{self.path} is truncated, or {self.undecodable}: {error}") from None

    def _expansion(self) -> float:
        with reading(self.path), self.path.open("rb") as raw, self._decoded(raw) as text:
            size = 0
            for chunk in iter(partial(text.read, 1 << 16), ""):
                size += len(chunk.encode(errors="replace"))
                if raw.tell() >= 4 << 20 or size >= 64 << 20:
                    break
            return size / raw.tell()


def open_text(path: Path, encoding: str | None) -> tuple[TextFile, str]:
    """Detect a file's compression, encoding and line ends. Return them with its first characters."""
    with reading(path), path.open("rb") as raw:
        compression = compression_of(raw.read(16))
        raw.seek(0)
        with _unpacked(raw, path, compression) as data:
            head = data.read(_HEAD_BYTES)
    if head.startswith((b"PK\3\4", b"7z\xbc\xaf", b"Rar!\x1a")) or (head[257:262] == b"ustar" and b"\0" in head[:257]):
        raise InputError(f"{path} is a zip, tar or other bundle of files; unpack it, or export its text")

    file = TextFile(path, compression, _find_encoding(head, encoding), "\n")
    try:
        text = codecs.getincrementaldecoder(file.encoding)(_errors(file.encoding)).decode(head, len(head) < _HEAD_BYTES)
    except UnicodeError as error:
        raise InputError(f"{path} is truncated, or {file.undecodable}: {error}") from None
    if "\0" in text[:1024] and len(re.findall("[\0-\b]", text[:1024])) > min(3, len(text) / 25):
        raise InputError(
            f"{path} is binary, in no format that minilm reads; if it is UTF-16, give --encoding utf-16-le"
        )
    if "\r" in text[:-1] and "\n" not in text:
        file = replace(file, newline="\r")
    _refuse_another_encoding(file, text, encoding)
    return file, text.removeprefix(BOM)


def _find_encoding(head: bytes, given: str | None) -> str:
    """Detect the encoding. Clear evidence in the file overrides `given`, so that one flag serves a mix of files."""
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    for name, letter in (("utf-16-le", rb"[\t\n\r -~]\0"), ("utf-16-be", rb"\0[\t\n\r -~]")):
        if re.match(rb"(%s){4}" % letter, head):
            return name
    if given is None:
        return "utf-8"
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    # A few Chinese characters can be valid UTF-8 by chance.
    proof = 10 if len("中".encode(given, "replace")) > 1 else 2
    if "\ufffd" not in text and len(text.encode()) - len(text.encode("ascii", "ignore")) >= proof:
        return "utf-8"
    name = codecs.lookup(given).name
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)


def _refuse_another_encoding(file: TextFile, head: str, given: str | None) -> None:
    """Refuse a file in which bad bytes are the rule, since even the lines that decode cannot be trusted.

    A stray bad byte only costs its record.
    """
    lines = [(number, line) for number, line in enumerate(head.split(file.newline), 1) if line.strip()]
    bad = [number for number, line in lines if UNDECODED.search(line)]
    beyond_ascii = sum(not line.isascii() for _, line in lines)
    if 2 * len(bad) > beyond_ascii and len(bad) >= min(len(lines) / 2, max(2, len(lines) / 10)):
        advice = "correct --encoding" if given else "give its encoding, as in --encoding gb18030 or --encoding cp1252"
        raise InputError(f"{file.path}, line {bad[0]}: not {file.encoding.upper()}; {advice}")


def _errors(encoding: str) -> str:
    return "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"


def compression_of(start: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, start)), None)


@contextmanager
def _unpacked(raw: IO[bytes], path: Path, compression: str | None) -> Iterator[Any]:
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
    except Exception as error:  # each decompressor raises a different type
        raise InputError(f"{path} is a damaged {compression} archive ({error}); download or copy it again") from None


class _Streams(io.RawIOBase):
    """A reader of consecutive compressed streams. `bz2.open` and `lzma.open` stop silently at one that starts badly."""

    def __init__(self, raw: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self._raw, self._new, self._stream = raw, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._stream.eof:
                chunks = chain([self._stream.unused_data], iter(partial(self._raw.read, 1 << 16), b""))
                data = next(filter(None, (chunk.lstrip(b"\0") for chunk in chunks)), b"")  # xz may pad between streams
                if not data:
                    return 0
                self._stream = self._new()
            elif self._stream.needs_input:
                data = self._raw.read(1 << 16)
                if not data:
                    raise EOFError
            out = self._stream.decompress(data, len(buffer))
            if out:
                buffer[: len(out)] = out
                return len(out)


def _zstd_decompressor() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    largest_window = zstd.DecompressionParameter.window_log_max  # public dumps are packed with `--long=31`
    return zstd.ZstdDecompressor(options={largest_window: largest_window.bounds()[1]})
