"""`marin table`: runs' configs and losses, for a spreadsheet, a script or a paper."""

from __future__ import annotations

import argparse
import itertools
import math
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from marin.basics.formatting import printable
from marin.cli.common import add_command, open_store
from marin.errors import MarinError
from marin.executor.store.storage import to_path

if TYPE_CHECKING:
    from marin.train import Run

_SUFFIXES = {".csv": "csv", ".json": "json", ".md": "markdown", ".tex": "latex"}
_SAME_SIZE = 0.1  # runs within this share of each other in parameters and tokens count as one size


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "table", table)
    parser.add_argument("pattern", nargs="?", default="", metavar="REGEX", help="only runs whose name matches")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=_SUFFIXES.values(), help="default: by the suffix of FILE, else csv")
    formats.add_argument("--json", dest="format", action="store_const", const="json", help="as --format json")
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file or URL, and not to standard output")
    parser.add_argument("--columns", metavar="A,B", help="as run,optimizer.lr,final_loss. * stands for any text")
    parser.add_argument("--ladder", action="store_true", help="a row for each evaluation, as `marin forecast` reads")


def table(arguments: argparse.Namespace) -> int:
    """Write runs' configs and losses as CSV, JSON, Markdown or LaTeX.

    A row is a run. The columns are the settings in which the runs differ, their sizes and their losses.
    """
    from marin.report.run_table import FORMATS, chosen_columns, telling_columns
    from marin.scaling.ladder_table import FIELDS
    from marin.train.runs import find_runs

    kind = arguments.format or _format_of(arguments.output)
    runs = find_runs(open_store(arguments), arguments.pattern, metrics=arguments.ladder)
    rows = _evaluations(runs) if arguments.ladder else [run.row() for run in runs]
    columns: Sequence[str] = FIELDS if arguments.ladder else telling_columns(runs)
    if arguments.columns is not None:
        columns = chosen_columns(rows, [name.strip() for name in arguments.columns.split(",")])
    text = FORMATS[kind](columns, rows)
    if arguments.output in (None, "-"):
        sys.stdout.write(text)
    else:
        _save(text, arguments.output)
    return 0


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
