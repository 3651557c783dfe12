"""Checks a ladder before it is used: which rungs count, which are off trend, and how well it forecasts itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marin.basics.formatting import short_factor
from marin.errors import MarinError
from marin.scaling.curves import Curve, Point
from marin.scaling.estimator import Estimator, sizes_of
from marin.scaling.law import Array, Priors, predict_losses
from marin.scaling.results import Backtest, Estimate, Fit, Method, Rung, error_text, forecast_error

MIN_RUNS = 3
MAX_RUNS = 200  # A fit's cost is cubic in its runs, and the smallest of so many hardly change it.
MIN_SPAN = 3.0  # Rungs must span this factor in FLOPs. Over less, the noise between seeds rivals the gain from size.
MIN_PROGRESS = 0.5  # A run that stopped earlier says too little about its final loss.

_OFF_TREND_SIGMAS = 3.0
_OFF_TREND_LEAST = 0.02
# A flagged run is left out of the fit only beyond this distance. A nearer one may just have an unusual shape.
_FAULTY = 0.05
_OFF_TREND_SUSPECTS = 5
_OFF_TREND_ROUNDS = 3
_BACKTEST_GAP = 2.0  # Runs this close in FLOPs to the one held out would give the answer away.
# The gap to fall back on if too few rungs are that much smaller. Runs that are closer still count as other seeds.
_LEAST_BACKTEST_GAP = 1.2


def fit_ladder(curves: Sequence[Curve], estimator: Estimator, notes: Sequence[str] = ()) -> Fit:
    """Check the ladder, or raise MarinError with the reason why it cannot support a forecast."""
    notes = list(notes)
    if len({curve.flops is None for curve in curves}) > 1:
        notes.append("Only some runs have FLOPs, so all are counted as 6 x params x tokens.")
        curves = [replace(curve, flops=None) for curve in curves]
    curves = sorted(curves, key=lambda curve: (curve.compute, curve.run))
    finals = _final_losses(curves, estimator.method, notes)
    usable = [index for index, loss in enumerate(finals) if loss]
    if len(usable) > MAX_RUNS:
        notes.append(f"Only the {MAX_RUNS} largest of the {len(usable)} runs are fitted.")
        usable = usable[-MAX_RUNS:]
    _check_count(len(usable), len(curves))
    sizes, losses = sizes_of([curves[index] for index in usable]), np.array([finals[index] for index in usable])
    _check_span(sizes)

    off_trend = {usable[at]: excess for at, excess in _off_trend(sizes, losses, estimator.priors).items()}
    fitted = list(usable)
    for index, excess in off_trend.items():
        # The largest rung is never left out: if the trend bends there, the forecast must show it.
        others = [curves[other].compute for other in fitted if other != index]
        spare = index != usable[-1] and len(others) >= MIN_RUNS and max(others) / min(others) >= MIN_SPAN
        if left_out := spare and abs(excess) > _FAULTY and not estimator.method.is_standard:
            fitted.remove(index)
        notes.append(
            f"{curves[index].run} is off trend: the other rungs predict it with an error of "
            f"{error_text(forecast_error(1, 1 + excess))}. "
            f"{'It is left out of the fit' if left_out else 'It is still in the fit'}; check that run."
        )
    _check_fall([curves[index] for index in fitted], losses[np.isin(usable, fitted)])

    rungs = [Rung(curve, finals[index], off_trend.get(index), index in fitted) for index, curve in enumerate(curves)]
    backtest = _backtest([curves[index] for index in fitted], estimator)
    if backtest and abs(backtest.error) > _FAULTY and len(usable) == MIN_RUNS:
        notes.append(
            f"The backtest has an error of {error_text(backtest.error)}, so a rung may be off trend. "
            f"With only {MIN_RUNS} the ladder cannot tell which: check them all, or add one."
        )
    return Fit(estimator.method, rungs, backtest, notes, estimator.revision)


def completed(curve: Curve, ladder: Sequence[Curve]) -> Curve | None:
    """The curve up to the end of its run, or None if too little of it is known.

    A run that stopped early is continued in the shape of the finished run that is nearest in size.
    """
    if curve.finished:
        return curve
    guides = [guide for guide in ladder if guide.finished and guide.loss_at(curve.progress)]
    if curve.progress < MIN_PROGRESS or not guides:
        return None
    guide = min(guides, key=lambda guide: float(np.linalg.norm(np.diff(np.log(sizes_of([guide, curve])), axis=0))))
    ratio = curve.points[-1].loss / (guide.loss_at(curve.progress) or math.nan)
    rest = [Point(point.progress, point.loss * ratio) for point in guide.points if point.progress > curve.progress]
    return replace(curve, points=(*curve.points, *rest))


def _final_losses(curves: Sequence[Curve], method: Method, notes: list[str]) -> list[float | None]:
    """Each run's final loss, or None. The standard methods use a completed curve only if too few runs finished."""
    completing = not method.is_standard or sum(curve.finished for curve in curves) < MIN_RUNS
    finals = []
    for curve in curves:
        whole = completed(curve, curves) if completing or curve.finished else None
        finals.append(whole.points[-1].loss if whole else None)
        if not curve.finished:
            fate = "its curve is completed from the nearest finished rung's" if whole else "it has no final loss to fit"
            notes.append(f"{curve.run} stopped at {curve.progress:.0%}, so {fate}.")
    return finals


