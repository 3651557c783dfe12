"""Reading CSV and its kin, for corpora, ladder tables and the browser alike.

`find_layout` decides from a file's first lines where its header is and how its rows are written. `read_rows` then
streams the rows, and stops where a quotation mark would make one row of several.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from marin.basics.text import BYTE_ORDER_MARK

DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}  # the least likely within a cell first
SAMPLE_LINES = 100  # how much of a file decides its layout
_FIGURE = re.compile(r"\s*[-+]?\d[\d\W]*")  # a number, a date or a time
_IDENTIFIER = re.compile(r"\S*\d\S*")

type _Rows = dict[int, list[str]]  # the rows that are not empty, by the line on which each starts


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: tuple[str, ...]
    header_line: int
    lines_to_skip: int  # the header's, and those of any titles above it
    padded: bool  # spaces follow every delimiter, and are no part of the cells
    quoted: bool | None  # whether quotation marks enclose cells. None: they seem to, but nothing has shown it

    def __str__(self) -> str:
        quotes = ", quotation marks as text" if self.quoted is False else ""
        return f"{DELIMITERS.get(self.delimiter, repr(self.delimiter))}{quotes}, header in line {self.header_line}"


class BrokenRowError(Exception):
    """A row after which the next one cannot be found."""

    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


class LargeRowError(BrokenRowError):
    pass


def find_layout(
    head: str,
    *,
    is_tsv: bool,
    header_within: int,
    names_in: Callable[[list[str]], int] = lambda _: 0,
    delimiter: str | None = None,
    quoted: bool | None = None,
) -> Layout | None:
    """The layout of a table that starts with `head`, or None if that has no row.

    `names_in` counts a row's cells that name a column which the caller wants. The header is the row with the most of
    them that cannot be a data row. A `delimiter` or `quoted` that the user has declared is not questioned.
    """
    filled, text = itertools.count(), io.StringIO(head.removeprefix(BYTE_ORDER_MARK), newline="")
    lines = list(itertools.takewhile(lambda line: line.isspace() or next(filled) < SAMPLE_LINES, text))
    usual = "\t" if is_tsv else ","
    tables = {mark: _sample(lines, mark, quoted) for mark in delimiter or DELIMITERS}
    ranked = []
    for order, (mark, rows) in enumerate(tables.items()):
        widths = Counter(map(len, rows.values()))
        for position, (line, cells) in enumerate(itertools.islice(rows.items(), header_within)):
            if position and is_tsv and mark != usual and not names_in(cells):
                widths[len(cells)] -= 1
                continue  # the file's ending says tabs, and only a header can overrule that
            # How well the rows from here on suit this one as their header.
            below = widths.total()
            divides = len(cells) > 1 and (not position or 2 * (below - widths[1]) > below)
            fit = widths[len(cells)] / below if below > 1 or not position else 0
            # One column with bare commas may come from a spreadsheet that writes semicolons.
            is_lone = len(cells) == 1
            ties = (len(cells), is_lone and mark == usual, is_lone and mark == ";", -order)
            if is_lone or divides:
                ranked.append(
                    ((names_in(cells), divides, round(fit, 1), line + 1 in rows, -line, fit, *ties), mark, line)
                )
            widths[len(cells)] -= 1
    for (names, *_), mark, line in sorted(ranked, reverse=True):
        if names > 1 or not _may_be_data(tables, mark, line, named=bool(names)):
            return _layout(lines, tables[mark], mark, line, is_tsv, quoted)
    return None


def _quoting(quoted: bool | None) -> Literal[0, 3]:
    return csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL


def _sample(lines: list[str], delimiter: str, quoted: bool | None) -> _Rows:
    rows, line = {}, 1
    csv.field_size_limit(max(sum(map(len, lines)), csv.field_size_limit()))
    reader = csv.reader(lines, delimiter=delimiter, quoting=_quoting(quoted))
    for cells in reader:
        is_hint = line == 1 and re.fullmatch(r"sep=.\r?\n", lines[0])  # for Excel, and never the header
        if "".join(cells).strip() and not is_hint:
            rows[line] = cells
        line = reader.line_num + 1
    return rows


def _may_be_data(tables: dict[str, _Rows], delimiter: str, line: int, *, named: bool) -> bool:
    """Whether a row above this one could be its header, and not just a title."""
    cells = tables[delimiter][line]
    above = {number: row for number, row in tables[delimiter].items() if number < line and not row[0].startswith("# ")}
    if not above:
        return False
    set_off = line - 1 not in above and line + 1 in tables[delimiter]  # by an empty line, as a title often is
    is_even = all(len(row) == len(cells) for number, row in tables[delimiter].items() if number > line)
    if _is_spaced(cells) and not (named and (set_off or is_even)):
        return True  # a sentence with commas
    if _extent(cells) == 1:  # only a single line of several words is surely a title, and not a column's name
        return not (set_off or (len(above) == 1 and " " in next(iter(above.values()))[0].strip()))
    if any(map(_FIGURE.fullmatch, cells)):
        return True
    for mark, rows in tables.items():
        own = rows.get(line, [])
        for row in (row for number, row in rows.items() if number in above):
            heads = _extent(row) >= _extent(own) if mark == delimiter else len(row) == len(own) > 1
            is_remark = _is_spaced(row) > _is_spaced(own) or any(map(_FIGURE.fullmatch, row)) or row[0].endswith(":")
            if heads and not is_remark:
                return True
    return False


def _extent(cells: list[str]) -> int:
    """A row's width without the empty cells at its end, with which spreadsheets fill out a title."""
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_spaced(cells: list[str]) -> bool:
    later = [cell for cell in cells[1:] if cell]
    return bool(later) and all(cell.startswith(" ") for cell in later)


