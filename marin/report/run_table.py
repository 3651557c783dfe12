"""Runs as a table, in the formats that spreadsheets, scripts and papers take. Text stays text in each of them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from marin.basics.formatting import markdown_escaped, printable
from marin.basics.numeric import is_number
from marin.errors import MarinError
from marin.executor.options import suggestion
from marin.scaling.tables import csv_text
from marin.train import Run

type Rows = Sequence[Mapping[str, Any]]

_IF_STOPPED_SHORT = {"evaluated_at": "unfinished", "latest_loss": "unfinished", "diverged_at": "diverged"}
_LATEX_MARKS = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # at the start of a row, `\\` would take these for its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}


def differing_settings(configs: Rows) -> list[str]:
    """The settings that are not the same in all of these configs, with those of one group together."""
    settings = _columns_of(configs)
    differing = [name for name in settings if len({repr(config.get(name)) for config in configs}) > 1]
    groups = list(dict.fromkeys(name.partition(".")[0] for name in settings))
    return sorted(differing, key=lambda name: groups.index(name.partition(".")[0]))


def telling_columns(runs: Sequence[Run]) -> list[str]:
    """The default columns: the name and state, the settings in which the runs differ, and then sizes and losses."""
    configs = [run.config for run in runs]
    settings, differing = _columns_of(configs), differing_settings(configs)
    states = {run.state for run in runs}
    unneeded = {name for name, state in _IF_STOPPED_SHORT.items() if state not in states}
    figures = [name for name in _columns_of([run.row() for run in runs]) if name not in {*settings, *unneeded}]
    by_set = [name for name in figures if name.startswith("final_loss.")]
    return [*figures[:2], *differing, *(name for name in figures[2:] if [name] != by_set)]


def chosen_columns(rows: Rows, patterns: Sequence[str]) -> list[str]:
    """The columns that the user named, where `*` stands for any text."""
    known, chosen = _columns_of(rows), []
    for pattern in patterns:
        matches = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern)))).fullmatch
        if not (found := list(filter(matches, known))):
            raise MarinError(f"There is no column {pattern!r}.{suggestion(pattern, known)} --columns '*' shows all.")
        chosen += found
    return list(dict.fromkeys(chosen))


def _columns_of(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def as_json(columns: Sequence[str], rows: Rows) -> str:
    return json.dumps([{name: row.get(name) for name in columns} for row in rows], indent=2) + "\n"


def as_markdown(columns: Sequence[str], rows: Rows) -> str:
    header, *body = _typeset(columns, rows, markdown_escaped, "{}e{}".format)
    numeric = [_is_numeric(name, rows) for name in columns]
    widths = [max(3, *map(len, cells)) for cells in zip(header, *body, strict=True)]
    rule = ["-" * (width - 1) + (":" if right else "-") for width, right in zip(widths, numeric, strict=True)]

    def line(cells: list[str]) -> str:
        padded = zip(cells, widths, numeric, strict=True)
        return f"| {' | '.join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in padded)} |\n"

    return "".join(map(line, [header, rule, *body]))


def as_latex(columns: Sequence[str], rows: Rows) -> str:
    """A LaTeX table that needs no package."""

    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX_MARKS)))

    cells = _typeset(columns, rows, escaped, r"${}\times10^{{{}}}$".format)
    header, *body = (" & ".join(row) + r" \\" for row in cells)
    alignment = "".join("r" if _is_numeric(name, rows) else "l" for name in columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _typeset(
    columns: Sequence[str], rows: Rows, escaped: Callable[[str], str], power_of_ten: Callable[[str, int], str]
) -> list[list[str]]:
    """The header and the rows for people to read: losses to four decimals, and other measures to four digits."""

    def cell(name: str, value: Any) -> str:
        if not is_number(value):
            return "" if value is None else escaped(printable(str(value)).replace("\n", " "))
        if isinstance(value, int):
            return str(value) if name.endswith("seed") else f"{value:,}"
        if name.partition(".")[0] in ("loss", "final_loss", "latest_loss"):
            return f"{value:.4f}"
        digits, _, exponent = f"{value:.4g}".partition("e")
        return power_of_ten(digits, int(exponent)) if exponent else digits

    return [[cell("", name) for name in columns], *([cell(name, row.get(name)) for name in columns] for row in rows)]


def _is_numeric(column: str, rows: Rows) -> bool:
    return all(row.get(column) is None or is_number(row[column]) for row in rows)


FORMATS: dict[str, Callable[[Sequence[str], Rows], str]] = {
    "csv": csv_text,
    "json": as_json,
    "markdown": as_markdown,
    "latex": as_latex,
}