def _check_count(usable: int, runs: int) -> None:
    if usable < MIN_RUNS:
        unfinished = f" ({runs - usable} more stopped too early: is total_tokens right?)" if runs > usable else ""
        raise MarinError(
            f"A forecast needs at least {MIN_RUNS} finished runs, and this ladder has {usable}{unfinished}. Add rungs."
        )


def _check_span(sizes: Array) -> None:
    if (span := sizes[:, 0].max() / sizes[:, 0].min()) < MIN_SPAN:
        raise MarinError(
            f"The ladder spans only {short_factor(span)} in FLOPs, too little to show a trend. "
            f"Add a larger or a smaller rung: it needs {MIN_SPAN:g}x at least, and 30x is better."
        )


def _check_fall(curves: Sequence[Curve], losses: Array) -> None:
    """Refuse a ladder whose best large run does not beat every much smaller one.

    Only the best counts, because a sweep has poor runs at every budget.
    """
    compute = sizes_of(curves)[:, 0]
    small = np.flatnonzero(compute <= compute.max() / MIN_SPAN)
    large = np.setdiff1d(np.arange(len(curves)), small)
    best_small, best_large = (group[losses[group].argmin()] for group in (small, large))
    if losses[best_large] >= losses[best_small]:
        raise MarinError(
            f"The loss does not fall with compute: {curves[best_large].run} has {losses[best_large]:.4g}, and the "
            f"smaller {curves[best_small].run} has {losses[best_small]:.4g}. Look for a run that diverged or ran out "
            "of data, and check that the column holds a loss."
        )


def _off_trend(sizes: Array, losses: Array, priors: Priors) -> dict[int, float]:
    """The runs whose loss the other runs cannot explain, with their relative excess, worst first.

    They are removed one at a time, because an outlier also makes its neighbours look wrong.
    """
    flagged: dict[int, float] = {}
    priors = replace(priors, bend=0)  # A bend would explain away a fault in the smallest or the largest run.
    for _ in range(_OFF_TREND_ROUNDS):
        kept = np.setdiff1d(np.arange(len(losses)), list(flagged))
        if len(kept) <= MIN_RUNS:
            break
        surprises = []
        for index in kept[_suspects(sizes[kept], losses[kept])]:
            others = kept[kept != index]
            law = predict_losses(sizes[others], losses[others], sizes[[index]], priors, losses[others].min())
            excess = float(losses[index] / law.loss[0] - 1)
            spread = max(math.hypot(law.law_spread[0], law.stray[0]), _OFF_TREND_LEAST / _OFF_TREND_SIGMAS)
            surprises.append((abs(excess) / spread, int(index), excess))
        sigmas, worst, excess = max(surprises)
        if sigmas < _OFF_TREND_SIGMAS:
            break
        flagged[worst] = excess
    return flagged


def _suspects(sizes: Array, losses: Array) -> Array:
    """The few runs that lie furthest from a smooth surface through all. Only these are worth a refit without them."""
    compute, ratio = np.log(sizes / sizes.mean(axis=0)).T
    terms = np.column_stack([np.ones(len(losses)), compute, ratio, compute**2, ratio**2, compute * ratio])
    projection = terms @ np.linalg.pinv(terms)
    residuals = np.log(losses) - projection @ np.log(losses)
    return np.argsort(-np.abs(residuals) / np.sqrt(np.maximum(1 - projection.diagonal(), 1e-9)))[:_OFF_TREND_SUSPECTS]


def _backtest(curves: Sequence[Curve], estimator: Estimator) -> Backtest | None:
    """Forecast the largest run from the clearly smaller ones. None if there are too few of those."""
    largest = curves[-1]
    progress = 1.0 if largest.finished else largest.progress
    reached = [(curve, loss) for curve in curves[:-1] if (loss := curve.loss_at(progress))]
    needed = 2 if estimator.method.name in ("default", "first", "fixed-floor") else 3
    for gap in (_BACKTEST_GAP, _LEAST_BACKTEST_GAP):
        known = [(curve, loss) for curve, loss in reached if curve.compute * gap <= largest.compute]
        if len({curve.compute for curve, _ in known}) >= needed:
            break
    else:
        return None
    sizes, losses = sizes_of([curve for curve, _ in known]), np.array([loss for _, loss in known])
    best_final = min(curve.points[-1].loss for curve, _ in known)
    (loss,), (width,) = estimator.estimate(sizes, losses, sizes_of([largest]), best_final)
    extrapolation = largest.compute / known[-1][0].compute
    return Backtest(largest.run, progress, extrapolation, Estimate(*banded(loss, width)), largest.points[-1].loss)


def banded(loss: float, width: float) -> tuple[float, float, float]:
    """A loss and the ends of its interval, from the half-width in log loss."""
    return float(loss), float(loss) * math.exp(-width), float(loss) * math.exp(width)
