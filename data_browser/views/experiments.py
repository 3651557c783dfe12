"""The list of experiments, and one launch as a graph."""

from collections import Counter

from data_browser import layout
from data_browser.findings import reports
from data_browser.histories import History
from data_browser.runs import LaunchedRun, main_runs, runs_of
from data_browser.standing import standing_of
from data_browser.states import ACTIVE, TROUBLED, LaunchState
from data_browser.store import UNREADABLE
from data_browser.visit import Shown, Visit
from marin.executor import Launch
from marin.report import read_report

ROWS_PER_PAGE = 100
_MOST_FOLDERS = 12


def experiments(visit: Visit) -> Shown:
    series: dict[str, list[Launch]] = {}
    problems = []
    for launch in visit.store.newest_launches(every=visit.wants_every_launch):
        if isinstance(launch, Launch):
            series.setdefault(launch.series, []).append(launch)
        else:
            problems.append(launch)
    rows = [
        (visit.state(latest), _outcome(visit, visit.state(latest)), earlier) for latest, *earlier in series.values()
    ]
    return {"experiments": rows, "problems": problems, "live": True}


def _outcome(visit: Visit, state: LaunchState) -> Shown | None:
    """How a launch's main run stands, and what post-training made of it. Of a sweep's runs, the best is shown."""
    store = visit.store
    runs = [LaunchedRun(store, state, name) for name in main_runs(state.launch)]
    if not runs:
        return None
    try:
        subject = min(runs, key=_rank) if len(runs) > 1 else runs[0]
        is_judged = bool(state.launch.steps[subject.phases[0].name]["after"])  # a verdict looks at every update
        standing = standing_of(store, state, subject, subject.history(whole=is_judged))
        last = LaunchedRun(store, state, [*runs_of(state.launch)][-1])
        sequel = last.history(whole=False) if "method" in last.settings and last.name != subject.name else None
        found = [read_report(store.output_of(attempt)) for _, attempt in reports(visit, state)]
    except UNREADABLE:  # the launch's own pages say what is damaged
        return None
    return {
        "standing": standing,
        "rivals": len(runs),
        "sequel": sequel.run if isinstance(sequel, History) else None,
        "stages": next((report["stages"] for report in found if "stages" in report), []),
    }


def _rank(launched: LaunchedRun) -> tuple[int, float]:
    """Finished runs come first, by their loss, and then those that have come furthest."""
    history = launched.history(whole=False)
    if not isinstance(history, History) or history.run.state == "diverged":
        return 2, 0
    return (0, history.run.final_loss) if history.run.finished else (1, -history.run.tokens)


def experiment(visit: Visit) -> Shown:
    launch = visit.store.launch(visit.text("launch"))
    state = visit.state(launch)
    wanted, wanted_state = visit.text("q").casefold(), visit.text("state")
    steps = [
        step for step in state.steps.values() if wanted in step.name.casefold() and wanted_state in ("", step.state)
    ]
    graph = {name: [*step["inputs"], *step["after"]] for name, step in launch.steps.items()}
    steps.sort(key=lambda step: (step.state not in TROUBLED, step.state not in ACTIVE))
    start = visit.number("start")
    return {
        "launch": launch,
        "state": state,
        "drawing": layout.draw(layout.without_shortcuts(graph, {step.name for step in steps})),
        "folders": _folders(launch),
        "rows": steps[start : start + ROWS_PER_PAGE],
        "previous": max(start - ROWS_PER_PAGE, 0) if start else None,
        "next": start + ROWS_PER_PAGE if start + ROWS_PER_PAGE < len(steps) else None,
        "live": state.live,
    }


def _folders(launch: Launch) -> list[tuple[str, int]]:
    """The largest groups of names, as ready-made filters."""
    counts = Counter(name.partition("/")[0] + "/" for name in launch.steps if "/" in name)
    return [(name, count) for name, count in counts.most_common(_MOST_FOLDERS) if 1 < count < len(launch.steps)]
