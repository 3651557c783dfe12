"""Opening a user's file: telling its compression, format and encoding from its first bytes, and ranges of it."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import shutil
import tempfile
import typing
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
from backports import zstd
from upath import UPath

from marin.basics.text import BYTE_ORDER_MARK, HEAD_BYTES, INVALID, MARK_INVALID, encoding_of
from marin.data.reading.names import compression_of, format_of
from marin.errors import MarinError

CHUNK_BYTES = 1 << 20
_DECODED_BYTES = 1 << 17  # at a time. With Python's 8 kB, finding lines takes twice as long
PARQUET_MAGIC = b"PAR1"
_LONGEST_ZSTD_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
# How each kind of archive starts, and what opens it. pzstd starts with a skippable frame, and xz reads .lzma too.
_ARCHIVES: dict[str, tuple[bytes, Callable[[IO[bytes]], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", lambda file: zstd.open(file, options=_LONGEST_ZSTD_WINDOW)),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", lambda file: _streams_in(file, bz2.BZ2Decompressor)),
    "xz": (
        rb"\xfd7zXZ\x00|\x5d\x00\x00([\x04\x10\x20\x40\x80]\x00|\x00[\x01-\x04])",
        lambda file: _streams_in(file, lzma.LZMADecompressor),
    ),
}
_MAGIC_BYTES = 10
_MOST_LAYERS = 2  # a server may compress an archive again
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowInvalid, UnicodeError)
_JSON_RECORDS = re.compile(r'\s*((\[\s*)?\{|\[)\s*"')
_CONTROL = re.compile("[\x00-\x06\x0e-\x1a\x1c-\x1f]")  # all but those that terminals and manual pages use


@dataclass(frozen=True)
class FileContent:
    """An open file, decompressed. `stream` is at its start, and `head` is a copy of up to a megabyte from there."""

    stream: IO[bytes]
    format: str | None  # None, if neither the name nor the content tells
    head: bytes = b""
    compression: str | None = None
    encoding: str = "utf-8"

    def text(self, newline: str | None) -> io.TextIOWrapper:
        """Bytes that are not valid in the encoding become `INVALID`, so that the reader can name their line."""
        text = io.TextIOWrapper(self.stream, self.encoding, MARK_INVALID, newline)
        text._CHUNK_SIZE = _DECODED_BYTES  # type: ignore[attr-defined]
        return text

    def start(self, size: int = 4096) -> str:
        """The text of the first `size` bytes. Its last character may be cut."""
        return self.head[:size].decode(self.encoding, MARK_INVALID).removeprefix(BYTE_ORDER_MARK)

    def __str__(self) -> str:
        encoding = None if self.format == "parquet" else self.encoding
        return ", ".join(filter(None, (self.format, self.compression, encoding)))


def is_garbled(text: str) -> bool:
    """Whether it is full of control characters, as binary data is, and UTF-16 that is read as UTF-8."""
    sample = text[:1000]
    return len(_CONTROL.findall(sample)) > max(2, len(sample) / 10)


@contextlib.contextmanager
def open_content(
    file: UPath, label: str, file_format: str | None = None, encoding: str | None = None
) -> Iterator[FileContent]:
    """Open a file of any kind. A `file_format` or `encoding` that is given is not questioned. Errors name `label`."""
    with open_stored(file, label) as stored, contextlib.ExitStack() as stack:
        stream, layers = stored, list[str]()
        head = stored.read(_MAGIC_BYTES)
        while len(layers) < _MOST_LAYERS and (archive := _archive_of(head)):
            layers.append(archive)
            stream = stack.enter_context(_ARCHIVES[archive][1](_buffered(stream, None, head)))
            head = stream.read(_MAGIC_BYTES)
        compression, named = " in ".join(reversed(layers)) or None, file_format or format_of(file.name)
        # A text could start with Parquet's four letters, but not with the byte that follows them.
        if head.startswith(PARQUET_MAGIC + (b"" if named == "parquet" else b"\x15")) or file_format == "parquet":
            if layers:  # Parquet is read from its end, which an archive cannot jump to
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(_buffered(stream, None, head), copy)
                stream = copy
            yield FileContent(stream, "parquet", compression=compression)
            return
        head += stream.read(CHUNK_BYTES - len(head))
        encoding = encoding or encoding_of(head[:HEAD_BYTES])
        content = FileContent(_buffered(stream, None, head), named, head, compression, encoding)
        start = _checked_start(content, label)
        if not file_format and named != "text" and _JSON_RECORDS.match(start):
            content = FileContent(content.stream, "json", head, compression, encoding)
        elif named == "parquet":
            raise OSError("it does not start as Parquet does")
        elif compression_of(file.name) and not layers:  # a browser unpacks a download, and keeps its name
            is_text = start and INVALID not in start[:-1] and not is_garbled(start)
            if not is_text or (named == "json" and not start.lstrip().startswith(("{", "["))):
                raise OSError("it starts neither as an archive nor as what that should hold")
        yield content


def _archive_of(head: bytes) -> str | None:
    return next((name for name, (magic, _) in _ARCHIVES.items() if re.match(magic, head)), None)


def _checked_start(content: FileContent, label: str) -> str:
    if content.head.startswith(b"version https://git-lfs."):
        raise MarinError(f"{label} is Git LFS's pointer to a file, and not the file. Run `git lfs pull`.")
    try:  # without a byte-order mark, this is the only decoder that refuses to guess
        codecs.getincrementaldecoder(content.encoding)(MARK_INVALID).decode(content.head[:4])
    except UnicodeError:
        choices = f"{content.encoding}-le or {content.encoding}-be"
        raise MarinError(f"{label} has no byte-order mark, so set its `encoding` to {choices}.") from None
    return content.start()


@contextlib.contextmanager
def open_stored(file: UPath, label: str) -> Iterator[IO[bytes]]:
    """The file's bytes as they are. What a decoder then finds wrong with them becomes an error that names `label`."""
    with file.open("rb") as opened:
        stored = _Watched(opened)
        try:
            yield typing.cast(IO[bytes], stored)
        except _DAMAGE as error:
            if stored.fault:
                raise stored.fault from stored.fault.__cause__
            if getattr(error, "errno", None):  # this machine's disk
                raise
            raise MarinError(
                f"{label} is truncated, damaged or not what its name says ({error}). Fetch it again, or rename it."
            ) from error
        except pa.ArrowNotImplementedError as error:
            raise MarinError(f"{label} uses a part of Parquet that Arrow cannot read ({error}).") from error


