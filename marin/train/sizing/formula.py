"""A run's memory by a formula, which takes a second and errs on the high side, and the settings that follow from it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from marin.model import LevanterModel
from marin.model.memory import activation_bytes, evaluation_bytes, levanter_activation_bytes, objective_bytes
from marin.model.network import frozen
from marin.model.sharding import EXPERT, abstract_mesh
from marin.train.config import RunSpec, count_microbatches
from marin.train.core.scoring import TOKENS_PER_DEVICE
from marin.train.sizing.programs import shapes_on, state_shapes
from marin.train.tuning.spec import TuneSpec

_COPIES_OF_LOGITS = 3
_WORKSPACE_BYTES = 300e6  # cuBLAS's scratch, and what the compiler loses to alignment
# A smaller microbatch leaves so much of a card idle that recomputing a larger one is quicker.
_LEAST_MICROBATCH_TOKENS = 8192


@dataclass(frozen=True)
class Footprint:
    """The exact sizes of a run's state, in bytes."""

    weights: int  # on one device
    state: int  # on one device: weights and optimizer
    checkpoint: int
    expert_shards: int
    reference: int = 0  # on one device: post-training's frozen copy of the weights
    held: int = 0  # on one device: what post-training keeps to make its batches

    def peak(self, run: RunSpec) -> int:
        """The estimated most that one device holds at once."""
        return self._training_peak(run) + self.reference + self.held

    def _training_peak(self, run: RunSpec) -> int:
        devices, kernels = run.operation.devices, run.operation.kernels
        microbatches = count_microbatches(run, devices)
        sequences = run.batch // devices // microbatches * run.row_sequences
        sums = self.weights if microbatches > 1 else 0  # of the gradients of the microbatches so far
        own = objective_bytes(run.objective, run.model, kernels, sequences) if run.objective else 0
        optimizer = 2 * self.weights  # gradients and directions
        workspace = int(_WORKSPACE_BYTES) if run.operation.resources.gpu else 0
        if isinstance(run.model, LevanterModel):
            backward = sums + own + self.weights + levanter_activation_bytes(run.model, kernels, sequences)
            return self.state + workspace + max(backward, optimizer)
        gradients = self.weights * np.dtype(kernels.compute_dtype).itemsize // 4
        backward = sums + own + gradients + activation_bytes(run.model, kernels, sequences, self.expert_shards)
        return (
            self.state + workspace + max(backward, optimizer, evaluation_bytes(run.model, kernels, _scored_tokens(run)))
        )

    def scoring_peak(self, run: RunSpec) -> int:
        """The peak of scoring or sampling: no optimizer's state, but a whole row's logits."""
        model, kernels = run.model, run.operation.kernels
        logits = _COPIES_OF_LOGITS * 4 * _scored_tokens(run) * model.vocab_size
        if isinstance(model, LevanterModel):
            return self.weights + logits + levanter_activation_bytes(model, kernels, 1)
        return self.weights + logits + evaluation_bytes(model, kernels, _scored_tokens(run))


def mesh_of(run: RunSpec) -> AbstractMesh:
    operation = run.operation
    return abstract_mesh(run.model, operation.domains, operation.devices // operation.domains)


def footprint(run: RunSpec) -> Footprint:
    mesh = mesh_of(run)
    state = state_shapes(run, mesh)
    weights = _bytes_on_one_device(state.model)
    has_reference = isinstance(run, TuneSpec) and run.method.has_reference
    return Footprint(
        weights=weights,
        state=_bytes_on_one_device(state),
        checkpoint=sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)),
        expert_shards=mesh.shape[EXPERT],
        reference=_bytes_on_one_device(shapes_on(mesh, frozen, state.model)) if has_reference else 0,
        held=run.method.held_bytes(run) if isinstance(run, TuneSpec) else 0,
    )


def fitted[R: RunSpec](run: R, usable_bytes: float = math.inf, sizes: Footprint | None = None) -> R:
    """The run with `recompute="auto"` settled: the quickest settings that fit its card, and `usable_bytes`."""
    if run.operation.kernels.recompute != "auto":
        return run
    if not run.operation.resources.gpu:
        return changed(run, recompute="elementwise")
    sizes, room = sizes or footprint(run), min(usable_bytes, run.operation.usable_bytes)
    return next((each for each in _quickest_first(run) if sizes.peak(each) <= room), changed(run, recompute=True))


def changed[R: RunSpec](run: R, microbatch_tokens: int | None = None, **kernels: Any) -> R:
    operation = dataclasses.replace(
        run.operation,
        kernels=dataclasses.replace(run.operation.kernels, **kernels),
        microbatch_tokens=microbatch_tokens or run.operation.microbatch_tokens,
    )
    return dataclasses.replace(run, operation=operation)


def microbatch_sizes(run: RunSpec) -> list[int]:
    """The microbatch sizes to try, in tokens, from the run's own down to one sequence."""
    rows = run.batch // run.operation.devices
    most = rows // count_microbatches(run, run.operation.devices)
    return [count * run.row_tokens for count in range(most, 0, -1) if rows % count == 0]


def _quickest_first[R: RunSpec](run: R) -> Iterator[R]:
    """The settings to try, quickest first.

    `microbatch_tokens` is an upper bound. Without one, a device takes its whole share of the batch at once.
    """
    sizes = microbatch_sizes(run) if run.operation.microbatch_tokens else [0]
    for tokens in sizes:
        if tokens == sizes[0] or tokens >= _LEAST_MICROBATCH_TOKENS:
            if run.operation.kernels.loss == "fused":
                yield changed(run, tokens, recompute="elementwise", loss="whole")
            yield changed(run, tokens, recompute="elementwise")
    for tokens in sizes:
        yield changed(run, tokens, recompute=True)


def _scored_tokens(run: RunSpec) -> int:
    return max(run.model.context, TOKENS_PER_DEVICE)


def _bytes_on_one_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
