"""The compiled training step: the state that it carries, the objective that it minimises, and one update."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from marin.model.balancing import Totals
from marin.model.losses import with_objective
from marin.model.network import Network, create_network, frozen
from marin.model.optimizers.run_optimizer import RunOptimizer
from marin.model.sharding import BATCH
from marin.train.config import RunSpec, count_microbatches
from marin.train.core.lanes import meanwhile, on_host, on_lanes
from marin.train.tuning.spec import method_of

type Batch = Mapping[str, Array]  # the first axis of every array is the batch's rows, split over all devices
type Gradients = tuple[Network, Totals]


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
    return _applied(state, *_gradients(objective, state.model, batch, microbatches), objective, optimizer)


class SplitUpdate:
    """`update` on a CPU's lanes. Each finds the gradients of some rows, and the ambient mesh applies them."""

    def __init__(self, lanes: list[Mesh]) -> None:
        self._lanes, self._is_first = lanes, True

    def __call__(
        self, state: TrainState, batch: Batch, objective: BatchObjective, *, optimizer: RunOptimizer, microbatches: int
    ) -> tuple[TrainState, dict[str, Array]]:
        columns = [np.split(np.asarray(rows), len(self._lanes)) for rows in batch.values()]
        pieces = [(dict(zip(batch, piece, strict=True)), microbatches) for piece in zip(*columns, strict=True)]
        if self._is_first:
            self._is_first, spare = False, jax.device_put(state, may_alias=False)
            with jax.set_mesh(self._lanes[0]):
                shapes = _piece_gradients.eval_shape(on_host((objective, state.model)), *pieces[0])
            blank = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes)
            meanwhile(_update_from_pieces, spare, [blank] * len(pieces), objective, optimizer)
        gradients = on_lanes(self._lanes, _piece_gradients, (objective, state.model), pieces)
        return _update_from_pieces(state, list(gradients), objective, optimizer)


@functools.partial(jax.jit, static_argnames="microbatches")
def _piece_gradients(given: tuple[BatchObjective, Network], piece: Batch, microbatches: int) -> Gradients:
    return _gradients(*given, piece, microbatches)


@functools.partial(jax.jit, donate_argnames="state")
def _update_from_pieces(
    state: TrainState, pieces: list[Gradients], objective: BatchObjective, optimizer: RunOptimizer
) -> tuple[TrainState, dict[str, Array]]:
    sums = functools.reduce(_add, pieces, jax.tree.map(jnp.zeros_like, pieces[0]))
    return _applied(state, *_mean(sums), objective, optimizer)


def _applied(
    state: TrainState, grads: Network, totals: Totals, objective: BatchObjective, optimizer: RunOptimizer
) -> tuple[TrainState, dict[str, Array]]:
    changes, opt_state = optimizer.update(grads, state.opt_state, state.model)
    model = eqx.apply_updates(state.model, changes).rebalanced(totals)
    figures = objective.figures(totals)
    rate = optimizer.applied_rate(state.step, grads, state.opt_state, state.model)
    figures |= {"grad_norm": optimizer.gradient_norm(grads), "lr": rate}
    return dataclasses.replace(state, model=model, opt_state=opt_state, step=state.step + 1), figures


def _gradients(objective: BatchObjective, model: Network, batch: Batch, microbatches: int) -> Gradients:
    """The gradients and totals of a whole batch. Each microbatch counts by its weight, so the split changes nothing."""
    gradients_of = functools.partial(eqx.filter_grad(objective.loss, has_aux=True), model)
    if microbatches == 1:
        return gradients_of(batch)

    def split(rows: Array) -> Array:
        # Every device gives each microbatch some of its own rows, so that no data moves.
        shape = (rows.shape[0] // microbatches, microbatches, *rows.shape[1:])
        return jax.lax.reshape(rows, shape, out_sharding=PartitionSpec(BATCH)).swapaxes(0, 1)

    pieces = jax.tree.map(split, batch)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradients_of, jax.tree.map(lambda rows: rows[0], pieces)))
    return _mean(jax.lax.scan(lambda sums, piece: (_add(sums, gradients_of(piece)), None), zeros, pieces)[0])


def _add(sums: Gradients, piece: Gradients) -> Gradients:
    grads, totals = piece
    return jax.tree.map(lambda total, grad: total + totals.weight * grad, sums[0], grads), sums[1] + totals


def _mean(sums: Gradients) -> Gradients:
    grads, totals = sums
    weight = jnp.where(totals.weight > 0, totals.weight, 1)
    return jax.tree.map(lambda grad: grad / weight, grads), totals
