"""The loss on one set, as a function of the general loss.

Across runs of any size and length, the two are tied closely: set = floor + A general^power, as Brandfonbrener et al.
2024 found. The floor is summed over a grid, and for each one the rest is a straight line on log axes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from marin.scaling.law import Array


@dataclass(frozen=True)
class SetPriors:
    # The floor as a share of the set's best loss. With none, forecasts are too low.
    floor_share: float = 0.3
    floor_spread: float = 0.15
    # As for the general loss: a run's own noise, and a random walk over the log of the general loss. Both are rescaled.
    noise: float = 0.004
    drift: float = 0.02


@dataclass(frozen=True)
class Tie:
    """The log of the set's loss at each of the general losses asked for, and its standard deviation."""

    log_loss: Array
    spread: Array


_FLOOR_SHARES = np.linspace(0, 0.9, 19)[:, None]
_ROUGHNESS = 2.0 ** np.arange(-3, 5.1, 0.5)[:, None]


def tie_to_general(general: Array, losses: Array, asked: Array, priors: SetPriors) -> Tie:
    """Predict the set's loss where the general loss is `asked`, from the runs' two losses."""
    above, ahead = np.log(general / general.min()), np.log(asked / general.min())
    covariance = priors.drift**2 * np.minimum.outer(above, above) + priors.noise**2 * np.eye(len(above))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))

    # One line for each floor. Its residuals are weighted so that they are shares of the whole loss.
    floors = _FLOOR_SHARES * losses.min()
    weights = 1 - floors / losses
    terms = whitening @ (weights[..., None] * np.column_stack([np.ones_like(above), above]))
    heights = whitening @ (weights * np.log(losses - floors))[..., None]
    uncertainty = np.linalg.pinv(terms.mT @ terms)
    lines = uncertainty @ terms.mT @ heights
    squares = ((heights - terms @ lines) ** 2).sum(axis=(1, 2))

    log_belief = (
        -0.5 * (squares / _ROUGHNESS**2 + np.log(_ROUGHNESS) ** 2)
        - (len(losses) - 2) * np.log(_ROUGHNESS)
        - 0.5 * ((_FLOOR_SHARES[:, 0] - priors.floor_share) / priors.floor_spread) ** 2
    )
    belief = np.exp(log_belief - log_belief.max())
    belief /= belief.sum()

    positions = np.column_stack([np.ones_like(ahead), ahead])
    log_excess = (positions @ lines)[..., 0]
    forecasts = np.logaddexp(np.log(np.maximum(floors, 1e-300)), log_excess)
    of_line = ((positions @ uncertainty) * positions).sum(axis=-1) * np.exp(2 * (log_excess - forecasts))
    own = of_line + priors.drift**2 * np.abs(ahead) + priors.noise**2
    mean = belief.sum(axis=0) @ forecasts
    variance = belief.sum(axis=0) @ (forecasts - mean) ** 2 + (belief * _ROUGHNESS**2).sum(axis=0) @ own
    return Tie(mean, np.sqrt(variance))
