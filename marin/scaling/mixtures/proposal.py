"""Finding the best of the mixtures that are within each source's cap, and near what the swarm has tried."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from marin.scaling.law import Array

_STARTS = 3  # of the best runs, beside the swarm's centre
_STEP = 1e-6  # of the differences that stand in for a gradient
_TOLERANCE = 1e-5  # of the objective, as a share of its spread over the runs
_SLACK = 1e-6
_REACH = 0.1  # of the range of a source's shares, by which its cap may push it below the least that was tried


def within(weights: Array, low: Array, high: Array) -> Array:
    """Shares in proportion to `weights`, except that each is held between its bounds. The bounds must allow that."""
    weights = weights / weights.sum() + 1e-15  # a source without weight takes what the others have no room for
    below, above = -40.0, 40.0
    for _ in range(64):
        middle = (below + above) / 2
        below, above = (middle, above) if np.clip(weights * np.exp(middle), low, high).sum() < 1 else (below, middle)
    return np.clip(weights * np.exp(above), low, high)


class Region:
    """The mixtures that are near a swarm, for a hero that may have at most `caps` of each source.

    No source has less or more than in some run, and the whole is no further from the swarm's centre than some run is.
    Distance is Hellinger's, between the square roots of the shares, since a small share matters more than its size.
    """

    def __init__(self, mixtures: Array, caps: Array) -> None:
        least, self.most = mixtures.min(axis=0), mixtures.max(axis=0)
        self.least = np.clip(caps, least - _REACH * (self.most - least), least)
        self.most_allowed = np.minimum(self.most, caps)
        roots = np.sqrt(mixtures).mean(axis=0)
        self.centre = roots / np.linalg.norm(roots)
        self.likeness = float((np.sqrt(mixtures) @ self.centre).min())

    def holds(self, mixtures: Array, slack: float = _SLACK) -> Array:
        in_range = ((mixtures >= self.least - slack) & (mixtures <= self.most + slack)).all(axis=-1)
        return in_range & (np.sqrt(mixtures) @ self.centre >= self.likeness - slack)

    @property
    def most_central(self) -> Array:
        return within(self.centre**2, self.least, self.most_allowed)

    def pulled_in(self, weights: Array) -> Array:
        """A mixture like `weights` that the region holds, by way of a step towards its most central one."""
        mixture, central = within(weights, self.least, self.most_allowed), self.most_central
        if self.holds(mixture):
            return mixture
        # Likeness is concave in the shares, so along the step it rises at least as fast as a straight line.
        own, highest = np.sqrt([mixture, central]) @ self.centre
        return mixture + (central - mixture) * (self.likeness - own) / max(highest - own, self.likeness - own)


def best_mixture(objective: Callable[[Array], Array], tried: Array, region: Region) -> Array:
    """The mixture of the lowest objective. The region must hold its own most central one.

    The search moves the shares' square roots. By those the loss has a finite slope at 0, and nearness is linear.
    """
    from scipy.optimize import minimize

    low, high = region.least, region.most_allowed
    losses = objective(tried)
    centre, scale = losses.mean(), losses.std() or 1.0

    def scaled(roots: Array) -> Array:
        shares = np.square(np.atleast_2d(roots))
        return (objective(shares / shares.sum(axis=1, keepdims=True)) - centre) / scale

    def slopes(roots: Array) -> Array:
        return (scaled(roots + _STEP * np.eye(len(roots))) - scaled(roots)) / _STEP

    constraints = [
        {"type": "eq", "fun": lambda roots: roots @ roots - 1, "jac": lambda roots: 2 * roots},
        {"type": "ineq", "fun": lambda roots: roots @ region.centre - region.likeness, "jac": lambda _: region.centre},
    ]
    bounds = list(zip(np.sqrt(low), np.sqrt(high), strict=True))
    starts = [region.most_central, *(within(run, low, high) for run in tried[losses.argsort()[:_STARTS]])]
    settings = dict(jac=slopes, method="SLSQP", bounds=bounds, constraints=constraints, tol=_TOLERANCE)
    ends = [minimize(lambda roots: scaled(roots)[0], np.sqrt(start), **settings).x for start in starts]
    # An answer on the region's edge often lies just outside it. The optimizer may also stop early, so the runs compete.
    found = np.array([*starts, *(region.pulled_in(end**2) for end in ends), *tried[(tried <= high).all(axis=1)]])
    found = found[region.holds(found)]
    return found[objective(found).argmin()]