class _Watched(io.RawIOBase):
    """Remembers a fault of the disk or the network, which a decoder reports in the same way as damage."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.fault: Exception | None = None

    def _watch[R](self, operation: Callable[..., R], *arguments: int) -> R:
        try:
            return operation(*arguments)
        except Exception as error:
            self.fault = error
            raise

    def read(self, size: int = -1) -> bytes:
        return self._watch(self._file.read, size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._watch(self._file.seek, offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def readable(self) -> bool:
        return True

    seekable = readable


class _Streams(io.RawIOBase):
    """The content of bzip2 or xz streams that follow one another.

    `bz2.open` and `lzma.open` end in silence at a later stream that is damaged, and at the padding that xz allows.
    """

    def __init__(self, file: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self._file, self._new, self._current = file, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            packed = b""
            if self._current.eof:
                chunks = itertools.chain([self._current.unused_data], iter(lambda: self._file.read(1 << 16), b""))
                if not (packed := next(filter(None, (chunk.lstrip(b"\0\r\n") for chunk in chunks)), b"")):
                    return 0
                self._current = self._new()
            elif self._current.needs_input and not (packed := self._file.read(1 << 16)):
                raise EOFError("it ends within a stream")
            data = self._current.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _streams_in(file: IO[bytes], decompressor: Callable[[], Any]) -> IO[bytes]:
    return io.BufferedReader(_Streams(file, decompressor))


class _Window(io.RawIOBase):
    """The next `length` bytes of a stream, or all of them, between `before` and `after`."""

    def __init__(self, stream: IO[bytes], length: int | None, before: bytes = b"", after: bytes = b"") -> None:
        self._stream, self._left = stream, length
        self._before, self._after = io.BytesIO(before), io.BytesIO(after)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._before.readinto(buffer):
            return count
        data = self._stream.read(len(buffer) if self._left is None else min(len(buffer), self._left))
        if self._left is not None:
            self._left -= len(data)
        buffer[: len(data)] = data
        return len(data) or self._after.readinto(buffer)


def _buffered(stream: IO[bytes], length: int | None, before: bytes = b"", after: bytes = b"") -> IO[bytes]:
    return io.BufferedReader(_Window(stream, length, before, after), CHUNK_BYTES)


def framed(stream: IO[bytes], start: int, end: int, before: bytes = b"", after: bytes = b"") -> IO[bytes]:
    """A range of a file as a file of its own."""
    stream.seek(start)
    return _buffered(stream, end - start, before, after)


def utf8_chunks(file: UPath, label: str, file_format: str | None, encoding: str | None) -> Iterator[bytes]:
    """The file as plain UTF-8. What is not valid text stays invalid, for the reader to name."""
    with open_content(file, label, file_format, encoding) as content:
        if content.encoding == "utf-8":
            yield from iter(lambda: content.stream.read(CHUNK_BYTES), b"")
        else:
            text = content.text("")
            yield from (chunk.encode(errors="surrogatepass") for chunk in iter(lambda: text.read(CHUNK_BYTES), ""))


def line_start(stream: IO[bytes], offset: int) -> int:
    """Where the first line that starts at `offset` or later does, in a UTF-8 file."""
    if offset == 0:
        return 0
    stream.seek(offset - 1)
    while chunk := stream.read(1 << 16):
        if (found := chunk.find(b"\n")) >= 0:
            return stream.tell() - len(chunk) + found + 1
    return stream.tell()


def count_bytes(stream: IO[bytes], byte: bytes, start: int, end: int) -> int:
    window = framed(stream, start, end)
    return sum(chunk.count(byte) for chunk in iter(lambda: window.read(CHUNK_BYTES), b""))
