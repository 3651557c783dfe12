"""The ladder's table: one row per evaluation, read into curves and written from them."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from marin.basics.formatting import short_count
from marin.basics.number_text import parse_quantity
from marin.errors import MarinError
from marin.scaling.curves import HEALTH_FIGURES, Curve, Point
from marin.scaling.results import Target
from marin.scaling.scores.columns import FAMILIES, ScoreColumns, is_score
from marin.scaling.tables import SUMMARY_ROWS, UNFINISHED, Row, csv_text, name_key, read_rows

FIELDS = ("run", "params", "tokens", "total_tokens", "loss", "flops", *HEALTH_FIGURES)
RUN_FIELDS = ("params", "total_tokens")
_READ_FIELDS = (*FIELDS, "state")

_SMALL_FIELDS = ("loss", *HEALTH_FIGURES)  # never in the thousands, so a mark in them is a decimal mark
_SMALLEST_COUNT = 1000  # below this, a size is surely in millions or billions
_GIVE_A_UNIT = "Give the full count, or add its unit, as in 160M or 48B"
_ROUNDING = 0.02  # how far a run's figures may disagree: tables round them, and runs overshoot by a batch


@dataclass(frozen=True)
class TableOptions:
    """`columns` has the file's heading for a field, and `values` a run's `params` or `total_tokens`.

    `encoding` is for a file that is neither in a form of Unicode nor in Windows-1252.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    values: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    encoding: str | None = None

    def __post_init__(self) -> None:
        fields = [name for name in self.columns if not is_score(name)], (*_READ_FIELDS, "loss.NAME", "accuracy.NAME")
        for names, known in [fields, *((values, RUN_FIELDS) for values in self.values.values())]:
            if unknown := [name for name in names if name not in known]:
                raise MarinError(f"{unknown[0]!r} is not a field here. Choose from {', '.join(known)}.")
        for run, values in self.values.items():
            for name, value in values.items():
                if value < _SMALLEST_COUNT:
                    raise MarinError(f"{run}:{name}={value:g} is too small. {_GIVE_A_UNIT}.")


@dataclass(frozen=True)
class Table:
    """The curves in a table, smallest first, and what had to be assumed to read them."""

    curves: list[Curve]
    notes: list[str]


def read_table(path: str, options: TableOptions | None = None, without: Curve | None = None) -> Table:
    """Read a ladder. `without` is the run to forecast, which is left out under whatever name the table has it."""
    name = without.run if without else None
    options = options or TableOptions()
    reader = _Reader(path, options, required=() if options.values else ("params",))
    if unknown := [run for run in options.values if run not in (*reader.runs, name)]:
        raise MarinError(f"{path} has no run {unknown[0]!r}. Its runs are {reader.names}.")
    curves = [curve for run in reader.runs if run != name and (curve := reader.curve(run)).points]
    for twin in [curve for curve in curves if without and _same_run(curve, without)]:
        reader.notes.append(f"{twin.run} is left out of the ladder, because it is the run that is being judged.")
        curves.remove(twin)
    return Table(sorted(curves, key=lambda curve: (curve.compute, curve.run)), list(dict.fromkeys(reader.notes)))


def read_run_table(path: str, options: TableOptions, name: str | None, target: Target | None) -> Curve:
    """Read one run, which may be unfinished. `target` stands in for the sizes that the table lacks."""
    defaults = {"params": target.params, "total_tokens": target.tokens} if target else {}
    reader = _Reader(path, options, required=(), defaults=defaults)
    if name is None and len(reader.runs) == 1:
        (name,) = reader.runs
    if name is None or name not in reader.runs:
        raise MarinError(f"{path} holds the runs {reader.names}. Pick one with --name.")
    return reader.curve(name, assume_finished=False)


def write_table(curves: Iterable[Curve]) -> str:
    """The CSV text that `read_table` reads back."""
    rows = table_rows(curves)
    return csv_text(list(dict.fromkeys([*FIELDS, *(name for row in rows for name in row)])), rows)


def table_rows(curves: Iterable[Curve]) -> list[dict[str, Any]]:
    rows = []
    for curve in curves:
        for point in curve.points:
            counts = map(round, (curve.params, point.progress * curve.tokens, curve.tokens))
            flops = curve.flops and curve.flops * point.progress
            cells = [curve.run, *counts, point.loss, flops, point.grad_norm, point.expert_imbalance]
            rows.append(dict(zip(FIELDS, cells, strict=True)) | point.scores)
    return rows


