"""What a report shows, gathered from the results of its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from marin.basics.stored import FORMAT
from marin.evaluate import Sample, Scores
from marin.scaling import Forecast, Verdict, judge_run
from marin.scaling.curves import curve_of
from marin.scaling.results import forecast_error
from marin.scaling.scores.outcomes import Outcomes, outcomes_json, score_outcomes, with_scores
from marin.train import Run


@dataclass(frozen=True)
class ReportFindings:
    """All that a report shows.

    `forecast` is the one that the hero started under. `latest` is the experiment's present one, which may have been
    fitted later. `final_scores` are those of the hero's last checkpoint.
    """

    title: str
    hero: Run
    latest: Forecast
    scores: Mapping[str, Scores] = field(default_factory=dict)
    mixtures: tuple[Mapping[str, Any], ...] = ()
    composition: Mapping[str, Any] | None = None
    completions: tuple[Sample, ...] = ()
    setup: Mapping[str, str] = field(default_factory=dict)
    final_scores: Scores | None = None

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast.from_json(self.hero.forecast) if self.hero.forecast else self.latest

    @cached_property
    def refit(self) -> Forecast | None:
        return self.latest if self.latest.revises(self.forecast) else None

    @cached_property
    def scores_forecast(self) -> Forecast:
        """The sets and tasks as they are on record, and from the latest forecast those that were added since."""
        first, latest = self.forecast, self.latest
        return replace(latest, sets=latest.sets | first.sets, tasks=latest.tasks | first.tasks)

    @cached_property
    def outcomes(self) -> Outcomes:
        return score_outcomes(self.scores_forecast, with_scores(curve_of("hero", self.hero), self.final_scores))

    def on_record(self, kind: str, name: str) -> bool:
        """Whether the hero started under a forecast for this one of the "sets" or "tasks"."""
        return self.hero.forecast is not None and name in getattr(self.forecast, kind)

    @cached_property
    def verdict(self) -> Verdict:
        return judge_run(self.hero, self.forecast)

    def judged(self, forecast: Forecast) -> dict[str, Any]:
        outcome = self.hero.final_loss
        return {
            "method": str(forecast.fit.method),
            "revision": forecast.fit.revision,
            "error": forecast_error(forecast.final.loss, outcome),
            "inside_interval": forecast.final.low <= outcome <= forecast.final.high,
            "rung_losses": [rung.final_loss for rung in forecast.fit.rungs],
            "extrapolation": forecast.extrapolation,
        }

    def to_json(self) -> dict[str, Any]:
        refit, backtest = self.refit, self.forecast.fit.backtest
        return {
            "format": FORMAT,
            "title": self.title,
            "forecast": asdict(self.forecast.final),
            "forecast_on_record": self.hero.forecast is not None,
            "final_loss": self.hero.final_loss,
            **self.judged(self.forecast),
            "backtest_error": backtest and backtest.error,
            "refit": refit and asdict(refit.final) | self.judged(refit),
            **{
                kind: {name: row | {"on_record": self.on_record(kind, name)} for name, row in rows.items()}
                for kind, rows in outcomes_json(self.outcomes).items()
            },
            "hero": {"total_params": self.hero.total_params, **asdict(self.forecast.target)},
            "setup": dict(self.setup),
            "settings": self.hero.config,
            "verdict": self.verdict.to_json(),
            "evaluation": {label: asdict(scores) for label, scores in self.scores.items()},
            "completions": [asdict(sample) for sample in self.completions],
            "mixtures": list(self.mixtures),
        }
