"""What a run scored on each set and task, beside the forecast."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from marin.evaluate.scores import Scores, read_scores
from marin.executor import Store
from marin.executor.store.entry import Attempt
from marin.scaling.curves import Curve
from marin.scaling.results import Estimate, Forecast, TaskEstimate, error_text, forecast_error
from marin.scaling.tables import simplified
from marin.train.records.run_records import checkpoint_name, checkpoint_steps


@dataclass(frozen=True)
class ScoreOutcome:
    """The forecast for a set or a task. `latest` is the run's last score there, and `outcome` its final one."""

    forecast: Estimate | TaskEstimate
    latest: float | None
    outcome: float | None

    @property
    def value(self) -> float:
        return self.forecast.accuracy if isinstance(self.forecast, TaskEstimate) else self.forecast.loss

    @property
    def at_chance(self) -> bool:
        return isinstance(self.forecast, TaskEstimate) and self.forecast.at_chance

    @property
    def inside_interval(self) -> bool | None:
        return None if self.outcome is None else self.forecast.low <= self.outcome <= self.forecast.high

    @property
    def error(self) -> float | None:
        """For a loss, as everywhere, the forecast over the outcome, less one. For an accuracy, their difference."""
        if self.outcome is None:
            return None
        is_task = isinstance(self.forecast, TaskEstimate)
        return self.value - self.outcome if is_task else forecast_error(self.value, self.outcome)

    @property
    def error_text(self) -> str:
        if self.error is None:
            return ""
        if not isinstance(self.forecast, TaskEstimate):
            return error_text(self.error)
        return f"{100 * self.error:+z.1f} points" if self._is_share else f"{self.error:+z.4f}"

    def text(self, score: float | None) -> str:
        """A score of this kind, as tables show it."""
        return "" if score is None else f"{score:.1%}" if self._is_share else f"{score:.4f}"

    @property
    def _is_share(self) -> bool:
        """A user's metric may stay from 0 to 1 on every rung, and leave that range only in the larger run."""
        return isinstance(self.forecast, TaskEstimate) and 0 <= (self.latest or 0) <= 1

    @property
    def interval_text(self) -> str:
        return f"{self.text(self.forecast.low)} to {self.text(self.forecast.high)}"

    def to_json(self) -> dict[str, Any]:
        judged = {name: getattr(self, name) for name in ("latest", "outcome", "error", "inside_interval")}
        return asdict(self.forecast) | judged


type Outcomes = dict[str, dict[str, ScoreOutcome]]  # under "sets" and "tasks", by name


def score_outcomes(forecast: Forecast, run: Curve | None = None) -> Outcomes:
    """Each of the forecast's sets and tasks, with the run's score as far as there is one."""
    latest = {column: value for point in (run.points if run else ()) for column, value in point.scores.items()}
    final = run.points[-1].scores if run and run.finished else {}
    spellings = {simplified(column): column for column in latest}  # Two tables may spell a heading differently.

    def outcome(column: str, said: Estimate | TaskEstimate) -> ScoreOutcome:
        column = column if column in latest else spellings.get(simplified(column), column)
        return ScoreOutcome(said, latest.get(column), final.get(column))

    return {
        "sets": {name: outcome(f"loss.{name}", said) for name, said in forecast.sets.items()},
        "tasks": {name: outcome(f"accuracy.{name}", said) for name, said in forecast.tasks.items()},
    }


def outcomes_json(outcomes: Outcomes) -> dict[str, dict[str, dict[str, Any]]]:
    return {kind: {name: row.to_json() for name, row in rows.items()} for kind, rows in outcomes.items()}


def with_scores(curve: Curve, scores: Scores | None, skipped: Collection[str] = ()) -> Curve:
    """A finished run, with what `evaluate` found for its last checkpoint, but for the `skipped` accuracies.

    A set that was also scored in training keeps that loss, which is measured a little differently.
    """
    if scores is None or not curve.finished:
        return curve
    found = {f"loss.{name}": score.loss for name, score in scores.sets.items()}
    for name, task in scores.tasks.items():
        if task.bits_per_byte:
            found[f"loss.{name}"] = task.bits_per_byte
        if name not in skipped:
            found |= {f"accuracy.{name}": task.accuracy, f"chance.{name}": task.chance, f"items.{name}": task.items}
    *earlier, last = curve.points
    return replace(curve, points=(*earlier, replace(last, scores=last.scores | found | last.scores)))


def final_scores(
    store: Store, run: Attempt, among: Iterable[Attempt], wanted: Collection[str]
) -> tuple[Attempt, Scores] | None:
    """The scores of a training step's last checkpoint, and the evaluate step `among` these results that has them.

    Of several, it is the one with most of the `wanted` sets and tasks, and then the newest.
    """
    steps = checkpoint_steps(run.parts)
    weights = run.parts[checkpoint_name(steps[-1])].digest if steps else None
    found = []
    for result in among:
        config = result.start.identity["config"]
        if not isinstance(config, dict) or config.get("$class") != "EvaluateConfig" or result.gone:
            continue
        for number, subject in enumerate(config["subjects"]):
            if result.start.inputs[f"subjects[{number}].checkpoint"]["digest"] == weights:
                found.append((len(set(config["sets"]) & set(wanted)), result.start.time, result, subject["label"]))
    if not found:
        return None
    _, _, result, label = max(found, key=lambda candidate: candidate[:2])
    entry = result.entry
    return result, read_scores(store.resolve({"step": entry.name, "key": entry.key, "attempt": result.number}))[label]
