"""From a fitted ladder to the target's final loss, its whole curve, and its sets and tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marin.basics.formatting import short_count, short_factor
from marin.errors import MarinError
from marin.scaling.curves import CHECKPOINTS, Curve
from marin.scaling.estimator import Estimator, sizes_of
from marin.scaling.fitting import MIN_RUNS, MIN_SPAN, banded, completed, fit_ladder
from marin.scaling.law import Array
from marin.scaling.results import Checkpoint, Estimate, Fit, Forecast, Method, Target, TrendPoint
from marin.scaling.scores.forecasts import with_sets_and_tasks

MAX_EXTRAPOLATION = 100_000
TESTED_EXTRAPOLATION = 400  # the furthest that the method has been backtested

_LATEST_CURVE_START = 0.25  # A run whose first evaluation is later than this is no guide to the shape of a whole curve.
_WIDEST_FACTOR = 2
_SAME_SIZE = 1.2
_TREND_POINTS = 24


def predict(
    curves: Sequence[Curve], target: Target, method: Method | None = None, notes: Sequence[str] = ()
) -> Forecast:
    """Fit the ladder and forecast the target, or raise MarinError with the reason why the ladder cannot."""
    if target.flops is None and any(curve.flops for curve in curves):
        notes = [*notes, "The target's FLOPs were not given, so the ladder's too are counted as 6 x params x tokens."]
        curves = [replace(curve, flops=None) for curve in curves]
    estimator = Estimator.of(method or Method())
    return extrapolate(fit_ladder(curves, estimator, notes), target, estimator)


def extrapolate(fit: Fit, target: Target, estimator: Estimator) -> Forecast:
    """The forecast for `target` from a ladder that has been checked and fitted."""
    ladder = [rung.curve for rung in fit.rungs]
    curves = [whole for rung in fit.rungs if rung.fitted and (whole := completed(rung.curve, ladder))]
    notes = list(fit.notes)
    plain_flops = 6 * target.params * target.tokens
    if target.flops and not 0.25 < target.flops / plain_flops < 1000:
        raise MarinError(
            f"The target's FLOPs, {target.flops:.3g}, are far from 6 x params x tokens, {plain_flops:.3g}. "
            "Give the training FLOPs of the whole run, and the parameters used per token."
        )
    if target.flops and not curves[0].flops and not math.isclose(target.flops, plain_flops, rel_tol=0.01):
        # FLOPs of attention or of the head, counted for the target but not the rungs, would flatter the forecast.
        notes.append("The ladder has no FLOPs, so the target's too are counted as 6 x params x tokens.")
    target = replace(target, flops=target.flops if target.flops and curves[0].flops else plain_flops)
    goal = Curve("target", target.params, target.tokens, target.flops, ())
    notes += _check_reach(curves, goal)

    sizes, finals = sizes_of(curves), np.array([curve.points[-1].loss for curve in curves])
    path = _path(sizes, sizes_of([goal])[0])
    losses, widths = estimator.estimate(sizes, finals, np.concatenate([path, sizes_of([goal])]), finals.min())
    widening = _widening(fit)
    if widths[-1] * widening > math.log(_WIDEST_FACTOR):
        raise MarinError(
            f"The rungs follow no common trend: the target's loss is uncertain by over a factor of {_WIDEST_FACTOR}. "
            "Remove the runs that diverged or were trained in another way, such as those of a learning-rate sweep."
        )
    if widening > 1:
        notes.append(f"The backtest missed its own interval, so every interval is {widening:.1f} times as wide.")
    *trend, final = map(banded, losses, widths * widening)

    # The standard methods use an unfinished run as far as it got.
    stopped = [rung.curve for rung in fit.rungs if rung.final_loss is None and fit.method.is_standard]
    along = _along_the_run(sorted(curves + stopped, key=lambda curve: curve.compute), goal, estimator)
    if along is None and any(len(curve.points) > 1 for curve in curves):
        notes.append(f"No run was evaluated in its first {_LATEST_CURVE_START:.0%}, so there is no curve.")
    checkpoints = [] if along is None else zip(CHECKPOINTS, *along, strict=True)
    forecast = Forecast(
        final=Estimate(*final),
        curve=[
            Checkpoint(*(final if progress == 1 else banded(loss, width * widening)), progress)
            for progress, loss, width in checkpoints
        ],
        target=target,
        extrapolation=goal.compute / curves[-1].compute,
        trend=[TrendPoint(*band, float(flops)) for band, flops in zip(trend, path[:, 0], strict=True)],
        fit=replace(fit, notes=notes),
    )
    return with_sets_and_tasks(forecast, estimator.priors)


def _check_reach(curves: Sequence[Curve], goal: Curve) -> list[str]:
    """Refuse a target that the ladder says nothing about, and warn of one that it says little about."""
    extrapolation = goal.compute / curves[-1].compute
    if extrapolation > MAX_EXTRAPOLATION:
        raise MarinError(
            f"The target has {short_factor(extrapolation)} the FLOPs of the largest rung, and the limit is "
            f"{MAX_EXTRAPOLATION:,}x. Add larger rungs, or check the units of the target and the table."
        )
    if goal.compute < curves[0].compute / MIN_SPAN:
        raise MarinError(
            f"The target ({short_count(goal.params)} parameters, {short_count(goal.tokens)} tokens) is far below the "
            "smallest rung. Give full counts, or add their units, as in 7B."
        )
    notes = []
    if extrapolation > TESTED_EXTRAPOLATION:
        notes.append(f"The intervals were tested up to {TESTED_EXTRAPOLATION}x beyond a ladder, and this is further.")
    if _unvaried([curve.params for curve in curves], goal.params):
        raise MarinError(
            f"Every rung has about {short_count(curves[0].params)} parameters, so the ladder cannot tell what "
            f"{short_count(goal.params)} would gain. Add rungs of other sizes."
        )
    if _unvaried([curve.tokens for curve in curves], goal.tokens):
        notes.append("Every rung saw the same tokens and the target does not: their effect rests on the priors alone.")
    ratios, ratio = sizes_of(curves)[:, 1], goal.tokens / goal.params
    if not ratios.min() / MIN_SPAN <= ratio <= ratios.max() * MIN_SPAN:
        notes.append(f"No rung is near the target's {ratio:,.3g} tokens a parameter. One that is would help most.")
    return notes


def _unvaried(rungs: list[float], target: float) -> bool:
    """Whether all the rungs have about the same value, and the target has another."""
    return max(rungs) / min(rungs) < _SAME_SIZE and not min(rungs) / _SAME_SIZE < target < max(rungs) * _SAME_SIZE


def _widening(fit: Fit) -> float:
    """By how much the backtest's interval would have had to grow to hold its outcome."""
    if not (test := fit.backtest):
        return 1.0
    return max(1.0, abs(math.log(test.loss / test.forecast.loss)) / math.log(test.forecast.high / test.forecast.loss))


