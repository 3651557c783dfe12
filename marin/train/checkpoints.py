"""Checkpoints: Levanter's format, committed as parts of the step, with the run's history beside the arrays."""

from __future__ import annotations

import json
import time

import equinox as eqx
import jax
import numpy as np
from jax.experimental.array_serialization.serialization import GlobalAsyncCheckpointManager
from jax.sharding import Mesh
from levanter.checkpoint import load_checkpoint, save_checkpoint
from upath import UPath

import marin.overrides.levanter  # noqa: F401
from marin import Context
from marin.model import Kernels, LevanterModel
from marin.model.levanter.declared import AnyModel
from marin.model.levanter.hf_weights import load_open_weights
from marin.model.network import Network, create_network
from marin.train.background import Errand
from marin.train.config import SLOW_SECONDS, TrainConfig
from marin.train.devices import on_any_rank
from marin.train.history import Run, write_history
from marin.train.open_models import CONFIG_FILE
from marin.train.run_records import checkpoint_name, checkpoint_steps
from marin.train.update import TrainState, fresh_state

_SECONDS_BETWEEN_LISTINGS = 10


def first_state(config: TrainConfig, mesh: Mesh) -> TrainState:
    weights = config.open_weights
    model = load_model(config.model, config.operation.kernels, weights.path, mesh) if weights else None
    # The key is an argument, so that runs which differ in their seed share the compiled code.
    start = jax.jit(lambda model, key: fresh_state(config, model, key), donate_argnums=0)
    return start(model, np.asarray(jax.random.PRNGKey(config.seed)))


def load_state(config: TrainConfig, folder: UPath, mesh: Mesh) -> TrainState:
    return load_checkpoint(eqx.filter_eval_shape(fresh_state, config), str(folder), mesh=mesh)


def load_model(config: AnyModel, kernels: Kernels, folder: UPath, mesh: Mesh) -> Network:
    """The network of a checkpoint, without its optimizer state, or of a Hugging Face folder, on the ambient `mesh`."""
    if isinstance(config, LevanterModel) and (folder / CONFIG_FILE).exists():
        return load_open_weights(config, kernels, folder)
    shapes = eqx.filter_eval_shape(create_network, config, jax.random.PRNGKey(0), kernels)
    return load_checkpoint(shapes, str(folder), subpath="model", mesh=mesh)


def tracking_id_of(folder: UPath) -> str:
    return json.loads((folder / "metadata.json").read_text())["tracking_id"]


class Checkpointer:
    """Saves a step's checkpoints and prunes the rolling ones."""

    def __init__(self, config: TrainConfig, ctx: Context, tracking_id: str) -> None:
        self._config, self._ctx, self._tracking_id = config, ctx, tracking_id
        self._kept_steps = config.kept_steps
        self._saved_at = self._asked_at = time.monotonic()
        self._wanted = ctx.wanted_parts
        self._listing = Errand("look for new fork points")

    def is_due(self, step: int) -> bool:
        now = time.monotonic()
        if self._ctx.rank == 0 and now - self._asked_at >= _SECONDS_BETWEEN_LISTINGS:
            self._asked_at = now
            self._listing.start_if_idle(self._look_for_forks)
        return self._is_permanent(step) or now - self._saved_at >= self._config.operation.checkpoints.every_seconds

    def _look_for_forks(self) -> None:
        self._wanted = self._ctx.wanted_parts

    def _is_permanent(self, step: int) -> bool:
        return step in self._kept_steps or checkpoint_name(step) in self._wanted

    def save(self, state: TrainState, run: Run) -> None:
        ctx, step = self._ctx, run.step
        ctx.allow(SLOW_SECONDS)
        # By default, the first rank to finish writing would wait only five minutes for the last.
        manager = GlobalAsyncCheckpointManager(timeout_secs=SLOW_SECONDS)
        with ctx.part(checkpoint_name(step)) as folder:
            metadata = {"tracking_id": self._tracking_id}
            rolling = not self._is_permanent(step)
            save_checkpoint(state, step, str(folder), manager, is_temporary=rolling, metadata=metadata)
            manager.wait_until_finished()
            if ctx.rank == 0:
                write_history(run, folder)
            on_any_rank(True)  # rank 0 commits the part, once every rank has written its shards
        if ctx.rank == 0:
            self._prune_before(step)
        self._saved_at = time.monotonic()

    def _prune_before(self, newest: int) -> None:
        for step in checkpoint_steps(self._ctx.parts):
            if step < newest and not self._is_permanent(step) and self._was_rolling(step):
                self._ctx.prune(checkpoint_name(step))

    def _was_rolling(self, step: int) -> bool:
        """The policy may have changed since: what was saved as permanent stays so."""
        return json.loads((self._ctx.parts[checkpoint_name(step)] / "metadata.json").read_text())["is_temporary"]
