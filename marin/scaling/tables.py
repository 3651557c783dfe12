"""Reading a table, however it was saved (CSV, TSV, JSON Lines or a W&B export), and writing one as CSV."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin.basics.formatting import printable
from marin.errors import MarinError
from marin.executor.store.storage import to_path

MAX_TABLE_BYTES = 64 * 2**20
MAX_TITLE_ROWS = 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Excel's "CSV UTF-8", "Unicode Text" and plain "CSV"
_DELIMITERS = ",;\t|"
# Fences and comments. They are blanked, so that rows keep their numbers. A row may start with # too, as in `#3,60M`.
_REMARK = re.compile(r"^(?:```|//|#(?![^\r\n]*[,;\t|]))[^\r\n]*", re.MULTILINE)
_JSON_START = re.compile(r"\s*(\[\s*)?\{")
_CHART_COLUMN = re.compile(r"(?P<run>.+) - (?P<metric>.+)")

type _Line = tuple[int, list[str]]  # a row's number in the file, and its cells


class MissingColumnError(MarinError):
    pass


@dataclass(frozen=True)
class Row:
    """The cells of one row that are not empty, by field, and the name that the file gives to each field's column."""

    number: int
    cells: dict[str, str]
    headings: Mapping[str, str]


def read_rows(path: str, columns: Mapping[str, str], required: Sequence[str]) -> list[Row]:
    """The rows of a table. `columns` gives the heading to look for, by field.

    A heading that is given for another field no longer counts for its namesake, unless that is `required`.
    """
    taken = {_simplified(heading) for field, heading in columns.items() if field in required}
    columns = {field: name for field, name in columns.items() if field in required or _simplified(name) not in taken}
    text = _REMARK.sub("", read_text(path))
    if not text.strip():
        raise MarinError(f"{path} is empty. It needs a header, and a row for each evaluation.")
    layouts = [_json_layout(text, path)] if _JSON_START.match(text) else _delimited_layouts(text, path)
    closest: tuple[int, list[str]] = (-1, [])
    for lines in layouts:
        for _, header in itertools.islice(lines, MAX_TITLE_ROWS):
            views = _views(header, columns, path)
            found = {field for _, view in views for field in view}
            if found.issuperset(required):
                return list(_rows(lines, header, views, path))
            closest = max(closest, (len(found) * 1000 + len(header), header))
    found = {field for _, view in _views(closest[1], columns, path) for field in view}
    missing = [field for field in required if field not in found]
    listed = ", ".join(repr(heading[:40]) for heading in closest[1][:30]) or "none"
    raise MissingColumnError(
        f"{path} has no column {' and no '.join(repr(columns[field]) for field in missing)}. Its columns: {listed}. "
        f"Rename one, or name it with --column {missing[0]}=HEADING."
    )


def read_text(path: str) -> str:
    from charset_normalizer import from_bytes

    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else to_path(path).open("rb") as file:
            content = file.read(MAX_TABLE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise MarinError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(content) > MAX_TABLE_BYTES:
        raise MarinError(f"{path} is over {MAX_TABLE_BYTES >> 20} MiB. Keep only the rows that hold evaluations.")
    # The default threshold takes a table's many separators for a wrong encoding.
    text = from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False).best()
    if text is None or "\0" in str(text):
        raise MarinError(f"{path} is not a text file. Save it as 'CSV UTF-8', or as JSON Lines.")
    return str(text)


def csv_text(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run text that starts like a formula.
        return printable(f"'{value}" if value.lstrip().startswith(tuple("=+-@")) else value)

    text = io.StringIO()
    lines = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return text.getvalue()


def _delimited_layouts(text: str, path: str) -> list[Iterator[_Line]]:
    def lines(delimiter: str) -> Iterator[_Line]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if any(cells):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise MarinError(f"{path}, row {reader.line_num}: {error}. Is a quotation mark left open?") from None

    return [lines(delimiter) for delimiter in _DELIMITERS]


def _json_layout(text: str, path: str) -> Iterator[_Line]:
    """JSON Lines, or one array of objects, whose rows are then its items."""
    # Numbers stay text, so that one parser judges the numbers of every format.
    parse = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
    is_array = text.lstrip().startswith("[")
    try:
        items: Iterable[Any] = parse(text) if is_array else io.StringIO(text, newline=None)
    except (ValueError, RecursionError) as error:
        raise MarinError(f"{path} is not valid JSON: {error}.") from None
    records = {}
    for number, item in enumerate(items, start=1):
        try:
            if is_array or item.strip():
                records[number] = dict((item if is_array else parse(item)).items())
        except (ValueError, AttributeError, RecursionError):
            raise MarinError(f"{path}, row {number} is not a JSON object. Give one object for each row.") from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    yield 0, header
    for number, record in records.items():
        yield number, ["" if record.get(key) is None else str(record[key]).strip() for key in header]


def _views(header: list[str], columns: Mapping[str, str], path: str) -> list[tuple[str | None, dict[str, int]]]:
    """Where each field is: one view of the row, or one for each run where headings read `<run> - <metric>`."""
    fields: dict[str, list[str]] = {}
    for field, heading in columns.items():
        fields.setdefault(_simplified(heading), []).append(field)
    shared: dict[str, int] = {}
    by_run: dict[str, dict[str, int]] = {}
    for index, heading in enumerate(header):
        view, named = shared, fields.get(_simplified(heading), [])
        chart = _CHART_COLUMN.fullmatch(heading)
        if not named and chart and (named := fields.get(_simplified(chart["metric"]), [])):
            view = by_run.setdefault(chart["run"], {})
        for field in named:
            if field in view:
                raise MarinError(f"{path}: columns {view[field] + 1} and {index + 1} are both {heading!r}. Remove one.")
            view[field] = index
    return [(run, shared | view) for run, view in by_run.items()] or [(None, shared)]


def _rows(
    lines: Iterator[_Line], header: list[str], views: list[tuple[str | None, dict[str, int]]], path: str
) -> Iterator[Row]:
    headings = [{field: header[index] for field, index in view.items()} for _, view in views]
    width = max(index for index, heading in enumerate(header) if heading) + 1
    for number, cells in lines:
        if cells == header or (cells[0].startswith("#") and len(cells) < width):
            continue
        if any(cells[len(header) :]) or len(cells) < width:
            raise MarinError(
                f"{path}, row {number} has {len(cells)} cells where the header has {width}. "
                "Complete the row, or put quotation marks around a value that holds the separator."
            )
        for (run, view), names in zip(views, headings, strict=True):
            values = {field: cells[index] for field, index in view.items() if cells[index]}
            if run is None:
                yield Row(number, values, names)
            elif "loss" in values:  # A chart's export has a row for each position of any of its runs.
                yield Row(number, {"run": run} | values, names)


def _simplified(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading).casefold()
