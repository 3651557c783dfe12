"""The accuracy on one task, as a function of the general loss.

As the loss falls, a task rises along a sigmoid from the accuracy of guessing to a ceiling. A ladder sees only a part of
that rise, and the one sigmoid that fits best may put the ceiling anywhere. So the forecast is the average over all
sigmoids, weighted by priors and by how well each explains the ladder.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from marin.scaling.law import Array
from marin.scaling.results import Z_90, Estimate, TaskEstimate


@dataclass(frozen=True)
class TaskPriors:
    # The sigmoid's scale in log loss. At this one, a task covers the middle half of its rise as the loss falls by 24%.
    width: float = 0.125
    width_spread: float = 0.5
    # How far the ceiling may lie below 1. Benchmarks have wrong and ambiguous items, but few.
    ceiling_spread: float = 0.1
    # A run's own noise, as on 2,000 items, and a random walk over the log loss. Both are rescaled to suit the ladder.
    noise: float = 0.01
    drift: float = 0.05


@dataclass(frozen=True)
class Scored:
    """Evaluations of one task: the general loss and the accuracy of each, and what is known of the task."""

    general: Array
    accuracy: Array
    chance: float | None
    items: float | None


# The sigmoids: where each is steepest, in log loss from the ladder's best, and its width in units of the spread. The
# grid is fine, because a precise ladder would otherwise choose the curve that happens to lie on it.
_MIDDLE, _WIDTH = (axis.reshape(-1, 1) for axis in np.meshgrid(np.linspace(-0.8, 1.2, 201), np.linspace(-3, 3, 25)))
_CEILING = np.linspace(0.5, 1, 11)[:, None]
_ROUGHNESS = 2.0 ** np.arange(-3, 3.1)[:, None, None]
_MOST_POINTS = 40  # More evaluations are averaged in groups, which is quicker and loses nothing.

# A sigmoid's start, with its spread. Models that guess prefer short or common answers, so they miss chance by a little.
_UNKNOWN_START, _CHANCE_SPREAD = (0.25, 0.3), 0.03
_HIGHEST_CHANCE = 0.55  # that of two choices, and a little more
# Rungs are better than others, or than chance, if they lead by this many points and standard errors.
_LEAST_LEAD, _LEAD_SIGMAS = 0.02, 3.0
# Among fewer rungs than this, a steep rise looks like noise, so no more than this much is taken for noise.
_MANY_RUNGS, _MOST_NOISE = 8, 0.025


def rising_accuracy(scored: Scored, final: Estimate, priors: TaskPriors) -> TaskEstimate:
    """The accuracy at the forecast loss `final`, for a task on which the rungs improve."""
    best = scored.general.min()
    groups = np.array_split(np.argsort(scored.general), min(len(scored.general), _MOST_POINTS))
    above = np.array([np.log(scored.general[group] / best).mean() for group in groups])
    accuracy = np.array([scored.accuracy[group].mean() for group in groups])
    ahead = np.log(np.array([final.loss, final.high, final.low]) / best)
    noise = _sampling_noise(scored) or priors.noise
    walk = priors.drift**2 * np.minimum.outer(above, above)
    precision = np.linalg.inv(walk + np.diag([noise**2 / len(group) for group in groups]))

    # accuracy = start (1 - rise) + ceiling rise. The start is linear, and its prior enters as one more observation.
    # From here on the axes are [roughness, ceiling, sigmoid].
    widths = priors.width * np.exp(priors.width_spread * _WIDTH)
    rise, rise_ahead = (0.5 + 0.5 * np.tanh((_MIDDLE - at) / widths / 2) for at in (above, ahead))
    of_rise, of_rest = rise @ precision, (1 - rise) @ precision
    expected, spread = _UNKNOWN_START if scored.chance is None else (scored.chance, _CHANCE_SPREAD)
    pull = (_ROUGHNESS / spread) ** 2
    start_start = (of_rest * (1 - rise)).sum(axis=1) + pull
    start_accuracy = of_rest @ accuracy - _CEILING * (of_rest * rise).sum(axis=1) + pull * expected
    start = np.clip(start_accuracy / start_start, 0, _CEILING)
    squares = (
        (accuracy @ precision @ accuracy + pull * expected**2)
        + _CEILING * (_CEILING * (of_rise * rise).sum(axis=1) - 2 * of_rise @ accuracy)
        + start * (start * start_start - 2 * start_accuracy)
    )

    log_prior = -0.5 * (_WIDTH.T**2 + ((1 - _CEILING) / priors.ceiling_spread) ** 2 + np.log(_ROUGHNESS) ** 2)
    evidence = -0.5 * (squares / _ROUGHNESS**2 + np.log(start_start)) - (len(groups) - 1) * np.log(_ROUGHNESS)
    log_weights = evidence + log_prior
    weights = np.exp(np.maximum(log_weights - log_weights.max(), -60))
    weights /= weights.sum()

    belief = weights.sum(axis=0)
    starts = (weights * start).sum(axis=0) / belief
    forecasts = starts + (_CEILING - starts) * rise_ahead.T[:, None]
    middle, lower, higher = (belief * forecasts).sum(axis=(1, 2))
    stray = (weights * _ROUGHNESS**2).sum() * (priors.drift**2 * abs(ahead[0]) + noise**2)
    own = Z_90 * math.sqrt((belief * (forecasts[0] - middle) ** 2).sum() + stray)
    low, high = middle - math.hypot(own, middle - lower), middle + math.hypot(own, higher - middle)
    return TaskEstimate(float(middle), float(max(low, 0)), float(min(high, 1)), at_chance=False)


def flat_accuracy(rungs: Scored, final: Estimate, priors: TaskPriors) -> TaskEstimate | None:
    """The forecast for a task that shows no progress, or None if it does. `rungs` has one evaluation of each.

    Such a ladder cannot tell when the task will take off. So the forecast stays at the rungs' level, and its interval
    reaches up to where a task would be that rose as steeply as tasks do, from the best rung on.
    """
    level, chance, sampling = float(rungs.accuracy.mean()), rungs.chance, _sampling_noise(rungs)
    guessing = chance is not None and rungs.accuracy.max() < chance + max(_LEAST_LEAD, _LEAD_SIGMAS * sampling)
    if not guessing and _improves(rungs, sampling, priors):
        return None
    near_chance = level <= (_HIGHEST_CHANCE if chance is None else chance + Z_90 * _CHANCE_SPREAD)
    scatter = Z_90 * max(float(rungs.accuracy.std(ddof=1)), sampling or priors.noise)
    fall = max(math.log(rungs.general.min() / final.low), 0)
    low, high = level - scatter, level + scatter + (1 - level) * fall / (4 * priors.width)
    at_chance = bool(guessing or near_chance)
    if at_chance and chance is not None:
        low, high = min(low, chance), max(high, chance)
    return TaskEstimate(level, max(low, 0.0), min(high, 1.0), at_chance)


def _improves(rungs: Scored, sampling: float, priors: TaskPriors) -> bool:
    """Whether the rungs with the lowest losses, however many, clearly beat the others."""
    ranked = rungs.accuracy[np.argsort(rungs.general)]
    # Second differences show the noise and not the trend. The prior counts as two of them.
    bends = np.diff(ranked, 2) ** 2 / 6
    scatter = math.sqrt((bends.sum() + 2 * priors.noise**2) / (len(bends) + 2))
    noise = max(scatter if len(ranked) >= _MANY_RUNGS else min(scatter, _MOST_NOISE), sampling / 2)
    leaders = np.arange(1, len(ranked))
    others, sums = len(ranked) - leaders, np.cumsum(ranked)
    leads = sums[:-1] / leaders - (sums[-1] - sums[:-1]) / others
    return bool((leads > np.maximum(_LEAST_LEAD, _LEAD_SIGMAS * noise * np.sqrt(1 / leaders + 1 / others))).any())


def _sampling_noise(scored: Scored) -> float:
    """The standard error of an accuracy on so many items, or 0 if their number is unknown."""
    if scored.items is None:
        return 0.0
    share = (float(scored.accuracy.mean()) * scored.items + 1) / (scored.items + 2)  # never quite 0 or 1
    return math.sqrt(share * (1 - share) / scored.items)
