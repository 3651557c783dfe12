"""The published ways to fit a ladder, to compare the default with.

`sizes` and `targets` have one row for each run: its FLOPs, and its tokens per parameter.
"""

from __future__ import annotations

import itertools

import numpy as np

from marin.errors import MarinError
from marin.scaling.law import Array
from marin.scaling.results import Method

_CHINCHILLA_RUNS = 6  # one more than the form has unknowns
_LEAST_FRONTIER = 3
_HUBER_DELTA = 1e-3  # Hoffmann et al.'s


def standard_losses(method: Method, sizes: Array, losses: Array, targets: Array) -> Array:
    if method.name == "chinchilla" and len(losses) >= _CHINCHILLA_RUNS:
        return _chinchilla(sizes, losses, targets)
    # A law in FLOPs alone describes the frontier of a sweep: the runs that no cheaper one beats.
    frontier = ~((sizes[None, :, 0] <= sizes[:, None, 0]) & (losses[None] < losses[:, None])).any(axis=1)
    if len(np.unique(sizes[frontier, 0])) >= _LEAST_FRONTIER:
        sizes, losses = sizes[frontier], losses[frontier]
    if method.floor is not None:
        if method.floor >= losses.min():
            raise MarinError(
                f"The floor {method.floor:g} is not below the ladder's best loss, {losses.min():.4g}. "
                "Lower it, or use the default method, which needs none."
            )
        return _above_floor(method.floor, sizes, losses, targets)
    floors = np.linspace(0, losses.min(), 500, endpoint=False)
    misfits = np.square(np.log(_above_floor(floors[:, None], sizes, losses, sizes) / losses)).sum(axis=1)
    return _above_floor(floors[misfits.argmin()], sizes, losses, targets)


def _above_floor(floor: float | Array, sizes: Array, losses: Array, targets: Array) -> Array:
    """A least-squares line through ln(L - floor) against ln C."""
    compute, excess = np.log(sizes[:, 0]), np.log(losses - floor)
    centred = compute - compute.mean()
    slope = (centred * excess).sum(axis=-1, keepdims=True) / (centred @ centred)
    return floor + np.exp(excess.mean(axis=-1, keepdims=True) + slope * (np.log(targets[:, 0]) - compute.mean()))


def _chinchilla(sizes: Array, losses: Array, targets: Array) -> Array:
    """E + A/N^a + B/D^b by Huber's loss on ln L, from the best start on a grid of exponents."""
    from scipy.optimize import least_squares, nnls

    centre = np.exp(np.log(sizes).mean(axis=0))

    def terms(exponents: Array, runs: Array) -> Array:
        compute, ratio = (runs / centre).T
        params, tokens = np.sqrt(compute / ratio), np.sqrt(compute * ratio)
        return np.column_stack([np.ones(len(runs)), params ** -exponents[0], tokens ** -exponents[1]])

    def law(unknowns: Array, runs: Array) -> Array:
        return terms(unknowns[3:], runs) @ unknowns[:3]

    starts = []
    for exponents in map(np.array, itertools.product(np.linspace(0.1, 0.8, 8), repeat=2)):
        amplitudes, misfit = nnls(terms(exponents, sizes) / losses[:, None], np.ones(len(losses)))
        starts.append((misfit, [*np.maximum(amplitudes, 1e-6), *exponents]))
    fitted = least_squares(
        lambda unknowns: np.log(law(unknowns, sizes) / losses),
        min(starts)[1],
        bounds=(0, [np.inf, np.inf, np.inf, 2, 2]),
        loss="huber",
        f_scale=_HUBER_DELTA,
    )
    return law(fitted.x, targets)
