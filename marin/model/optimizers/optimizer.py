"""The recipe's optimizer: MuonH, AdamH and Adam on one schedule.

Levanter's MuonH finds its matrices by their being Haliax layers, and would give these plain arrays Adam.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec

from marin.model.optimizers.optimizer_config import OptimizerConfig
from marin.model.optimizers.packing import Packs, pack, unpack
from marin.model.parameters import Group
from marin.model.sharding import DOMAIN, EXPERT, device_count, place, rows_over, split_axes
from marin.model.transformer import Transformer

# isort: split
from levanter.optim.util import NEWTON_SCHULZ_COEFFICIENTS

# Added to norms before dividing. An expert that gets no tokens has a momentum that decays to nothing.
_TINY = 1e-12


class OptimizerState(NamedTuple):
    """The moments, packed. There is no setting in here, so a run can continue under other settings."""

    muon: optax.TraceState
    adam: optax.ScaleByAdamState  # its count is the number of updates so far


def build_optimizer(config: OptimizerConfig, share_at: Callable[[Any], Array]) -> optax.GradientTransformation:
    """`share_at(count)` is the share of the peak rates after `count` updates."""
    momentum = optax.trace(config.momentum, nesterov=True)
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)

    def init(model: Transformer) -> OptimizerState:
        for_muon, for_adam = _packed(model)
        return OptimizerState(momentum.init(for_muon), adam.init(for_adam))

    def update(gradients: Transformer, state: OptimizerState, model: Transformer) -> tuple[Transformer, OptimizerState]:
        share = share_at(state.adam.count)
        for_muon, for_adam = _packed(gradients)
        if config.max_grad_norm is not None:
            scale = config.max_grad_norm / jnp.maximum(gradient_norm(gradients), config.max_grad_norm)
            for_muon, for_adam = optax.tree.scale(scale, (for_muon, for_adam))
        momenta, muon_state = momentum.update(for_muon, state.muon)
        directions, adam_state = adam.update(for_adam, state.adam)
        for name, stack in momenta.items():
            directions[name] = _orthogonalize_spread(stack, config.newton_schulz_steps, model.kernels.compute_dtype)

        on_sphere = pack(model, Group.MUONH, Group.ADAMH)
        changes = {
            name: _step_on_sphere(on_sphere[name], direction, share * config.lr)
            if name in on_sphere
            else -share * config.adam_lr * direction
            for name, direction in directions.items()
        }
        return unpack(changes, model), OptimizerState(muon_state, adam_state)

    return optax.GradientTransformation(init, update)


def gradient_norm(gradients: Transformer) -> Array:
    """The norm that clipping looks at. In the same `jit` as the update, it is computed only once."""
    return optax.tree.norm(_packed(gradients))


def _packed(tree: Transformer) -> tuple[Packs, Packs]:
    return pack(tree, Group.MUONH), pack(tree, Group.ADAM, Group.ADAMH)


def _norms(matrices: Array) -> Array:
    return jnp.sqrt(jnp.sum(matrices * matrices, axis=(-2, -1), keepdims=True))


def _step_on_sphere(weights: Array, direction: Array, rate: Array) -> Array:
    """The change of the "H" step: move each matrix by `rate` times its norm, and scale it back to that norm."""
    radius = _norms(weights)
    moved = weights - direction * (rate * radius / (_norms(direction) + _TINY))
    return moved * (radius / (_norms(moved) + _TINY)) - weights


@jax.named_scope("newton_schulz")
def _orthogonalize_spread(stack: Array, steps: int, dtype: str) -> Array:
    """Trade a shard of every matrix for a few whole ones, orthogonalise those, and trade back."""
    spec = jax.typeof(stack).sharding.spec
    if stack.ndim == 4:
        # Routed experts, which are spread already. A layer at a time, and in place, bounds the memory.
        def one_layer(index: Array, layers: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(layers, _orthogonalize(layers[index], steps, dtype), index, 0)

        whole = place(stack, PartitionSpec(None, split_axes(EXPERT) or None))
        return place(jax.lax.fori_loop(0, len(stack), one_layer, whole), spec)
    padded = jnp.pad(stack, [(0, -len(stack) % device_count(*DOMAIN)), (0, 0), (0, 0)])
    return place(_orthogonalize(place(padded, rows_over(*DOMAIN)), steps, dtype), spec)[: len(stack)]


def _orthogonalize(stack: Array, steps: int, dtype: str) -> Array:
    """Push the singular values of each of a stack of wide matrices towards 1."""

    def iterate(x: Array, coefficients: Array) -> tuple[Array, None]:
        a, b, c = coefficients
        gram = x @ x.mT
        polynomial = (b * gram + c * (gram @ gram)).astype(dtype)
        return (a * x + polynomial @ x).astype(dtype), None

    coefficients = jnp.asarray(np.resize(NEWTON_SCHULZ_COEFFICIENTS["quintic"], (steps, 3)), jnp.float32)
    start = (stack / (_norms(stack) + _TINY)).astype(dtype)
    return jax.lax.scan(iterate, start, coefficients)[0].astype(stack.dtype)