def _same_run(first: Curve, second: Curve) -> bool:
    sizes = [(first.params, second.params), (first.tokens, second.tokens)]
    losses = {round(point.loss, 4) for point in first.points}
    same_size = all(math.isclose(*pair, rel_tol=_ROUNDING) for pair in sizes)
    return same_size and any(round(point.loss, 4) in losses for point in second.points)


def _state(row: Row) -> str:
    return row.cells["state"].casefold() if row.has("state") else ""


class _Reader:
    def __init__(
        self, path: str, options: TableOptions, required: Sequence[str], defaults: Mapping[str, float] | None = None
    ) -> None:
        self.path, self.options, self.defaults = path, options, defaults or {}
        self.notes: list[str] = []
        columns = {name: name for name in _READ_FIELDS} | dict(options.columns)
        required = list(dict.fromkeys(["loss", "tokens", *required, *options.columns]))
        rows = read_rows(path, columns, required, options.encoding, FAMILIES)
        evaluated = [row for row in rows if row.has("loss")]
        if not evaluated:
            raise MarinError(f"{path} has a header, but no row with a loss.")
        marks = {mark for row in evaluated for mark in ".," if mark in row.cells["loss"]}
        self.decimal_mark = marks.pop() if len(marks) == 1 else None
        self.runs: dict[str, list[Row]] = {}
        spellings: dict[str, str] = {}
        for row in evaluated:
            name = self._run_of(row)
            if (key := name_key(name)) in SUMMARY_ROWS:
                self.notes.append(f"Row {row.number}, {name!r}, was skipped as a spreadsheet's summary.")
            else:
                self.runs.setdefault(run := spellings.setdefault(key, name), []).append(row)
                if run != name:
                    self.notes.append(f"{name!r} is taken to be the run {run!r}.")
        self._refuse_divergence([row for row in rows if row.is_nan("loss")], rows)
        self.runs = {run: self._without_unfinished_namesakes(run, rows) for run, rows in self.runs.items()}
        self.score_columns = ScoreColumns(path, rows, self.decimal_mark, self.notes)
        self.score_rows = self._score_rows([row for row in rows if not row.has("loss")])

    def _score_rows(self, without_loss: list[Row]) -> dict[str, list[Row]]:
        """By run, the rows that only add scores to an evaluation, as a separate scoring job logs them."""
        scored = {row.number for row in without_loss if self.score_columns.any_in(row)}
        runs = self.runs.items() if scored else ()
        evaluations = {(name_key(run), self._number(row, "tokens")): run for run, rows in runs for row in rows}
        found: dict[str, list[Row]] = {}
        skipped = []
        for row in without_loss:
            place = (name_key(self._run_of(row)), self._number(row, "tokens")) if row.number in scored else None
            if place in evaluations:
                found.setdefault(evaluations[place], []).append(row)
            else:
                skipped.append(row)
        if skipped:
            self.notes.insert(0, f"Rows without a loss were skipped: {len(skipped)}, from row {skipped[0].number}.")
        return found

    def _refuse_divergence(self, nans: list[Row], rows: list[Row]) -> None:
        """pandas writes NaN where there was no evaluation, and so does a run that diverged.

        Skipping the second kind would make the run seem to have finished early, and well. So a loss of NaN counts as
        missing only in a run that did not finish, or where the table shows that it writes missing values so.
        """
        nans = [row for row in nans if _state(row) not in UNFINISHED]
        if not nans or any(row.is_nan(name) for row in rows if row.has("loss") for name in row.cells):
            return
        reached = {name_key(run): max(self._required(row, "tokens") for row in own) for run, own in self.runs.items()}
        if not any((self._number(row, "tokens") or 0) <= reached.get(name_key(self._run_of(row)), -1) for row in nans):
            problem = "is not a number. If the run diverged, remove it. If this row is no evaluation, empty the cell"
            raise nans[0].error(self.path, "loss", problem)

    def _without_unfinished_namesakes(self, run: str, rows: list[Row]) -> list[Row]:
        """Drop an unfinished run that has a finished one of the same name.

        W&B exports both when a run is launched again.
        """
        unfinished = [row for row in rows if _state(row) in UNFINISHED]
        if not unfinished or all(_state(row) in ("", *UNFINISHED) for row in rows):
            return rows
        first = unfinished[0]
        self.notes.append(f"{run} has a namesake whose state is {_state(first)}. Only the finished run is used.")
        return [row for row in rows if _state(row) not in UNFINISHED]

    @property
    def names(self) -> str:
        return ", ".join(map(repr, list(self.runs)[:30]))

    def _run_of(self, row: Row) -> str:
        if "run" in row.cells:
            return row.cells["run"]
        if "run" in row.headings:
            raise row.error(self.path, "run", "is empty. Every row needs its run's name")
        sizes = [self._number(row, name) for name in RUN_FIELDS]
        return "/".join(short_count(size) for size in sizes if size) or "run"

    def curve(self, run: str, *, assume_finished: bool = True) -> Curve:
        rows = self.runs[run]
        by_tokens: dict[float, Row] = {}
        for row in rows:
            tokens = self._required(row, "tokens")
            twin = by_tokens.setdefault(tokens, row)
            if self._required(twin, "loss") != self._required(row, "loss"):
                problem = f"differs from row {twin.number}, which has the same run and tokens. Remove one of the two"
                raise row.error(self.path, "loss", problem)
        scores: dict[float | None, dict[str, float]] = {}
        for row in (*rows, *self.score_rows.get(run, ())):
            self.score_columns.add(row, scores.setdefault(self._number(row, "tokens"), {}))
        by_tokens.pop(0, None)  # An evaluation before training says nothing about the run.

        params = self._constant(run, rows, "params")
        budget = self._constant(run, rows, "total_tokens")
        if params is None or (budget is None and not assume_finished):
            name = "params" if params is None else "total_tokens"
            setting = shlex.quote(f"{run}:{name}=N")
            raise MarinError(
                f"{self.path} gives no {name} for the run {run!r}. Add the column, or use --set {setting}."
            )
        if budget is None:
            budget = max(by_tokens, default=0)
            if (state := _state(by_tokens.get(budget, rows[-1]))) in UNFINISHED:
                self.notes.append(f"{run} is left out: its state is {state}, and it has no total_tokens.")
                by_tokens.clear()
            elif len(by_tokens) > 1:
                self.notes.append("Runs without total_tokens are taken to have finished at their last row.")

        points, flops = [], None
        for tokens, row in sorted(by_tokens.items()):
            if tokens > budget * (1 + _ROUNDING):
                raise row.error(self.path, "tokens", f"is more than the run's total_tokens, {short_count(budget)}")
            health = {name: self._number(row, name) for name in HEALTH_FIGURES}
            points.append(Point(tokens / budget, self._required(row, "loss"), **health, scores=scores[tokens]))
            if (spent := self._number(row, "flops")) is not None:
                flops = spent / tokens * budget
                if not 0.25 < flops / (6 * params * budget) < 1000:
                    raise row.error(self.path, "flops", "is far from 6 x params x tokens. Give the FLOPs spent so far")
        if by_tokens and budget < _SMALLEST_COUNT:
            raise self._too_small(by_tokens[max(by_tokens)], "tokens")
        return Curve(run, params, budget, flops, tuple(points))

    def _constant(self, run: str, rows: list[Row], name: str) -> float | None:
        """A figure of the whole run, which its rows may repeat but not contradict."""
        if name in self.options.values.get(run, {}):
            return self.options.values[run][name]
        stated = [(value, row) for row in rows if (value := self._number(row, name)) is not None]
        for value, row in stated:
            # A toy model may have only hundreds of parameters, but then it has few tokens too.
            toy = name == "params" and self._required(row, "tokens") < value * _SMALLEST_COUNT
            if value < _SMALLEST_COUNT and not toy:
                raise self._too_small(row, name)
            if not math.isclose(value, stated[0][0], rel_tol=_ROUNDING):
                first = stated[0][1]
                problem = f"differs from {first.cells[name]!r} in row {first.number}. Give each run a name of its own"
                raise row.error(self.path, name, problem)
        return max(value for value, _ in stated) if stated else self.defaults.get(name)

    def _required(self, row: Row, name: str) -> float:
        value = self._number(row, name)
        if value is None:
            raise row.error(self.path, name, "is empty. Fill it in, or remove the row")
        if name == "loss" and not 0 < value < _SMALLEST_COUNT:
            raise row.error(self.path, name, "is not a loss. Give the held-out loss in nats")
        return value

    def _number(self, row: Row, name: str) -> float | None:
        if not row.has(name):
            return None
        text = row.cells[name]
        own_mark = "," if "," in text else "."
        try:
            return parse_quantity(text, own_mark if name in _SMALL_FIELDS else self.decimal_mark)
        except ValueError as problem:
            raise row.error(self.path, name, str(problem)) from None

    def _too_small(self, row: Row, name: str) -> MarinError:
        return row.error(self.path, name, f"is too small. {_GIVE_A_UNIT}")
