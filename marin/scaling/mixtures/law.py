"""How a set's loss depends on the mixture.

Each source gives the set some useful text, with diminishing returns, and the loss falls as a power of the total:

    supply = base + sum(value[source] * share[source] ** returns)
    loss = level - scale * (supply ** bend - 1) / bend

A negative `bend` is a power law, 0 is a logarithm and 1 is a straight line. A Gaussian process then takes up what the
law leaves over, as far as the runs show that to be more than noise.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from marin.scaling.law import Array

# The mean and the standard deviation of each parameter's normal prior, for losses that are scaled to unit variance.
_PRIORS = {
    "level": (0.0, 100.0),  # as good as free
    "ln scale": (0.0, 3.0),
    "bend": (-0.2, 0.5),  # published laws have the loss fall as about this power of the data
    "returns": (0.8, 0.2),  # a source's second token is worth a little less than its first
    "ln base": (-2.0, 2.0),  # even unrelated text teaches something
}
_LN_VALUE_SPREAD = 1.5  # the sources' values to one set span about two orders of magnitude
_RETURNS, _FIRST_VALUE = list(_PRIORS).index("returns"), len(_PRIORS)
_RETURNS_RANGE = (0.1, 1.5)
_FREEDOM = 4  # of Student's t for the noise, so that one run that went wrong does not bend the law
_LEAST_SQUARES = 0.05  # added to the sum of squared errors, or a few runs would be fitted exactly, and the priors lost
_MOST_ITERATIONS = 100
_NO_SHARE = 1e-150  # stands in for 0, which has no logarithm
_NOISE_RATIOS = np.logspace(-3, 2, 11)  # of noise to signal in what the law leaves over. Each set takes the likeliest
_KNOTS = 5  # of a source's own curve, evenly spaced over the shares that were tried
_MOST_ANCHORS = 1000  # runs that the Gaussian process uses, since its time grows as their cube


@dataclass(frozen=True)
class Surface:
    """Every set's loss as a function of the mixture. Mixtures are [run, source], and losses are [run, set]."""

    centres: Array
    scales: Array
    laws: Array  # [set, parameter]
    kernel: _Kernel
    pulls: Array  # [anchor, set]

    @classmethod
    def fit(cls, mixtures: Array, losses: Array) -> Surface:
        """A loss that is NaN was not measured."""
        centres, scales = np.nanmean(losses, axis=0), np.nanstd(losses, axis=0)
        scaled = (losses - centres) / np.where(scales > 0, scales, 1)
        laws, leftovers = [], np.zeros_like(scaled)
        for column, known in enumerate(~np.isnan(scaled.T)):
            law, leftovers[known, column] = _fit_law(mixtures[known], scaled[known, column])
            laws.append(law)
        kept = np.unique(np.linspace(0, len(mixtures) - 1, _MOST_ANCHORS).round().astype(int))
        kernel = _Kernel(mixtures[kept])
        return cls(centres, scales, np.array(laws), kernel, _pulls(kernel, leftovers[kept]))

    def predict(self, mixtures: Array) -> Array:
        logs = _logs(mixtures)
        by_law = np.stack([_law(law, logs)[0] for law in self.laws], axis=1)
        return self.centres + self.scales * (by_law + self.kernel.times(mixtures, self.pulls))


def _logs(mixtures: Array) -> Array:
    return np.log(np.maximum(mixtures, _NO_SHARE))


def _law(law: Array, logs: Array, *, with_slopes: bool = False) -> tuple[Array, Array]:
    """Each mixture's scaled loss, from the logs of its shares, and if asked the derivatives as [run, parameter]."""
    level, ln_scale, bend, returns, ln_base = law[:_FIRST_VALUE]
    scale, base, bend = np.exp(ln_scale), np.exp(ln_base), bend or 1e-9
    given = np.exp(law[_FIRST_VALUE:] + returns * logs)
    supply = base + given.sum(axis=1)
    gain = np.expm1(bend * np.log(supply)) / bend
    if not with_slopes:
        return level - scale * gain, np.empty(0)
    by_supply = -scale * supply ** (bend - 1)
    by_bend = -scale * (supply**bend * np.log(supply) - gain) / bend
    by_returns = by_supply * (given * logs).sum(axis=1)
    slopes = [np.ones(len(gain)), -scale * gain, by_bend, by_returns, by_supply * base, by_supply[:, None] * given]
    return level - scale * gain, np.column_stack(slopes)