def _path(sizes: Array, goal: Array) -> Array:
    """Imagined runs through which a chart draws the trend, from the smallest rung along the ladder to the target."""
    compute, ratio = np.log(sizes).T
    steps = np.linspace(compute.min(), max(compute.max(), math.log(goal[0])), _TREND_POINTS)
    ladder_ends = [compute.min(), compute.max()]
    ratios = np.polynomial.Polynomial.fit(compute, ratio, 1)(np.array(ladder_ends))
    knots = sorted([*zip(ladder_ends, ratios, strict=True), tuple(np.log(goal))])
    return np.exp(np.column_stack([steps, np.interp(steps, *np.transpose(knots))]))


def _along_the_run(curves: Sequence[Curve], goal: Curve, estimator: Estimator) -> tuple[Array, Array] | None:
    """The target's loss and half-width at every checkpoint.

    Each checkpoint that enough rungs have is forecast as the final loss is. Those forecasts are noisy, so the default
    method keeps only their smooth distance from the largest rung's curve. That also fills the checkpoints between.
    """
    finished = [curve for curve in curves if curve.finished]
    guides = [curve for curve in finished if len(curve.points) > 2 and curve.points[0].progress <= _LATEST_CURVE_START]
    if not guides:
        return None
    guide = np.array([guides[-1].loss_at(progress) or _before_first(guides[-1], progress) for progress in CHECKPOINTS])
    best_final = min(curve.points[-1].loss for curve in finished)
    losses, widths = np.full((2, len(CHECKPOINTS)), np.nan)
    for index, progress in enumerate(CHECKPOINTS):
        known = [(curve, loss) for curve in curves if (loss := curve.loss_at(progress))]
        sizes = sizes_of([curve for curve, _ in known])
        if progress == 1 or (len(known) >= MIN_RUNS and sizes[-1, 0] / sizes[0, 0] >= MIN_SPAN):
            estimate = estimator.estimate(sizes, np.array([loss for _, loss in known]), sizes_of([goal]), best_final)
            (losses[index],), (widths[index],) = estimate

    have, position = np.isfinite(losses), np.log(CHECKPOINTS)
    distance = np.log(losses / guide)
    terms = np.column_stack([position, position**2])
    # Beyond the checkpoints that were forecast, the distance is held: a parabola there would be a guess.
    held = terms[np.maximum(np.arange(len(terms)), have.argmax())]
    smooth = guide * np.exp(distance[-1] + held @ np.linalg.lstsq(terms[have], distance[have] - distance[-1])[0])
    if estimator.method.is_standard:
        smooth[have] = losses[have]
    # An error in the final loss shifts the whole curve, so no checkpoint's interval is narrower than the final one.
    return smooth, np.maximum(np.interp(position, position[have], widths[have]), widths[-1])


def _before_first(curve: Curve, progress: float) -> float:
    """The loss before the first evaluation, continuing the slope of the first three on log axes."""
    first, third = curve.points[0], curve.points[2]
    slope = math.log(third.loss / first.loss) / math.log(third.progress / first.progress)
    return first.loss * (progress / first.progress) ** min(slope, 0)
