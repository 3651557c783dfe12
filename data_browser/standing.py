"""How a run stands against its forecast, as the voyage and the front page both give it."""

from dataclasses import dataclass

from data_browser.histories import History
from data_browser.runs import LaunchedRun
from data_browser.states import LaunchState, result_of
from data_browser.store import UNREADABLE, ConfinedStore, why_unreadable
from marin import MarinError
from marin.scaling import Forecast, Verdict, read_forecast
from marin.scaling.steps import FORECAST_FILE
from marin.train import Run


@dataclass
class Standing:
    """Each `no_` field says why there is none of that. `refit` is a later forecast than the run's own."""

    subject: LaunchedRun
    history: History | None = None
    no_run: str | None = None
    forecast: Forecast | None = None
    no_forecast: str | None = None
    refit: Forecast | None = None
    verdict: Verdict | None = None
    no_verdict: str | None = None

    @property
    def run(self) -> Run | None:
        return self.history.run if self.history else None

    @property
    def caveats(self) -> list[str]:
        return self.verdict.caveats if self.verdict else list(self.forecast.fit.caveats) if self.forecast else []


def standing_of(store: ConfinedStore, state: LaunchState, subject: LaunchedRun, history: History | str) -> Standing:
    found = Standing(subject, history) if isinstance(history, History) else Standing(subject, no_run=history)
    on_record = Forecast.from_json(found.run.forecast) if found.run and found.run.forecast else None
    try:
        latest = _awaited_forecast(store, state, subject)
    except UNREADABLE as error:
        latest, found.no_forecast = None, why_unreadable(error)
    found.forecast = on_record or latest
    found.refit = latest if on_record and latest and latest.revises(on_record) else None
    if found.history and found.forecast and found.history.run.state != "diverged":
        try:
            found.verdict = found.history.verdict(found.forecast)
        except MarinError as error:  # such as a fork with another budget
            found.no_verdict = str(error)
    return found


def _awaited_forecast(store: ConfinedStore, state: LaunchState, subject: LaunchedRun) -> Forecast | None:
    awaited = state.launch.steps[subject.phases[0].name]["after"]
    for step in state.holding(FORECAST_FILE):
        if step.name in awaited:
            return read_forecast(result_of(store, step))
    return None
