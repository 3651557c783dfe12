"""Starting, loading and saving a run's state. A checkpoint is a part of the step, and holds the run's history too."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from types import TracebackType
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from levanter.checkpoint import load_checkpoint
from upath import UPath

import marin.overrides.levanter  # noqa: F401
from marin import Context
from marin.basics.outages import patiently
from marin.executor.store.storage import storage_for
from marin.model import Kernels
from marin.model.levanter.declared import AnyModel
from marin.model.levanter.hf_weights import load_open_weights
from marin.model.network import Network, create_network
from marin.train.checkpoints.arrays import Share, copy_to_host, write_arrays
from marin.train.config import SLOW_SECONDS, RunSpec, TrainConfig
from marin.train.core.background import Backlog, Errand, pauses
from marin.train.core.devices import on_any_rank
from marin.train.core.update import TrainState, fresh_state
from marin.train.records.history import Run, write_history
from marin.train.records.run_records import FEED, checkpoint_name, checkpoint_steps
from marin.train.weights.stored import StoredWeights, path_of

_SECONDS_BETWEEN_LISTINGS = 10
_SECONDS_AFTER_ERROR = 10
# The copies that wait for the store may take this much of a rank's memory, or be two of any size.
_WAITING_BYTES = 4e9
_MOST_WAITING = 16  # beyond this many, rolling checkpoints are put off however small they are


def first_state(config: TrainConfig, mesh: Mesh) -> TrainState:
    """The state before the run's first update, with drawn weights or with those of the model that it starts from."""
    return new_state(config, first_network(config, mesh) if config.first_weights else None)


def first_network(config: TrainConfig, mesh: Mesh | None = None) -> Network:
    """The model that the run starts from, by default on the ambient mesh."""
    assert config.first_weights is not None
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    return load_model(config.model, config.operation.kernels, config.first_weights.path, mesh)


def new_state(run: RunSpec, model: Network | None = None) -> TrainState:
    """`fresh_state`, compiled so that each device makes only its own part."""
    return _starter(run)(model, np.asarray(jax.random.PRNGKey(run.seed)))


def _starter(run: RunSpec) -> jax.stages.Wrapped:
    # The key is an argument, so that runs which differ in their seed share the compiled code.
    return jax.jit(lambda model, key: fresh_state(run, model, key), donate_argnums=0)


def load_state(run: RunSpec, folder: UPath, mesh: Mesh) -> TrainState:
    """A checkpoint from any mesh, with each array where a new state would have it: on the devices or on the host."""
    layout = _starter(run).lower(None, np.zeros(2, np.uint32)).out_info  # `eval_shape` would forget the host's memory
    return _load(layout, folder, mesh=mesh)


def load_model(config: AnyModel, kernels: Kernels, folder: UPath, mesh: Mesh) -> Network:
    """The network of any stored model, on the ambient `mesh`. A checkpoint's optimizer state is not read."""
    stored = StoredWeights.at(folder, config)
    if stored.hf_shape:
        return load_open_weights(stored.hf_shape, kernels, folder)
    shapes = eqx.filter_eval_shape(create_network, config, jax.random.PRNGKey(0), kernels)
    if stored.own_arrays:
        array_at = stored.open()

        def placed(keys: tuple[Any, ...], blank: jax.ShapeDtypeStruct) -> jax.Array:
            read: Any = array_at(path_of(keys)).read  # a host reads only the layers and experts of its own devices
            return jax.make_array_from_callback(blank.shape, NamedSharding(mesh, blank.sharding.spec), read)

        return jax.tree.map_with_path(placed, shapes)
    return _load(shapes, folder, subpath="model", mesh=mesh)


def _load[T](layout: T, folder: UPath, **options: Any) -> T:
    """Load a checkpoint with Levanter's reader, which waits a quarter of an hour for a bucket.

    Ranks must load together, so only a run of one rank may try again after that.
    """
    load = functools.partial(load_checkpoint, layout, str(folder), **options)
    return patiently(folder, load) if jax.process_count() == 1 else load()


def tracking_id_of(folder: UPath) -> str:
    return _metadata(folder)["tracking_id"]


def write_metadata(folder: UPath, step: int, **fields: Any) -> None:
    """Write the file by which Levanter's reader recognises a checkpoint."""
    metadata = {"step": step, "timestamp": datetime.now().isoformat(), **fields}
    storage_for(str(folder)).write(str(folder / "metadata.json"), json.dumps(metadata).encode())


