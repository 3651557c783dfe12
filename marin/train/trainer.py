"""One update of the model, and Levanter's trainer around it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int
from levanter.data.dataset import AsyncDataset
from levanter.tracker import NoopTracker, current_tracker
from levanter.trainer import Trainer, TrainerConfig, TrainStepResult
from levanter.trainer_state import TrainerState

import marin.overrides.levanter  # noqa: F401
from marin.model.balancing import Totals
from marin.model.network import Network, create_network
from marin.model.run_optimizer import RunOptimizer
from marin.model.sharding import BATCH, mesh_config
from marin.model.transformer import Transformer
from marin.train.config import RunSpec, count_microbatches
from marin.train.own_code import forget_old_code

FIGURES = ("loss", "grad_norm", "expert_imbalance", "dropped", "lr")

type Batch = Mapping[str, Int[Array, "batch context+1"]]

# Levanter's state holds its optimizer as a static part. The real one is an argument of `update`, so that runs share it.
_NO_OPTIMIZER = optax.identity()


def fresh_state(run: RunSpec, model: Network | None = None, key: Array | None = None) -> TrainerState:
    """The state before the first update, on the ambient mesh. Without `model`, its weights are drawn."""
    model_key, training_key = jax.random.split(jax.random.PRNGKey(run.seed) if key is None else key)
    model = create_network(run.model, model_key, run.operation.kernels) if model is None else model
    state = TrainerState.init(_NO_OPTIMIZER, model, key=training_key)
    opt_state = RunOptimizer.of(run.optimizer, run.steps).init(model)
    # Levanter's counter is weakly typed until it has been saved, which would compile `update` a second time.
    return dataclasses.replace(state, opt_state=opt_state, step=jnp.zeros((), jnp.int32))


def next_token_task(batch: Batch) -> tuple[Array, Array, Array, Array]:
    """Tokens, segments, targets and weights. The first token of a document is not predicted from the one before."""
    tokens, segments = batch["tokens"], batch["segments"]
    weights = (segments[:, 1:] == segments[:, :-1]).astype(jnp.float32)
    return tokens[:, :-1], segments[:, :-1], tokens[:, 1:], weights


def _gradients(model: Network, batch: Batch) -> tuple[Network, Totals]:
    return eqx.filter_grad(lambda model: model.loss(*next_token_task(batch)), has_aux=True)(model)


def _accumulated_gradients(model: Network, batch: Batch, microbatches: int) -> tuple[Network, Totals]:
    if microbatches == 1:
        return _gradients(model, batch)

    def split(rows: Array) -> Array:
        # Every device gives each microbatch some of its own rows, so that no data moves.
        shape = (rows.shape[0] // microbatches, microbatches, rows.shape[1])
        return jax.lax.reshape(rows, shape, out_sharding=PartitionSpec(BATCH, None, None)).swapaxes(0, 1)

    def add(sums: tuple[Network, Totals], piece: Batch) -> tuple[tuple[Network, Totals], None]:
        grads, totals = _gradients(model, piece)
        return (jax.tree.map(lambda total, grad: total + totals.weight * grad, sums[0], grads), sums[1] + totals), None

    pieces = jax.tree.map(split, batch)
    shapes = jax.eval_shape(_gradients, model, jax.tree.map(lambda rows: rows[0], pieces))
    (grads, totals), _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), pieces)
    return jax.tree.map(lambda grad: grad / totals.weight, grads), totals


@functools.partial(jax.jit, static_argnames="microbatches", donate_argnames="state")
def update(state: TrainerState, batch: Batch, *, optimizer: RunOptimizer, microbatches: int) -> TrainStepResult:
    """The compiled training step. Its figures come in one array, in the order of `FIGURES`: one transfer a step."""
    grads, totals = _accumulated_gradients(state.model, batch, microbatches)
    changes, opt_state = optimizer.update(grads, state.opt_state, state.model)
    model = eqx.apply_updates(state.model, changes).rebalanced(totals)
    norm, rate = optimizer.gradient_norm(grads), optimizer.rate(state.step)
    figures = [totals.cross_entropy, norm, totals.expert_imbalance, totals.dropped_share, rate]
    return TrainStepResult(
        loss=totals.cross_entropy,
        new_state=dataclasses.replace(state, model=model, opt_state=opt_state, step=state.step + 1),
        loss_metrics={"figures": jnp.stack(figures)},
        hook_infos=None,
    )


def update_settings(run: RunSpec, devices: int) -> dict[str, Any]:
    """The keyword arguments of `update` for a run."""
    return {"optimizer": RunOptimizer.of(run.optimizer, run.steps), "microbatches": count_microbatches(run, devices)}


class _LatestFigures(NoopTracker):
    """Levanter hands a step's figures only to its tracker."""

    figures: Array

    def log(self, metrics: Mapping[str, Any], *, step: int | None, commit: bool | None = None) -> None:
        if "figures" in metrics:
            self.figures = metrics["figures"]


class _Shifted(AsyncDataset):
    """A dataset without its first `offset` items."""

    def __init__(self, dataset: AsyncDataset, offset: int) -> None:
        super().__init__()
        self.dataset, self.offset = dataset, offset

    def is_finite(self) -> bool:
        return False

    async def async_len(self) -> int:
        return await self.dataset.async_len()

    async def get_batch(self, indices: Sequence[int]) -> Sequence[Any]:
        return await self.dataset.get_batch([index + self.offset for index in indices])


class RunTrainer(Trainer):
    """Levanter's loop and data loader around `update`.

    Its default hooks are left out: their checkpointer overwrites and deletes without regard to the store's leases.
    """

    def __init__(self, run: RunSpec, mesh: Mesh, stop_step: int) -> None:
        forget_old_code(run.optimizer)
        self._mesh = mesh
        self._update = functools.partial(update, **update_settings(run, mesh.size))
        self._latest = _LatestFigures()
        config = TrainerConfig(
            id="marin",
            mesh=mesh_config(),
            use_explicit_mesh_axes=True,
            train_batch_size=run.batch,
            num_train_steps=stop_step,
            log_jaxprs=False,
            log_xla_hlo=False,
            crash_on_nan=False,  # the caller checks the gradient too, and names the step
            crash_on_inf=False,
        )
        with current_tracker(self._latest):
            super().__init__(config, _NO_OPTIMIZER, Transformer.loss, add_default_hooks=False)

    @property
    def device_mesh(self) -> Mesh:
        return self._mesh

    @property
    def _jit_train_step_fn_no_hook(self) -> Callable[..., TrainStepResult]:
        return lambda state, batch, _: self._update(state, *batch)

    def updates(
        self, state: TrainerState, dataset: AsyncDataset, first_sequence: int
    ) -> Iterator[tuple[TrainerState, dict[str, float]]]:
        """The state and the figures after each update. A state is valid only until the next is asked for."""
        with closing(iter(self.data_loader(_Shifted(dataset, first_sequence)))) as batches:
            for info in self.training_steps(state, batches):
                yield info.state, dict(zip(FIGURES, np.asarray(self._latest.figures).tolist(), strict=True))
