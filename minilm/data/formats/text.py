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
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from minilm.data.items import MAX_RECORD_BYTES, Item, Part
from minilm.errors import InputError
from minilm.files import reading

ARCHIVE_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
}
_BUNDLE = rb"(?s)PK\x03\x04|7z\xbc\xaf|Rar!\x1a|(?=.{257}ustar).{0,256}\0"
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
        with _unpacked(self.path, self.compression) as (data, _):
            yield self._as_text(data)

    def lines(self) -> Iterator[str]:
        """Yield the lines. Of one that is too long to be a record, yield only enough to show that."""
        with self.open() as text:
            while line := text.readline(MAX_RECORD_BYTES + 1):
                yield line
                while len(line) > MAX_RECORD_BYTES and not line.endswith(self.newline):
                    line = text.readline(MAX_RECORD_BYTES + 1)

    def as_parts(self, read: Callable[[], Iterator[Item]], tokenised: bool = False) -> list[Part]:
        same = self.compression is None and self.encoding == "utf-8"
        return [Part(read, self.path.stat().st_size, expansion=None if same else self._expansion, tokenised=tokenised)]

    def _as_text(self, data: IO[bytes]) -> IO[str]:
        return io.TextIOWrapper(data, self.encoding, _errors(self.encoding), newline=self.newline)

    def _expansion(self) -> float:
        with _unpacked(self.path, self.compression) as (data, raw):
            text, size = self._as_text(data), 0
            while raw.tell() < 4 << 20 and size < 64 << 20 and (chunk := text.read(1 << 16)):
                size += len(chunk.encode(errors="replace"))
            return size / raw.tell()


def open_text(path: Path, compression: str | None, encoding: str | None) -> tuple[TextFile, str]:
    """Detect a file's encoding and line ends. Return them with its first characters."""
    with _unpacked(path, compression) as (data, _):
        head = data.read(_HEAD_BYTES)
        if re.match(_BUNDLE, head):
            raise InputError(f"{path} is a zip, tar or other bundle of files; unpack it, or export its text")
        name = _find_encoding(head, encoding)
        text = codecs.getincrementaldecoder(name)(_errors(name)).decode(head, len(head) < _HEAD_BYTES)
    if "\0" in text[:1024] and len(re.findall("[\0-\b]", text[:1024])) > min(3, len(text) / 25):
        raise InputError(
            f"{path} is binary, in no format that minilm reads; if it is UTF-16, give --encoding utf-16-le"
        )
    file = TextFile(path, compression, name, "\r" if "\r" in text[:-1] and "\n" not in text else "\n")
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
def _unpacked(path: Path, compression: str | None) -> Iterator[tuple[Any, IO[bytes]]]:
    """Yield a file's unpacked content and the file itself. Name the cause if unpacking or decoding it fails."""
    kinds: dict[str, Any] = {"bzip2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor, "zstd": _zstd_decompressor}
    with reading(path), path.open("rb") as raw:
        try:
            if compression in kinds:
                yield io.BufferedReader(_Streams(raw, kinds[compression])), raw
            else:
                yield gzip.open(raw) if compression else raw, raw  # noqa: SIM115 (it holds only `raw`)
        except UnicodeError as error:
            raise InputError(f"{path} is truncated, or needs another --encoding: {error}") from None
        except EOFError:
            raise InputError(f"{path} is a truncated {compression} archive; download or copy it again") from None
        except Exception as error:  # each decompressor raises a different type
            if not compression or isinstance(error, InputError):
                raise
            problem = f"{path} is a damaged {compression} archive ({error})"
            raise InputError(f"{problem}; download or copy it again") from None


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
