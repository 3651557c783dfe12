"""A run against its ladder and its forecast, and any runs on one chart."""

from collections.abc import Iterable

from data_browser.charts import AXES, lines_chart, runs_chart, with_events, with_tooltips
from data_browser.findings import downloads
from data_browser.runs import LaunchedRun, main_run, runs_of
from data_browser.states import LaunchState, entry_of, result_of
from data_browser.store import UNREADABLE, ConfinedStore, NotFound, why_unreadable
from data_browser.visit import Shown, Visit
from marin import MarinError
from marin.drawing.vega import Spec
from marin.executor import Launch
from marin.executor.upkeep.catalog import label_of
from marin.report import charts
from marin.report.step import PAGE_FILE
from marin.scaling import Forecast, judge_run, read_forecast
from marin.scaling.steps import FORECAST_FILE
from marin.train import Run

_MOST_OVERLAID_AT_FIRST = 8


def voyage(visit: Visit) -> Shown:
    store = visit.store
    launch, name = _earlier_run(store, asked) if ":" in (asked := visit.text("run")) else (visit.launch(runs_of), asked)
    if launch is None or not runs_of(launch):
        return {"launch": launch, "subject": None, "live": launch is None}
    name = name or main_run(launch)
    if name not in runs_of(launch):
        raise NotFound(f"This launch has no run named {name}. Its runs are {', '.join(runs_of(launch))}.")
    state = visit.state(launch)
    runs = {each: LaunchedRun(store, state, each) for each in runs_of(launch)}
    histories = dict(zip(runs, store.storage.map(_history, runs.values()), strict=True))
    subject, history = runs[name], histories[name]
    run = history if isinstance(history, Run) else None
    readable = {each: found for each, found in histories.items() if isinstance(found, Run)}

    on_record = Forecast.from_json(run.forecast) if run and run.forecast else None
    try:
        latest, no_forecast = _awaited_forecast(store, state, subject), None
    except UNREADABLE as error:
        latest, no_forecast = None, why_unreadable(error)
    forecast = on_record or latest
    shown: Shown = {
        "launch": launch,
        "subject": subject,
        "run": run,
        "no_run": None if run else history,
        "forecast": forecast,
        "no_forecast": no_forecast,
        "refit": latest if on_record and latest and latest.revises(on_record) else None,
        "awaited": [state.steps[step] for step in launch.steps[subject.phases[0].name]["after"]],
        "runs": runs,
        "histories": readable,
        "report": _report_on(visit, state, subject),
        "live": state.live,
    }
    shown |= _judged(subject, run, forecast)
    if readable:
        shown["charts"]["runs"] = runs_chart(readable, "flops", held_out=True)
    return shown


def _earlier_run(store: ConfinedStore, label: str) -> tuple[Launch, str]:
    """The latest launch with the run that NAME:KEY means, and that run's name."""
    name, _, key = label.partition(":")
    entries = store.named(name, key)

    def runs_in(launch: Launch) -> list[str]:
        """The launch's runs that include all of `entries`.

        A label picks several entries: one for each phase of a run.
        """
        keyed = {run: {(step, launch.steps[step]["key"]) for step in steps} for run, steps in runs_of(launch).items()}
        return [run for run, places in keyed.items() if places >= {entry.place for entry in entries}]

    if not entries or not (launch := store.latest_launch(runs_in)):
        raise NotFound(f"This store has no run {label!r}, or it has several. `marin table --all` lists them.")
    return launch, runs_in(launch)[0]


def _history(run: LaunchedRun) -> Run | str:
    """The run, or why there is none to show."""
    if damaged := next((step for step in run.phases if step.state == "damaged"), None):
        return f"{damaged.name} cannot be read. {damaged.error}"
    if not run.started:
        return f"{run.name} has not started."
    if run.phase.state == "collected":
        return f"The output of {run.phase.name} was collected. Run its experiment to rebuild it."
    try:
        return run.read()
    except MarinError as error:
        return str(error)
    except UNREADABLE as error:
        return f"{run.name} cannot be read. {why_unreadable(error)}"


def _awaited_forecast(store: ConfinedStore, state: LaunchState, subject: LaunchedRun) -> Forecast | None:
    awaited = state.launch.steps[subject.phases[0].name]["after"]
    for step in state.holding(FORECAST_FILE):
        if step.name in awaited:
            return read_forecast(result_of(store, step))
    return None


def _report_on(visit: Visit, state: LaunchState, subject: LaunchedRun) -> Shown | None:
    for step in state.holding(PAGE_FILE):
        if subject.phases[-1].name in state.launch.steps[step.name]["inputs"]:
            attempt = entry_of(visit.store, step).attempts[-1]
            if saved := downloads(visit, attempt):
                page = visit.link("files", path=f"{visit.store.path_of(attempt.url)}/{PAGE_FILE}")
                return {"page": page, "charts": saved}
    return None


