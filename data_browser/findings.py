"""Links to comparisons and sweeps, which have pages of their own, and to the charts that a result has saved."""

from collections.abc import Collection
from dataclasses import dataclass

from data_browser.states import LaunchState
from data_browser.visit import Visit
from marin.executor import Attempt
from marin.scaling.trials.comparison_step import COMPARISON_FILE
from marin.scaling.trials.sweeps import SWEEP_FILE

FINDINGS = {"comparison": COMPARISON_FILE, "sweep": SWEEP_FILE}  # a view, and the file by which it knows a result
_MOST_CHARTS = 24


@dataclass(frozen=True)
class Download:
    name: str
    svg: str
    pdf: str


def views_of(files: Collection[str]) -> list[str]:
    return [view for view, file in FINDINGS.items() if file in files]


def findings(visit: Visit, state: LaunchState) -> list[tuple[str, str | None]]:
    """A label and a link for each comparison and sweep that a launch has finished."""
    return [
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
