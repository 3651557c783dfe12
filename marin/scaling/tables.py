"""Reading a table, however it was saved (CSV, TSV, JSON Lines or a W&B export), and writing one as CSV."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin.basics import delimited
from marin.basics.formatting import printable
from marin.basics.text import BYTE_ORDER_MARK, SPREADSHEET, checked_encoding, decoded, encoding_of
from marin.errors import MarinError
from marin.executor.store.storage import to_path

MAX_TABLE_BYTES = 64 * 2**20
MAX_TITLE_ROWS = 50
# Markdown's fences and comments are blanked, so that rows keep their numbers. `#3,60M` is a row, by its delimiter.
_REMARK = re.compile(r"^(?:```|//|#(?![^\r\n]*[,;\t|]))[^\r\n]*", re.MULTILINE)
_JSON_START = re.compile(r"\s*(\[\s*)?\{")
# How people, spreadsheets, R, pandas, databases and scripts write that there is no value.
_ABSENT = (
    *("-", "--", "\u2013", "\u2014", "\u2212", ".", "?", "n/a", "n.a.", "na", "#n/a", "#na", "<na>", "\\n"),
    *("null", "none", "nil", "missing", "undefined"),
)
_NAN = ("nan", "-nan", "+nan")
SUMMARY_ROWS = ("total", "totals", "grandtotal", "sum", "average", "mean")  # as `name_key` spells them
UNFINISHED = ("crashed", "failed", "killed", "preempted", "running")  # the states that W&B gives such runs

type _Cells = tuple[int, dict[int, str]]  # a row's number in the file, and its cells that are not empty, by column
type _View = dict[str, int]  # the column of each field


class MissingColumnError(MarinError):
    pass


@dataclass(frozen=True)
class Row:
    """The cells of one row that are not empty, by field, and the name that the file gives to each field's column."""

    number: int
    cells: dict[str, str]
    headings: Mapping[str, str]

    def has(self, field: str) -> bool:
        return field in self.cells and self.cells[field].casefold() not in _ABSENT and not self.is_nan(field)

    def is_nan(self, field: str) -> bool:
        return self.cells.get(field, "").casefold() in _NAN

    def error(self, path: str, field: str, problem: str) -> MarinError:
        value = repr(self.cells[field][:60]) if field in self.cells else "the cell"
        return MarinError(f"{path}, row {self.number}, column {self.headings[field]!r}: {value} {problem}.")


@dataclass(frozen=True)
class _Fields:
    """Which fields a heading names: those that `by_heading` lists for it, and `<family>.<name>` for itself."""

    by_heading: Mapping[str, list[str]]
    families: Sequence[str]

    def named_by(self, heading: str) -> tuple[str | None, list[str]]:
        """The fields in a column, and its run if the heading reads `<run> - <metric>`, as in a W&B chart's export."""
        if named := self._of(heading):
            return None, named
        run, _, metric = heading.rpartition(" - ")
        return run or None, self._of(metric) if run else []

    def _of(self, heading: str) -> list[str]:
        family, _, name = (" ".join(part.split()) for part in heading.partition("."))
        is_member = name and simplified(family) in self.families and not name.endswith(("__MIN", "__MAX"))
        own = [f"{simplified(family)}.{name}"] if is_member else []
        return [field for field in self.by_heading.get(simplified(heading), []) if field not in own] + own


def read_rows(
    path: str,
    columns: Mapping[str, str],
    required: Sequence[str],
    encoding: str | None = None,
    families: Sequence[str] = (),
) -> list[Row]:
    """The rows of a table. `columns` gives the heading to look for, by field.

    With "loss" among `families`, every column `loss.<name>` is a field too. A row's `headings` list them in order.
    With `tokens=total_tokens`, that column does not also count as the field `total_tokens`, unless that is `required`.
    """
    taken = {simplified(heading) for field, heading in columns.items() if field in required}
    columns = {field: name for field, name in columns.items() if field in required or simplified(name) not in taken}
    by_heading: dict[str, list[str]] = {}
    for field, heading in columns.items():
        by_heading.setdefault(simplified(heading), []).append(field)
    fields = _Fields(by_heading, families)
    text = _REMARK.sub("", read_text(path, encoding))
    header, rows = _json_table(text, path) if _JSON_START.match(text) else _delimited_table(text, path, fields)
    views = _views(header, fields, path)
    found = {field for view in views.values() for field in view}
    if missing := [field for field in required if field not in found]:
        listed = ", ".join(repr(heading[:40]) for heading in header[:30]) or "none"
        raise MissingColumnError(
            f"{path} has no column {' and no '.join(repr(columns[field]) for field in missing)}. Its columns: "
            f"{listed}. Rename one, or name it with --column {missing[0]}=HEADING."
        )
    return list(_rows(rows, header, views))


