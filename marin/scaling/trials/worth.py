"""What a change is worth in compute, and how sure that is. docs/experiments.md gives the method and its calibration.

Above a floor the baseline's loss is a power of its FLOPs, so a constant saving of compute is a constant shift in
ln(loss - floor). Every unknown is drawn many times along an array's first axis, and intervals are quantiles of what
follows from the draws. The first draw is the estimate itself.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from marin.basics.numeric import six_digits
from marin.errors import MarinError
from marin.scaling.estimator import Estimator
from marin.scaling.law import Array, predict_losses
from marin.scaling.results import Z_90, Method, Target
from marin.scaling.trials.comparison import (
    BETTER,
    MOST_WORTH,
    NOISE_UNKNOWN,
    UNCERTAIN,
    WITHIN_NOISE,
    WORSE,
    Comparison,
    Effect,
    Measured,
    RungEffect,
    Seeds,
    Variant,
)

type Ladder = Mapping[str, Seeds]

_DRAWS = 10_000
_HIGHEST_FLOOR = 0.9  # the floor is at most this share of the lowest loss
# The least relative error of the exponent: a real ladder's slope differs from its law's by about a tenth.
_LOCAL_SLOPE = 0.1
# The share by which the log of a worth may leave its trend, over a factor of ten in FLOPs beyond the rungs.
_BEND = 0.25
_RUNGS_FOR_SCATTER = 3


@dataclass(frozen=True)
class _Law:
    """Draws of the baseline's law, and of its loss at the target."""

    floor: Array
    exponent: Array
    hero_flops: float
    hero_loss: Array


@dataclass(frozen=True)
class _Noise:
    """The standard error of each rung's difference in log loss, as estimated from the seeds."""

    errors: Array
    freedom: int
    about: str
    together: float = 1.0  # widens the error of the rungs' mean, if a seed moves all the rungs the same way


class _Dice:
    """Random draws with a fixed seed, so that the same losses give the same result.

    The first draw is always zero, which makes the first row of every result the estimate itself.
    """

    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def normal(self, columns: int = 1) -> Array:
        draws = self._generator.standard_normal((_DRAWS, columns))
        draws[0] = 0
        return draws

    def student(self, freedom: int, columns: int = 1) -> Array:
        """Draws from Student's t. All the columns of a row share one estimate of their spread."""
        return self.normal(columns) / np.sqrt(self._generator.chisquare(freedom, (_DRAWS, 1)) / freedom)


def compare_losses(ladders: Mapping[str, Ladder], target: Target, notes: Sequence[str] = ()) -> Comparison:
    """Compare each ladder with the first, which is the baseline."""
    (name, baseline), *variants = ladders.items()
    least = min(loss for ladder in ladders.values() for rung in ladder.values() for loss in rung.losses)
    law = _law_of(name, list(baseline.values()), target, least)
    return Comparison(
        baseline=name,
        variants={label: _variant(baseline, ladder, law) for label, ladder in variants},
        hero_flops=law.hero_flops,
        hero_loss=six_digits(float(law.hero_loss[0, 0])),
        extrapolation=six_digits(law.hero_flops / max(rung.flops for rung in baseline.values())),
        notes=list(notes),
    )


def _law_of(name: str, rungs: list[Seeds], target: Target, least_loss: float) -> _Law:
    """Draws of the baseline's law.

    The forecaster gives its floor and the target's loss, and a line through the rungs gives its exponent.
    """
    assert target.flops
    dice, estimator = _Dice(0), Estimator.of(Method("first"))  # The intervals were calibrated with it.
    sizes = np.array([(rung.flops, rung.tokens / rung.params) for rung in rungs])
    losses, goal = np.array([rung.loss for rung in rungs]), np.array([(target.flops, target.tokens / target.params)])
    prediction = predict_losses(sizes, losses, goal, estimator.priors, losses.min())
    (hero_loss,), (width,) = estimator.around(prediction, sizes, losses, goal)

    highest = _HIGHEST_FLOOR * min(least_loss, hero_loss)
    floor = np.clip(prediction.floor + prediction.floor_spread * dice.normal(), 0, highest)
    positions, heights = np.log(sizes[:, 0]), np.log(losses - floor)
    exponent = -_slope(positions, heights)
    if exponent.min() <= 0:
        raise MarinError(
            f"The loss of the baseline, {name}, does not fall as its rungs grow, so a difference cannot be turned into "
            "compute. Add larger rungs, or mend those that failed. `marin table` has the losses."
        )
    unsure = [(rung.spread or estimator.priors.noise * rung.loss) / math.sqrt(len(rung.seeds)) for rung in rungs]
    scatter = max(_scatter(positions, heights[0]), _typical(unsure / (losses - floor[0])))
    error = math.hypot(scatter / _lever(positions) / exponent[0, 0], _LOCAL_SLOPE)
    hero_losses = hero_loss * np.exp(width / Z_90 * dice.normal())
    return _Law(floor, exponent * np.exp(min(error, 1) * dice.normal()), target.flops, hero_losses)


