"""All the runs of a store in one table, and the curves of those that are chosen."""

from dataclasses import dataclass, field
from typing import Any

from data_browser.curves import AXES, chosen_axis, curves_link
from data_browser.histories import History
from data_browser.privacy import publishable
from data_browser.run_index import distinct_runs, keyed_run
from data_browser.runs import LaunchedRun
from data_browser.states import ACTIVE
from data_browser.store import NotFound
from data_browser.visit import Shown, Visit
from marin.executor import Launch
from marin.report.run_table import differing_settings
from marin.train import Run

_MOST_AT_FIRST = 8


@dataclass
class Row:
    """`title` is the run's name, with its key if a later run has that name. An address may use any of `names`."""

    launched: LaunchedRun
    title: str
    names: list[str]
    run: Run | None = None
    note: str | None = None  # why there is no `run`
    curves: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


def overlay(visit: Visit) -> Shown:
    """The page is the same for any choice of runs, but for its ticks: static/runs.js reads the choice itself."""
    axis, asked = chosen_axis(visit, "tokens"), visit.query.getlist("run")
    rows = _rows(distinct_runs(visit, visit.launches()))
    if not rows or not {name for row in rows for name in row.names} >= set(asked):  # such as in a link to an old run
        rows = _rows(distinct_runs(visit, (each for each in visit.store.newest_launches() if isinstance(each, Launch))))
    chosen = [_row_called(visit, rows, name).title for name in asked]
    for row in rows:
        row.settings = _publishable(visit, row.launched.settings) if visit.audience.published else row.launched.settings
    first = _first_choice(rows)
    chosen = chosen if asked or visit.text("chosen") else first
    # The charts will need the whole of these, and any damage to them is best named here.
    drawn = chosen[:_MOST_AT_FIRST]
    histories = visit.store.storage.map(lambda row: row.launched.history(whole=row.title in drawn), rows)
    for row, history in zip(rows, histories, strict=True):
        if isinstance(history, History):
            row.run, row.curves = history.run, curves_link(visit, row.launched.attempt, history.run)
        else:
            row.note = history
    if visit.audience.published:
        for each in AXES:  # these pages have been shared since before the axis was chosen in the page
            visit.link("overlay", x=each)
    configs = [row.settings for row in rows if row.settings]
    return {
        "rows": rows,
        "first": first,
        "chosen": chosen,
        "settings": sorted(differing_settings(configs), key=lambda name: sum(name not in each for each in configs)),
        "axes": AXES,
        "axis": axis,
        "live": not rows or any(each.status == "running" and visit.state(each).live for each in visit.launches()),
    }


def _first_choice(rows: list[Row]) -> list[str]:
    """The runs that are drawn until the reader chooses: those in training, and the newest of the same method."""
    started = sorted((row for row in rows if row.launched.started), key=lambda row: row.launched.state not in ACTIVE)
    alike = [row for row in started if row.settings.get("method.kind") == started[0].settings.get("method.kind")]
    return [row.title for row in alike[:_MOST_AT_FIRST]]


def _publishable(visit: Visit, settings: dict[str, Any]) -> dict[str, Any]:
    """A secret is known by its field's own name, which is the last of a dotted one."""
    fields = publishable([{name.rpartition(".")[2]: value} for name, value in settings.items()], visit.store)
    return {name: each.popitem()[1] for name, each in zip(settings, fields, strict=True)}


def _rows(newest_first: list[LaunchedRun]) -> list[Row]:
    """A name alone means its latest run. The key of a first phase means the earliest run that began with it."""
    latest = {run.name: run for run in reversed(newest_first)}
    meant = {label: run for run in newest_first for label in run.labels} | {run.labels[-1]: run for run in newest_first}
    rows = []
    for run in newest_first:
        names = [run.name] if latest[run.name] is run else []
        names += [label for label in reversed(run.labels) if meant[label] is run]
        rows.append(Row(run, names[0], names))
    return rows


def _row_called(visit: Visit, rows: list[Row], name: str) -> Row:
    if row := next((row for row in rows if name in row.names), None):
        return row
    if ":" not in name:
        raise NotFound(f"This store has no run {name!r}.")
    launch, run = keyed_run(visit, name)  # by a launch's label, or by more or less of the key
    row = _row_called(visit, rows, LaunchedRun(visit.store, visit.state(launch), run).labels[-1])
    row.names.append(name)
    return row
