"""The default method: an average over scaling laws, weighted by priors and by how well each explains the ladder.

With C the FLOPs and M the tokens per parameter, a law is

    L = floor + A C^-exponent cosh(sharpness ln(M / best_ratio) / 2)^(2 exponent / sharpness).

At a fixed M this is a power law in C. With sharpness = 2 exponent it is Hoffmann et al.'s sum of a term in parameters
and a term in tokens, and with a sharpness near 1 it is close to Kaplan et al.'s form. No real ladder follows any such
law, so runs may stray from it by a random walk over (ln C, ln M). That one assumption keeps a hundred similar runs from
outvoting the priors, and makes the forecast start from the rungs nearest to the target.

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


_REFERENCE_FLOPS = 1e20
_LARGEST_FLOOR_SHARE = 0.9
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


def predict_losses(sizes: Array, losses: Array, targets: Array, priors: Priors, best_final: float) -> Prediction:
    """Predict the targets' losses from the runs'.

    `sizes` and `targets` have a row (FLOPs, tokens per parameter) for each run. `best_final` is the ladder's best final
    loss. It places the floor, which is the same at every checkpoint.
    """
    runs, top = len(losses), sizes[np.argmax(sizes[:, 0])]
    everything = np.concatenate([sizes, targets])
    shapes = _shapes(everything / [top[0], 1], priors)
    scale = np.concatenate([losses, np.full(len(targets), losses.min())])
    covariance = _covariance(np.log10(everything / top), priors) * np.outer(scale, scale)

    growth = (top[0] / _REFERENCE_FLOPS) ** priors.floor_growth
    expected_floor = best_final * min(priors.floor_share * growth, _LARGEST_FLOOR_SHARE)
    precision = np.linalg.inv(covariance[:runs, :runs])
    floor, amplitude, evidence = _regress(
        shapes[:, :runs], losses, precision, expected_floor, priors.floor_spread * best_final
    )
    log_weights = evidence + _LOG_PRIOR - 0.5 * np.log(_ROUGHNESS) ** 2
    weights = np.exp(np.maximum(log_weights - log_weights.max(), -60))  # Weights that underflow are slow to compute.
    weights /= weights.sum()

    # Each law forecasts its own value, plus the share of the rungs' residuals that the random walk carries over.
    carried = precision @ covariance[:runs, runs:]
    per_floor, per_amplitude = 1 - carried.sum(axis=0), shapes[:, runs:] - shapes[:, :runs] @ carried
    mean_floor = float((weights * floor).sum())
    mean = mean_floor * per_floor + (weights * amplitude).sum(axis=0) @ per_amplitude
    square = (
        (weights * floor**2).sum() * per_floor**2
        + 2 * per_floor * ((weights * floor * amplitude).sum(axis=0) @ per_amplitude)
        + (weights * amplitude**2).sum(axis=0) @ per_amplitude**2
    )
    loss = np.maximum(mean + losses @ carried, _LEAST_SHARE * losses.min())
    roughness = float(np.sqrt((weights * _ROUGHNESS**2).sum()))
    unexplained = covariance.diagonal()[runs:] - (covariance[:runs, runs:] * carried).sum(axis=0)
    return Prediction(
        loss=loss,
        law_spread=np.sqrt(np.maximum(square - mean**2, 0)) / loss,
        stray=roughness * np.sqrt(unexplained) / loss,
        noise=roughness * priors.noise,
        floor=mean_floor,
        floor_spread=float(np.sqrt((weights * (floor - mean_floor) ** 2).sum())),
    )


def _shapes(sizes: Array, priors: Priors) -> Array:
    """For each law and run, the loss above the floor, divided by the law's amplitude."""
    exponent = priors.exponent * np.exp(priors.exponent_spread * _GRID[0])
    sharpness = priors.sharpness * np.exp(priors.sharpness_spread * _GRID[1])
    imbalance = np.log(sizes[:, 1] / priors.best_ratio) - priors.best_ratio_spread * _GRID[2]
    penalty = 2 / sharpness * np.log(np.cosh(sharpness * imbalance / 2))
    return np.exp(exponent * (penalty - np.log(sizes[:, 0]))).reshape(-1, len(sizes))


def _covariance(positions: Array, priors: Priors) -> Array:
    """How the runs' deviations from a law covary: a random walk from the largest rung, plus each run's own noise."""
    apart = np.linalg.norm(positions[:, None] - positions[None], axis=-1)
    out = np.linalg.norm(positions, axis=-1)
    return priors.drift**2 * (out[:, None] + out[None] - apart) / 2 + priors.noise**2 * np.eye(len(positions))


def _regress(
    shapes: Array, losses: Array, precision: Array, expected_floor: float, floor_spread: float
) -> tuple[Array, Array, Array]:
    """Generalised least squares for losses = floor + amplitude * shape, and its log evidence: [roughness, law].

    The floor's prior enters as one more observation. Neither the floor nor the amplitude may be negative.
    """
    pull = (_ROUGHNESS / floor_spread) ** 2
    weighted, column_sums = shapes @ precision, precision.sum(axis=0)
    one_one, one_loss = column_sums.sum() + pull, column_sums @ losses + pull * expected_floor
    one_shape, shape_shape, shape_loss = shapes @ column_sums, (weighted * shapes).sum(axis=1), weighted @ losses
    loss_loss = losses @ precision @ losses + pull * expected_floor**2

    floor_precision = one_one - one_shape**2 / shape_shape
    floor = np.maximum((one_loss - one_shape * shape_loss / shape_shape) / floor_precision, 0)
    amplitude = np.maximum((shape_loss - floor * one_shape) / shape_shape, 0)
    squares = (
        loss_loss
        + floor * (floor * one_one - 2 * one_loss)
        + amplitude * (amplitude * shape_shape + 2 * floor * one_shape - 2 * shape_loss)
    )
    evidence = -0.5 * squares / _ROUGHNESS**2 - (len(losses) - 2) * np.log(_ROUGHNESS) - 0.5 * np.log(floor_precision)
    return floor, amplitude, evidence
