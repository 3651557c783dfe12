"""From the forecast of the general loss to one for every set and task that the rungs were scored on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marin.basics.formatting import first_few
from marin.scaling.curves import Curve, Point
from marin.scaling.estimator import sizes_of
from marin.scaling.fitting import MIN_RUNS, banded
from marin.scaling.law import Priors, predict_losses
from marin.scaling.results import Z_90, Estimate, Forecast, TaskEstimate
from marin.scaling.scores.accuracy import Scored, TaskPriors, flat_accuracy, rising_accuracy
from marin.scaling.scores.set_loss import SetPriors, tie_to_general

# Later checkpoints lie on the curve of the final ones, and average out a task's noise. Earlier ones do not.
_SETTLED_FROM = 1 / 3
_MOST_NAMED = 10
_WIDEST = math.log(100)
_VAGUE_FACTOR = 1.25  # over three times the half-width on public ladders

_TOO_FEW = f"There is no forecast of {{}}: fewer than {MIN_RUNS} finished rungs have a value."
_NOT_FALLING = "The loss on {} does not fall with the general loss, so its forecast is weak."
_VAGUE = "The loss on {} follows no clear trend, so its forecast is weak. Look for a rung whose score is wrong."
_AT_CHANCE = (
    "Every rung is still at chance on {}. The ladder cannot tell when that will change, so the forecast is chance, "
    "and its interval reaches far above."
)
_AT_ASSUMED_CHANCE = (
    f"{_AT_CHANCE} The table has no chance.NAME, so a low accuracy that does not rise is taken for chance."
)
_NOT_RISING = "The accuracy on {} does not rise along the ladder, so the forecast is the rungs' level."


def with_sets_and_tasks(forecast: Forecast, priors: Priors) -> Forecast:
    """The forecast, with every set and task that its rungs have and it lacks. Any doubts are added to its notes."""
    fit, final, target = forecast.fit, forecast.final, forecast.target
    goal = Curve("target", target.params, target.tokens, target.flops, ())
    curves = [rung.curve for rung in fit.rungs if rung.fitted]
    sets, tasks = dict(forecast.sets), dict(forecast.tasks)
    doubts: dict[str, list[str]] = {}
    columns = dict.fromkeys(name for rung in fit.rungs for point in rung.curve.points for name in point.scores)
    for column in columns:
        family, _, name = column.partition(".")
        doubt = None
        if family == "loss" and name not in sets:
            scored = [curve for curve in curves if curve.finished and column in curve.points[-1].scores]
            if len(scored) < MIN_RUNS:
                doubt, name = _TOO_FEW, column
            else:
                sets[name], falls = forecast_set(scored, column, goal, final, priors, SetPriors())
                is_vague = sets[name].high > _VAGUE_FACTOR * sets[name].loss
                doubt = _NOT_FALLING if not falls else _VAGUE if is_vague else None
        elif family == "accuracy" and name not in tasks:
            scored = [curve for curve in curves if _settled(curve, column)]
            if len(scored) < MIN_RUNS:
                doubt, name = _TOO_FEW, column
            else:
                tasks[name], rises = forecast_task(scored, name, final, TaskPriors())
                at_chance = _AT_CHANCE if f"chance.{name}" in columns else _AT_ASSUMED_CHANCE
                doubt = None if rises else at_chance if tasks[name].at_chance else _NOT_RISING
        if doubt:
            doubts.setdefault(doubt, []).append(name)
    notes = [*fit.notes, *(doubt.format(first_few(names, _MOST_NAMED)) for doubt, names in doubts.items())]
    return replace(forecast, sets=sets, tasks=tasks, fit=replace(fit, notes=list(dict.fromkeys(notes))))


def forecast_set(
    curves: Sequence[Curve], column: str, goal: Curve, final: Estimate, priors: Priors, set_priors: SetPriors
) -> tuple[Estimate, bool]:
    """The forecast for a set, and whether its loss falls with the general one.

    It is the mean of two that err in different ways: the set's own scaling law, and its tie to the general loss. Only
    final losses count, since a change of mixture moves single sets far more than their mean.
    """
    general, losses = np.transpose([(curve.points[-1].loss, curve.points[-1].scores[column]) for curve in curves])
    tie = tie_to_general(general, losses, np.array([final.loss, final.high, final.low]), set_priors)
    tied, higher, lower = tie.log_loss
    own = tied
    if falls := bool(higher > lower + 1e-9):
        own = math.log(predict_losses(sizes_of(curves), losses, sizes_of([goal]), priors, losses.min()).loss[0])
    width = math.hypot((higher - lower) / 2, Z_90 * tie.spread[0], (own - tied) / 2)
    middle = np.clip((own + tied) / 2, math.log(losses.min()) - _WIDEST, math.log(losses.max()) + _WIDEST)
    return Estimate(*banded(math.exp(middle), min(width, _WIDEST))), falls


def forecast_task(curves: Sequence[Curve], name: str, final: Estimate, priors: TaskPriors) -> tuple[TaskEstimate, bool]:
    """The forecast for a task, and whether the rungs improve on it."""
    column = f"accuracy.{name}"
    stated = {key: value for curve in curves for point in curve.points for key, value in point.scores.items()}

    def scored(points: Sequence[Point]) -> Scored:
        general, accuracy = np.transpose([(point.loss, point.scores[column]) for point in points])
        return Scored(general, accuracy, stated.get(f"chance.{name}"), stated.get(f"items.{name}"))

    settled = [_settled(curve, column) for curve in curves]
    if flat := flat_accuracy(scored([points[-1] for points in settled]), final, priors):
        return flat, False
    return rising_accuracy(scored([point for points in settled for point in points]), final, priors), True


def _settled(curve: Curve, column: str) -> list[Point]:
    return [point for point in curve.points if point.progress >= _SETTLED_FROM and column in point.scores]