def write_feed_files(files: Mapping[str, bytes], folder: UPath) -> None:
    for name, content in files.items():
        storage_for(str(folder)).write(str(folder / FEED / name), content)


def _metadata(folder: UPath) -> dict[str, Any]:
    return json.loads((folder / "metadata.json").read_text())


def wait_on_all_ranks(is_busy: Callable[[], bool], ctx: Context) -> None:
    """Wait until no rank is busy. The ranks ask each other repeatedly, since one long collective would time out."""
    for pause in pauses():
        ctx.allow(SLOW_SECONDS)
        if not on_any_rank(is_busy())[0]:
            return
        time.sleep(pause)


class Checkpointer:
    """Saves a step's checkpoints behind the training loop, oldest first, and prunes the rolling ones.

    Every rank makes the same calls. Rank 0 decides when to save: it waits for the others' shares, so it lags the most.
    """

    def __init__(self, config: TrainConfig, ctx: Context, tracking_id: str, committed: Callable[[int], None]) -> None:
        self._config, self._ctx, self._tracking_id, self._committed = config, ctx, tracking_id, committed
        self._kept_steps = config.kept_steps
        self._saved_at = self._asked_at = time.monotonic()
        self._wanted = ctx.wanted_parts
        self._listing = Errand("look for new fork points")
        self._writes = Backlog()
        self._share_bytes = 0

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # A checkpoint that is nearly written is worth a short wait after an error, but not after Ctrl-C.
        self._writes.give_up(after_seconds=_SECONDS_AFTER_ERROR if isinstance(error, Exception) else 0)

    def is_due(self, step: int) -> bool:
        """Whether to save after this update. It raises the error of an earlier save that has failed."""
        waiting, now = self._writes.unfinished(), time.monotonic()
        if self._ctx.rank != 0:
            return False
        if now - self._asked_at >= _SECONDS_BETWEEN_LISTINGS:
            self._asked_at = now
            self._listing.start_if_idle(self._look_for_forks)
        # While the store lags, a rolling checkpoint is put off, and so never holds training up.
        has_room = waiting < _MOST_WAITING and waiting * self._share_bytes < _WAITING_BYTES / 2
        is_time = now - self._saved_at >= self._config.operation.checkpoints.every_seconds
        return self._is_permanent(step) or (is_time and has_room)

    def save(self, state: TrainState, run: Run, files: Mapping[str, bytes] | None = None) -> None:
        """Copy the state to host memory and return. It is committed as a part once every rank has written its share."""
        wait_on_all_ranks(self._is_full, self._ctx)
        share = copy_to_host(state)
        self._share_bytes = share.checkpoint_bytes // self._ctx.world_size
        rolling = not self._is_permanent(run.step)
        self._writes.add(functools.partial(self._write, share, run.copy(), files or {}, rolling))
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        """Wait until every checkpoint is committed."""
        wait_on_all_ranks(lambda: self._writes.unfinished() > 0, self._ctx)

    def _is_full(self) -> bool:
        waiting = self._writes.unfinished()
        return waiting >= 2 and waiting * self._share_bytes >= _WAITING_BYTES

    def _look_for_forks(self) -> None:
        self._wanted = self._ctx.wanted_parts

    def _is_permanent(self, step: int) -> bool:
        return step in self._kept_steps or checkpoint_name(step) in self._wanted

    def _write(self, share: Share, run: Run, files: Mapping[str, bytes], rolling: bool) -> None:
        ctx = self._ctx
        with ctx.part(checkpoint_name(run.step)) as folder:
            write_arrays(share, folder, ctx.rank, ctx.world_size, self._writes.given_up)
            if ctx.rank == 0:
                write_history(run, folder)
                write_feed_files(files, folder)
                write_metadata(folder, run.step, is_temporary=rolling, tracking_id=self._tracking_id)
        self._committed(run.step)
        if ctx.rank == 0:
            self._prune_before(run.step)

    def _prune_before(self, newest: int) -> None:
        for step in checkpoint_steps(self._ctx.parts):
            if step < newest and not self._is_permanent(step) and self._was_rolling(step):
                self._ctx.prune(checkpoint_name(step))

    def _was_rolling(self, step: int) -> bool:
        """Whether a checkpoint was saved as a rolling one.

        A permanent one stays so, even if the settings have changed since.
        """
        return _metadata(self._ctx.parts[checkpoint_name(step)])["is_temporary"]
