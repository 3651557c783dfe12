"""What a comparison of ladders or a sweep found."""

from data_browser.charts import runs_chart, with_tooltips
from data_browser.findings import FINDINGS, downloads
from data_browser.histories import history_of
from data_browser.store import UNREADABLE, NotFound
from data_browser.visit import Shown, Visit
from marin.executor import Attempt
from marin.executor.config.encoding import child_path
from marin.scaling import read_comparison
from marin.scaling.trials.charts import losses_chart, sweep_chart, worth_chart
from marin.scaling.trials.comparison import HEADINGS
from marin.scaling.trials.sweeps import read_sweep
from marin.train import Run


def comparison(visit: Visit) -> Shown:
    attempt = _result(visit, "comparison")
    found = read_comparison(visit.store.output_of(attempt))
    return _origin(visit, attempt) | {
        "found": found,
        "headings": HEADINGS,
        "worth_chart": with_tooltips(worth_chart(found)),
        "losses_chart": with_tooltips(losses_chart(found)),
        "downloads": downloads(visit, attempt),
    }


def sweep(visit: Visit) -> Shown:
    attempt = _result(visit, "sweep")
    found = read_sweep(visit.store.output_of(attempt))
    steps = {point.label: attempt.start.inputs.get(child_path("points", point.label)) for point in found.points}
    runs = {label: run for label, ref in steps.items() if ref and (run := _run(visit, ref))}
    return _origin(visit, attempt) | {
        "found": found,
        "best": next(point for point in found.points if point.value == found.best),
        "steps": steps,
        "chart": with_tooltips(sweep_chart(found)),
        "curves": runs_chart(runs, "progress") if runs else None,
    }


def _result(visit: Visit, view: str) -> Attempt:
    entry, name, key = visit.entry(), visit.text("name"), visit.text("key")
    attempt = entry.result if entry else None
    if attempt is None or FINDINGS[view] not in attempt.content.manifest:
        raise NotFound(f"This store has no finished {view} named {name!r}{' with that key' if key else ''}.")
    return attempt


def _origin(visit: Visit, attempt: Attempt) -> Shown:
    entry = attempt.entry
    launch = visit.store.latest_launch(lambda each: each.steps.get(entry.name, {}).get("key") == entry.key)
    return {"entry": entry, "launch": launch}


def _run(visit: Visit, ref: dict) -> Run | None:
    try:
        return history_of(
            visit.store, visit.store.entry(ref["step"], ref["key"]).attempt(ref["attempt"]), whole=False
        ).run
    except UNREADABLE:  # it was collected, and the sweep's own record still stands
        return None
