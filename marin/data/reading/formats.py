"""The records of JSON, CSV, Parquet and text files, each with its line, and only a few in memory at a time."""

import contextlib
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from marin.basics.delimited import (
    SAMPLE_LINES,
    BrokenRowError,
    LargeRowError,
    Layout,
    find_layout,
    read_rows,
)
from marin.basics.number_text import decimal_mark_of
from marin.basics.text import BYTE_ORDER_MARK, INVALID
from marin.data.reading.names import ending_of, unknown_format
from marin.data.reading.streams import CHUNK_BYTES, FileContent, is_garbled
from marin.data.tasks.shapes import shape_of
from marin.errors import MarinError

HEADER_SEARCH_LINES = 20
_SAMPLE_BYTES = 1 << 18  # of a table, to find its layout
_BLANK = " \t\r\n" + BYTE_ORDER_MARK
_BETWEEN_VALUES = re.compile(rf"[\s,{BYTE_ORDER_MARK}]*")
_DECODER = json.JSONDecoder(strict=False)
_BATCH_BYTES = 4 * CHUNK_BYTES
_NAME_THE_ENCODING = "name the file's `encoding`, such as cp1252 or utf-16-le"
_SAY_IF_QUOTED = "Set `quoted: false` if the file's quotation marks are plain text"


@dataclass(frozen=True)
class BadRecord:
    """A record that cannot be used. It is `fatal` if the records after it cannot be found, so it cannot be skipped."""

    problem: str
    fatal: bool = False
    found: str | list[str] | None = None  # the line or the cells that stand in its place, if they could be read


@dataclass(frozen=True)
class Request:
    """The fields that are wanted, with the text first, and what is known about how to read them."""

    fields: tuple[str, ...]
    max_bytes: int
    # What the source declares:
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    whole: bool = False  # a transform takes every field of a record, and the text need not be among them
    headings: tuple[str, ...] = ()  # other names of columns, by which a table's header is known
    # What `informed` adds from the start of the file, which a task that reads a later range does not see:
    json_lines: bool = True  # one value a line, and not an array or indented objects
    layout: Layout | None = None
    decimal_mark: str | None = None  # of the scores
    # The row groups of Parquet that start in this range of bytes:
    start: int = 0
    end: int | None = None

    def too_large(self, fatal: bool = False) -> BadRecord:
        limit = f"{self.max_bytes / 1e6:g} MB"
        return BadRecord(f"the record is larger than {limit} (the source's `max_document_megabytes`)", fatal)


type Records = Iterator[tuple[int, Any]]


def informed(request: Request, content: FileContent, name: str) -> Request:
    """The request, with what the start of the file called `name` says about its records."""
    if content.format is None:
        raise unknown_format(name)
    if content.format == "json":
        spans_lines = re.match(r"\[|\{[ \t]*[\r\n]", content.start().lstrip(_BLANK))
        return dataclasses.replace(request, json_lines=not spans_lines)
    return _informed_of_table(request, content, name) if content.format == "csv" else request


def records_in(content: FileContent, request: Request) -> Records:
    """Each record or `BadRecord` with its line, or its row in Parquet. The request has been `informed`."""
    if content.format == "json":
        return (_json_lines if request.json_lines else _json_values)(content.text(None), request)
    return {"csv": _csv_records, "parquet": _parquet_records, "text": _text_records}[content.format or ""](
        content, request
    )


def _not_text(encoding: str, found: str | list[str] | None = None) -> BadRecord:
    return BadRecord(f"it holds bytes that are not {encoding.upper()} ({_NAME_THE_ENCODING})", found=found)


def _json_lines(text: TextIO, request: Request) -> Records:
    for number, line in enumerate(iter(lambda: text.readline(request.max_bytes + 1), ""), 1):
        if len(line) > request.max_bytes and not line.endswith("\n"):
            yield number, request.too_large()
            while line and not line.endswith("\n"):
                line = text.readline(CHUNK_BYTES)
        elif line := line.strip(_BLANK):
            yield number, _not_text(text.encoding, line) if INVALID in line else _parse(line)


def _parse(line: str) -> Any:
    # Pydantic's parser is twice as fast as Python's on ASCII, and half as fast on other scripts, escaped or not.
    middle = len(line) // 2
    if line.isascii() and "\\u" not in line[middle : middle + 16]:
        try:
            return from_json(line, cache_strings="keys")
        except ValueError:  # it is the stricter one, so Python's has the last word
            pass
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return dataclasses.replace(_not_json(error), found=line)


