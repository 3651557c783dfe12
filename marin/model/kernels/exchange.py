"""Bringing tokens and their chosen experts together when the experts are spread over several devices."""

import math

import jax
import jax.numpy as jnp
from jax import Array

import marin.overrides.levanter  # noqa: F401
from marin.model.kernels import Kernels
from marin.model.kernels.experts import ROW_MULTIPLE, Matrices, run_experts
from marin.model.kernels.rows import Seating, from_slots, queue_places, to_slots
from marin.model.sharding import EXPERT, device_count

# isort: split
# The public `moe_mlp` opens a `shard_map` of its own around this, and the forward pass is already inside one.
from levanter.grug._moe.ep_ragged_all_to_all import RAGGED_REQUIRED_XLA_FLAGS, _moe_mlp_ep_ragged_a2a_local

RAGGED_XLA_FLAGS = RAGGED_REQUIRED_XLA_FLAGS


@jax.named_scope("exchange")
def mix_experts(x: Array, chosen: Array, weights: Array, matrices: Matrices, kernels: Kernels) -> tuple[Array, Array]:
    """The weighted sum of each token's experts, and how many of this device's assignments were dropped.

    x: [token, latent]. chosen, weights: [token, choice]. matrices: those of this device's experts.
    """
    if device_count(EXPERT) > 1:
        if kernels.exchange != "gather":
            exchange = _by_fixed_all_to_all if kernels.exchange == "fixed" else _by_ragged_all_to_all
            return exchange(x, chosen, weights, matrices, kernels)
        matrices = jax.lax.all_gather(matrices, EXPERT, tiled=True)
    return run_experts(x, chosen, weights, matrices, kernels), jnp.zeros((), jnp.int32)


def capacity(assignments: int, devices: int, kernels: Kernels) -> int:
    """How many of its assignments one device can send to each of the others."""
    rows = math.ceil(kernels.capacity_factor * assignments / devices)
    unit = ROW_MULTIPLE // math.gcd(ROW_MULTIPLE, devices)  # which spares the grouped matmul a padded copy
    return min(assignments, rows if rows < 16 * unit else unit * math.ceil(rows / unit))


def _by_fixed_all_to_all(
    x: Array, chosen: Array, weights: Array, matrices: Matrices, kernels: Kernels
) -> tuple[Array, Array]:
    """Send each device a buffer of one size, which all of its experts share.

    Assignments queue for a buffer in the order of their tokens, so whether one is dropped never depends on a later one.
    """
    devices, experts_here = device_count(EXPERT), len(matrices[0])
    room = capacity(chosen.size, devices, kernels)
    destination, expert_there = jnp.divmod(chosen.ravel(), experts_here)
    place, wanted = queue_places(destination, devices)
    slots = devices * room
    seating = Seating.of(jnp.where(place < room, destination * room + place, slots).reshape(chosen.shape), slots)

    def swap(buffers: Array) -> Array:
        return jax.lax.all_to_all(buffers, EXPERT, split_axis=0, concat_axis=0, tiled=True)

    expert_of_slot = expert_there.at[seating.choice_in_slot].get(mode="fill", fill_value=experts_here)
    sent = to_slots(x, seating), expert_of_slot[:, None], seating.by_slot(weights)[:, None]
    outputs = run_experts(swap(sent[0]), swap(sent[1]), swap(sent[2]), matrices, kernels)
    return from_slots(swap(outputs), seating), jnp.sum(jnp.maximum(wanted - room, 0))


def _by_ragged_all_to_all(
    x: Array, chosen: Array, weights: Array, matrices: Matrices, kernels: Kernels
) -> tuple[Array, Array]:
    """Levanter's exchange, which sends no padding."""
    gate, up, down = matrices
    mixed, drops = _moe_mlp_ep_ragged_a2a_local(
        x,
        chosen,
        weights,
        jnp.ones(len(x), bool),
        jnp.concatenate([gate, up], axis=-1),
        down,
        activation_fn=jax.nn.silu,
        num_experts=len(gate) * device_count(EXPERT),
        capacity_factor=kernels.capacity_factor,
        token_sharding_axes=(),
    )
    return mixed.astype(x.dtype), drops.sender_dropped + drops.receiver_dropped