def _is_padded(lines: list[str], rows: _Rows, delimiter: str, line: int) -> bool:
    """Whether a space follows every delimiter, in the header and in the rows.

    If only the header has them, cells keep theirs.
    """
    if not _is_spaced(header := rows[line]):
        return False
    below = {number: cells for number, cells in rows.items() if number > line and len(cells) >= len(header)}
    # Until its padding is known, a quoted cell may seem to be several. So only the first delimiter of a row is judged.
    # Some writers put no space before a quotation mark.
    starts = [cells[1][:1] for number, cells in below.items() if f'{delimiter}"' not in lines[number - 1]]
    return all(start in " " for start in starts) and bool(starts or not below)


def _layout(lines: list[str], rows: _Rows, delimiter: str, line: int, is_tsv: bool, quoted: bool | None) -> Layout:
    padded = _is_padded(lines, rows, delimiter, line)
    reader = csv.reader(lines[line - 1 :], delimiter=delimiter, skipinitialspace=True, quoting=_quoting(quoted))
    header = tuple(name.strip() for name in next(reader))
    skipped = line - 1 + reader.line_num
    if quoted is None:
        quoted = _shows_quoting(lines[line - 1 :], delimiter, len(header))
        if quoted is False and len(header) == 1 and not is_tsv:
            quoted = None  # quoting is the rule of CSV, so a cell of one line still loses its quotation marks
    return Layout(delimiter, header, line, skipped, padded, quoted)


def _shows_quoting(lines: list[str], delimiter: str, width: int) -> bool | None:
    """Whether the program that wrote these lines quotes its cells. With tabs, many never do."""
    text, edge = "".join(lines), rf"[^{re.escape(delimiter)}\r\n]"
    quoted_cell = re.compile(rf'(?<!{edge})"((?:[^"]++|"")*+)"(?!{edge})')
    # Nobody doubles a quotation mark in plain text, and a cell cannot hold the delimiter without quoting.
    if any('""' in cell or (delimiter in cell and len(cell.splitlines()) == 1) for cell in quoted_cell.findall(text)):
        return True
    if delimiter != "\t" or text.startswith('"'):
        return text.startswith('"') or None
    # A writer that quotes leaves no mark outside a quoted cell, except for one that opens a cell at the sample's end.
    outside = quoted_cell.sub("", text)
    unclosed = re.search(r'(?<![^\t\r\n])"(?:[^"]++|"")*+\Z', outside)
    if unclosed and (width == 1 or len(unclosed[0].splitlines()) == 1):
        outside = outside[: unclosed.start()]
    one_row_a_line = all(line.count("\t") == width - 1 for line in lines[:-1] if line.strip())
    return False if '"' in outside and one_row_a_line else None