def _not_json(error: Exception, fatal: bool = False) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord("it is nested thousands of levels deep", fatal)
    detail = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return BadRecord(f"it is not valid JSON ({detail})", fatal)


def _json_values(text: TextIO, request: Request) -> Records:
    """The elements of an array, or values that follow one another, which Python's decoder takes from a moving buffer.

    No streaming library reads all that `json.dump` writes: ijson refuses NaN, and json-stream and python-rapidjson
    refuse half a surrogate pair. So `json` does all the parsing, and this only passes over what lies between values.
    """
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
        elif buffer.find(INVALID, position, end) >= 0:
            yield line, _not_text(text.encoding)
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


def _informed_of_table(request: Request, content: FileContent, name: str) -> Request:
    wanted, head = {field.casefold(): field for field in request.fields}, content.start(_SAMPLE_BYTES)

    def field_of(heading: str) -> str | None:
        return wanted.get(_plain(heading))

    layout = find_layout(
        head,
        is_tsv=ending_of(name) == ".tsv",
        header_within=HEADER_SEARCH_LINES,
        names_in=lambda cells: len(set(map(_plain, cells)) & {*wanted, *request.headings}),
        delimiter=request.delimiter,
        quoted=request.quoted,
    )
    if layout is None:
        return request
    if request.whole:  # a transform finds the columns under the file's own headings
        wanted.pop(request.fields[0].casefold())
    layout = dataclasses.replace(layout, header=tuple(field_of(heading) or heading for heading in layout.header))
    sample: list[dict[str, str]] = []
    with contextlib.suppress(BrokenRowError):  # the head may end within a row
        for _, cells in itertools.islice(read_rows(io.StringIO(head, newline=""), layout, CHUNK_BYTES), SAMPLE_LINES):
            sample.append(dict(zip(layout.header, cells, strict=False)))
    if _is_headless(layout.header, sample, request.fields[0]):
        raise MarinError(
            f"{name}, line {layout.header_line}: it looks like a row of data, and not like a header. "
            "Put a line above it that names the columns, or rename those that are numbers."
        )
    scores = [row[field] for row in sample for field in request.fields[1:] if field in row]
    # Spreadsheets write semicolons in the countries where the comma is the decimal mark.
    usual = "," if layout.delimiter == ";" and any("," in score for score in scores) else None
    return dataclasses.replace(request, layout=layout, decimal_mark=decimal_mark_of(scores) or usual)


def _plain(heading: str) -> str:
    return heading.strip(_BLANK + '"').strip().casefold() if len(heading) < 1000 else "\0"


def _is_headless(header: tuple[str, ...], rows: list[dict[str, str]], field: str) -> bool:
    """Whether the first row has the wanted name only as a value, as `1,text,Fog` has above `2,html,Rain`."""
    if field not in header:
        return False
    recurs = any(row.get(field) == field and tuple(row.values()) != header for row in rows)
    return header[0].isdigit() or (recurs and any(cell.isdigit() or cell.endswith(".") for cell in header))


def _csv_records(content: FileContent, request: Request) -> Records:
    if request.layout is None:
        return
    layout, header, text = request.layout, request.layout.header, content.text("")
    if request.fields[0] not in header and not request.whole:
        garbled = INVALID in "".join(header) or is_garbled("".join(header))
        problem = missing_field(request.fields[0], header) + f". If those are garbled, {_NAME_THE_ENCODING}" * garbled
        yield layout.header_line, BadRecord(problem, fatal=True)
    if twice := [field for field in (header if request.whole else request.fields) if field and header.count(field) > 1]:
        yield layout.header_line, BadRecord(f"the header has two columns named {twice[0]!r}", fatal=True)
    lines, names = iter(lambda: text.readline(request.max_bytes + 1), ""), [name.casefold() for name in header]
    try:
        for line, row in read_rows(lines, layout, request.max_bytes):
            whole = "".join(row)
            if any(row[len(header) :]):
                hint = "is a quotation mark missing, or has the file another `delimiter`?"
                yield line, BadRecord(f"it has {len(row)} fields and the header {len(header)} ({hint})", found=row)
            elif INVALID in whole:
                yield line, _not_text(content.encoding, row)
            elif whole and not whole.isspace() and not _repeats_header(row, names):
                yield line, dict(zip(header, row, strict=False))
    except LargeRowError as error:
        yield error.line, request.too_large(fatal=True)
    except BrokenRowError as error:
        remedy = _SAY_IF_QUOTED + ", or `quoted: true` if this is one record" * (layout.quoted is None)
        yield error.line, BadRecord(f"{error.problem}. {remedy}", fatal=True)


