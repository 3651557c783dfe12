"""Pages of JSON, JSON Lines, Parquet, CSV and text. None of them reads more of a file than its page needs."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from data_browser.viewers.paging import Window, take_page
from data_browser.visit import Shown
from marin import MarinError
from marin.basics.number_checks import is_number
from marin.data.reading.formats import BadRecord, Request, json_records
from marin.data.reading.names import compression_of
from marin.data.reading.streams import CHUNK_BYTES, as_text, open_bytes

ROWS, LINES = 25, 500
CELL_CHARACTERS, WHOLE_CHARACTERS = 1000, 1_000_000
MOST_COLUMNS = 60
RECORD_BYTES = 16_000_000
INDENTED_JSON_BYTES = 4_000_000
_LEAD_IN = 120  # characters shown before a match
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")

type Row = dict[str, Any]


@dataclass(frozen=True)
class Excerpt:
    """A value as text, split around the filter's first match."""

    before: str
    match: str
    after: str
    cut: bool
    numeric: bool


class _Request(Request):
    def too_large(self, fatal: bool = False) -> BadRecord:
        return BadRecord(f"it is larger than {self.max_bytes / 1e6:g} MB", fatal)


def view_file(file: UPath, window: Window) -> Shown:
    suffix = PurePosixPath(file.name.lower().removesuffix(compression_of(file.name) or "")).suffix
    if suffix == ".safetensors":  # its first bytes may spell a line of text
        return {"kind": "binary"}
    with open_bytes(file, file.name) as stream:
        if suffix in (".parquet", ".pq"):
            return _parquet(stream, window)
        if suffix in (".csv", ".tsv"):
            return _table(enumerate(_csv_rows(stream, file.name)), window)
        if suffix == ".json" and len(data := stream.read(INDENTED_JSON_BYTES + 1)) <= INDENTED_JSON_BYTES:
            return _json(data, window)
        if suffix != ".json":
            return _table(_json_rows(stream), window) if suffix in _JSON_LINES else _text(as_text(stream, None), window)
    with open_bytes(file, file.name) as stream:  # too large to indent, so most likely a list of records
        return _table(_json_rows(stream), window)


def _json(data: bytes, window: Window) -> Shown:
    try:
        return _text(io.StringIO(json.dumps(json.loads(data), indent=2, ensure_ascii=False)), window)
    except (ValueError, RecursionError):
        return _text(as_text(io.BytesIO(data), None), window) | {
            "note": "This is not one JSON value: here is its text."
        }


def _text(text: IO[str], window: Window) -> Shown:
    first = text.readline(CHUNK_BYTES)
    if "\0" in first:
        return {"kind": "binary"}
    lines = enumerate(itertools.chain([first] if first else [], _lines(text, first)))
    page = take_page(lines, window, LINES, str, lambda line: _excerpt(line.rstrip("\n"), window))
    return {"kind": "text", "page": page}


def _lines(text: IO[str], line: str) -> Iterator[str]:
    """The lines after `line`, each cut at a megabyte."""
    while line:
        ended = line.endswith("\n")
        line = text.readline(CHUNK_BYTES)
        if line and ended:
            yield line


def _json_rows(stream: IO[bytes]) -> Iterator[tuple[int, Row]]:
    for number, (line, record) in enumerate(json_records(stream, _Request(("value",), RECORD_BYTES))):
        if isinstance(record, BadRecord):
            record = {"(unreadable)": f"Line {line:,}: {record.problem}."}
        yield number, record if isinstance(record, dict) else {"value": record}


def _csv_rows(stream: IO[bytes], name: str) -> Iterator[Row]:
    """The first row is the header, and the delimiter is the one that the first lines have most of."""
    text = as_text(stream, "")
    csv.field_size_limit(max(RECORD_BYTES, csv.field_size_limit()))
    lines = iter(lambda: text.readline(RECORD_BYTES), "")
    head = list(itertools.islice(lines, 5))
    delimiter = max(",;\t|", key=lambda mark: sorted(line.count(mark) for line in head)[len(head) // 2 :])
    reader = csv.reader(itertools.chain(head, lines), delimiter=delimiter)
    try:
        rows = filter(any, reader)
        header = next(rows, [])
        names = [name if name and header.count(name) == 1 else f"{name} ({at})" for at, name in enumerate(header, 1)]
        for row in rows:
            yield {names[at] if at < len(names) else f"({at + 1})": cell for at, cell in enumerate(row)}
    except csv.Error as error:
        raise MarinError(f"Line {reader.line_num:,} of {name} is not valid CSV: {error}.") from None


def _parquet(stream: IO[bytes], window: Window) -> Shown:
    file = pq.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False)

    def rows() -> Iterator[tuple[int, Row]]:
        first, columns = 0, file.schema_arrow.names[:MOST_COLUMNS]
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if first + group.num_rows <= window.start:
                first += group.num_rows
                continue
            at_once = min(256, max(1, CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1)))
            for batch in file.iter_batches(at_once, [number], columns, use_threads=False):
                if first + batch.num_rows > window.start:
                    yield from enumerate(batch.to_pylist(), first)
                first += batch.num_rows

    try:
        table = _table(rows(), window)
    except pa.ArrowException as error:
        raise MarinError(f"This Parquet file cannot be read: {error}") from None
    wide = len(file.schema_arrow.names) > MOST_COLUMNS
    return table | {"total": file.metadata.num_rows, "more_columns": wide}


def _table(rows: Iterator[tuple[int, Row]], window: Window) -> Shown:
    def cut(row: Row) -> dict[str, Excerpt]:
        cells = itertools.islice(row.items(), MOST_COLUMNS + 1)
        return {name[:CELL_CHARACTERS]: _excerpt(value, window) for name, value in cells}

    page = take_page(rows, window, ROWS, lambda row: "\n".join(map(_as_text, row.values())), cut)
    columns = list(dict.fromkeys(name for _, row in page.items for name in row))
    return {"kind": "table", "page": page, "columns": columns[:MOST_COLUMNS], "more_columns": columns[MOST_COLUMNS:]}


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list | bool) or value is None:
        try:
            return json.dumps(value, ensure_ascii=False, default=str)
        except RecursionError:
            return "(nested too deeply to show)"
    return str(value)


def _excerpt(value: Any, window: Window) -> Excerpt:
    text, limit = _as_text(value), WHOLE_CHARACTERS if window.whole else CELL_CHARACTERS
    found = re.search(re.escape(window.wanted), text, re.IGNORECASE) if window.wanted else None
    begin, end = found.span() if found else (0, 0)
    first = max(begin - _LEAD_IN, 0) if len(text) > limit and not window.whole else 0
    last = first + limit
    before, after = "\u2026" * bool(first) + text[first : min(begin, last)], text[end:last]
    numeric = is_number(value)
    return Excerpt(
        before, text[begin : min(end, last)], after + "\u2026" * (len(text) > last), len(text) > limit, numeric
    )
