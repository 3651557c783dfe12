"""The swarm's table: a row for each run, with columns `weight.<source>` and `loss.<set>`."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marin.basics.formatting import first_few
from marin.basics.number_text import decimal_mark_of, parse_score
from marin.errors import MarinError
from marin.scaling.law import Array
from marin.scaling.mixtures.objective import MOST_RUNS, MOST_SETS, MOST_SOURCES, listed
from marin.scaling.tables import SUMMARY_ROWS, UNFINISHED, MissingColumnError, Row, name_key, read_rows

WEIGHT, LOSS = "weight", "loss"

_MOST_LOSS = 1000
_ROUNDING = 0.05  # by how much shares that were rounded may miss their total
_TOTALS = set(SUMMARY_ROWS) - {"average", "mean"}  # The mean of some mixtures is a candidate like any other.


@dataclass(frozen=True)
class Swarm:
    """`mixtures` is [run, source], and each row adds up to 1. `losses` is [run, set], with NaN where there is none."""

    runs: list[str]
    sources: list[str]
    sets: list[str]
    mixtures: Array
    losses: Array
    notes: Sequence[str] = ()


def read_swarm(path: str, columns: Mapping[str, str] | None = None, encoding: str | None = None) -> Swarm:
    """`columns` has the file's heading for a field, such as `loss.wiki`, where it has another name."""
    columns = columns or {}
    for name in columns:
        if not re.fullmatch(r"run|state|loss|(weight|loss)\..+", name):
            raise MarinError(
                f"{name!r} is not a field here. Choose from run, state, loss, loss.<set> and weight.<source>."
            )
    rows, notes = _rows(path, {LOSS: LOSS, "state": "state", **columns}, list(columns), encoding)
    sources, sets = _family(rows, WEIGHT), _family(rows, LOSS) or {LOSS: LOSS}
    if len(sources) < 2 or not rows[0].headings.keys() & sets.values():
        raise MarinError(
            f"{path} needs a column weight.<source> for each of 2 or more sources, and a column loss.<set> for each "
            "held-out set. Rename its columns, or name them as in --column weight.web=HEADING."
        )
    for names, what, most in ((sources, "sources", MOST_SOURCES), (sets, "sets", MOST_SETS)):
        if len(names) > most:
            raise MarinError(f"{path} has {len(names):,} {what}, and the most is {most}. Merge some, or remove some.")

    rows = _without_unfinished(path, rows, notes)
    losses = np.array([[_loss(path, row, field) for field in sets.values()] for row in rows])
    finished = ~np.isnan(losses).all(axis=1)
    if not finished.any():
        raise MarinError(f"{path} has a header, but no row with a loss.")
    if skipped := [row.number for row, has_loss in zip(rows, finished, strict=True) if not has_loss]:
        notes.append(f"Rows without a loss were skipped: {len(skipped)}, from row {skipped[0]}.")
    rows = [row for row, has_loss in zip(rows, finished, strict=True) if has_loss]

    weights = _weights(path, rows, list(sources.values()))
    totals = weights.sum(axis=1)
    if not (whole := _whole_of(totals)):
        notes.append("The weights add up to neither 1 nor 100, so each row's are taken as ratios. An empty one is 0.")
    for row, total in zip(rows, totals, strict=True):
        if whole and abs(total / whole - 1) > _ROUNDING:
            raise MarinError(
                f"{path}, row {row.number}: the weights add up to {total:.4g}, and most rows' to {whole}. "
                "Correct them, or add the column of a source that is missing."
            )
    runs = [row.cells.get("run", f"row {row.number}") for row in rows]
    counts = Counter(zip(runs, map(tuple, weights.tolist()), strict=True))
    if repeated := list(dict.fromkeys(run for (run, _), count in counts.items() if count > 1)):
        notes.append(
            "Several rows have the same run and weights, and each is taken for a finished run: "
            f"{first_few(repeated, 8)}. If they are evaluations along the way, keep only the last of each."
        )
    return Swarm(runs, list(sources), list(sets), weights / totals[:, None], losses[finished], notes)


