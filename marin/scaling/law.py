"""The default method: an average over scaling laws, weighted by priors and by how well each explains the ladder.

With C the FLOPs and M the tokens per parameter, a law is

    L = floor + A C^-exponent cosh(sharpness ln(M / best_ratio) / 2)^(2 exponent / sharpness).

At a fixed M this is a power law in C. With sharpness = 2 exponent it is Hoffmann et al.'s sum of a term in parameters
and a term in tokens, and with a sharpness near 1 it is close to Kaplan et al.'s form.

No real ladder follows any such law, so runs may stray from it in two ways, both over (ln C, ln M). A random walk makes
the forecast start from the rungs nearest to the target, and its size is read from the ladder's scatter. But a smooth
misfit leaves no scatter: a dense sweep would absorb it in a steep exponent and a high floor, fit almost perfectly, and
forecast too high. So the slope may wander too, by a fixed `bend` that no ladder can rule out. The largest rungs then
give the level and the slope, and the priors keep their say in how fast that slope flattens.

Three of the unknowns are summed over a grid, and `floor` and `A` are linear, so there is no optimiser to go astray.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

type Array = np.ndarray


@dataclass(frozen=True)
class Priors:
    """Every constant of the law. All are relative, so rescaling the losses rescales the forecast."""

    # Published exponents in FLOPs, from Kaplan et al.'s 0.05 to Besiroglu et al.'s 0.18, lie two spreads each way.
    exponent: float = 0.1
    exponent_spread: float = 0.3
    # The floor as a share of the best rung's loss, for a ladder that reaches 1e20 FLOPs. In Hoffmann et al.'s law it
    # is 0.65 there. Fitted floors tend to forecast too high, so the prior is lower.
    floor_share: float = 0.55
    floor_spread: float = 0.1
    # A smaller ladder is further above its floor, so the share follows a power of its FLOPs.
    floor_growth: float = 0.025
    # Between the sum of two terms (0.2 to 0.35) and Kaplan et al.'s form (0.74 to 1).
    sharpness: float = 0.5
    sharpness_spread: float = 0.5
    # Hoffmann et al.'s 20 tokens a parameter, give or take a factor of e.
    best_ratio: float = 20
    best_ratio_spread: float = 1.0
    # The relative difference between two seeds' losses, and how far a ladder strays from its law over a factor of ten.
    # Both are rescaled to suit the ladder.
    noise: float = 0.004
    drift: float = 0.015
    # How far the fall in loss over a factor of ten may differ from the law's, one such factor away from the best large
    # rung. Dense public sweeps are best explained by about this much. The first revision had none.
    bend: float = 0.03


_REFERENCE_FLOPS = 1e20
_LARGEST_FLOOR_SHARE = 0.9
_SAME_BUDGET = 1.3  # The runs of one budget of a sweep differ a little in FLOPs.
_NEGLIGIBLE = 1e-15
# No forecast is below this share of the best loss. A wildly scattered ladder could otherwise give a negative one.
_LEAST_SHARE = 0.05
# Exponent, sharpness and best ratio in units of their spreads, each along its own axis. The last axis is for the runs.
_GRID = np.meshgrid(*(np.linspace(-3, 3, size) for size in (31, 11, 19)), [0], indexing="ij", sparse=True)
_LOG_PRIOR = -0.5 * np.ravel(sum(axis**2 for axis in _GRID))
# Factors on the noise and the drift, to average over. The prior keeps them within about a factor of e.
_ROUGHNESS = 2.0 ** np.arange(-4, 3.1, 0.5)[:, None]


@dataclass(frozen=True)
class Prediction:
    """The predicted loss of each target, and its standard deviations as shares of that loss."""

    loss: Array
    law_spread: Array  # between the laws that fit the ladder
    stray: Array  # of the target from its law
    noise: float  # of a single run
    floor: float  # the laws' mean floor and its spread, both in nats
    floor_spread: float
    evidence: float  # the log likelihood of the ladder, up to a term that the bend does not change


def predict_losses(sizes: Array, losses: Array, targets: Array, priors: Priors, best_final: float) -> Prediction:
    """Predict the targets' losses from the runs'.

    `sizes` and `targets` have a row (FLOPs, tokens per parameter) for each run. `best_final` is the ladder's best final
    loss. It places the floor, which is the same at every checkpoint.
    """
    runs, top = len(losses), sizes[np.argmax(sizes[:, 0])]
    everything = np.concatenate([sizes, targets])
    shapes = _shapes(everything / [top[0], 1], priors)
    scale = np.concatenate([losses, np.full(len(targets), losses.min())])
    rough = _rough_covariance(np.log10(everything / top), priors) * np.outer(scale, scale)
    best_large = sizes[np.where(sizes[:, 0] * _SAME_BUDGET > top[0], losses, np.inf).argmin()]
    smooth = _smooth_covariance(np.log10(everything / best_large), priors) * np.outer(scale, scale)

    # In this basis the runs' deviations are independent at every roughness, so one projection serves them all.
    whitening = np.linalg.inv(np.linalg.cholesky(rough[:runs, :runs]))
    smooth_variances, rotation = np.linalg.eigh(whitening @ smooth[:runs, :runs] @ whitening.T)
    basis = whitening.T @ rotation
    precisions = 1 / (_ROUGHNESS**2 + np.maximum(smooth_variances, 0))
    ones, known_shapes, known_losses = basis.sum(axis=0), shapes[:, :runs] @ basis, losses @ basis

    growth = (top[0] / _REFERENCE_FLOPS) ** priors.floor_growth
    expected_floor = best_final * min(priors.floor_share * growth, _LARGEST_FLOOR_SHARE)
    floor, amplitude, evidence = _regress(
        ones, known_shapes, known_losses, precisions, expected_floor, priors.floor_spread * best_final
    )
    log_weights = evidence + _LOG_PRIOR - 0.5 * np.log(_ROUGHNESS) ** 2
    weights = np.exp(np.maximum(log_weights - log_weights.max(), -60))  # Weights that underflow are slow to compute.
    total = weights.sum()
    weights /= total

    # Each law forecasts its own value, plus the share of the rungs' residuals that carries over to the target.
    mean, square, unexplained = np.zeros((3, len(targets)))
    for level in np.flatnonzero(weights.sum(axis=1) > _NEGLIGIBLE):
        covariance = _ROUGHNESS[level] ** 2 * rough[:, runs:] + smooth[:, runs:]
        shared = basis.T @ covariance[:runs]
        carried = precisions[level, :, None] * shared
        forecasts = (
            floor[level, :, None] * (1 - ones @ carried)
            + amplitude[level, :, None] * (shapes[:, runs:] - known_shapes @ carried)
            + known_losses @ carried
        )
        mean += weights[level] @ forecasts
        square += weights[level] @ forecasts**2
        unexplained += weights[level].sum() * (covariance[runs:].diagonal() - (shared * carried).sum(axis=0))
    loss, mean_floor = np.maximum(mean, _LEAST_SHARE * losses.min()), float((weights * floor).sum())
    return Prediction(
        loss=loss,
        law_spread=np.sqrt(np.maximum(square - mean**2, 0)) / loss,
        stray=np.sqrt(unexplained) / loss,
        noise=float(np.sqrt((weights * _ROUGHNESS**2).sum())) * priors.noise,
        floor=mean_floor,
        floor_spread=float(np.sqrt((weights * (floor - mean_floor) ** 2).sum())),
        evidence=float(log_weights.max() + np.log(total)),
    )


def _shapes(sizes: Array, priors: Priors) -> Array:
    """For each law and run, the loss above the floor, divided by the law's amplitude."""
    exponent = priors.exponent * np.exp(priors.exponent_spread * _GRID[0])
    sharpness = priors.sharpness * np.exp(priors.sharpness_spread * _GRID[1])
    imbalance = np.log(sizes[:, 1] / priors.best_ratio) - priors.best_ratio_spread * _GRID[2]
    penalty = 2 / sharpness * np.log(np.cosh(sharpness * imbalance / 2))
    return np.exp(exponent * (penalty - np.log(sizes[:, 0]))).reshape(-1, len(sizes))


