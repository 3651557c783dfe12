"""Links to the pages of reports, scores, comparisons and sweeps, and to the charts that a result has saved."""

from collections.abc import Collection
from dataclasses import dataclass

from data_browser.states import LaunchState, StepState, entry_of
from data_browser.visit import Visit
from marin.evaluate.scores import SCORES_FILE
from marin.executor import Attempt
from marin.report.mixture import MixtureReportConfig
from marin.report.stages import StageReportConfig
from marin.report.step import JSON_FILE, PAGE_FILE, ReportConfig
from marin.scaling.trials.comparison_step import COMPARISON_FILE
from marin.scaling.trials.sweeps import SWEEP_FILE

FINDINGS = {"comparison": COMPARISON_FILE, "sweep": SWEEP_FILE}  # a view, and the file by which it knows a result
_MOST_CHARTS = 24
_REPORTS = [kind.__name__ for kind in (ReportConfig, StageReportConfig, MixtureReportConfig)]


@dataclass(frozen=True)
class Download:
    name: str
    svg: str
    pdf: str


def views_of(files: Collection[str]) -> list[str]:
    return [view for view, file in FINDINGS.items() if file in files]


def is_report(attempt: Attempt) -> bool:
    """Whether this is one of Marin's reports. A user's step may write a page of that name, with anything in it."""
    config = attempt.start.identity["config"]
    is_ours = isinstance(config, dict) and config.get("$class") in _REPORTS and "title" in config
    return is_ours and {PAGE_FILE, JSON_FILE} <= attempt.output.manifest.keys()


def reports(visit: Visit, state: LaunchState) -> list[tuple[StepState, Attempt]]:
    steps = [step for step in state.holding(PAGE_FILE) if step.state != "collected"]
    return [(step, attempt) for step in steps if is_report(attempt := entry_of(visit.store, step).attempts[-1])]


def findings(visit: Visit, state: LaunchState) -> list[tuple[str, str | None]]:
    """A label and a link for each report, comparison and sweep that a launch has finished, and for its scores."""
    written = [step for step, _ in reports(visit, state)]
    found = [
        (
            f"Report {step.name}" if len(written) > 1 else "Report",
            visit.link("report", name=step.stored_as, key=step.key),
        )
        for step in written
    ]
    if state.holding(SCORES_FILE):
        found.append(("Scores", visit.link("scores", launch=state.launch.id)))
    return found + [
        (f"{view.capitalize()} {step.name}", visit.link(view, name=step.stored_as, key=step.key))
        for step in state.steps.values()
        if step.state != "collected"
        for view in views_of(step.files)
    ]


def downloads(visit: Visit, attempt: Attempt) -> list[Download]:
    """Each chart that is stored as both SVG and PDF. A published site holds no files, so it offers none."""
    files = {} if attempt.gone or attempt.status != "done" else attempt.content.manifest
    names = [file.removesuffix(".svg") for file in files if file.endswith(".svg")]
    found = []
    for name in [name for name in names if f"{name}.pdf" in files][:_MOST_CHARTS]:
        svg, pdf = (
            visit.link("raw", path=f"{visit.store.path_of(attempt.url)}/{name}.{end}") for end in ("svg", "pdf")
        )
        if svg and pdf:
            found.append(Download(name, svg, pdf))
    return found
