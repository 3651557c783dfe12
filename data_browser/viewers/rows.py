"""Pages of a file's records, as the steps that read corpora find them. No more is read than the page needs."""

import dataclasses
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from upath import UPath

from data_browser.viewers.cells import CELL_CHARACTERS, as_text, cell_of, unescaped
from data_browser.viewers.checkpoints import view_safetensors
from data_browser.viewers.lines import LINES, view_text
from data_browser.viewers.paging import PageWindow, take_page
from data_browser.visit import Shown
from marin.basics.text import BYTE_ORDER_MARK, INVALID, MARK_INVALID, SPREADSHEET, checked_encoding, encoding_of
from marin.data.reading.formats import BadRecord, Records, Request, informed, open_parquet, parquet_batches, records_in
from marin.data.reading.names import ending_of
from marin.data.reading.streams import CHUNK_BYTES, FileContent, open_content

ROWS = 25
MOST_COLUMNS = 60
RECORD_BYTES = 16_000_000
INDENTED_JSON_BYTES = 4_000_000
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
_OBJECTS_ON_LINES = re.compile(r'\s*\{ *".*\s*\n\{ *"')  # though the first is damaged
_COLUMNS_IN_VIEW = 3  # of a wider table, those with a match come first


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]
    problem: str | None = None  # why a step would not read it


class _Request(Request):
    def too_large(self, fatal: bool = False) -> BadRecord:
        return BadRecord(f"it is larger than {self.max_bytes / 1e6:g} MB", fatal)


def view_file(file: UPath, window: PageWindow, *, plain: bool = False) -> Shown:
    """With `plain`, JSON and CSV are shown as the text that they are."""
    ending = ending_of(file.name)
    if file.name.lower().endswith(".safetensors"):
        return view_safetensors(file, window)
    declared = checked_encoding(window.encoding) if window.encoding else None
    with open_content(file, file.name, encoding=declared) as content:
        if content.format == "parquet":
            return _parquet(content, window)
        if content.format is None and b"\0" in content.head and INVALID in content.start():
            return {"kind": "binary"}  # its zero bytes may have passed for UTF-16
        if content.format == "csv" and not declared:
            content = dataclasses.replace(content, encoding=encoding_of(content.head, SPREADSHEET))
        shown: Shown | None = None
        if plain or content.format not in ("csv", "json"):
            shown = view_text(content.text(None), window)
        elif content.format == "csv":
            shown = _csv(content, file.name, window)
        elif ending in _JSON_LINES or _has_a_value_a_line(content):
            shown = _json_records(content, window)
        else:
            shown = _one_json_value(content, window)
    if shown is None:
        with open_content(file, file.name, encoding=declared) as content:
            shown = _json_records(content, window)
    shown["is_parsed"] = content.format in ("csv", "json") and not plain
    is_unusual = content.encoding != "utf-8" or INVALID in content.start(CHUNK_BYTES)[:-1]
    return shown | {"encoding": content.encoding} if is_unusual else shown


def _has_a_value_a_line(content: FileContent) -> bool:
    """Whether the first line is a whole JSON value, and more follows."""
    first, *rest = itertools.islice(io.StringIO(content.start(CHUNK_BYTES).strip() or "\n", newline=None), 2)
    try:
        json.loads(first, strict=False)
    except (ValueError, RecursionError):
        return False
    return bool(rest)


