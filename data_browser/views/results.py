"""What a launch came to: its reports, and the scores of its models."""

from data_browser.findings import is_report
from data_browser.states import StepState, result_of
from data_browser.store import UNREADABLE, NotFound, why_unreadable
from data_browser.visit import Shown, Visit
from marin.evaluate.scores import SCORES_FILE, Scores, SetScore, TaskScore, read_scores
from marin.report.reissue import reissued
from marin.report.step import PAGE_FILE


def report(visit: Visit) -> str:
    """A stored report as a page of its own, without the text that it quotes unless the audience may see samples."""
    entry = visit.entry()
    attempt = entry.result if entry else None
    if attempt is None or not is_report(attempt):
        raise NotFound(f"This store has no finished report named {visit.text('name')!r}.")
    page = (visit.store.output_of(attempt).path / PAGE_FILE).read_text(encoding="utf-8")
    return reissued(
        page, home=visit.link("index") or "", quotes=visit.audience.samples, public=visit.audience.published
    )


def scores(visit: Visit) -> Shown:
    recent = {launch.id for launch in visit.launches()}
    launch = visit.launch(lambda each: each.id in recent and visit.state(each).holding(SCORES_FILE))
    if launch is None:
        return {"evaluations": [], "live": True}
    state = visit.state(launch)
    evaluations: list[tuple[StepState, dict[str, Scores], str | None]] = []
    for step in reversed(state.holding(SCORES_FILE)):  # the last to be made is the hero's
        try:
            evaluations.append((step, read_scores(result_of(visit.store, step)), None))
        except UNREADABLE as error:
            evaluations.append((step, {}, why_unreadable(error)))
    return {"launch": launch, "evaluations": evaluations, "scores_on": _scores_on, "live": state.live}


def _scores_on(models: dict[str, Scores], kind: str, name: str) -> list[SetScore | TaskScore]:
    """Each model's scores on one of its "sets" or "tasks"."""
    return [getattr(model, kind)[name] for model in models.values()]
