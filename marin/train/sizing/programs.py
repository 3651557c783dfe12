"""The three programs that a training step runs on its devices, traced without any array being made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from marin.model.sharding import BATCH, rows_over
from marin.train.config import RunSpec
from marin.train.core.scoring import evaluation_losses, rows_per_device
from marin.train.core.update import TrainState, batch_layout, fresh_state, objective_of, update, update_settings
from marin.train.tuning.objective import SCORED, scoring
from marin.train.tuning.spec import method_of


def state_shapes(run: RunSpec, mesh: Mesh | AbstractMesh) -> TrainState:
    """The shape and placement of every array of the run's state."""
    return shapes_on(mesh, lambda: fresh_state(run))


def shapes_on[T](mesh: Mesh | AbstractMesh, function: Callable[..., T], *arguments: Any) -> T:
    """The shape and placement of every array that the function would give on the mesh."""
    with jax.sharding.use_abstract_mesh(_abstract(mesh)):
        result = jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda leaf: _array(leaf.shape, leaf.dtype, mesh, getattr(leaf.sharding, "spec", ())), result)


def lower(program: str, run: RunSpec, mesh: Mesh | AbstractMesh) -> Lowered:
    """The run's "update", "initialisation" or "evaluation", for its platform."""
    state, context = state_shapes(run, mesh), run.model.context
    with jax.sharding.use_abstract_mesh(_abstract(mesh)):
        if program == "update":
            batch = {name: _array(each.shape, each.dtype, mesh, [BATCH]) for name, each in batch_layout(run).items()}
            objective = shapes_on(mesh, lambda model: objective_of(run, lambda: model), state.model)
            traced = update.trace(state, batch, objective, **update_settings(run, mesh.size))
        elif program == "evaluation" and method_of(run):
            shape, layout = (mesh.size * rows_per_device(context), context + 1), batch_layout(run)
            batch = {name: _array(shape, layout[name].dtype, mesh, [BATCH]) for name in SCORED}
            traced = scoring.trace(state.model, batch)
        elif program == "evaluation":
            rows = _array((mesh.size * rows_per_device(context), context), jnp.int32, mesh, rows_over(*BATCH))
            traced = evaluation_losses.trace(state.model, rows, rows, rows)
        else:
            traced = jax.jit(lambda key: fresh_state(run, key=key)).trace(state.training_key)
        return traced.lower(lowering_platforms=("cuda" if run.operation.resources.gpu else "cpu",))


def _array(shape: tuple[int, ...], dtype: Any, mesh: Mesh | AbstractMesh, spec: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def _abstract(mesh: Mesh | AbstractMesh) -> AbstractMesh:
    return mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh
