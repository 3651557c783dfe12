"""`marin track`: is a run on track?"""

from __future__ import annotations

import argparse
import os
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from marin.basics.formatting import first_few
from marin.cli.common import add_command, open_store, plain, print_json, print_table
from marin.cli.forecast import add_ladder_flags, interval, method_of, print_caveats, print_outcomes, table_options
from marin.errors import MarinError
from marin.executor.store.storage import to_path
from marin.executor.upkeep.catalog import all_entries, label_of

if TYPE_CHECKING:
    from marin.executor import Store
    from marin.executor.store.entry import Attempt
    from marin.scaling import Forecast, Verdict
    from marin.scaling.curves import Curve
    from marin.scaling.scores.outcomes import Outcomes

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_MOST_SPIKES_SHOWN = 10
_MOST_TASKS_NAMED = 10
_SILENT_SECONDS = 900  # far longer than a heartbeat, and than the clocks of two hosts differ


@dataclass(frozen=True)
class _Tracked:
    forecast: Forecast
    verdict: Verdict
    curve: Curve
    stopped: str | None = None  # why a stored run is not training
    scored_by: str | None = None  # the evaluate step that has its final scores


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "track", track, lists=True)
    parser.add_argument(
        "source", metavar="RUN", help="a run in the store, as local/hero or local/hero:KEY, or a table of its losses"
    )
    against = parser.add_mutually_exclusive_group()
    against.add_argument("--forecast", metavar="FILE", help="from `marin forecast --json` (default: the run's own)")
    against.add_argument("--ladder", metavar="FILE", help="a table of small runs to forecast this one from")
    parser.add_argument("--name", help="which run, if the table holds several")
    parser.add_argument("--strict", action="store_true", help="also exit with 1 on unusual health or a fresh spike")
    parser.add_argument("--plot", metavar="FILE", help="draw the run in its band: .png, .svg or .pdf")
    add_ladder_flags(parser)


def track(arguments: argparse.Namespace) -> int:
    """Compare a run, live or finished, with its forecast.

    Exits with 1 if the run is behind at its latest evaluation or has stopped short, and with 2 if it cannot be judged.
    """
    from marin.drawing import images, vega
    from marin.report import charts
    from marin.scaling.scores.outcomes import outcomes_json, score_outcomes
    from marin.scaling.verdict import BEHIND

    if (arguments.method or arguments.floor) and not arguments.ladder:
        raise MarinError("--method and --floor need --ladder: a forecast on record keeps its own method.")
    if arguments.plot:
        images.check_image_path(arguments.plot)
    tracked = _judge_table(arguments) if _is_table(arguments.source) else _judge_stored_run(arguments)
    forecast, verdict, stopped = tracked.forecast, tracked.verdict, tracked.stopped
    outcomes = score_outcomes(forecast, tracked.curve)
    if arguments.plot:
        panels = {"The run in its band": charts.curve_chart(forecast, verdict)}
        panels["Distance from the forecast"] = charts.gap_chart(forecast, verdict)
        if forecast.tasks:
            panels["The tasks"] = charts.task_chart(forecast, outcomes["tasks"])
        images.save_image(vega.side_by_side(panels), to_path(arguments.plot))
    if arguments.json:
        more = {"forecast": forecast.to_json()["final"], "stopped": stopped, "scored_by": tracked.scored_by}
        print_json(verdict.to_json() | more | outcomes_json(outcomes))
    else:
        _print_verdict(tracked, outcomes)
        if stopped:
            print(f"But it is not training: {plain(stopped)}")
    return int(verdict.status == BEHIND or stopped is not None or (arguments.strict and verdict.unwell))


def _is_table(source: str) -> bool:
    return source.lower().endswith(_TABLE_SUFFIXES) or os.path.isfile(source)


def _judge_stored_run(arguments: argparse.Namespace) -> _Tracked:
    from marin.scaling import Forecast, judge_run
    from marin.scaling.curves import curve_of
    from marin.scaling.scores.outcomes import final_scores, with_scores
    from marin.scaling.steps import load_forecast
    from marin.train.records.runs import run_of, training_record

    store = open_store(arguments)
    attempt = training_record(store, arguments.source).attempt
    run = run_of(store, attempt, arguments.source.strip("/"))
    curve = curve_of(arguments.source, run)
    if arguments.ladder:
        forecast = _from_ladder(arguments, curve)
    elif arguments.forecast:
        forecast = load_forecast(arguments.forecast)
    elif run.forecast:
        forecast = Forecast.from_json(run.forecast)
    else:
        raise MarinError(f"{arguments.source} did not start after a forecast. Give --forecast or --ladder.")
    if ":" not in arguments.source:
        _require_current(store, attempt)
    stopped = None if run.finished else _why_stopped(attempt, arguments.source)
    if run.state == "diverged":
        stopped = f"it diverged at step {run.diverged_at:,}."
    scored_by = None
    if run.finished and (wanted := {*forecast.sets, *forecast.tasks} - run.evaluations[-1].losses.keys()):
        results = (entry.result for entry in all_entries(store) if entry.result)
        if found := final_scores(store, attempt, results, wanted):
            curve, scored_by = with_scores(curve, found[1]), label_of(*found[0].entry.place)
    return _Tracked(forecast, judge_run(run, forecast), curve, stopped, scored_by)


