"""The training core: a plain loop that takes batches from a source and updates a model against an objective."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import jax
from levanter.data.dataset import AsyncDataset
from levanter.data.loader import DataLoader

from marin.model.network import Network
from marin.model.sharding import BATCH
from marin.overrides.levanter import close_loader
from marin.train.config import RunSpec, TrainConfig
from marin.train.core.lanes import training_lanes
from marin.train.core.own_code import forget_old_code
from marin.train.core.update import (
    NEXT_TOKEN,
    Batch,
    BatchObjective,
    SplitUpdate,
    TrainState,
    update,
    update_settings,
)

_SECONDS_TO_CLOSE = 3

type BatchSource = Callable[[TrainState], Batch]  # it is given the state, so that it can sample from the model
type Figures = dict[str, float]


class Feed:
    """Where a training step's batches and evaluations come from. Every rank has one, and makes the same calls."""

    def batches(self, stage: TrainConfig, first_step: int) -> AbstractContextManager[BatchSource]:
        """The batches of the updates from `first_step` on. Updates count from 1."""
        raise NotImplementedError

    def evaluate(self, model: Network) -> tuple[Figures, Figures]:
        """The loss on each held-out set, of which there must be one, and any other held-out figures."""
        raise NotImplementedError

    def compile_ahead(self, model: Network) -> None:
        """Start to compile what `evaluate` will need, if that can be done beside the first update."""

    def figures(self) -> Figures:
        """What to record of the latest batch, beside the figures of its update."""
        return {}

    def files(self) -> dict[str, bytes]:
        """Files to save in a checkpoint that is made now. The step's output gets those of its last."""
        return {}

    def close(self) -> None:
        """End what the feed has started."""


def updates(
    run: RunSpec, state: TrainState, next_batch: BatchSource, objective: BatchObjective = NEXT_TOKEN
) -> Iterator[tuple[TrainState, dict[str, float]]]:
    """The state and the figures after each update on the ambient mesh, for as long as the caller asks.

    An update reuses the memory of the state before it, so a state is valid only until the next is asked for.
    """
    forget_old_code(run.optimizer, run.objective, objective)
    lanes = training_lanes(run)
    settings = update_settings(run, len(lanes) or jax.sharding.get_mesh().size)
    compiled = SplitUpdate(lanes) if lanes else update
    while True:
        state, figures = compiled(state, next_batch(state), objective, **settings)
        yield state, {name: float(value) for name, value in jax.device_get(figures).items()}


@contextmanager
def batches_of(dataset: AsyncDataset, rows: int, first_row: int) -> Iterator[BatchSource]:
    """A dataset's rows in order, read ahead on a thread. Each rank reads only the rows of its own devices."""
    remaining, mesh = dataset.slice_dataset(first_row), jax.sharding.get_mesh()
    loader = DataLoader(remaining, rows, mesh=mesh, axis_resources={"batch": BATCH}, max_buffered_batches=128)
    batches = iter(loader)
    try:
        yield lambda state: next(batches)
    finally:
        # Closing waits for the read in progress, which Ctrl-C must not do while the store is down.
        closing = threading.Thread(target=close_loader, args=(batches,), daemon=True)
        closing.start()
        closing.join(_SECONDS_TO_CLOSE)