def _rough_covariance(positions: Array, priors: Priors) -> Array:
    """How the runs' deviations from a law covary: a random walk from the origin, plus each run's own noise."""
    apart, out = _distances(positions)
    return priors.drift**2 * (out[:, None] + out[None] - apart) / 2 + priors.noise**2 * np.eye(len(positions))


def _smooth_covariance(positions: Array, priors: Priors) -> Array:
    """The same for deviations whose slope takes a random walk from the origin, as a cubic spline's does."""
    apart, out = _distances(positions)
    cubic = apart**3 - out[:, None] ** 3 - out[None] ** 3 + 3 * (positions @ positions.T) * (out[:, None] + out[None])
    return priors.bend**2 * cubic / 12


def _distances(positions: Array) -> tuple[Array, Array]:
    """How far the positions are from each other, and from the origin."""
    return np.linalg.norm(positions[:, None] - positions[None], axis=-1), np.linalg.norm(positions, axis=-1)


def _regress(
    ones: Array, shapes: Array, losses: Array, precisions: Array, expected_floor: float, floor_spread: float
) -> tuple[Array, Array, Array]:
    """Weighted least squares for losses = floor * ones + amplitude * shape, and its log evidence: [roughness, law].

    The floor's prior enters as one more observation. Neither the floor nor the amplitude may be negative.
    """
    pull = floor_spread**-2
    one_one = (precisions @ ones**2 + pull)[:, None]
    one_loss = (precisions @ (ones * losses) + pull * expected_floor)[:, None]
    loss_loss = (precisions @ losses**2 + pull * expected_floor**2)[:, None]
    one_shape, shape_loss = (precisions * ones) @ shapes.T, (precisions * losses) @ shapes.T
    shape_shape = precisions @ (shapes**2).T

    floor_precision = one_one - one_shape**2 / shape_shape
    floor = np.maximum((one_loss - one_shape * shape_loss / shape_shape) / floor_precision, 0)
    amplitude = np.maximum((shape_loss - floor * one_shape) / shape_shape, 0)
    squares = (
        loss_loss
        + floor * (floor * one_one - 2 * one_loss)
        + amplitude * (amplitude * shape_shape + 2 * floor * one_shape - 2 * shape_loss)
    )
    # The last term makes up for the amplitude, which is free and so takes up one of the observations.
    volume = 0.5 * np.log(precisions).sum(axis=1, keepdims=True) + np.log(_ROUGHNESS)
    return floor, amplitude, volume - 0.5 * (squares + np.log(floor_precision))