def _fit_law(mixtures: Array, losses: Array) -> tuple[Array, Array]:
    """The likeliest parameters, and each run's error, with those of outliers turned down.

    This is Levenberg and Marquardt's method. The noise is estimated along with the law, which a library's least squares
    would need an outer loop for.
    """
    runs, sources = mixtures.shape
    means, spreads = np.array([*_PRIORS.values(), *[(0.0, _LN_VALUE_SPREAD)] * sources]).T
    law = means.copy()
    roots = np.sqrt(mixtures) - np.sqrt(mixtures).mean(axis=0)
    law[_FIRST_VALUE:] = -2 * _LN_VALUE_SPREAD * losses @ roots / (runs * (roots.std(axis=0) + 1e-9))
    logs, trust, damping = _logs(mixtures), np.ones(runs), 1.0

    def noise(errors: Array) -> float:
        return (trust @ errors**2 + _LEAST_SQUARES) / runs

    def cost(law: Array, errors: Array) -> float:
        return runs * np.log(noise(errors)) + np.square((law - means) / spreads).sum()

    for _ in range(_MOST_ITERATIONS):
        fitted, slopes = _law(law, logs, with_slopes=True)
        errors = fitted - losses
        trust = (_FREEDOM + 1) / (_FREEDOM + errors**2 / noise(errors))
        weighted = slopes.T * trust / noise(errors)
        curvature = weighted @ slopes + np.diag(spreads**-2 + damping)
        trial = law - np.linalg.solve(curvature, weighted @ errors + (law - means) / spreads**2)
        trial[_RETURNS] = np.clip(trial[_RETURNS], *_RETURNS_RANGE)
        with np.errstate(all="ignore"):  # a step that overflows costs NaN, and is not taken
            saved = cost(law, errors) - cost(trial, _law(trial, logs)[0] - losses)
        law, damping = (trial, damping / 3) if saved > 0 else (law, damping * 5)
        if 0 < saved < 1e-3 and damping < 1:
            break
    return law, (losses - _law(law, logs)[0]) * np.minimum(trust, 1)


class _Kernel:
    """How alike a mixture's leftover and an anchor's are expected to be: the sum of two parts.

    One lets sources interact. It is Matern's 3/2 between the shares' square roots, and its length is the usual distance
    between two anchors. The other gives each source a curve of its own, such as the harm of repeating it too often.
    """

    def __init__(self, anchors: Array) -> None:
        self.anchors, self.roots = anchors, np.sqrt(anchors)
        self.length = np.sqrt(2 * self.roots.var(axis=0).sum()) + 1e-9
        self.knots = np.linspace(anchors.min(axis=0), anchors.max(axis=0), _KNOTS)
        self.widths = (np.ptp(anchors, axis=0) + 1e-9) * 2 / (_KNOTS - 1)
        bumps = self._bumps(anchors)
        self.centre = bumps.mean(axis=0)
        self.curves = (bumps - self.centre).T / (bumps.var(axis=0).sum() + 1e-9)

    def times(self, mixtures: Array, pulls: Array) -> Array:
        """The kernel between `mixtures` and the anchors, times `pulls`."""
        squares = mixtures.sum(axis=1, keepdims=True) + self.anchors.sum(axis=1) - 2 * np.sqrt(mixtures) @ self.roots.T
        distances = np.sqrt(3 * np.maximum(squares, 0)) / self.length
        own_curves = (self._bumps(mixtures) - self.centre) @ (self.curves @ pulls)
        return ((1 + distances) * np.exp(-distances)) @ pulls + own_curves

    def _bumps(self, mixtures: Array) -> Array:
        return np.hstack([np.exp(-np.abs(mixtures - knot) / self.widths) for knot in self.knots])


def _pulls(kernel: _Kernel, leftovers: Array) -> Array:
    """The Gaussian process's weights, at the ratio of noise under which each set's leftovers are likeliest."""
    variances, basis = np.linalg.eigh(kernel.times(kernel.anchors, np.eye(len(leftovers))))
    rotated, totals = basis.T @ leftovers, variances + _NOISE_RATIOS[:, None]
    costs = len(leftovers) * np.log((1 / totals) @ rotated**2 + 1e-300) + np.log(totals).sum(axis=1, keepdims=True)
    return basis @ (rotated / totals[costs.argmin(axis=0)].T)
