"""The records of JSON, CSV, Parquet and text files, each with its line, and never more than one in memory."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow.parquet as pq

from marin.data.reading.streams import CHUNK_BYTES, as_text, line_start
from marin.data.tasks.shapes import shape_of

HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t|"
_BLANK = " \t\r\n\ufeff"
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class BadRecord:
    """`fatal` where the records after it cannot be found, so that skipping it would lose them."""

    problem: str
    fatal: bool = False


@dataclass(frozen=True)
class Request:
    """The fields wanted (the text first), the largest record, and the byte range in which the records start."""

    fields: tuple[str, ...]
    max_bytes: int
    start: int = 0
    end: int | None = None

    def too_large(self, fatal: bool = False) -> BadRecord:
        limit = f"{self.max_bytes / 1e6:g} MB"
        return BadRecord(f"the record is larger than {limit} (the source's `max_document_megabytes`)", fatal)


type Records = Iterator[tuple[int, Any]]

_NOT_TEXT = BadRecord("it holds bytes that are not UTF-8 (save the file as UTF-8 or UTF-16)")


def _undecodable(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def json_records(stream: IO[bytes], request: Request) -> Records:
    """Only UTF-8 JSON Lines can be asked for a range. Lines count from its start."""
    if request.end is not None:
        start, end = line_start(stream, request.start), line_start(stream, request.end)
        stream.seek(start)
        return _json_lines(as_text(stream, None, end - start), request)
    text = as_text(stream, None)
    assert isinstance(text.buffer, io.BufferedReader)
    head_text = text.buffer.peek(4096)[:4096].decode(text.encoding, "ignore")
    return _json_values(text, request) if spans_lines(head_text) else _json_lines(text, request)


def spans_lines(head: str) -> bool:
    """Whether a file that starts so is an array, or objects written with indentation."""
    return re.match(r"\[|\{[ \t]*[\r\n]", head.lstrip(_BLANK)) is not None


def _json_lines(text: IO[str], request: Request) -> Records:
    for number, line in enumerate(iter(lambda: text.readline(request.max_bytes + 1), ""), 1):
        if len(line) > request.max_bytes and not line.endswith("\n"):
            yield number, request.too_large()
            while line and not line.endswith("\n"):
                line = text.readline(CHUNK_BYTES)
        elif line := line.strip(_BLANK):
            yield number, _NOT_TEXT if _undecodable(line) else _parse(line)


def _parse(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return _not_json(error)


def _not_json(error: Exception, fatal: bool = False) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord("it is nested thousands of levels deep", fatal)
    detail = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return BadRecord(f"it is not valid JSON ({detail})", fatal)


def _json_values(text: IO[str], request: Request) -> Records:
    """The elements of an array, or values that follow one another, parsed from a sliding buffer."""
    buffer, position, line, in_array = "", 0, 1, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)
        assert gap is not None
        line += gap[0].count("\n")
        position = gap.end()
        if buffer.startswith("]" if in_array else "[", position):
            in_array, position = not in_array, position + 1
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            pending = len(buffer) - position
            more = text.read(max(CHUNK_BYTES, pending)) if pending <= request.max_bytes else None
            if more:
                buffer, position = buffer[position:] + more, 0
                continue
            if pending:
                yield _unparsed(error, buffer, position, line, request)
            elif in_array:
                yield line, BadRecord("the array is not closed, so the file is truncated", fatal=True)
            return
        if end - position > request.max_bytes:
            yield line, request.too_large()
        elif _undecodable(buffer[position:end]):
            yield line, _NOT_TEXT
        else:
            yield line, {request.fields[0]: value} if isinstance(value, str) else value
        line += buffer.count("\n", position, end)
        position = end


def _unparsed(error: Exception, buffer: str, position: int, line: int, request: Request) -> tuple[int, BadRecord]:
    """Tell a value that is malformed from one that merely has not ended within the size limit."""
    if not isinstance(error, json.JSONDecodeError):
        return line, _not_json(error, fatal=True)
    unfinished = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
    if unfinished and len(buffer) - position > request.max_bytes:
        return line, request.too_large(fatal=True)
    return line + buffer.count("\n", position, error.pos), _not_json(error, fatal=True)


def csv_records(stream: IO[bytes], request: Request) -> Records:
    lines = _csv_lines(stream, request)
    searched, delimiter = _find_header(lines, request)
    if delimiter:
        yield from _csv_rows(lines, delimiter, _header(searched[-1], delimiter, request), len(searched), request)
    elif first := next((line for line in searched if line.strip()), None):
        columns = max((_header(first, delimiter, request) for delimiter in _DELIMITERS), key=len)
        yield searched.index(first) + 1, BadRecord(missing_field(request.fields[0], columns), fatal=True)


def csv_header_lines(stream: IO[bytes], request: Request) -> int:
    """How many lines come before the first row, or 0 if there is no header."""
    searched, delimiter = _find_header(_csv_lines(stream, request), request)
    return len(searched) if delimiter else 0


def _csv_lines(stream: IO[bytes], request: Request) -> Iterator[str]:
    text = as_text(stream, "")
    csv.field_size_limit(max(request.max_bytes, csv.field_size_limit()))
    return iter(lambda: text.readline(request.max_bytes + 1), "")


def _find_header(lines: Iterator[str], request: Request) -> tuple[list[str], str | None]:
    """The lines up to the first with the text column, and the delimiter under which it has that."""
    searched = []
    for line in itertools.islice(lines, HEADER_SEARCH_LINES):
        searched.append(line[:CHUNK_BYTES])
        for delimiter in _DELIMITERS:
            if request.fields[0] in _header(searched[-1], delimiter, request):
                return searched, delimiter
    return searched, None


def _header(line: str, delimiter: str, request: Request) -> list[str]:
    wanted = {field.casefold(): field for field in request.fields}
    names = (name.strip() for name in next(csv.reader([line[: request.max_bytes]], delimiter=delimiter), []))
    return [wanted.get(name.strip('"').casefold(), name) for name in names]


def _csv_rows(lines: Iterator[str], delimiter: str, header: list[str], header_line: int, request: Request) -> Records:
    if twice := [field for field in request.fields if header.count(field) > 1]:
        yield header_line, BadRecord(f"the header has two columns named {twice[0]!r}", fatal=True)
    size = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > request.max_bytes:
                raise OverflowError
            yield line

    rows = csv.reader(measured(), delimiter=delimiter, strict=True)
    line = header_line + 1
    try:
        for row in rows:
            if any(row[len(header) :]):
                yield line, BadRecord(f"it has {len(row)} fields and the header {len(header)} (is a quote missing?)")
            elif any(map(_undecodable, row)):
                yield line, _NOT_TEXT
            elif any(cell.strip() for cell in row) and not _repeats_header(row, header):
                yield line, {name: cell.replace("\r\n", "\n") for name, cell in zip(header, row, strict=False)}
            line, size = header_line + rows.line_num + 1, 0
    except OverflowError:
        yield line, request.too_large(fatal=True)
    except csv.Error as error:
        yield line, BadRecord(f"it is not valid CSV ({error}; is a quote missing?)", fatal=True)


def _repeats_header(row: list[str], header: list[str]) -> bool:
    """As files that were joined do, however the names are spelt."""
    names = ((cell.strip(_BLANK + '"').casefold(), name.casefold()) for cell, name in zip(row, header, strict=True))
    return len(row) == len(header) > 1 and all(cell == name for cell, name in names)


def parquet_records(stream: IO[bytes], request: Request) -> Records:
    """A row group belongs to the range in which it starts. Rows count from the start of the file."""
    file = pq.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False)
    names = file.schema_arrow.names
    columns = [field if field in names else field.partition(".")[0] for field in request.fields]
    if missing := [column for column in columns if column not in names]:
        yield 1, BadRecord(missing_field(missing[0], names), fatal=True)
    first_row = 1
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        offset = group.column(0).data_page_offset
        if group.num_rows and request.start <= offset and (request.end is None or offset < request.end):
            chunks = (group.column(i) for i in range(group.num_columns))
            size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema == request.fields[0])
            if size > request.max_bytes * group.num_rows:  # some row must be too large, so decode none
                yield first_row, request.too_large(fatal=True)
            rows_at_once = min(1024, max(1, 4 * CHUNK_BYTES * group.num_rows // max(size, 1)))
            batches = file.iter_batches(rows_at_once, [number], sorted(set(columns)), use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), first_row)
        first_row += group.num_rows


def text_records(stream: IO[bytes], request: Request) -> Records:
    """A text file is one document."""
    text = as_text(stream, "").read(request.max_bytes + 1)
    if len(text) > request.max_bytes:
        yield 1, request.too_large()
    elif bad := _SURROGATE.search(text):
        yield text.count("\n", 0, bad.start()) + 1, _NOT_TEXT
    else:
        yield 1, {request.fields[0]: text.replace("\r\n", "\n")}


def missing_field(field: str, present: list[str]) -> str:
    listed = ", ".join(repr(name[:40]) for name in present[:50]) or "none"
    task = "; for a task, set `task: auto`" if shape_of(dict.fromkeys(present)) else ""
    return f"it has no field {field!r}. Its fields are: {listed} (choose with `text_field` or `score_field`{task})"


READERS = {"json": json_records, "csv": csv_records, "parquet": parquet_records, "text": text_records}
