"""Pieces of a source's files, and where a large file is cut so that many tasks can read it.

JSON Lines and Parquet can be entered anywhere. In CSV and in a JSON array, where a record starts depends on all that
came before, so each cut is a guess. Reading proves it: the first piece starts rightly, and a piece that starts rightly
and ends with a whole record shows that the next one starts rightly too.
"""

import dataclasses
import itertools
import re
from dataclasses import dataclass

from upath import UPath

from marin.data.reading.formats import Request, csv_header_lines, spans_lines
from marin.data.reading.names import compression_of
from marin.data.reading.streams import CHUNK_BYTES, count_bytes, is_utf8, line_start, open_bytes
from marin.data.stored.shards import fetch_all

_FIRST_KEY = re.compile(rb'\{\s*("[^"\\]*")\s*:')


@dataclass(frozen=True)
class FilePiece:
    """The records of `file` that start in a range of bytes. `original` is the file as the user knows it.

    With a `frame`, the range is a guess, and is read as a file of its own between those two strings of bytes.
    """

    file: UPath
    original: UPath
    format: str
    size: int
    start: int = 0
    end: int | None = None
    frame: tuple[bytes, bytes] | None = None

    def place(self, line: int) -> str:
        if self.format == "parquet":
            return f"row {line}"
        if self.start:
            with self.file.open("rb") as stream:
                line += count_bytes(stream, b"\n", 0, line_start(stream, self.start))
        return f"line {line}"

    def read(self, start: int) -> bytes:
        with self.file.open("rb") as stream:
            stream.seek(start)
            return stream.read(CHUNK_BYTES)


def needs_unpacking(piece: FilePiece, shard_bytes: int) -> bool:
    """Whether a file is worth cutting, but must first be made plain UTF-8."""
    if piece.format not in ("json", "csv"):
        return False
    if compression_of(piece.file.name):
        return 4 * piece.size > shard_bytes  # text packs to about a quarter
    return piece.size > shard_bytes and not is_utf8(piece.read(0))


def cut(piece: FilePiece, shard_bytes: int, request: Request, *, guess: bool) -> list[FilePiece]:
    """The piece in ranges of about `shard_bytes`, or whole if it cannot be cut."""
    if piece.size <= shard_bytes or piece.format == "text" or compression_of(piece.file.name):
        return [piece]
    offsets = [*range(0, piece.size, shard_bytes), piece.size]
    head = piece.read(0) if piece.format != "parquet" else b""
    if not is_utf8(head):
        return [piece]
    if piece.format == "csv":
        return _cut_csv(piece, offsets, head, request) if guess else [piece]
    if spans_lines(head[:4096].decode(errors="ignore")):
        return _cut_json(piece, offsets, head) if guess else [piece]
    return [dataclasses.replace(piece, start=start, end=end) for start, end in itertools.pairwise(offsets)]


def _cut_csv(piece: FilePiece, offsets: list[int], head: bytes, request: Request) -> list[FilePiece]:
    """At line ends that follow an even number of quotes."""
    with open_bytes(piece.file, str(piece.original)) as stream:
        lines = csv_header_lines(stream, request)
    header = b"".join(head.splitlines(keepends=True)[:lines])
    if not 0 < len(header) < min(offsets[1], len(head)):
        return [piece]

    def quotes_in(span: tuple[int, int]) -> int:
        with piece.file.open("rb") as stream:
            return count_bytes(stream, b'"', *span)

    def row_start(place: tuple[int, int]) -> int | None:
        offset, quotes = place
        for line in piece.read(offset).split(b"\n")[:-1]:
            offset, quotes = offset + len(line) + 1, quotes + line.count(b'"')
            if quotes % 2 == 0:
                return offset
        return None

    inner = offsets[1:-1]
    counts = itertools.accumulate(fetch_all(quotes_in, list(itertools.pairwise([len(header), *inner]))))
    return _framed(piece, list(fetch_all(row_start, list(zip(inner, counts, strict=True)))), header, b"")


def _cut_json(piece: FilePiece, offsets: list[int], head: bytes) -> list[FilePiece]:
    """Between two objects, of which the second starts with the key that the file's first one does."""
    key = _FIRST_KEY.search(head)
    if not key:
        return [piece]
    between = re.compile(rb"\}[\s,]*(?=\{\s*" + re.escape(key[1]) + rb"\s*:)")

    def object_start(offset: int) -> int | None:
        found = between.search(piece.read(offset))
        return offset + found.end() if found else None

    brackets = (b"[", b"]") if b"[" in head[: key.start()] else (b"", b"")
    return _framed(piece, list(fetch_all(object_start, offsets[1:-1])), *brackets)


def _framed(piece: FilePiece, starts: list[int | None], opening: bytes, closing: bytes) -> list[FilePiece]:
    pieces = []
    for start, end in itertools.pairwise(sorted({0, *filter(None, starts), piece.size})):
        frame = (opening if start else b"", closing if end < piece.size else b"")
        pieces.append(dataclasses.replace(piece, start=start, end=end, frame=frame))
    return pieces if len(pieces) > 1 else [piece]