def _variant(baseline: Ladder, ladder: Ladder, law: _Law) -> Variant:
    """What one ladder is worth against the baseline: at each rung, over the whole ladder, and at the hero."""
    dice = _Dice(1)
    labels = sorted(ladder, key=lambda label: baseline[label].flops)
    pairs, noise = _pairs_and_noise([(baseline[label], ladder[label]) for label in labels])
    old, new = np.array([(before.loss, after.loss) for before, after in pairs]).T
    charge = np.log([after.flops / before.flops for before, after in pairs])
    worths = np.log((old - law.floor) / (new - law.floor)) / law.exponent - charge
    differences = np.broadcast_to(new - old, worths.shape)
    per_log_loss = old / (old - law.floor) / law.exponent  # what a relative error in a loss is worth

    count = len(pairs)
    if noise:
        errors = noise.errors * dice.student(noise.freedom, count)
        mean_difference = _mean(differences + noise.together * errors * old)
        mean_worth = _mean(worths - noise.together * errors * per_log_loss)
        by_rung = zip((differences + errors * old).T, (worths - errors * per_log_loss).T, strict=True)
        effects = [_effect(difference, worth) for difference, worth in by_rung]
        about, known = noise.about, True
    else:
        effects = [_effect(*columns, known=False) for columns in zip(differences.T, worths.T, strict=True)]
        errors = dice.student(count - 1) / math.sqrt(count)
        mean_difference = _mean(differences) + errors * differences[0].std(ddof=1)
        mean_worth = _mean(worths) - errors * worths.std(axis=1, ddof=1, keepdims=True)
        known = count >= _RUNGS_FOR_SCATTER
        about = "With one seed, " + (
            "a rung's noise is unknown. The intervals take the rungs' disagreement for noise. Add seeds to measure it."
            if known
            else f"and fewer than {_RUNGS_FOR_SCATTER} rungs, the noise is unknown. Add seeds to measure it."
        )

    positions = np.log([before.flops for before, _ in pairs])
    rung_error = _typical(noise.errors * per_log_loss[0]) if noise else 0.0
    freedom = count - 2 + (noise.freedom if noise else 0)
    hero = _at_the_hero(law, positions, worths, mean_worth, rung_error, freedom, dice)
    rungs = {
        label: RungEffect(effect.difference, effect.worth, effect.verdict, *pair)
        for label, effect, pair in zip(labels, effects, pairs, strict=True)
    }
    return Variant(rungs, _effect(mean_difference, mean_worth, known=known), hero, about)


def _pairs_and_noise(pairs: list[tuple[Seeds, Seeds]]) -> tuple[list[tuple[Seeds, Seeds]], _Noise | None]:
    """The losses to use of each rung, the baseline's and the variant's, and their noise.

    Variants share no estimate, since a fork differs from its parent far less than another model does.
    """
    shared = [sorted({*before.seeds} & {*after.seeds}) for before, after in pairs]
    fewest = [min(len(side.seeds) for side in pair) for pair in pairs]
    if all(len(seeds) == least > 1 for seeds, least in zip(shared, fewest, strict=True)):
        pairs = [(_only(old, seeds), _only(new, seeds)) for (old, new), seeds in zip(pairs, shared, strict=True)]
        gaps = [np.log(after.losses) - np.log(before.losses) for before, after in pairs]
        spread, freedom = _pooled(gaps)
        errors = spread / np.sqrt(fewest)
        together = 1.0
        if spread and all(seeds == shared[0] for seeds in shared):
            together = max(1.0, float(np.mean(gaps, axis=0).std(ddof=1)) * math.sqrt(len(pairs)) / spread)
        about = f"Noise is from {_counted(fewest)} paired seeds, pooled over the rungs."
        return pairs, _Noise(errors, freedom, about, together)
    spread, freedom = _pooled([np.log(side.losses) for pair in pairs for side in pair])
    if not freedom:
        return pairs, None
    errors = spread * np.sqrt([sum(1 / len(side.seeds) for side in pair) for pair in pairs])
    before, after = (_counted([len(side.seeds) for side in sides]) for sides in zip(*pairs, strict=True))
    about = f"Noise is from unpaired seeds, {before} of the baseline and {after} of the variant, pooled over the rungs."
    return pairs, _Noise(errors, freedom, about)


