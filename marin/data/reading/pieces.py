"""Pieces of a source's files, and where a large file is cut so that many tasks can read it.

JSON Lines and Parquet can be entered anywhere. In CSV and in a JSON array, where a record starts depends on all that
came before, so each cut is a guess. Reading proves it: the first piece starts at a record, and a piece that
starts at one and ends with a whole one shows that the next piece starts at a record too.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from upath import UPath

from marin.data.reading.formats import Records, Request, informed, records_in
from marin.data.reading.names import compression_of, format_of
from marin.data.reading.streams import (
    CHUNK_BYTES,
    PARQUET_MAGIC,
    FileContent,
    count_bytes,
    framed,
    line_start,
    open_content,
    open_stored,
)
from marin.data.stored.shards import fetch_all

_PACKING = 4  # text compresses to about a quarter
_FIRST_KEY = re.compile(rb'\{\s*("[^"\\]*")\s*:')


@dataclass(frozen=True)
class FilePiece:
    """The records of `file` that start in a range of bytes. `original` is the file as the user knows it.

    With a `frame`, the range is a guess, and is read as a file of its own between those two strings of bytes.
    """

    file: UPath
    original: UPath
    size: int
    request: Request
    format: str | None  # as declared, or as `surveyed` found it
    start: int = 0
    end: int | None = None
    frame: tuple[bytes, bytes] | None = None
    plain: bool | None = None  # whether it is uncompressed UTF-8, once it has been surveyed

    def place(self, line: int, file_format: str | None) -> str:
        if file_format == "parquet":
            return f"row {line}"
        return f"line {line + self._lines_before if self.start else line}"

    @functools.cached_property
    def _lines_before(self) -> int:
        with self.file.open("rb") as stream:
            return count_bytes(stream, b"\n", 0, line_start(stream, self.start))

    def near_place(self, line: int, file_format: str | None) -> str:
        """Finding a line's number means reading up to it, so a piece far into its file gives its offset instead."""
        is_near = self.start < 256_000_000 or file_format == "parquet"
        return self.place(line, file_format) if is_near else f"line {line} after byte {self.start}"

    def read(self, start: int) -> bytes:
        with self.file.open("rb") as stream:
            stream.seek(start)
            return stream.read(CHUNK_BYTES)


@contextlib.contextmanager
def open_piece(piece: FilePiece) -> Iterator[tuple[FileContent, Request, Records]]:
    """What the piece's file turns out to be, and the piece's records."""
    name, request = str(piece.original), piece.request
    if piece.end is not None:
        with open_stored(piece.file, name) as stream:
            if content := _range_of(piece, stream):
                request = dataclasses.replace(request, start=piece.start, end=piece.end)
                yield content, request, records_in(content, request)
                return
            if piece.start:  # the file only has the name of Parquet, so its first piece reads it all
                yield FileContent(stream, None), request, iter(())
                return
    with open_content(piece.file, name, piece.format, request.encoding) as content:
        request = informed(request, content, name)
        yield content, request, records_in(content, request)


def _range_of(piece: FilePiece, stream: IO[bytes]) -> FileContent | None:
    start, end = piece.start, piece.end or 0
    if not piece.plain:
        stream.seek(max(0, piece.size - len(PARQUET_MAGIC)))
        return FileContent(stream, "parquet") if stream.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC else None
    if not piece.frame:
        start, end = line_start(stream, start), line_start(stream, end)
    return FileContent(framed(stream, start, end, *piece.frame or ()), piece.format)


def surveyed(piece: FilePiece, shard_bytes: int, *, is_large: bool) -> FilePiece:
    """The piece with what its first bytes say, if it may be worth cutting. Any other file is first opened by its task.

    `is_large` says that the file is a large share of its source.
    """
    may_be_cut = piece.size > shard_bytes and not compression_of(piece.file.name)
    may_be_unpacked = is_large and _PACKING * piece.size > shard_bytes
    if _expected_format(piece) in ("parquet", "text") or not (may_be_cut or may_be_unpacked):
        return piece
    with open_content(piece.file, str(piece.original), piece.format, piece.request.encoding) as content:
        request = informed(piece.request, content, str(piece.original))
    if content.format == "parquet":
        return dataclasses.replace(piece, format="parquet")
    if piece.size * (_PACKING if content.compression else 1) <= shard_bytes:
        return piece
    print(f"{piece.original} is {described(content, request)}.")
    plain = not content.compression and content.encoding == "utf-8" and not _is_unpacked_when_served(piece.file)
    return dataclasses.replace(piece, format=content.format, request=request, plain=plain)


def _is_unpacked_when_served(file: UPath) -> bool:
    """Whether GCS decompresses the object as it serves it, as it does one with `Content-Encoding: gzip`.

    The stated size is then the packed one, which cannot be used to place cuts.
    """
    return file.protocol in ("gs", "gcs") and file.fs.info(file.path).get("contentEncoding") == "gzip"


def described(content: FileContent, request: Request) -> str:
    """What was decided about a file, for the step's log."""
    return ", ".join(
        map(str, filter(None, (content, request.layout, request.decimal_mark == "," and "decimal commas")))
    )


def _expected_format(piece: FilePiece) -> str | None:
    return piece.format or format_of(piece.file.name)


def cut(piece: FilePiece, shard_bytes: int, *, guess: bool) -> list[FilePiece]:
    """A surveyed piece in ranges of about `shard_bytes`, or whole if it cannot be cut."""
    if piece.size <= shard_bytes or not (piece.plain or _expected_format(piece) == "parquet"):
        return [piece]
    offsets = [*range(0, piece.size, shard_bytes), piece.size]
    if piece.format == "csv":
        return _cut_csv(piece, offsets) if guess else [piece]
    if not piece.request.json_lines:
        return _cut_json(piece, offsets) if guess else [piece]
    return [dataclasses.replace(piece, start=start, end=end) for start, end in itertools.pairwise(offsets)]


def _cut_csv(piece: FilePiece, offsets: list[int]) -> list[FilePiece]:
    """Cuts at line ends that follow an even number of quotation marks."""
    layout, head = piece.request.layout, piece.read(0)
    header = b"".join(head.splitlines(keepends=True)[: layout.lines_to_skip if layout else 0])
    if layout is None or not len(header) < min(offsets[1], len(head)):
        return [piece]

    def quotes_in(span: tuple[int, int]) -> int:
        with piece.file.open("rb") as stream:
            return count_bytes(stream, b'"', *span)

    def row_start(place: tuple[int, int]) -> int | None:
        offset, quotes = place
        for line in piece.read(offset).split(b"\n")[:-1]:
            offset, quotes = offset + len(line) + 1, quotes + line.count(b'"')
            if quotes % 2 == 0 or layout.quoted is False:
                return offset
        return None

    inner = offsets[1:-1]
    counts = itertools.accumulate(fetch_all(quotes_in, list(itertools.pairwise([len(header), *inner]))))
    first, *rest = _framed(piece, list(fetch_all(row_start, list(zip(inner, counts, strict=True)))), b"", b"")
    headless = dataclasses.replace(piece.request, layout=dataclasses.replace(layout, lines_to_skip=0))
    return [first, *(dataclasses.replace(later, request=headless) for later in rest)]


def _cut_json(piece: FilePiece, offsets: list[int]) -> list[FilePiece]:
    """Cuts between two objects, where the second starts with the same key as the file's first object."""
    head = piece.read(0)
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