def read_candidates(
    path: str, sources: Sequence[str], columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> tuple[Array, list[str]]:
    """Mixtures of the swarm's `sources` as [row, source], and notes. Weights are ratios, and a missing one is 0."""
    rows, notes = _rows(path, columns or {}, [], encoding, _TOTALS)
    if not (named := _family(rows, WEIGHT)):
        raise MarinError(f"{path} has no column weight.<source>. The swarm's sources are {listed(sources)}.")
    weights = np.zeros((len(rows), len(sources)))
    for name, column in zip(named, _weights(path, rows, list(named.values())).T, strict=True):
        if (source := _spelled_as_in(sources, name)) in sources:
            weights[:, sources.index(source)] += column
        elif column.any():
            raise MarinError(
                f"{path} gives weight to {name!r}, which the swarm does not have. "
                f"Remove it, or correct its name. The swarm's sources are {listed(sources)}."
            )
    totals = weights.sum(axis=1)
    if odd := [str(row.number) for row, total in zip(rows, totals, strict=True) if not _whole_of(total[None])]:
        notes.append(f"These rows of {path} add up to neither 1 nor 100, and are taken as ratios: {first_few(odd, 8)}.")
    return weights / totals[:, None], notes


def read_sizes(path: str, encoding: str | None = None, sources: Sequence[str] = ()) -> dict[str, float]:
    """Each source's tokens, from a table with the columns `source` and `tokens`. Names are spelled as in `sources`."""
    try:
        rows = read_rows(path, {"source": "source", "tokens": "tokens"}, ["source", "tokens"], encoding)
    except MissingColumnError:  # Its remedy is --column, which is for the swarm's table.
        raise MarinError(f"{path} needs the columns 'source' and 'tokens'. Rename its columns.") from None
    mark = decimal_mark_of(row.cells.get("tokens", "") for row in rows)
    sizes: dict[str, float] = {}
    for row in rows:
        name = _spelled_as_in(sources, row.cells.get("source", ""))
        if name not in sources and name_key(name) in SUMMARY_ROWS:
            continue
        if not name or name in sizes:
            raise row.error(path, "source", "is listed twice. Remove one" if name else "is empty. Name the source")
        if not row.has("tokens") or (tokens := _number(path, row, "tokens", mark)) < 0:
            raise row.error(path, "tokens", "is not a size. Give the source's tokens, such as 250B")
        sizes[name] = tokens
    return sizes


def _spelled_as_in(sources: Sequence[str], name: str) -> str:
    """The source that `name` is but for case, spacing or the form of its accents. Without one, `name` itself."""
    return name if name in sources else next((each for each in sources if name_key(each) == name_key(name)), name)


def _without_unfinished(path: str, rows: list[Row], notes: list[str]) -> list[Row]:
    """W&B exports a run that stopped early with its latest loss, which would count against its mixture."""
    stopped = {row.number for row in rows if row.cells.get("state", "").casefold() in UNFINISHED}
    if not (kept := [row for row in rows if row.number not in stopped]):
        raise MarinError(f"{path} has no run whose state is finished. Export it again when the runs have ended.")
    if stopped:
        notes.append(f"Runs whose state is not finished were skipped: {len(stopped)}, from row {min(stopped)}.")
    return kept


def _rows(
    path: str,
    columns: Mapping[str, str],
    required: Sequence[str],
    encoding: str | None,
    summaries: Collection[str] = SUMMARY_ROWS,
) -> tuple[list[Row], list[str]]:
    """The rows that are runs, and a note on each that is not."""
    rows, notes = [], []
    for row in read_rows(path, {"run": "run", **columns}, required, encoding, families=(WEIGHT, LOSS)):
        if name_key(name := row.cells.get("run", "")) in summaries:
            notes.append(f"Row {row.number}, {name!r}, was skipped as a spreadsheet's summary.")
        else:
            rows.append(row)
    if not rows:
        raise MarinError(f"{path} has no row below its header. Give it one for each mixture.")
    if len(rows) > MOST_RUNS:
        raise MarinError(f"{path} has {len(rows):,} rows, and the most is {MOST_RUNS:,}. Give a part of them.")
    return rows, notes


def _family(rows: list[Row], family: str) -> dict[str, str]:
    """The field of each member, in order of name, so that the order of the columns changes nothing."""
    headings = rows[0].headings
    fields = sorted(field for field in headings if field.startswith(f"{family}."))
    # A column that --column has renamed does not count under its own name too.
    renamed = {heading for field, heading in headings.items() if name_key(field) != name_key(heading)}
    return {
        field.partition(".")[2]: field
        for field in fields
        if headings[field] not in renamed or name_key(field) != name_key(headings[field])
    }


def _weights(path: str, rows: list[Row], fields: Sequence[str]) -> Array:
    cells = [row.cells[field] for row in rows for field in fields if row.has(field)]
    if (mark := decimal_mark_of(cells)) is None:
        # 33.333 might be a count in the thousands, but not where the rows then add up to 100.
        with contextlib.suppress(MarinError):
            weights = _weights_by_mark(path, rows, fields, "," if any("," in cell for cell in cells) else ".")
            if _whole_of(weights.sum(axis=1)):
                return weights
    return _weights_by_mark(path, rows, fields, mark)


def _weights_by_mark(path: str, rows: list[Row], fields: Sequence[str], mark: str | None) -> Array:
    weights = np.zeros((len(rows), len(fields)))
    for row, values in zip(rows, weights, strict=True):
        values[:] = [_number(path, row, field, mark) if row.has(field) else 0 for field in fields]
        if values.min() < 0:
            raise row.error(path, fields[int(values.argmin())], "is negative. Give a weight of 0 or more")
        if not 0 < sum(values.tolist()) < math.inf:
            raise MarinError(f"{path}, row {row.number} has no weight above 0. Fill them in, or remove the row.")
    return weights


def _whole_of(totals: Array) -> int | None:
    """1 if most rows' weights are shares, and 100 if they are percentages."""
    return next((whole for whole in (1, 100) if np.mean(abs(totals / whole - 1) <= _ROUNDING) > 0.5), None)


def _loss(path: str, row: Row, field: str) -> float:
    if not row.has(field):
        return math.nan
    # A loss is never in the thousands, so a mark in it is a decimal mark.
    loss = _number(path, row, field, "," if "," in row.cells[field] else ".")
    if not 0 < loss < _MOST_LOSS or "%" in row.cells[field]:
        raise row.error(path, field, "is not a loss. Give the held-out loss in nats, or in bits per byte")
    return loss


def _number(path: str, row: Row, field: str, decimal_mark: str | None) -> float:
    try:
        return parse_score(row.cells[field], decimal_mark)
    except ValueError as problem:
        raise row.error(path, field, str(problem)) from None
