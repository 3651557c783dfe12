"""Quantile balancing: choosing experts with a bias, and the bias that evens out their load.

A token's margin for an expert is its biased score less its cut-off, so it is positive for the chosen experts. The
next bias needs a quantile of each expert's margins over the global batch. It is read from a histogram, as
histograms add up over devices and microbatches.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from marin.model.config import ModelConfig
from marin.model.kernels import Kernels
from marin.model.kernels.router import best_experts

# Bins are cut from the float32 format, 8 to each power of two on either side of zero. They narrow towards zero,
# which is where the quantile lies once the load is even.
_SMALLEST_EDGE, _LARGEST_EDGE = np.float32(2**-14), np.float32(2**6)
_BITS_WITHIN_BIN = 20
_FIRST_CODE, _LAST_CODE = (int(edge.view(np.int32)) >> _BITS_WITHIN_BIN for edge in (_SMALLEST_EDGE, _LARGEST_EDGE))
_POSITIVE_EDGES = (np.arange(_FIRST_CODE, _LAST_CODE + 1, dtype=np.int32) << _BITS_WITHIN_BIN).view(np.float32)
_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], _POSITIVE_EDGES])
_BINS = len(_EDGES) - 1
_ZERO_BIN = _BINS // 2


class Routing(eqx.Module):
    """Counts of what the router did. The model's have a leading axis of layers."""

    load: Array  # [expert]: assignments
    margins: Array | None  # [expert, bin]: tokens. None with the user's own router
    dropped: Array  # assignments that found no room


class Totals(eqx.Module):
    """Sums over a batch. Those of microbatches add up to the whole batch's."""

    weight: Array
    cross_entropy_sum: Array
    routing: Routing | None  # None without a router, and the figures about experts are then NaN
    own_sums: dict[str, Array] = eqx.field(default_factory=dict, kw_only=True)  # of the user's terms and figures

    def __add__(self, other: Self) -> Self:
        return jax.tree.map(jnp.add, self, other)

    @property
    def cross_entropy(self) -> Array:
        return self.cross_entropy_sum / jnp.where(self.weight > 0, self.weight, 1)

    @property
    def own_figures(self) -> dict[str, Array]:
        return {name: total / jnp.where(self.weight > 0, self.weight, 1) for name, total in self.own_sums.items()}

    @property
    def expert_imbalance(self) -> Array:
        """The busiest expert's load over an even load, as a mean over the layers."""
        if self.routing is None:
            return jnp.float32(jnp.nan)
        return jnp.mean(self.routing.load.max(axis=-1) / self.routing.load.mean(axis=-1))

    @property
    def dropped_share(self) -> Array:
        if self.routing is None:
            return jnp.float32(jnp.nan)
        return jnp.mean(self.routing.dropped / self.routing.load.sum(axis=-1))


def choose_experts(scores: Array, bias: Array, config: ModelConfig, kernels: Kernels) -> tuple[Array, Array, Array]:
    """From scores [token, expert]: the chosen experts and their weights [token, choice], and the margins' histogram."""
    biased = jax.lax.stop_gradient(scores + bias)
    chosen, cut_off = best_experts(biased, config.experts_per_token, kernels)
    # sigmoid(s) divided by its sum, in a form that still works if every chosen sigmoid rounds to zero.
    weights = jax.nn.softmax(jax.nn.log_sigmoid(_pick(scores, chosen)))
    return chosen, config.routed_scale * weights, _histogram(biased - cut_off)


def _pick(values: Array, chosen: Array) -> Array:
    """The entries of values [token, expert] for the chosen experts. Unlike a gather's, its gradient is no scatter."""
    return jnp.sum(values[:, None, :] * jax.nn.one_hot(chosen, values.shape[-1], dtype=values.dtype), axis=-1)


def next_bias(bias: Array, margins: Array, config: ModelConfig) -> Array:
    """The bias under which each expert would have had an even share of the counted tokens."""
    up_to = jnp.cumsum(margins, axis=-1)
    wanted = up_to[..., -1:] * (1 - config.experts_per_token / config.experts)
    share_of_bin = jnp.clip((wanted - (up_to - margins)) / jnp.maximum(margins, 1e-9), 0, 1)
    # Summed outwards from the middle, so that the wide outer bins cost the narrow ones no precision.
    quantile = jnp.sum((share_of_bin - (np.arange(_BINS) < _ZERO_BIN)) * np.diff(_EDGES), axis=-1) - _SMALLEST_EDGE
    beta = quantile - bias
    return beta.mean(axis=-1, keepdims=True) - beta


@jax.named_scope("histogram")
def _histogram(margins: Array) -> Array:
    experts = margins.shape[-1]
    code = jax.lax.bitcast_convert_type(jnp.abs(margins), jnp.int32) >> _BITS_WITHIN_BIN
    outwards = jnp.clip(code - _FIRST_CODE + 1, 0, _ZERO_BIN)
    cells = jnp.arange(experts) * _BINS + _ZERO_BIN + jnp.where(margins < 0, -outwards, outwards)
    counts = jnp.zeros(experts * _BINS, jnp.int32).at[cells.ravel()].add(1, mode="promise_in_bounds")
    return counts.reshape(experts, _BINS)
