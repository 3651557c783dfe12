"""The list of experiments, and one launch as a graph."""

from collections import Counter

from data_browser import layout
from data_browser.states import ACTIVE, TROUBLED
from data_browser.visit import Shown, Visit
from marin.executor import Launch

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
    rows = [(visit.state(latest), earlier) for latest, *earlier in series.values()]
    return {"experiments": rows, "problems": problems, "live": True}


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
