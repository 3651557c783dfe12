"""Opening a user's file: its compression, its encoding, and a range of its lines."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
from upath import UPath

from marin.data.reading.names import compression_of
from marin.errors import MarinError

CHUNK_BYTES = 1 << 20


def _open_zstd(file: IO[bytes]) -> Any:
    # Arrow's reader, because the zstandard package takes a truncated frame for the end of the file.
    return pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


@contextlib.contextmanager
def open_bytes(file: UPath, label: str) -> Iterator[IO[bytes]]:
    """The file's content, decompressed. Damage found while it is read becomes an error that names `label`."""
    compression = compression_of(file.name)
    with file.open("rb") as raw:
        try:
            if compression and not file.stat().st_size:
                raise EOFError("it has no bytes")
            yield _DECOMPRESSORS[compression](raw) if compression else raw
        except (EOFError, OSError, zlib.error, lzma.LZMAError, pa.ArrowInvalid, UnicodeError) as error:
            if getattr(error, "errno", None):  # the disk or the network, not the content
                raise
            raise MarinError(
                f"{label} is truncated, damaged or not what its name says ({error}). Fetch it again, or rename it."
            ) from error


class _Window(io.RawIOBase):
    """The next `length` bytes of a stream, or all of them, between `before` and `after`."""

    def __init__(self, stream: IO[bytes], length: int | None, before: bytes = b"", after: bytes = b"") -> None:
        self._stream, self._left = stream, length
        self._before, self._after = io.BytesIO(before), io.BytesIO(after)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._before.read(len(buffer))
        room = len(buffer) - len(data)
        content = self._stream.read(room if self._left is None else min(room, self._left))
        if self._left is not None:
            self._left -= len(content)
        data = data + content or self._after.read(room)
        buffer[: len(data)] = data
        return len(data)


def framed(stream: IO[bytes], start: int, end: int, before: bytes, after: bytes) -> IO[bytes]:
    """A range of a file as a file of its own."""
    stream.seek(start)
    return io.BufferedReader(_Window(stream, end - start, before, after), CHUNK_BYTES)


def is_utf8(head: bytes) -> bool:
    return json.detect_encoding(head[:4]).startswith("utf-8")


def copy_as_utf8(stream: IO[bytes], target: IO[bytes]) -> None:
    """What is not valid text stays invalid, for the reader to name."""
    text = as_text(stream, "")
    if text.encoding.startswith("utf-8"):
        target.writelines(iter(lambda: text.buffer.read(CHUNK_BYTES), b""))
    else:
        while chunk := text.read(CHUNK_BYTES):
            target.write(chunk.encode(errors="surrogatepass"))


def as_text(stream: IO[bytes], newline: str | None, length: int | None = None) -> io.TextIOWrapper:
    """Bytes that are not valid become lone surrogates, so that the reader can name their line."""
    buffered = io.BufferedReader(_Window(stream, length), CHUNK_BYTES)
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]), "surrogateescape", newline)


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
    stream.seek(start)
    window = _Window(stream, end - start)
    return sum(chunk.count(byte) for chunk in iter(lambda: window.read(CHUNK_BYTES), b""))
