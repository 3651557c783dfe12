"""The loss of a model on held-out documents, for training's evaluations and for the evaluate step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from marin.data.stored.token_cache import TokenDocuments
from marin.model.network import Network
from marin.model.sharding import BATCH, place, rows_over
from marin.train.core.lanes import on_lanes, scoring_lanes

type Ids = NDArray[np.int32]  # [row, position]

TOKENS_PER_DEVICE = 2048  # in one call: small enough for a CPU's cache, and less than any GPU trains on


@dataclass(frozen=True)
class Windows:
    """Documents packed into rows of context + 1 tokens, as in training.

    A row starts with the last token of the row before, so each token but a document's first is a target once.
    """

    tokens: NDArray[np.int32]
    segments: NDArray[np.int32]

    @classmethod
    def of(cls, documents: TokenDocuments, context: int) -> Windows:
        rows = math.ceil((len(documents.tokens) - 1) / context)
        padding = rows * context + 1 - len(documents.tokens)
        # Each token of padding is a document of its own, and so never a target.
        lengths = np.concatenate([np.diff(documents.offsets), np.ones(padding, np.int64)])
        segments = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        positions = np.arange(rows)[:, None] * context + np.arange(context + 1)
        return cls(np.pad(documents.tokens, (0, padding))[positions], segments[positions])

    def sample(self, tokens: int) -> Windows:
        """About `tokens` tokens at most, from rows spread evenly over the set."""
        rows, width = self.tokens.shape
        wanted = min(rows, math.ceil(tokens / (width - 1)))
        chosen = np.arange(wanted) * rows // wanted
        return Windows(self.tokens[chosen], self.segments[chosen])

    @property
    def targets(self) -> int:
        return int((self.segments[:, 1:] == self.segments[:, :-1]).sum())


def rows_per_device(context: int) -> int:
    return max(1, TOKENS_PER_DEVICE // context)


def rows_per_call(context: int) -> int:
    return jax.sharding.get_mesh().size * rows_per_device(context)


def total_nats(model: Network, windows: Windows, most_tokens: float = math.inf) -> float:
    """The cross-entropy summed over every target, on the ambient mesh. A call is padded to `most_tokens` at most."""
    (rows, width), devices = windows.tokens.shape, jax.sharding.get_mesh().size
    batch = devices * math.ceil(min(rows_per_call(width - 1), most_tokens / (width - 1)) / devices)
    blank = np.broadcast_to(np.arange(width, dtype=np.int32), (-rows % batch, width))  # rows without a target
    all_tokens = np.concatenate([windows.tokens, np.zeros_like(blank)])
    all_segments = np.concatenate([windows.segments - windows.segments[:, :1], blank])
    tokens, segments = all_tokens.reshape(-1, batch, width), all_segments.reshape(-1, batch, width)
    calls = zip(tokens[..., :-1], segments[..., :-1], tokens[..., 1:], strict=True)
    scored = zip(losses_of_each(model, calls), segments[..., 1:] == segments[..., :-1], strict=True)
    return sum((float(losses[is_target].sum()) for losses, is_target in scored), 0.0)


def target_losses(model: Network, tokens: Ids, segments: Ids, targets: Ids) -> NDArray[np.float64]:
    """Each target's cross-entropy. Every rank gives the whole batch and gets the whole result."""
    return np.asarray(evaluation_losses(model, *map(_on_mesh, (tokens, segments, targets))), np.float64)


def losses_of_each(model: Network, batches: Iterable[tuple[Ids, Ids, Ids]]) -> Iterator[NDArray[np.float64]]:
    """The `target_losses` of each batch. It may take a few batches ahead, to keep a CPU's cores busy."""
    if lanes := scoring_lanes(model.shape):
        return (losses.astype(np.float64) for losses in on_lanes(lanes, evaluation_losses, model, batches))
    return (target_losses(model, *batch) for batch in batches)


def first_guesses(model: Network, tokens: Ids, segments: Ids, targets: Ids) -> tuple[np.ndarray, np.ndarray]:
    """As `target_losses`, and whether each target is likelier than every other token."""
    losses, guessed = _guesses(model, *map(_on_mesh, (tokens, segments, targets)))
    return np.asarray(losses, np.float64), np.asarray(guessed)


@jax.jit
def evaluation_losses(model: Network, tokens: Array, segments: Array, targets: Array) -> Array:
    return place(model.token_losses(tokens, segments, targets), PartitionSpec())


@jax.jit
def _guesses(model: Network, tokens: Array, segments: Array, targets: Array) -> tuple[Array, Array]:
    logits = model.logits(tokens, segments)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    own, rivals = (jnp.where(chosen, logits, -jnp.inf).max(axis=-1) for chosen in (is_target, ~is_target))
    return place((jax.nn.logsumexp(logits, axis=-1) - own, own > rivals), PartitionSpec())


def _on_mesh(array: Ids) -> Array:
    sharding = NamedSharding(jax.sharding.get_mesh(), rows_over(*BATCH))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
