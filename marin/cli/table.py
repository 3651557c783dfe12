"""`marin table`: runs' configs and losses, for a spreadsheet, a script or a paper."""

from __future__ import annotations

import argparse
import itertools
import math
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from marin.basics.formatting import plural, printable
from marin.cli.common import add_command, open_store
from marin.errors import MarinError
from marin.executor.store.launches import labelled_keys
from marin.executor.store.storage import to_path
from marin.executor.upkeep.catalog import SHORT_KEY, split_pattern

if TYPE_CHECKING:
    from marin.executor import Store
    from marin.train import Run
    from marin.train.records.run_records import RunRecord

_SUFFIXES = {".csv": "csv", ".json": "json", ".md": "markdown", ".tex": "latex"}
_SAME_SIZE = 0.1  # runs within this share of each other in parameters and tokens count as one size


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "table", table)
    parser.add_argument(
        "pattern", nargs="?", default="", metavar="REGEX", help="only runs whose name matches. It may end in :KEY"
    )
    parser.add_argument("-a", "--all", action="store_true", help="also every earlier result, as NAME:KEY")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=_SUFFIXES.values(), help="default: by the suffix of FILE, else csv")
    formats.add_argument("--json", dest="format", action="store_const", const="json", help="as --format json")
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file or URL, and not to standard output")
    parser.add_argument("--columns", metavar="A,B", help="as run,optimizer.lr,final_loss. * stands for any text")
    parser.add_argument("--ladder", action="store_true", help="a row for each evaluation, as `marin forecast` reads")


def table(arguments: argparse.Namespace) -> None:
    """Write runs' configs and losses as CSV, JSON, Markdown or LaTeX.

    A row is a run. The columns are the settings in which the runs differ, their sizes and their losses.
    """
    from marin.report.run_table import FORMATS, chosen_columns, telling_columns
    from marin.scaling.ladder_table import FIELDS
    from marin.train.records.runs import find_runs, read_records

    kind = arguments.format or _format_of(arguments.output)
    store = open_store(arguments)
    records = find_runs(store, arguments.pattern, earlier=arguments.all or not arguments.ladder)
    labels = _labels(store, records)
    if not (arguments.all or split_pattern(arguments.pattern)[1]):
        shown = {name: record for name, record in records.items() if ":" not in name or name in labels}
        if hidden := len(records) - len(shown):
            print(
                f"Not shown: {plural(hidden, 'earlier result')} of these runs. --all lists every one.", file=sys.stderr
            )
        records = shown
    runs = read_records(store, records, metrics=arguments.ladder)
    if arguments.ladder:
        rows, columns = _evaluations(runs), list(FIELDS)
    else:
        rows, columns = [run.row() for run in runs], telling_columns(runs)
        marks = {"label": labels} if labels else {}
        if arguments.all or labels:
            marks["key"] = {name: record.attempt.entry.key[:SHORT_KEY] for name, record in records.items()}
        rows = [row | {column: by_run.get(row["run"]) or None for column, by_run in marks.items()} for row in rows]
        columns[1:1] = marks
    if arguments.columns is not None:
        columns = chosen_columns(rows, [name.strip() for name in arguments.columns.split(",")])
    text = FORMATS[kind](columns, rows)
    if arguments.output in (None, "-"):
        sys.stdout.write(text)
    else:
        _save(text, arguments.output)


def _labels(store: Store, records: Mapping[str, RunRecord]) -> dict[str, str]:
    """The labels of each run that is the latest under some label, or the latest without one ("").

    It is empty unless some of these runs have a label, for then the current runs are all that there is to show.
    """
    launched = labelled_keys(store.prefix)
    found = {
        name: [label for label, keys in launched.items() if keys.get(entry.name) == entry.key]
        for name, record in records.items()
        for entry in [record.attempt.entry]
    }
    labels = {name: " ".join(filter(None, each)) for name, each in found.items() if each}
    return labels if any(labels.values()) else {}


def _format_of(path: str | None) -> str:
    if path is None or path == "-":
        return "csv"
    if kind := _SUFFIXES.get(os.path.splitext(path)[1].lower()):
        return kind
    raise MarinError(f"Cannot tell the format from {path!r}. End it in {', '.join(_SUFFIXES)}, or give --format.")


def _evaluations(runs: list[Run]) -> list[dict[str, Any]]:
    from marin.scaling.curves import curve_of
    from marin.scaling.ladder_table import table_rows

    rows = []
    for run in runs:
        if run.state == "diverged":  # a forecast would take it for a run that stopped early, and complete its curve
            print(f"Left out: {run.name} diverged at step {run.diverged_at:,}.", file=sys.stderr)
            continue
        evaluations = (row for row in run.rows() if row["tokens"])
        pairs = zip(evaluations, table_rows([curve_of(run.name, run)]), strict=True)
        rows += [evaluation | row | run.config for evaluation, row in pairs]
    if not rows:
        raise MarinError("None of these runs has an evaluation to forecast from. Choose others, or wait for them.")
    _warn_of_mixed_recipes([run for run in runs if run.state != "diverged"])
    return rows


def _warn_of_mixed_recipes(runs: list[Run]) -> None:
    """Warn if the runs are not one ladder.

    A loose pattern can take in a sweep's points or an ablation's variants, which a forecast would average.
    """
    for first, second in itertools.combinations(runs, 2):
        sizes = (first.params, second.params), (first.total_tokens, second.total_tokens)
        if all(math.isclose(*pair, rel_tol=_SAME_SIZE) for pair in sizes):
            names = (name for name in first.config | second.config if name not in ("seed", "may_diverge"))
            if name := next((name for name in names if first.config.get(name) != second.config.get(name)), None):
                print(
                    f"Warning: {first.name} and {second.name} are of one size and differ in {printable(name)}, so they "
                    "are not of one ladder. Narrow the pattern before you forecast.",
                    file=sys.stderr,
                )
                return


def _save(text: str, path: str) -> None:
    try:
        to_path(path).write_bytes(text.encode())
    except (OSError, ValueError) as error:
        raise MarinError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None
