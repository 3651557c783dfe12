"""The training core, without a store around it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin.model import OptimizerConfig, recipe_shape
from marin.model.balancing import Totals
from marin.model.sharding import BATCH, build_mesh
from marin.train import Operation, RunSpec
from marin.train.core.trainer import updates
from marin.train.core.update import BatchObjective, fresh_state

pytestmark = pytest.mark.slow

SHAPE = dict(layers=1, head_size=8, experts=4, experts_per_token=2, shared_experts=1, context=8, gate_rank=4)
RUN = RunSpec(
    model=recipe_shape(16, vocab_size=50, **SHAPE),
    optimizer=OptimizerConfig(lr=0.03, adam_lr=0.01),
    batch=4,
    steps=20,
    operation=Operation(microbatch_tokens=16),
)
TOKENS = np.random.default_rng(0).integers(50, size=(4, 9), dtype=np.int32)


class Counted(Totals):
    rows: jax.Array


class ChosenRows(BatchObjective):
    """Trains on the rows that the batch marks, and reports how many they are."""

    def weights(self, batch):
        return super().weights(batch) * batch["chosen"][:, None]

    def loss(self, model, batch):
        loss, totals = super().loss(model, batch)
        return loss, Counted(**vars(totals), rows=batch["chosen"].sum())

    def figures(self, totals):
        return super().figures(totals) | {"rows": totals.rows}


def first_update(chosen, order=(0, 1, 2, 3)):
    batch = {"tokens": TOKENS, "segments": 0 * TOKENS, "chosen": np.float32(chosen)}
    with jax.set_mesh(build_mesh(RUN.model)):
        placed = jax.device_put({name: rows[list(order)] for name, rows in batch.items()}, jax.P(BATCH))
        return next(updates(RUN, initial(), lambda state: placed, ChosenRows()))


initial = jax.jit(lambda: fresh_state(RUN))


def test_a_microbatch_without_weight_counts_for_nothing():
    # Microbatches take the rows in turn, so the first order leaves one of them empty and the second does not.
    _, lopsided = first_update([1, 0, 1, 0])
    _, even = first_update([1, 0, 1, 0], order=(0, 2, 1, 3))
    assert lopsided["rows"] == 2
    assert lopsided["grad_norm"] > 0
    assert lopsided == pytest.approx(even, rel=1e-5)


def test_a_batch_without_weight_leaves_everything_finite():
    state, figures = first_update([0, 0, 0, 0])
    assert (figures["loss"], figures["grad_norm"]) == (0, 0)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