def read_rows(
    lines: Iterable[str], layout: Layout, max_characters: int, *, lenient: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line on which it starts. `lines` keep their endings, and CRLF reads as LF.

    `lenient` is for tables of figures and names: it strips every cell, and lets text follow a closing quotation mark.
    """
    held: list[str] = []  # the lines of the row that is being read
    line, size = layout.lines_to_skip + 1, 0

    def holding() -> Iterator[str]:
        nonlocal size
        for text in itertools.islice(lines, layout.lines_to_skip, None):
            held.append(text)
            size += len(text)
            if size > max_characters:
                raise LargeRowError(line, f"it is larger than {max_characters / 1e6:g} MB")
            yield text

    def parse(source: Iterable[str], *, strict: bool) -> Iterator[list[str]]:
        quoting = _quoting(layout.quoted)
        return csv.reader(source, delimiter=layout.delimiter, quoting=quoting, skipinitialspace=strip, strict=strict)

    strip = lenient or layout.padded
    csv.field_size_limit(max(max_characters, csv.field_size_limit()))
    try:
        for cells in parse(holding(), strict=not lenient):
            if len(held) > 1:
                if lenient:
                    next(parse(held, strict=True))
                if (lenient or layout.quoted is None) and _are_rows(held, layout):
                    problem = f"a quotation mark joins it with the lines up to {line + len(held) - 1}"
                    raise BrokenRowError(line, f"{problem}, which look like rows of their own")
                cells = [cell.replace("\r\n", "\n") for cell in cells]
            yield line, [cell.strip() for cell in cells] if strip else cells
            line, size = line + len(held), 0
            held.clear()
    except csv.Error as error:
        raise BrokenRowError(line, f"it is not valid CSV ({error}; is a quotation mark missing?)") from None


def may_be_several_rows(cells: Iterable[str], layout: Layout) -> bool:
    """Whether a row that was read as one could also be several, between a stray pair of quotation marks."""
    if layout.quoted is not None or "\n" not in (text := layout.delimiter.join(cells)).strip():
        return False
    return len(layout.header) == 1 or bool(_as_rows(text.split("\n"), layout))


def _as_rows(lines: list[str], layout: Layout) -> list[list[str]]:
    """The lines of one quoted row that, without quoting, have the table's width. None of them, unless most do."""
    delimiter, width = layout.delimiter, len(layout.header)
    # In a sentence, a space follows the comma.
    between = re.escape(delimiter) + ("" if delimiter == "\t" or layout.padded else "(?! )")
    split = [re.split(between, line.rstrip("\r\n")) for line in lines if line.strip()]
    rows = [cells for cells in split if len(cells) == width]
    return rows if len(split[0]) == len(split[-1]) == width and 2 * len(rows) > len(split) else []


def _are_rows(lines: list[str], layout: Layout) -> bool:
    """Whether the lines of one quoted row look more like rows of the table than like the lines of a text."""
    if len(layout.header) == 1 and layout.delimiter in ",;":
        return False  # any line fits one column, and this is how every writer of CSV saves a text of several lines
    if not (rows := _as_rows(lines, layout)):
        return False
    if layout.delimiter == "\t" and len({bool(row[0]) for row in rows}) == 1:  # indented code has an empty first cell
        return True
    # Other delimiters are common in text, so they must fill three lines evenly, or else some column must run through
    # the lines, as ids or a label do.
    if len(rows) == len(lines) > 2 and all(map(all, rows)):
        return True
    columns = ([cell.strip() for cell in column] for column in zip(*rows, strict=True))
    return any(all(map(_IDENTIFIER.fullmatch, column)) or (column[0] and len(set(column)) == 1) for column in columns)
