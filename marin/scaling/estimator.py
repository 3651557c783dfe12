"""Estimates the loss of larger runs, with intervals, from the rungs' losses at one point of their training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from marin.errors import MarinError
from marin.scaling.curves import Curve
from marin.scaling.law import Array, Prediction, Priors, predict_losses
from marin.scaling.results import DEFAULT_REVISION, Z_90, Method
from marin.scaling.standard import standard_losses


@dataclass(frozen=True)
class Estimator:
    """A method and its constants.

    A forecast errs mostly because no law is right, which the ladder cannot show. So beside the spread between the laws
    that fit, the interval's half-width allows `least_width`, and `width_per_drop` of the forecast fall in log loss.
    """

    method: Method = field(default_factory=Method)
    priors: Priors = field(default_factory=Priors)
    least_width: float = 0.015
    width_per_drop: float = 0.125
    revision: int = DEFAULT_REVISION

    @staticmethod
    def of(method: Method, revision: int | None = None) -> Estimator:
        """The method in the revision that a fit recorded, or else in its latest."""
        latest = DEFAULT_REVISION if method.name == "default" else 1
        revision = revision or latest
        if revision > latest:
            raise MarinError(f"This fit was made by revision {revision} of the method {method}. Upgrade Marin.")
        return Estimator(method, Priors(bend=0), least_width=0.01, revision=1) if revision == 1 else Estimator(method)

    def estimate(self, sizes: Array, losses: Array, targets: Array, best_final: float) -> tuple[Array, Array]:
        """The targets' losses, and the half-widths of their 90% intervals in log loss."""
        return self.around(predict_losses(sizes, losses, targets, self.priors, best_final), sizes, losses, targets)

    def around(self, law: Prediction, sizes: Array, losses: Array, targets: Array) -> tuple[Array, Array]:
        """Like `estimate`, for a caller that has already computed the default method's prediction `law`."""
        loss = standard_losses(self.method, sizes, losses, targets) if self.method.is_standard else law.loss
        nearest = np.linalg.norm(np.log(targets[:, None] / sizes[None]), axis=-1).argmin(axis=1)
        drop = np.abs(np.log(losses[nearest] / loss))
        known = Z_90 * np.hypot(law.law_spread, law.noise)
        return loss, np.hypot(known, self.least_width + self.width_per_drop * drop)


def sizes_of(curves: Sequence[Curve]) -> Array:
    """A row (FLOPs, tokens per parameter) for each run."""
    return np.array([(curve.compute, curve.tokens / curve.params) for curve in curves], dtype=float)
