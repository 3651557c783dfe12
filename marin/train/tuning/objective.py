"""Post-training's batches, and the log-probabilities of their trained tokens, from which each method makes its loss.

A batch has `tokens`, `segments` and `trained`, each [row, position + 1]. `trained` is 1 on a token that is a target.
Each sequence in a row has a segment of its own, and padding has the segment -1.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from marin.model.balancing import Routing, Totals
from marin.model.network import Network
from marin.model.sharding import BATCH, place
from marin.train.core.scoring import rows_per_device
from marin.train.core.update import Batch, BatchObjective

PADDING = -1
SCORED = ("tokens", "segments", "trained")  # the arrays that every batch has

type HostBatch = Mapping[str, np.ndarray]


def log_probs(model: Network, batch: Batch) -> tuple[Array, Routing | None]:
    """The log-probability of each trained token and 0 for the others, and the experts' load.

    It lines up with `batch["tokens"][:, 1:]`. The load has no margins, so an update leaves the router's bias as it is.
    """
    tokens, segments = batch["tokens"], batch["segments"]
    losses, routing = model.trained_losses(tokens[:, :-1], segments[:, :-1], tokens[:, 1:], batch["trained"][:, 1:] > 0)
    return -losses, routing


class TuningObjective(BatchObjective):
    """The mean cross-entropy of the trained tokens. A subclass makes another loss of their log-probabilities."""

    def weights(self, batch: Batch) -> Array:
        return batch["trained"][..., 1:]

    def log_probs(self, model: Network, batch: Batch) -> tuple[Array, Routing | None]:
        return log_probs(model, batch)

    def loss(self, model: Network, batch: Batch) -> tuple[Array, Totals]:
        each, routing = self.log_probs(model, batch)
        totals = Totals(jnp.sum(self.weights(batch)), -jnp.sum(each), routing)
        return totals.cross_entropy, totals


def on_devices(batch: HostBatch) -> Batch:
    """A batch with its rows spread over the ambient mesh. Every rank gives the whole of it."""
    by_row = NamedSharding(jax.sharding.get_mesh(), PartitionSpec(BATCH))
    return {name: jax.make_array_from_callback(rows.shape, by_row, rows.__getitem__) for name, rows in batch.items()}


def scored(model: Network, batch: HostBatch, progress: Callable[[float], None] | None = None) -> np.ndarray:
    """`log_probs` of any number of rows, without gradients. Every rank gives all rows, and gets all results."""
    (rows, width), devices = batch["tokens"].shape, jax.sharding.get_mesh().size
    at_once = devices * min(rows_per_device(width - 1), -(-rows // devices))
    padded = {
        name: np.pad(batch[name], [(0, -rows % at_once), (0, 0)], constant_values=PADDING if name == "segments" else 0)
        for name in SCORED
    }
    results = []
    for first in range(0, rows, at_once):
        if progress:
            progress(first / rows)
        piece = on_devices({name: each[first : first + at_once] for name, each in padded.items()})
        results.append(np.asarray(scoring(model, piece)))
    return np.concatenate(results)[:rows].astype(np.float64)


@jax.jit
def scoring(model: Network, batch: Batch) -> Array:
    return place(log_probs(model, batch)[0], PartitionSpec())
