"""The compiled training step: the state that it carries, the objective that it minimises, and one update."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from marin.model.balancing import Totals
from marin.model.losses import with_objective
from marin.model.network import Network, create_network, frozen
from marin.model.optimizers.run_optimizer import RunOptimizer
from marin.model.sharding import BATCH
from marin.train.config import RunSpec, count_microbatches
from marin.train.tuning.spec import method_of

type Batch = Mapping[str, Array]  # the first axis of every array is the batch's rows, split over all devices


class TrainState(eqx.Module):
    """All that an update changes. A checkpoint names its arrays by these fields, so they cannot be renamed."""

    step: Array  # how many updates have been made
    model: Network
    opt_state: Any
    training_key: Array


class BatchObjective(eqx.Module):
    """What a kind of training minimises over its batches. A subclass may replace any method.

    This one is for packed text, and takes the network's loss: the next token's, or that of the run's own `Objective`.
    """

    def weights(self, batch: Batch) -> Array:
        """How much each target counts, as [row, position]. No token is predicted from another document's."""
        return (batch["segments"][:, 1:] == batch["segments"][:, :-1]).astype(jnp.float32)

    def loss(self, model: Network, batch: Batch) -> tuple[Array, Totals]:
        """The weighted mean to differentiate, and the sums behind it, which are added up over microbatches.

        The loss must be finite when no target has any weight. To report sums of your own, subclass `Totals`.
        """
        tokens, segments = batch["tokens"], batch["segments"]
        return model.loss(tokens[:, :-1], segments[:, :-1], tokens[:, 1:], self.weights(batch))

    def figures(self, totals: Totals) -> dict[str, Array]:
        """What to record of an update, from the sums over its whole batch. One figure must be called "loss"."""
        return {
            "loss": totals.cross_entropy,
            "expert_imbalance": totals.expert_imbalance,
            "dropped": totals.dropped_share,
            **totals.own_figures,
        }


NEXT_TOKEN = BatchObjective()


def objective_of(run: RunSpec, first_network: Callable[[], Network]) -> BatchObjective:
    """What a run minimises. `first_network` is called only if that needs a frozen copy of the first weights."""
    if (method := method_of(run)) is None:
        return NEXT_TOKEN
    return method.objective(frozen(first_network()) if method.has_reference else None)


def batch_layout(run: RunSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """The arrays of one of a run's batches."""
    sequences = (run.row_sequences,) if run.row_sequences > 1 else ()
    shape, method = (run.batch, *sequences, run.model.context + 1), method_of(run)
    types = dict.fromkeys(("tokens", "segments"), jnp.int32)
    types |= dict.fromkeys(("trained", *method.columns) if method else (), jnp.float32)
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in types.items()}


def fresh_state(run: RunSpec, model: Network | None = None, key: Array | None = None) -> TrainState:
    """The state before the first update, on the ambient mesh. Without `model`, its weights are drawn."""
    model_key, training_key = jax.random.split(jax.random.PRNGKey(run.seed) if key is None else key)
    model = create_network(run.model, model_key, run.operation.kernels) if model is None else model
    model = with_objective(model, run.objective, run.model, training_key)
    opt_state = RunOptimizer.of(run.optimizer, run.steps).init(model)
    return TrainState(jnp.zeros((), jnp.int32), model, opt_state, training_key)


def update_settings(run: RunSpec, devices: int) -> dict[str, Any]:
    """The keyword arguments of `update` for a run."""
    optimizer = RunOptimizer.of(run.optimizer, run.steps, run.schedule)
    return {"optimizer": optimizer, "microbatches": count_microbatches(run, devices)}


@functools.partial(jax.jit, static_argnames="microbatches", donate_argnames="state")
def update(
    state: TrainState,
    batch: Batch,
    objective: BatchObjective = NEXT_TOKEN,
    *,
    optimizer: RunOptimizer,
    microbatches: int,
) -> tuple[TrainState, dict[str, Array]]:
    """The next state, which takes over the memory of `state`, and the figures of this update."""
    grads, totals = _gradients(objective, state.model, batch, microbatches)
    changes, opt_state = optimizer.update(grads, state.opt_state, state.model)
    model = eqx.apply_updates(state.model, changes).rebalanced(totals)
    figures = objective.figures(totals)
    rate = optimizer.applied_rate(state.step, grads, state.opt_state, state.model)
    figures |= {"grad_norm": optimizer.gradient_norm(grads), "lr": rate}
    return dataclasses.replace(state, model=model, opt_state=opt_state, step=state.step + 1), figures


def _gradients(objective: BatchObjective, model: Network, batch: Batch, microbatches: int) -> tuple[Network, Totals]:
    """The gradients and totals of a whole batch. Each microbatch counts by its weight, so the split changes nothing."""
    gradients_of = functools.partial(eqx.filter_grad(objective.loss, has_aux=True), model)
    if microbatches == 1:
        return gradients_of(batch)

    def split(rows: Array) -> Array:
        # Every device gives each microbatch some of its own rows, so that no data moves.
        shape = (rows.shape[0] // microbatches, microbatches, *rows.shape[1:])
        return jax.lax.reshape(rows, shape, out_sharding=PartitionSpec(BATCH)).swapaxes(0, 1)

    def add(sums: tuple[Network, Totals], piece: Batch) -> tuple[tuple[Network, Totals], None]:
        grads, totals = gradients_of(piece)
        return (jax.tree.map(lambda total, grad: total + totals.weight * grad, sums[0], grads), sums[1] + totals), None

    pieces = jax.tree.map(split, batch)
    shapes = jax.eval_shape(gradients_of, jax.tree.map(lambda rows: rows[0], pieces))
    (grads, totals), _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), pieces)
    weight = jnp.where(totals.weight > 0, totals.weight, 1)
    return jax.tree.map(lambda grad: grad / weight, grads), totals
