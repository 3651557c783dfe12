"""What `rl` minimises: the policy gradient of group-relative advantages, and a penalty for leaving the reference."""

from __future__ import annotations

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from marin.model.balancing import Totals
from marin.model.network import Network
from marin.model.sharding import BATCH, place, rows_over
from marin.train.core.update import Batch
from marin.train.tuning.objective import TuningObjective

_LEAST_SPREAD = 1e-6  # as a share of a group's largest reward. Below it, differences are taken for rounding
_MOST_LOG_RATIO = 20.0  # keeps the estimate of the divergence, and its gradient, finite


def advantages(rewards: np.ndarray) -> np.ndarray:
    """For rewards [group, answer]: by how many standard deviations each lies above its group's mean.

    A group whose rewards are all equal has no signal, and gets zeros.
    """
    largest = np.abs(rewards).max(axis=1, keepdims=True)
    scaled = rewards / np.where(largest > 0, largest, 1)  # so that no finite reward overflows when it is squared
    centred = scaled - scaled.mean(axis=1, keepdims=True)
    return centred / np.maximum(scaled.std(axis=1, keepdims=True), _LEAST_SPREAD)


class PolicyObjective(TuningObjective):
    """Every sampled token counts alike. A batch is used once, by the weights that wrote it, so no ratio is clipped."""

    reference: Network
    beta: Array

    @classmethod
    def of(cls, reference: Network, beta: float) -> Self:
        return cls(reference, np.float32(beta))  # type: ignore[arg-type]

    def loss(self, model: Network, batch: Batch) -> tuple[Array, Totals]:
        columns = self.weights(batch), batch["advantage"][:, 1:], batch["sampled"][:, 1:]
        weights, advantage, sampled = place(columns, rows_over(*BATCH))  # as the network's results are
        own, routing = self.log_probs(model, batch)
        start = jax.lax.stop_gradient(self.log_probs(self.reference, batch)[0])
        # Schulman's estimate of the divergence from the reference, which has no bias and is never negative.
        log_ratio = jnp.minimum(start - own, _MOST_LOG_RATIO)
        divergence = jnp.sum(jnp.expm1(log_ratio) - log_ratio)
        gain = jnp.sum(advantage * own)
        gap = jnp.sum(weights * jnp.abs(own - sampled))
        totals = Totals(weights.sum(), -own.sum(), routing, own_sums={"kl": divergence, "logprob_gap": gap})
        return (self.beta * divergence - gain) / jnp.maximum(totals.weight, 1), totals