def _one_json_value(content: FileContent, window: PageWindow) -> Shown | None:
    """The value, indented. None if the file is too large for that or holds several, and is better shown as records."""
    data = content.stream.read(INDENTED_JSON_BYTES + 1)
    if len(data) > INDENTED_JSON_BYTES:
        return None
    text = data.decode(content.encoding, MARK_INVALID).removeprefix(BYTE_ORDER_MARK)
    try:
        indented = json.dumps(json.loads(text, strict=False), indent=2, ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data" or _OBJECTS_ON_LINES.match(text):
            return None
        note = "This is not one JSON value: here is its text."
        return view_text(io.StringIO(text, newline=None), window) | {"note": note}
    if not window.phrase:
        return view_text(io.StringIO(indented), window)
    # A search sees strings as they are read. Each stays on its line, so that the numbers are those of the whole file.
    lines = enumerate(map(unescaped, indented.split("\n")))
    return {"kind": "text", "page": take_page(lines, window, LINES, str, lambda line: cell_of(line, window))}


def _json_records(content: FileContent, window: PageWindow) -> Shown:
    request: Request = _Request(("value",), RECORD_BYTES)
    if not _has_a_value_a_line(content):  # if it has, a line that is an array is one row
        request = informed(request, content, "")
    return _table(_rows(records_in(content, request)), window, typed=True)


def _csv(content: FileContent, name: str, window: PageWindow) -> Shown:
    # No column is needed, but one named like a corpus's text helps to find the header.
    request = informed(_Request(("(any)",), RECORD_BYTES, whole=True, headings=("text",)), content, name)
    if (layout := request.layout) is None:
        return view_text(content.text(None), window)
    counts = Counter(layout.header)
    names = tuple(name if name and counts[name] == 1 else f"{name} ({at})" for at, name in enumerate(layout.header, 1))
    request = dataclasses.replace(request, layout=dataclasses.replace(layout, header=names))
    above = itertools.islice(io.StringIO(content.start(CHUNK_BYTES), newline=""), layout.header_line - 1)
    titles = " ".join(" ".join(above).split())
    note = {"note": f"Above the header: {titles[:CELL_CHARACTERS]}"} if titles else {}
    return _table(_rows(records_in(content, request), names), window, typed=False) | note | {"layout": str(layout)}


def _rows(records: Records, header: Sequence[str] = ()) -> Iterator[tuple[int, Row]]:
    """A bad record keeps its place, with whatever could be read of it."""
    for number, (line, record) in enumerate(records):
        if not isinstance(record, BadRecord):
            yield number, Row(record if isinstance(record, dict) else {"value": record})
            continue
        cells = {"(unreadable)": record.found} if isinstance(record.found, str) else {}
        if isinstance(record.found, list):
            cells = {header[at] if at < len(header) else f"({at + 1})": cell for at, cell in enumerate(record.found)}
        rest = " What follows it can only be read as text." * record.fatal
        yield number, Row(cells, f"Line {line:,}: {record.problem}.{rest}")


def _parquet(content: FileContent, window: PageWindow) -> Shown:
    file = open_parquet(content)
    names = file.schema_arrow.names

    def rows() -> Iterator[tuple[int, Row]]:
        first, columns = 0, names if window.phrase else names[: MOST_COLUMNS + 1]
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if first + group.num_rows <= window.start:
                first += group.num_rows
                continue
            for batch in parquet_batches(file, number, columns, most_rows=256):
                if first + batch.num_rows > window.start:
                    yield from enumerate(map(Row, batch.to_pylist()), first)
                first += batch.num_rows

    return _table(rows(), window, typed=True) | {"total": file.metadata.num_rows}


def _table(rows: Iterator[tuple[int, Row]], window: PageWindow, *, typed: bool) -> Shown:
    def text_of(row: Row) -> str | None:
        return None if row.problem and not row.cells else "\0".join(map(as_text, row.cells.values()))

    def cut(row: Row) -> Row:
        cells = iter(row.cells.items())
        first = list(itertools.islice(cells, MOST_COLUMNS + 1))
        matching = (cell for cell in cells if window.phrase and any(window.spans(as_text(cell[1]))))
        kept = [*first, *itertools.islice(matching, MOST_COLUMNS)]
        return Row({name[:CELL_CHARACTERS]: cell_of(value, window, typed=typed) for name, value in kept}, row.problem)

    page = take_page(rows, window, ROWS, text_of, cut)
    cells = [cell for _, row in page.items for cell in row.cells.items()]
    columns = list(dict.fromkeys(name for name, _ in cells))
    matched = {name for name, cell in cells if cell.has_match}
    if len(columns) > _COLUMNS_IN_VIEW:
        columns.sort(key=lambda name: name not in matched)
    most = max(MOST_COLUMNS, len(matched))
    return {"kind": "table", "page": page, "columns": columns[:most], "more_columns": len(columns) > most}
