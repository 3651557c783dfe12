"""Running tokens through experts that are on this device."""

import jax
import jax.numpy as jnp
from jax import Array

import marin.overrides.levanter  # noqa: F401
from marin.model.kernels import Kernels
from marin.model.kernels.card import triton_target
from marin.model.kernels.rows import Seating, from_slots, queue_places, to_slots

from haliax.nn.ragged_dot import ragged_dot  # isort: skip

ROW_MULTIPLE = 512  # Haliax's grouped matmul pads its rows to this

type Matrices = tuple[Array, Array, Array]  # SwiGLU's gate, up and down


def swiglu(x: Array, matrices: Matrices) -> Array:
    gate, up, down = matrices
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


@jax.named_scope("experts")
def run_experts(x: Array, chosen: Array, weights: Array, matrices: Matrices, kernels: Kernels) -> Array:
    """The weighted sum of each token's experts. x: [token, latent]. chosen, weights: [token, choice].

    A row of padding has no weight, and chooses the expert after the last.
    """
    if kernels.experts == "grouped":
        return _in_groups(x, chosen, weights, matrices)
    return jnp.sum(_in_padded_blocks(x, chosen, matrices) * weights[..., None], axis=1).astype(x.dtype)


def _in_groups(x: Array, chosen: Array, weights: Array, matrices: Matrices) -> Array:
    """Line the assignments up by expert, for Haliax's Triton grouped matmul. It multiplies no row of padding."""
    gate, up, down = matrices
    triton_target()  # Haliax chooses its own tiles and when to interpret, but Pallas must be told of the card
    place, load = queue_places(chosen.ravel(), len(gate))
    first_slot = jnp.append(jnp.cumsum(load) - load, chosen.size)
    seating = Seating.of(first_slot[chosen] + place.reshape(chosen.shape), chosen.size)

    def matmul(rows: Array, matrix_of_expert: Array) -> Array:
        return ragged_dot(rows, matrix_of_expert, load, implementation="triton_tile_map")

    gates, values = jnp.split(matmul(to_slots(x, seating), jnp.concatenate([gate, up], axis=-1)), 2, axis=-1)
    # With the weights applied before the last matmul, their gradient does not need its result to be kept.
    hidden = jax.nn.silu(gates) * values * seating.by_slot(weights)[:, None]
    return from_slots(matmul(hidden.astype(x.dtype), down), seating)


def _in_padded_blocks(x: Array, chosen: Array, matrices: Matrices) -> Array:
    """Pad each expert's rows to whole blocks for one batched matmul. Returns [token, choice, latent].

    On a CPU a grouped matmul costs as much as running every expert on every token. This wastes at most a block
    for each expert, whatever the load.
    """
    tokens, experts = len(x), len(matrices[0])
    chosen = jnp.minimum(chosen, experts - 1)
    takes = jnp.any(chosen[..., None] == jnp.arange(experts), axis=1).astype(jnp.int32)
    queued = jnp.cumsum(takes, axis=0)

    block = block_size(chosen.size, experts)
    blocks = min(chosen.size, (chosen.size + experts * (block - 1)) // block)
    blocks_of_expert = -(-queued[-1] // block)
    end_block = jnp.cumsum(blocks_of_expert)
    expert_of_block = jnp.sum(jnp.arange(blocks)[:, None] >= end_block[:-1], axis=1)

    rows = (end_block - blocks_of_expert) * block + queued - 1
    row_of_choice = jnp.take_along_axis(rows, chosen, axis=1)
    # Padding rows compute token 0 again. Nothing reads them, so no gradient comes from them.
    token_of_row = jnp.zeros(blocks * block, jnp.int32).at[row_of_choice].set(jnp.arange(tokens)[:, None])

    gate, up, down = (matrix[expert_of_block] for matrix in matrices)
    outputs = swiglu(x[token_of_row].reshape(blocks, block, -1), (gate, up, down))
    return outputs.reshape(blocks * block, -1)[row_of_choice]


def block_size(assignments: int, experts: int) -> int:
    """The rows in a block: about a quarter of an even load.

    Smaller blocks copy more matrices, and larger ones pad more.
    """
    return min(max(assignments // (4 * experts) // 8 * 8, 8), 256)
