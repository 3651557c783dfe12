"""Pages of JSON, JSON Lines, Parquet, CSV and text. None of them reads more of a file than its page needs."""

import dataclasses
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from upath import UPath

from data_browser.viewers.paging import PageWindow, take_page
from data_browser.visit import Shown
from marin.basics.delimited import BrokenRowError, Layout, find_layout, read_rows
from marin.basics.numeric import is_number
from marin.basics.text import BYTE_ORDER_MARK, INVALID, MARK_INVALID, SPREADSHEET, checked_encoding, encoding_of
from marin.data.reading.formats import (
    HEADER_SEARCH_LINES,
    BadRecord,
    Request,
    informed,
    open_parquet,
    parquet_batches,
    records_in,
)
from marin.data.reading.names import ending_of
from marin.data.reading.streams import CHUNK_BYTES, FileContent, open_content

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


def view_file(file: UPath, window: PageWindow) -> Shown:
    """The file's format, compression and encoding are found as the steps that read corpora find them."""
    ending = ending_of(file.name)
    if ending == ".safetensors":  # its first bytes may spell a line of text
        return {"kind": "binary"}
    declared = checked_encoding(window.encoding) if window.encoding else None
    with open_content(file, file.name, encoding=declared) as content:
        if content.format == "parquet":
            return _parquet(content, window)
        if content.format is None and b"\0" in content.head and INVALID in content.start():
            return {"kind": "binary"}  # its zero bytes may have passed for UTF-16
        if content.format == "csv" and not declared:
            content = dataclasses.replace(content, encoding=encoding_of(content.head, SPREADSHEET))
        shown = _decoded(content, ending, window)
    if shown is None:
        with open_content(file, file.name, encoding=declared) as content:
            shown = _table(_json_rows(content), window)
    is_unusual = content.encoding != "utf-8" or INVALID in content.start(CHUNK_BYTES)[:-1]
    return shown | {"encoding": content.encoding} if is_unusual else shown


def _decoded(content: FileContent, ending: str, window: PageWindow) -> Shown | None:
    """The view of a file that is text, or None for JSON that is too large to indent, and is then shown as records."""
    if content.format == "csv":
        return _csv(content, ending, window)
    if content.format != "json":
        return _text(content.text(None), window)
    if ending in _JSON_LINES or _has_a_value_a_line(content):
        return _table(_json_rows(content), window)
    data = content.stream.read(INDENTED_JSON_BYTES + 1)
    if len(data) > INDENTED_JSON_BYTES:
        return None
    return _json(data.decode(content.encoding, MARK_INVALID).removeprefix(BYTE_ORDER_MARK), window)


def _has_a_value_a_line(content: FileContent) -> bool:
    """Whether the first line is a whole JSON value, and more follows."""
    first, _, rest = content.start(CHUNK_BYTES).lstrip().partition("\n")
    try:
        return bool(rest.strip()) and json.loads(first, strict=False) is not None
    except (ValueError, RecursionError):
        return False


def _json(text: str, window: PageWindow) -> Shown:
    try:
        return _text(io.StringIO(json.dumps(json.loads(text), indent=2, ensure_ascii=False)), window)
    except (ValueError, RecursionError):
        return _text(io.StringIO(text, newline=None), window) | {
            "note": "This is not one JSON value: here is its text."
        }


def _text(text: IO[str], window: PageWindow) -> Shown:
    first = text.readline(CHUNK_BYTES).removeprefix(BYTE_ORDER_MARK)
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


def _json_rows(content: FileContent) -> Iterator[tuple[int, Row]]:
    request: Request = _Request(("value",), RECORD_BYTES)
    if not _has_a_value_a_line(content):  # if it has, a line that is an array is one row
        request = informed(request, content, "")
    for number, (line, record) in enumerate(records_in(content, request)):
        if isinstance(record, BadRecord):
            record = {"(unreadable)": f"Line {line:,}: {record.problem}."}
        yield number, record if isinstance(record, dict) else {"value": record}


def _csv(content: FileContent, ending: str, window: PageWindow) -> Shown:
    head = content.start(CHUNK_BYTES)
    layout = find_layout(head, is_tsv=ending == ".tsv", header_within=HEADER_SEARCH_LINES)
    if layout is None:
        return _text(content.text(None), window)
    titles = " ".join(" ".join(itertools.islice(io.StringIO(head, newline=""), layout.header_line - 1)).split())
    note = {"note": f"Above the header: {titles[:CELL_CHARACTERS]}"} if titles else {}
    return _table(enumerate(_csv_rows(content.text(""), layout)), window) | note


def _csv_rows(text: IO[str], layout: Layout) -> Iterator[Row]:
    counts = Counter(layout.header)
    names = [name if name and counts[name] == 1 else f"{name} ({at})" for at, name in enumerate(layout.header, 1)]
    try:
        for _, row in read_rows(iter(lambda: text.readline(RECORD_BYTES + 1), ""), layout, RECORD_BYTES):
            if "".join(row).strip():
                yield {names[at] if at < len(names) else f"({at + 1})": cell for at, cell in enumerate(row)}
    except BrokenRowError as error:
        yield {"(unreadable)": f"Line {error.line:,}: {error.problem}. Download the file to see the rest."}


def _parquet(content: FileContent, window: PageWindow) -> Shown:
    file = open_parquet(content)

    def rows() -> Iterator[tuple[int, Row]]:
        first, columns = 0, file.schema_arrow.names[:MOST_COLUMNS]
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if first + group.num_rows <= window.start:
                first += group.num_rows
                continue
            for batch in parquet_batches(file, number, columns, most_rows=256):
                if first + batch.num_rows > window.start:
                    yield from enumerate(batch.to_pylist(), first)
                first += batch.num_rows

    table = _table(rows(), window)
    wide = len(file.schema_arrow.names) > MOST_COLUMNS
    return table | {"total": file.metadata.num_rows, "more_columns": wide}


def _table(rows: Iterator[tuple[int, Row]], window: PageWindow) -> Shown:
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


def _excerpt(value: Any, window: PageWindow) -> Excerpt:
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
