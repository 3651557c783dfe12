"""Logits without a cache: for own parts that have no `decode`, and for sequences that have outgrown the context."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from marin.model.network import Network
from marin.model.sharding import BATCH, device_count, rows_over

_TOKENS_PER_DEVICE = 512  # in one call, unless a single row is longer
_NARROWEST_ROW = {"cpu": 32}
_FLASH_BLOCK = 128


def row_width(length: int, context: int) -> int:
    """The width to pad a row to. There are only a few, since each is compiled."""
    narrowest = _NARROWEST_ROW.get(jax.default_backend(), _FLASH_BLOCK)
    return min(context, max(narrowest, 1 << (length - 1).bit_length()))


def rows_at_once(width: int, slots: int) -> int:
    return min(slots, device_count(*BATCH) * max(1, _TOKENS_PER_DEVICE // width))


def padded(sequences: Sequence[Sequence[int]], rows: int, width: int) -> np.ndarray:
    """The sequences as an array. The padding is on the right, where it is not seen."""
    tokens = np.zeros((rows, width), np.int32)
    for row, ids in zip(tokens, sequences, strict=False):
        row[: len(ids)] = ids
    return tokens


def on_devices[T](arrays: T) -> T:
    """Arrays that every rank holds whole, with their rows split over the current mesh."""
    if jax.sharding.get_abstract_mesh().size == 1:
        return arrays  # a compiled call takes them from the host sooner than they could be put there
    sharding = NamedSharding(jax.sharding.get_mesh(), rows_over(*BATCH))

    def split(rows: Any) -> Array:
        return jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)

    return jax.tree.map(split, arrays)


@jax.jit
def all_logits(network: Network, tokens: Array) -> Array:
    return network.logits(tokens, jnp.zeros_like(tokens))


@jax.jit
def logits_at(network: Network, tokens: Array, positions: Array) -> Array:
    """[row, vocabulary], at one position of each row."""
    wanted = jnp.arange(tokens.shape[1]) == positions[:, None]
    return jnp.where(wanted[..., None], all_logits(network, tokens), 0).sum(axis=1)