def _at_the_hero(
    law: _Law, positions: Array, worths: Array, mean_worth: Array, rung_error: float, freedom: int, dice: _Dice
) -> Effect:
    """The effect at the hero's size.

    Beyond the largest rung a worth may keep to its trend or level off, and the interval covers both cases.
    """
    hero = math.log(law.hero_flops)
    trend = _slope(positions, worths)
    error = max(rung_error, _scatter(positions, worths[0])) / _lever(positions)
    trends = trend + error * dice.student(max(freedom, 1))
    decades = max(hero - positions.max(), 0) / math.log(10)
    level = mean_worth + _BEND * _typical(worths[0]) * math.sqrt(decades) * dice.normal()
    cases = [level + trends * (end - positions.mean()) for end in (hero, min(hero, positions.max()))]
    # Extrapolating so far magnifies the noise in a trend. So a growing effect is credited only with the part of its
    # trend that exceeds that noise, and a fading one is charged all of it. The estimate errs towards no effect.
    noisy = float(np.quantile(np.abs(trends - trend[0]), 0.9))
    clear = max(0.0, 1 - (noisy / trend[0, 0]) ** 2) if freedom and trend[0, 0] else 0.0
    change = trend[0, 0] * (hero - positions.mean()) if freedom else 0.0
    for case in cases:
        case[0] = np.median([0, mean_worth[0, 0] + clear * change, mean_worth[0, 0] + change])

    def effect(worth: Array) -> Effect:
        worth = np.clip(worth, -math.log(MOST_WORTH), math.log(MOST_WORTH))
        difference = np.maximum(law.hero_loss - law.floor, 0) * np.expm1(-law.exponent * worth)
        return _effect(difference, worth, known=freedom > 0)

    first, second = map(effect, cases)
    worth = _spanning(first.worth, second.worth)
    return Effect(_spanning(first.difference, second.difference), worth, _verdict(worth, UNCERTAIN))


def _effect(differences: Array, log_worths: Array, *, known: bool = True) -> Effect:
    def measured(draws: Array) -> Measured:
        figures = [draws.flat[0], *(np.quantile(draws, [0.05, 0.95]) if known else ())]
        return Measured(*(six_digits(float(figure)) for figure in figures))

    worth = measured(np.exp(np.clip(log_worths, -math.log(MOST_WORTH), math.log(MOST_WORTH))))
    return Effect(measured(differences), worth, _verdict(worth, WITHIN_NOISE))


def _verdict(worth: Measured, otherwise: str) -> str:
    if worth.low is None or worth.high is None:
        return NOISE_UNKNOWN
    return BETTER if worth.low > 1 else WORSE if worth.high < 1 else otherwise


def _spanning(first: Measured, second: Measured) -> Measured:
    ends = [end for end in (first.low, first.high, second.low, second.high) if end is not None]
    return Measured(first.value, min(first.value, *ends), max(first.value, *ends)) if ends else first


def _only(rung: Seeds, seeds: list[int]) -> Seeds:
    return replace(rung, seeds=seeds, losses=[rung.losses[rung.seeds.index(seed)] for seed in seeds])


def _pooled(groups: list[Array]) -> tuple[float, int]:
    """The standard deviation within the groups, and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    squares = sum(float(np.square(group - group.mean()).sum()) for group in groups)
    return math.sqrt(squares / max(freedom, 1)), freedom


def _counted(counts: list[int]) -> str:
    return str(min(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def _mean(draws: Array) -> Array:
    return draws.mean(axis=1, keepdims=True)


def _typical(values: Array) -> float:
    """The root mean square."""
    return math.sqrt(np.square(values).mean())


def _lever(positions: Array) -> float:
    """The error of one point, divided by the error of the slope of a line through all the points."""
    return float(np.linalg.norm(positions - positions.mean()))


def _slope(positions: Array, values: Array) -> Array:
    return (values @ (positions - positions.mean()))[..., None] / _lever(positions) ** 2


def _scatter(positions: Array, values: Array) -> float:
    """The standard deviation around a line."""
    residuals = values - values.mean() - _slope(positions, values) * (positions - positions.mean())
    return float(np.linalg.norm(residuals)) / math.sqrt(max(len(values) - 2, 1))
