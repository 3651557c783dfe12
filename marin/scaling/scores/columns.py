"""A table's columns for single sets and tasks."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from marin.basics.formatting import first_few
from marin.basics.number_text import parse_quantity, parse_score
from marin.errors import MarinError
from marin.scaling.tables import Row

FAMILIES = ("loss", "accuracy", "chance", "items")
MOST_COLUMNS = 1000

_LARGEST_LOSS = 1000
_MOST_NAMED = 10
_SHARES = ("accuracy", "chance")


def is_score(field: str) -> bool:
    family, _, name = field.partition(".")
    return family in FAMILIES and bool(name)


class ScoreColumns:
    """Reads the columns `loss.<name>`, `accuracy.<name>`, `chance.<name>` and `items.<name>`.

    A column without any possible score is a setting that happens to have such a name, and is left out with a note.
    """

    def __init__(self, path: str, rows: Sequence[Row], decimal_mark: str | None, notes: list[str]) -> None:
        self.path, self.decimal_mark = path, decimal_mark
        filled: dict[str, list[Row]] = {}
        for row in rows:
            for field in filter(row.has, filter(is_score, row.cells)):
                filled.setdefault(field, []).append(row)
        if len(filled) > MOST_COLUMNS:
            raise MarinError(f"{path} has over {MOST_COLUMNS:,} columns for sets and tasks. Keep those that you need.")
        self.units: dict[str, float] = {}
        bare: dict[str, list[float]] = {}  # the accuracies and chances that have no percent sign
        for field, own in filled.items():
            values = []
            for row in own:
                with contextlib.suppress(ValueError):
                    values.append(value := self._parse(row, field))
                    if field.startswith(_SHARES) and "%" not in row.cells[field]:
                        bare.setdefault(field, []).append(value)
            if not values or (field.startswith("loss") and not any(0 < value < _LARGEST_LOSS for value in values)):
                notes.append(f"The column {own[0].headings[field]!r} was skipped, since it holds no scores.")
            else:
                self.units[field] = 1
        self._find_percentages(bare, notes)

    def _find_percentages(self, bare: dict[str, list[float]], notes: list[str]) -> None:
        """One value above 1 among shares is a mistake. Where most are, the column is in percent.

        A hard task stays below 1% on most rungs, so it is judged by the table's other tasks.
        """
        percent = [field for field, values in bare.items() if 2 * sum(value > 1 for value in values) > len(values)]
        tasks = [field for field, values in bare.items() if field.startswith("accuracy") and any(values)]
        low = [field for field in tasks if field not in percent]
        if 2 * len(low) <= len(tasks):
            percent += [field for field in low if max(bare[field]) > 1]
        if 2 * len(low) < len(tasks) and (unclear := [field for field in low if field not in percent]):
            self.units = {field: unit for field, unit in self.units.items() if field not in unclear}
            notes.append(
                f"Skipped {first_few(unclear, _MOST_NAMED)}: most accuracies are in percent, and these might be "
                "shares, since none is above 1. Write them with a percent sign, as 0.4% or 40%."
            )
        self.units |= dict.fromkeys(percent, 100)
        if percent:
            notes.append(f"Taken to be in percent: {first_few(percent, _MOST_NAMED)}.")

    def any_in(self, row: Row) -> bool:
        return any(field in self.units and row.has(field) for field in row.cells)

    def add(self, row: Row, scores: dict[str, float]) -> None:
        """Add the row's scores to those that other rows gave for the same evaluation."""
        for field in row.cells:
            if field in self.units and row.has(field):
                value = self._checked(row, field)
                if scores.setdefault(field, value) != value:
                    raise row.error(self.path, field, "differs from a row of the same run and tokens. Remove one")

    def _checked(self, row: Row, field: str) -> float:
        try:
            value = self._parse(row, field) / (1 if "%" in row.cells[field] else self.units[field])
        except ValueError as problem:
            raise row.error(self.path, field, str(problem)) from None
        if field.startswith(_SHARES) and not 0 <= value <= 1:
            raise row.error(self.path, field, "is not an accuracy. Give a share from 0 to 1, as 0.45 or 45%")
        if field.startswith("loss") and not 0 < value < _LARGEST_LOSS:
            raise row.error(self.path, field, "is not a loss. Give it in nats or in bits per byte, or empty the cell")
        if field.startswith("items") and value < 1:
            raise row.error(self.path, field, "is not a count. Give the number of the task's items")
        return value

    def _parse(self, row: Row, field: str) -> float:
        text = row.cells[field]
        if field.startswith("items"):
            return parse_quantity(text, self.decimal_mark)
        mark = "," if "," in text else "."  # No score is in the thousands, so a mark in it is a decimal mark.
        return parse_score(text, mark) if field.startswith(_SHARES) else parse_quantity(text, mark)