def read_text(path: str, encoding: str | None = None) -> str:
    """The text of a file, a URL or `-`. An encoding other than UTF-8 that was not given is named on stderr."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else to_path(path).open("rb") as file:
            content = file.read(MAX_TABLE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise MarinError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(content) > MAX_TABLE_BYTES:
        raise MarinError(f"{path} is over {MAX_TABLE_BYTES >> 20} MiB. Keep only the rows that hold evaluations.")
    chosen = checked_encoding(encoding) if encoding else encoding_of(content, SPREADSHEET)
    text = decoded(content, chosen, path, "Save it as 'CSV UTF-8' or as JSON Lines, or name its --encoding.")
    if not encoding and chosen != "utf-8":
        print(f"Reading {path} as {chosen}. If it is in another encoding, give --encoding.", file=sys.stderr)
    return text


def name_key(name: str) -> str:
    """A run's name in a normal form, so that a slightly different spelling in one row does not split the run in two."""
    visible = (c for c in unicodedata.normalize("NFKC", name) if c.isprintable() and not c.isspace())
    return "".join(visible).casefold().rstrip(".:")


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


def _delimited_table(text: str, path: str, fields: _Fields) -> tuple[Sequence[str], Iterator[_Cells]]:
    layout = delimited.find_layout(
        text,
        is_tsv=path.lower().endswith(".tsv"),
        header_within=MAX_TITLE_ROWS + 1,
        names_in=lambda cells: len({field for cell in cells for field in fields.named_by(cell.strip())[1]}),
    )
    if layout is None:
        raise MarinError(f"{path} is empty. It needs a header, and a row for each evaluation.")
    header = layout.header
    width = max((column for column, heading in enumerate(header, 1) if heading), default=0)

    def rows() -> Iterator[_Cells]:
        try:
            for number, cells in delimited.read_rows(io.StringIO(text, newline=""), layout, len(text), lenient=True):
                is_comment = len(cells) < width and "".join(cells[:1]).startswith("#")
                if not any(cells) or is_comment or (cells[0].lstrip(BYTE_ORDER_MARK), *cells[1:]) == header:
                    continue
                if any(cells[len(header) :]) or len(cells) < width:
                    raise MarinError(
                        f"{path}, row {number} has {len(cells)} cells where the header has {width}. "
                        "Complete the row, or put quotation marks around a value that holds the separator."
                    )
                yield number, {column: cell for column, cell in enumerate(cells) if cell}
        except delimited.BrokenRowError as error:
            raise MarinError(
                f"{path}, row {error.line}: {error.problem}. Close or remove the open quotation mark."
            ) from None

    return header, rows()


def _json_table(text: str, path: str) -> tuple[Sequence[str], Iterator[_Cells]]:
    """JSON Lines, or one array of objects. The header is every key that any of them has."""
    # Numbers stay text, so that one parser judges the numbers of every format.
    parse = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
    is_array = text.lstrip().startswith("[")
    try:
        items: Iterable[Any] = parse(text) if is_array else io.StringIO(text, newline=None)
    except (ValueError, RecursionError) as error:
        raise MarinError(f"{path} is not valid JSON: {error}.") from None
    columns: dict[str, int] = {}
    rows = []
    for number, item in enumerate(items, start=1):
        try:
            if is_array or item.strip():
                values = (item if is_array else parse(item)).items()
                cells = {
                    columns.setdefault(key, len(columns)): "" if x is None else str(x).strip() for key, x in values
                }
                rows.append((number, {column: cell for column, cell in cells.items() if cell}))
        except (ValueError, AttributeError, RecursionError):
            raise MarinError(f"{path}, row {number} is not a JSON object. Give one object for each row.") from None
    return list(columns), iter(rows)


def _views(header: Sequence[str], fields: _Fields, path: str) -> dict[str | None, _View]:
    """Where each field is: for each run that has columns of its own, or else once, under None."""
    views: dict[str | None, _View] = {None: {}}
    for column, heading in enumerate(header):
        run, named = fields.named_by(heading)
        for field in named:
            if (first := views.setdefault(run, {}).setdefault(field, column)) != column:
                raise MarinError(f"{path}: columns {first + 1} and {column + 1} are both {heading!r}. Remove one.")
    shared = views.pop(None)
    return {run: shared | view for run, view in views.items()} or {None: shared}


def _rows(rows: Iterator[_Cells], header: Sequence[str], views: Mapping[str | None, _View]) -> Iterator[Row]:
    """The table's rows. This takes time in proportion to the cells that are filled, however wide the table is."""
    headings = {run: {field: header[column] for field, column in view.items()} for run, view in views.items()}
    runs_by_loss: dict[int | None, list[str | None]] = {}
    for run, view in views.items():
        runs_by_loss.setdefault(view.get("loss"), []).append(run)
    for number, cells in rows:
        # A chart's export has a row for each position of any of its runs, so a run is in those that have its loss.
        for run in [None] if None in views else (run for column in cells for run in runs_by_loss.get(column, ())):
            values = {field: cells[column] for field, column in views[run].items() if column in cells}
            yield Row(number, values if run is None else {"run": run} | values, headings[run])


def simplified(heading: str) -> str:
    """A heading without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", heading).casefold()
