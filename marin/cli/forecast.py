"""`marin forecast`, and the flags for reading tables that it shares with `marin track`."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from marin.cli.common import plain, print_json, print_table
from marin.errors import MarinError
from marin.executor.store.storage import to_path

if TYPE_CHECKING:
    from marin.scaling import Estimate, Forecast, Method
    from marin.scaling.ladder_table import TableOptions
    from marin.scaling.scores.outcomes import Outcomes

_MOST_RUNGS_SHOWN = 12


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    description = "Forecast a large run's losses and accuracies from a table of small ones."
    parser = subparsers.add_parser("forecast", help=description, description=description)
    parser.set_defaults(run=forecast)
    parser.add_argument(
        "ladder",
        help="CSV or JSON Lines with the columns run, params, tokens, total_tokens and loss, and any loss.NAME and "
        "accuracy.NAME; - for a pipe",
    )
    parser.add_argument("--params", required=True, help="the target's parameters used per token, such as 23B")
    parser.add_argument("--tokens", required=True, help="the target's tokens, such as 18T")
    parser.add_argument("--flops", help="the target's FLOPs, counted as in the table's flops column")
    parser.add_argument("--plot", metavar="FILE", help="draw the fit and the band: .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_ladder_flags(parser)


def add_ladder_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", help="default, first (its first revision), fixed-floor, free-floor or chinchilla")
    parser.add_argument("--floor", help="the irreducible loss, for fixed-floor")
    parser.add_argument(
        "--column", action="append", default=[], metavar="FIELD=HEADING", help="the table's heading, as loss=eval/loss"
    )
    parser.add_argument("--encoding", help="of the table, if it is neither Unicode nor Windows-1252, as cp1251")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="RUN:FIELD=N",
        help="params or total_tokens of a run, where the table lacks them, as small:params=60M",
    )


def forecast(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The matrices are small, and idle threads spin on a busy host.

    from marin.drawing import images, vega
    from marin.report import charts
    from marin.scaling import Target
    from marin.scaling.forecaster import predict
    from marin.scaling.ladder_table import read_table

    flops = None if arguments.flops is None else number("--flops", arguments.flops)
    target = Target(number("--params", arguments.params), number("--tokens", arguments.tokens), flops=flops)
    method = method_of(arguments)
    if arguments.plot:
        images.check_image_path(arguments.plot)
    table = read_table(arguments.ladder, table_options(arguments))
    result = predict(table.curves, target, method, table.notes)
    if arguments.plot:
        panels = {"The ladder and its fit": charts.ladder_chart(result)}
        if result.curve:
            panels["The target's curve"] = charts.curve_chart(result)
        if result.tasks:
            panels["The tasks"] = charts.task_chart(result)
        images.save_image(vega.side_by_side(panels), to_path(arguments.plot))
    if arguments.json:
        print_json(result.to_json())
    else:
        _print_forecast(result)


def number(flag: str, text: str) -> float:
    from marin.basics.number_text import parse_quantity

    try:
        return parse_quantity(text)
    except ValueError as problem:
        raise MarinError(f"{flag}: {text!r} {problem}.") from None


def method_of(arguments: argparse.Namespace) -> Method:
    from marin.scaling import Method

    floor = None if arguments.floor is None else number("--floor", arguments.floor)
    name = arguments.method or ("default" if floor is None else "fixed-floor")
    return Method(name.replace("_", "-"), floor=floor)


def table_options(arguments: argparse.Namespace) -> TableOptions:
    from marin.scaling.ladder_table import TableOptions

    columns = {}
    for pair in arguments.column:
        field, _, heading = pair.partition("=")
        if not heading:
            raise MarinError(f"--column {pair!r} is not FIELD=HEADING. Write it like loss=eval/loss.")
        columns[field] = heading
    values: dict[str, dict[str, float]] = {}
    for setting in arguments.set:
        run, _, pair = setting.rpartition(":")
        field, _, value = pair.partition("=")
        if not (run and value):
            raise MarinError(f"--set {setting!r} is not RUN:FIELD=N. Write it like small:params=60M.")
        values.setdefault(run, {})[field] = number("--set", value)
    return TableOptions(columns, values, arguments.encoding)


def interval(estimate: Estimate) -> str:
    return f"{estimate.low:.4f} to {estimate.high:.4f}"


def print_caveats(caveats: list[str]) -> None:
    for caveat in caveats:
        print(f"Note: {plain(caveat)}")


def print_outcomes(outcomes: Outcomes) -> None:
    """A table for the sets and one for the tasks, each followed by an empty line. Empty columns are left out."""
    titles = {"sets": ("Set", "Final loss"), "tasks": ("Task", "Final accuracy")}
    for kind, named in outcomes.items():
        judged = any(row.latest is not None for row in named.values())
        headers = [
            titles[kind][0],
            "Forecast" if judged else titles[kind][1],
            "90% interval",
            "So far",
            "Outcome",
            "Error",
        ]
        rows = []
        for name, row in named.items():
            remarks = {"still at chance on every rung": row.at_chance, "OUTSIDE": row.inside_interval is False}
            so_far = row.text(row.latest) if row.outcome is None else ""
            cells = [name, row.text(row.value), row.interval_text, so_far, row.text(row.outcome), row.error_text]
            rows.append([*cells, ", ".join(text for text, applies in remarks.items() if applies)])
        if rows:
            columns = [column for column in zip([*headers, ""], *rows, strict=True) if any(column[1:])]
            shown, *cells_shown = zip(*columns, strict=True)
            print_table(shown, cells_shown)
            print()


def _print_forecast(result: Forecast) -> None:
    from marin.basics.formatting import short_count, short_factor, short_flops
    from marin.scaling.scores.outcomes import score_outcomes

    rungs = result.fit.rungs
    shown = [rung for at, rung in enumerate(rungs) if rung.off_trend or at >= len(rungs) - _MOST_RUNGS_SHOWN]
    rows = []
    for rung in shown:
        curve = rung.curve
        remarks = {f"stopped at {curve.progress:.0%}": not curve.finished, "OFF TREND": rung.off_trend}
        sizes = short_count(curve.params), short_count(curve.tokens), short_flops(curve.compute)
        remarks["left out"] = rung.final_loss and not rung.fitted
        remark = ", ".join(text for text, applies in remarks.items() if applies)
        rows.append([curve.run, *sizes, rung.final_loss and f"{rung.final_loss:.4f}", remark])
    print_table(["Run", "Params", "Tokens", "FLOPs", "Final loss", ""], rows)
    if hidden := len(rungs) - len(shown):
        print(f"and {hidden} smaller runs")
    if result.curve:
        print()
        rows = [[f"{point.progress:.0%}", f"{point.loss:.4f}", interval(point)] for point in result.curve]
        print_table(["Progress", "Loss", "90% interval"], rows)

    target = result.target
    size = f"{short_count(target.params)} parameters, {short_count(target.tokens)} tokens"
    print()
    print_outcomes(score_outcomes(result))
    summary = [
        ["Target", f"{size}: {short_factor(result.extrapolation)} the FLOPs of the largest rung"],
        ["Method", result.fit.method_text],
        ["Backtest", test.summary if (test := result.fit.backtest) else "none: too few smaller rungs"],
        ["Forecast", f"{result.final.loss:.4f} (90% interval {interval(result.final)})"],
    ]
    print_table([], summary)
    print_caveats(result.fit.caveats)