def _require_current(store: Store, attempt: Attempt) -> None:
    """Refuse to judge an earlier launch's run, which is all that the store has while a new launch trains its ladder."""
    name = attempt.entry.name
    if attempt.end and store.launched_keys([name]).get(name, attempt.entry.key) != attempt.entry.key:
        raise MarinError(
            f"The latest launch has not started {name} yet. Its earlier run is {label_of(*attempt.entry.place)}."
        )


def _why_stopped(attempt: Attempt, name: str) -> str | None:
    """Why an unfinished run is not training, if it is not. Its last evaluation may look fine although it has died."""
    latest = f"attempt {attempt.number} of {attempt.entry.name}"
    if (end := attempt.end) and end.status != "done":
        return f"{latest} ended as {end.status}. {end.error or ''}".strip()
    if end:
        step, _, key = name.strip("/").partition(":")
        meant_alone = step == attempt.entry.name or (key and attempt.entry.key.startswith(key))
        overdue = not meant_alone and time.time() - end.time > _SILENT_SECONDS
        return f"{attempt.entry.name} is done, and the next phase has not started." if overdue else None
    if attempt.known_dead or attempt.seconds_silent > _SILENT_SECONDS:
        return f"{latest} has not been heard from for {attempt.seconds_silent / 60:.0f} minutes."
    return None


def _judge_table(arguments: argparse.Namespace) -> _Tracked:
    from marin.scaling.ladder_table import read_run_table
    from marin.scaling.steps import load_forecast
    from marin.scaling.verdict import judge

    if not (arguments.forecast or arguments.ladder):
        raise MarinError("A table needs something to be judged by. Give --forecast FILE or --ladder FILE.")
    on_record = load_forecast(arguments.forecast) if arguments.forecast else None
    target = on_record.target if on_record else None
    curve = read_run_table(arguments.source, table_options(arguments), arguments.name, target)
    forecast = on_record or _from_ladder(arguments, curve)
    return _Tracked(forecast, judge(curve, forecast), curve)


def _from_ladder(arguments: argparse.Namespace, run: Curve) -> Forecast:
    from marin.scaling import Target
    from marin.scaling.forecaster import predict
    from marin.scaling.ladder_table import read_table
    from marin.scaling.tables import MissingColumnError

    options = table_options(arguments)
    try:
        table = read_table(arguments.ladder, options, without=run)
    except MissingColumnError:
        if not _is_table(arguments.source):
            raise
        # The user's column names were meant for the run's table, so try the ladder with the usual ones.
        table = read_table(arguments.ladder, replace(options, columns={}), without=run)
    return predict(table.curves, Target(run.params, run.tokens, flops=run.flops), method_of(arguments), table.notes)


def _print_verdict(tracked: _Tracked, outcomes: Outcomes) -> None:
    from marin.scaling.results import error_text
    from marin.scaling.verdict import HEALTH_LABELS

    verdict, forecast = tracked.verdict, tracked.forecast
    rows = [
        [
            f"{at.progress:.1%}",
            f"{at.loss:.4f}",
            at.forecast and f"{at.forecast.loss:.4f}",
            None if at.error is None else error_text(at.error),
            at.status,
            f"{at.expected.loss:.4f} ({interval(at.expected)})",
        ]
        for at in verdict.checkpoints
    ]
    if rows:
        print_table(["Progress", "Loss", "Forecast", "Error", "Status", "Final loss as then expected"], rows)
        print()
    print_outcomes(outcomes)

    spikes = [f"{spike.loss:.3f} at {spike.progress:.1%}" for spike in verdict.spikes[-_MOST_SPIKES_SHOWN:]]
    summary = [["Loss spikes", f"{len(verdict.spikes)}, lately {', '.join(spikes)}" if spikes else "none"]]
    for check in verdict.latest_health:
        rungs = f"{'FAR ABOVE' if check.unusual else 'against'} the rungs' {check.low:.3g} to {check.high:.3g}"
        summary.append([HEALTH_LABELS[check.figure], f"{check.value:.3g} at {check.progress:.0%}, {rungs}"])
    summary.append(["Forecast", f"{forecast.final.loss:.4f} (90% interval {interval(forecast.final)})"])
    if verdict.finished:
        summary.append(["Outcome", f"{verdict.expected.loss:.4f}"])
    else:
        summary.append(["Now expected", f"{verdict.expected.loss:.4f} (90% interval {interval(verdict.expected)})"])
    if tracked.scored_by:
        summary.append(["Scores from", tracked.scored_by])
    if verdict.finished and (unscored := [name for name, row in outcomes["tasks"].items() if row.outcome is None]):
        summary.append(["Not scored yet", first_few(unscored, _MOST_TASKS_NAMED)])
    print_table([], summary)
    print_caveats(verdict.caveats)
    print(f"\n{verdict.summary}")
