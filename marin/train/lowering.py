"""Lowering a run's training step on its real mesh, to read the sizes of its state."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from marin.model import LevanterModel
from marin.model.memory import activation_bytes, evaluation_bytes, levanter_activation_bytes
from marin.model.sharding import BATCH, EXPERT, abstract_mesh
from marin.train.config import RunSpec, count_microbatches
from marin.train.scoring import TOKENS_PER_DEVICE
from marin.train.update import fresh_state, update, update_settings

_COPIES_OF_LOGITS = 3


@dataclass(frozen=True)
class Footprint:
    """The sizes of a run's state, in bytes, read from the arrays of its lowered step."""

    weights: int  # on one device
    state: int  # on one device: weights and optimizer
    checkpoint: int
    expert_shards: int

    def peak(self, run: RunSpec) -> int:
        """The estimated most that one device holds at once."""
        devices, kernels = run.operation.devices, run.operation.kernels
        microbatches = count_microbatches(run, devices)
        sequences = run.batch // devices // microbatches
        gradients = self.weights * min(microbatches, 2)  # one microbatch's, and the sum so far
        optimizer = 2 * self.weights  # gradients and directions
        if isinstance(run.model, LevanterModel):
            return self.state + max(gradients + levanter_activation_bytes(run.model, kernels, sequences), optimizer)
        backward = gradients + activation_bytes(run.model, kernels, sequences, self.expert_shards)
        return self.state + max(backward, optimizer, evaluation_bytes(run.model, kernels))

    def scoring_peak(self, run: RunSpec) -> int:
        """Without the optimizer's state, but with a row's logits, which cloze tasks and samples hold whole."""
        model, kernels = run.model, run.operation.kernels
        logits = _COPIES_OF_LOGITS * 4 * max(model.context, TOKENS_PER_DEVICE) * model.vocab_size
        if isinstance(model, LevanterModel):
            return self.weights + logits + levanter_activation_bytes(model, kernels, 1)
        return self.weights + logits + evaluation_bytes(model, kernels)


def lower(run: RunSpec) -> Footprint:
    """Lower the real training step for the run's platform and mesh. Nothing is compiled or allocated."""
    operation = run.operation
    if operation.kernels.attention == "gpu_fa4_cute":  # it cannot be traced without its GPU
        kernels = dataclasses.replace(operation.kernels, attention="xla_flash")
        run = dataclasses.replace(run, operation=dataclasses.replace(operation, kernels=kernels))
    mesh = abstract_mesh(run.model, operation.domains, operation.devices // operation.domains)
    with jax.sharding.use_abstract_mesh(mesh):
        state = jax.eval_shape(lambda: fresh_state(run))
        by_row = NamedSharding(mesh, PartitionSpec(BATCH, None))
        rows = jax.ShapeDtypeStruct((run.batch, run.model.context + 1), jnp.int32, sharding=by_row)
        traced = update.trace(state, {"tokens": rows, "segments": rows}, **update_settings(run, mesh.size))
        traced.lower(lowering_platforms=("cuda" if operation.resources.gpu else "cpu",))
    return Footprint(
        weights=_bytes_on_one_device(state.model, mesh),
        state=_bytes_on_one_device(state, mesh),
        checkpoint=sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)),
        expert_shards=mesh.shape[EXPERT],
    )


def _bytes_on_one_device(tree: Any, mesh: AbstractMesh) -> int:
    whole = NamedSharding(mesh, PartitionSpec())
    return sum(
        math.prod((leaf.sharding or whole).shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