def _repeats_header(row: list[str], names: list[str]) -> bool:
    """Whether a row is the header again, as in files that were concatenated.

    Case and a byte-order mark do not count.
    """
    if not len(row) == len(names) > 1 or len(row[0]) > len(names[0]) + 100:
        return False
    return all(cell.strip(_BLANK + '"').casefold() == name for cell, name in zip(row, names, strict=True))


def _parquet_records(content: FileContent, request: Request) -> Records:
    """The rows of a Parquet file, numbered from its start. Without `fields`, every column is read."""
    file = open_parquet(content)
    names, leaves = file.schema_arrow.names, {file.schema.column(i).path for i in range(len(file.schema))}
    fields = () if request.whole else request.fields
    columns = [field if field in names or field in leaves else field.partition(".")[0] for field in fields]
    if missing := [column for column in columns if column not in names and column not in leaves]:
        yield 1, BadRecord(missing_field(missing[0], names), fatal=True)
    first_row = 1
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        offset = group.column(0).data_page_offset
        if group.num_rows and request.start <= offset and (request.end is None or offset < request.end):
            chunks = (group.column(i) for i in range(group.num_columns))
            size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in columns[:1])
            if size > request.max_bytes * group.num_rows:  # some row must be too large, so decode none
                yield first_row, request.too_large(fatal=True)
            batches = parquet_batches(file, number, list(dict.fromkeys(columns)) or names)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), first_row)
        first_row += group.num_rows


def open_parquet(content: FileContent) -> pq.ParquetFile:
    return pq.ParquetFile(content.stream, buffer_size=CHUNK_BYTES, pre_buffer=False)


def parquet_batches(
    file: pq.ParquetFile, group: int, columns: list[str], most_rows: int = 32
) -> Iterator[pa.RecordBatch]:
    """A row group in batches that decode to a few megabytes.

    The file's own sizes cannot bound that, since a value that repeats is stored once. So the first batch is one row,
    and each later one is sized by the one before. `most_rows` bounds the harm where long rows follow short ones.
    """
    # A categorical column stays encoded until its rows are taken, and every batch carries its whole dictionary.
    schema = file.schema_arrow
    kinds = [field.type for field in schema if any(field.name in (name, name.partition(".")[0]) for name in columns)]
    categorical = any(map(pa.types.is_dictionary, kinds))
    if categorical and all(pa.types.is_dictionary(kind) or pa.types.is_primitive(kind) for kind in kinds):
        most_rows = 1024
    for batch in file.iter_batches(1, [group], columns, use_threads=False):
        size = sum(
            column.get_total_buffer_size() for column in batch.columns if not pa.types.is_dictionary(column.type)
        )
        fitting = _BATCH_BYTES * batch.num_rows // max(size, 1)
        file.reader.set_batch_size(max(1, min(fitting, most_rows)))
        if categorical:
            yield from (batch.slice(row, 1) for row in range(batch.num_rows))
        else:
            yield batch


def _text_records(content: FileContent, request: Request) -> Records:
    """A text file is one document."""
    text = content.text("").read(request.max_bytes + 2).removeprefix(BYTE_ORDER_MARK)
    if len(text) > request.max_bytes:
        yield 1, request.too_large()
    elif INVALID in text:
        yield text.count("\n", 0, text.index(INVALID)) + 1, _not_text(content.encoding)
    elif not request.encoding and is_garbled(text):
        remedy = f"{_NAME_THE_ENCODING}, or {content.encoding} to keep them"
        yield 1, BadRecord(f"as {content.encoding.upper()} it is full of control characters ({remedy})")
    else:
        yield 1, {request.fields[0]: text.replace("\r\n", "\n")}


def missing_field(field: str, present: Sequence[str]) -> str:
    listed = ", ".join(repr(name[:40]) for name in present[:50]) or "none"
    task = "; for a task, set `task: auto`" if shape_of(dict.fromkeys(present)) else ""
    return f"it has no field {field!r}. Its fields are: {listed} (choose with `text_field` or `score_field`{task})"
