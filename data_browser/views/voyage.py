"""A run against its ladder and its forecast, with the curve of every figure that it records."""

from data_browser.charts import runs_chart, with_events, with_tooltips
from data_browser.curves import AXES, chosen_axis, curves_link, marked_spikes
from data_browser.findings import downloads, reports
from data_browser.histories import History, address_of
from data_browser.run_index import keyed_run, whole_launch
from data_browser.runs import LaunchedRun, main_runs, runs_of
from data_browser.standing import Standing, standing_of
from data_browser.states import LaunchState
from data_browser.store import NotFound
from data_browser.visit import Shown, Visit
from marin.report import charts
from marin.train import Run


def voyage(visit: Visit) -> Shown:
    store = visit.store
    launch, name = keyed_run(visit, asked) if ":" in (asked := visit.text("run")) else (visit.launch(runs_of), asked)
    if launch is None or not runs_of(launch):
        return {"launch": launch, "subject": None, "live": launch is None}
    whole = whole_launch(visit, launch)
    if not visit.text("launch"):
        launch = whole
    name = name or main_runs(launch)[0]
    if name not in runs_of(launch):
        raise NotFound(f"This launch has no run named {name}. Its runs are {', '.join(runs_of(launch))}.")
    state = visit.state(launch)
    runs = {each: LaunchedRun(store, state, each) for each in runs_of(launch)}
    subject = runs[name]
    histories = store.storage.map(lambda run: run.history(whole=run is subject), runs.values())
    readable = {each: found.run for each, found in zip(runs, histories, strict=True) if isinstance(found, History)}
    standing = standing_of(store, state, subject, histories[list(runs).index(name)])
    history, run = standing.history, standing.run
    events = [(event, _progress_at(run, event.step)) for event in subject.events(run)] if run else []
    drawn = _forecast_charts(standing, [(event.kind, progress) for event, progress in events])
    kind = subject.settings.get("method.kind")  # the losses of different methods have nothing in common
    if len(alike := {each: its for each, its in readable.items() if its.config.get("method.kind") == kind}) > 1:
        drawn["runs"] = runs_chart(alike, "flops")
    return vars(standing) | {
        "launch": launch,
        "whole": whole if whole is not launch else None,
        "run": run,
        "caveats": standing.caveats,
        "events": events,
        "charts": drawn,
        "curves": curves_link(visit, subject.attempt, history.run) if history else None,
        "spikes": marked_spikes(visit, subject.attempt, history) if history else [],
        "fatal_batch": run
        and run.diverged_at
        and visit.link("batch", **address_of(subject.attempt), step=run.diverged_at),
        "axes": AXES,
        "axis": chosen_axis(visit, "steps"),
        "awaited": [state.steps[step] for step in launch.steps[subject.phases[0].name]["after"]],
        "runs": runs,
        "histories": readable,
        "report": _report_on(visit, state, subject),
        "live": state.live,
    }


def _report_on(visit: Visit, state: LaunchState, subject: LaunchedRun) -> Shown | None:
    for step, attempt in reports(visit, state):
        if subject.phases[-1].name in state.launch.steps[step.name]["inputs"]:
            return {
                "page": visit.link("report", name=step.stored_as, key=step.key),
                "charts": downloads(visit, attempt),
            }
    return None


def _forecast_charts(standing: Standing, marks: list[tuple[str, float]]) -> Shown:
    """The charts of the run against its forecast. `marks` are the kind and the progress of each event."""
    run, forecast, verdict = standing.run, standing.forecast, standing.verdict
    if forecast is None:
        return {}
    boundary = next((progress for kind, progress in marks if kind == "Midtraining"), standing.subject.planned_boundary)
    outcome = run.final_loss if run and verdict and run.finished else None
    drawn = {
        "ladder": with_tooltips(charts.ladder_chart(forecast, outcome)),
        "curve": with_events(with_tooltips(charts.curve_chart(forecast, verdict, boundary)), marks),
    }
    if verdict and any(at.forecast for at in verdict.checkpoints):
        drawn["gap"] = with_events(with_tooltips(charts.gap_chart(forecast, verdict, boundary)), marks)
    return drawn


def _progress_at(run: Run, step: int) -> float:
    """The share of the run after `step` updates. A fork may start at a step that the run has not reached yet."""
    reached = 0 < step <= len(run.metrics)
    return run.metrics[step - 1].tokens / run.total_tokens if reached else step / run.total_steps