def _judged(subject: LaunchedRun, run: Run | None, forecast: Forecast | None) -> Shown:
    """The verdict, the events and the charts, as far as there is a run and a forecast."""
    verdict, no_verdict, events, drawn = None, None, [], {}
    if run and forecast and run.state != "diverged":
        try:
            verdict = judge_run(run, forecast)
        except MarinError as error:  # such as a fork with another budget
            no_verdict = str(error)
    if run:
        events = [(event, _progress_at(run, event.step)) for event in subject.events(run)]
        losses = {
            name: [(row.tokens, row.losses[name]) for row in run.evaluations if name in row.losses]
            for name in (run.evaluations[-1].losses if run.evaluations else ())
        }
        training = {"Training loss": [(row.tokens, row.loss) for row in run.metrics]}
        drawn["training"] = lines_chart(training, "tokens", "Training loss")
        if rates := [(row.tokens, row.lr) for row in run.metrics if row.lr is not None]:
            drawn["rate"] = lines_chart({"Learning rate": rates}, "tokens", "Learning rate")
        if losses:
            drawn["domains"] = lines_chart(losses, "tokens", "Held-out loss")
    if forecast:
        marks = [(event.kind, progress) for event, progress in events]
        boundary = next((progress for kind, progress in marks if kind == "Midtraining"), subject.planned_boundary)
        outcome = run.final_loss if run and verdict and run.finished else None
        drawn["ladder"] = with_tooltips(charts.ladder_chart(forecast, outcome))
        drawn["curve"] = with_events(with_tooltips(charts.curve_chart(forecast, verdict, boundary)), marks)
        if verdict and any(at.forecast for at in verdict.checkpoints):
            drawn["gap"] = with_events(with_tooltips(charts.gap_chart(forecast, verdict, boundary)), marks)
    caveats = verdict.caveats if verdict else forecast.fit.caveats if forecast else []
    shown = {"verdict": verdict, "caveats": caveats, "no_verdict": no_verdict, "events": events, "charts": drawn}
    return shown | {"figure_charts": _figure_charts(run) if run else {}}


def _figure_charts(run: Run) -> dict[str, Spec]:
    """A chart for each further figure of a run, such as the margin of `dpo`: of its batches, and held out."""
    lines: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for series, rows in (("Batches", run.metrics), ("Held out", filter(None, [run.initial, *run.evaluations]))):
        for row in rows:
            for name, value in row.figures.items():
                if value is not None:
                    title = name.replace("_", " ").capitalize().replace("Kl", "KL")
                    lines.setdefault(title, {}).setdefault(series, []).append((row.tokens, value))
    return {title: lines_chart(each, "tokens", title) for title, each in lines.items()}


def _progress_at(run: Run, step: int) -> float:
    """The share of the run after `step` updates. A fork may start at a step that the run has not reached yet."""
    reached = 0 < step <= len(run.metrics)
    return run.metrics[step - 1].tokens / run.total_tokens if reached else step / run.total_steps


def overlay(visit: Visit) -> Shown:
    """Runs on one chart. A published page holds every run, and its script hides those that were not chosen."""
    axis = visit.text("x") or "tokens"
    if axis not in AXES:
        raise NotFound(f"There is no axis {axis!r}. Choose from {', '.join(AXES)}.")
    choices, chosen = _runs_in(visit.launches()), visit.query.getlist("run")
    if not choices or not choices.keys() >= set(chosen):  # such as in a link to an old run
        choices = _runs_in(launch for launch in visit.store.newest_launches() if isinstance(launch, Launch))
    choices |= {label: _earlier_run(visit.store, label) for label in chosen if ":" in label and label not in choices}
    if unknown := [label for label in chosen if label not in choices]:
        raise NotFound(f"This store has no run {unknown[0]!r}.")
    if not chosen and not visit.text("chosen"):
        chosen = list(choices)[: None if visit.audience.published else _MOST_OVERLAID_AT_FIRST]
    chosen = list(dict.fromkeys(chosen))
    runs = [LaunchedRun(visit.store, visit.state(launch), name) for launch, name in map(choices.__getitem__, chosen)]
    histories = dict(zip(chosen, visit.store.storage.map(_history, runs), strict=True))
    readable = {label: run for label, run in histories.items() if isinstance(run, Run)}
    return {
        "choices": choices,
        "chosen": chosen,
        "axis": axis,
        "axes": {name: title for name, (title, _) in AXES.items()},
        "notes": [note for note in histories.values() if isinstance(note, str)],
        "histories": readable,
        "held_out": runs_chart(readable, axis, held_out=True),
        "training": runs_chart(readable, axis, held_out=False),
        "live": not choices or any(visit.state(run.launch).live for run in runs),
    }


def _runs_in(newest_first: Iterable[Launch]) -> dict[str, tuple[Launch, str]]:
    """Label -> the latest launch with that run, and the run's name. A name's earlier runs are labelled NAME:KEY."""
    found: dict[str, tuple[Launch, str]] = {}
    seen: set[tuple[str, str]] = set()
    for launch in newest_first:
        for name, steps in runs_of(launch).items():
            keys = [key for step in steps if (key := launch.steps[step]["key"])]
            if keys and (name, keys[-1]) not in seen:
                found[label_of(name, keys[-1]) if name in found else name] = launch, name
                seen.update((name, key) for key in keys)
    return found
