"""The rehearsal of one run, on each rank of its real gang. Every stage goes through the code that training uses."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import resource
import statistics
import sys
import time
import zlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from marin import Context, MarinError
from marin.basics.formatting import byte_size, plural, quantity
from marin.executor.store.storage import storage_for
from marin.executor.worker.worker import describe
from marin.model.sharding import BATCH
from marin.overrides.tensorstore import kvstore_of
from marin.train.checkpoints.arrays import Share, copy_to_host, write_arrays
from marin.train.checkpoints.state import load_state, new_state, wait_on_all_ranks, write_metadata
from marin.train.config import RunSpec
from marin.train.core.background import Backlog
from marin.train.core.devices import join_ranks, model_mesh, on_any_rank
from marin.train.core.scoring import Windows, rows_per_call, total_nats
from marin.train.core.trainer import updates
from marin.train.core.update import Batch, TrainState, batch_layout, objective_of
from marin.train.monitoring.monitor import PROFILE
from marin.train.monitoring.speed import PROFILED_UPDATES, WARM_UP_UPDATES, card_in_use, profiled, timed, utilisation_of
from marin.train.rehearsal.record import Check, Record
from marin.train.sizing.formula import fitted
from marin.train.sizing.start import checked_once, ready_to_train, real_usable_bytes
from marin.train.tuning.objective import scored
from marin.train.tuning.spec import TuneSpec

_FEWEST_UPDATES, _MOST_UPDATES, _ENOUGH_SECONDS = 3, 50, 10.0  # of timing
_CLIENT_SECONDS = 30
_PART = "checkpoint"


class Rehearsal:
    def __init__(self, run: RunSpec, ctx: Context) -> None:
        self._run, self._ctx, self._record = run, ctx, Record()
        self._numbers = itertools.count()

    def perform(self) -> None:
        run = self._run
        with join_ranks(run.operation, self._ctx):
            with self._stage("gang"):
                self._count_devices()
            with self._stage("storage clients"):
                self._try_clients()
            with model_mesh(run.model, run.operation) as mesh:
                with self._stage("kernels"):
                    self._check_kernels(mesh)
                with self._stage("updates"):
                    state = self._time_updates()
                with self._stage("evaluation"):
                    self._evaluate(state)
                with self._stage("checkpoint"):
                    self._save_and_load(state, mesh)
            with self._stage("memory"):
                self._read_peak()
        self._publish()

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._record.stage = name
        self._publish()
        try:
            yield
        except Exception as error:  # as a `MarinError`, a fault of the machines is reported and not retried
            raise MarinError(describe(error)) from error

    def _publish(self) -> None:
        number = next(self._numbers)
        self._ctx.progress(number, stage=self._record.stage)
        if self._ctx.rank == 0:
            self._record.write(str(self._ctx.logs), number)

    def _note(self, ok: bool, detail: str, name: str | None = None) -> None:
        """Record a check, which passes only if it does on every rank. The detail is rank 0's."""
        (failed,) = on_any_rank(not ok)
        detail = f"It failed on another rank. Rank 0 found: {detail}" if ok and failed else detail
        self._record.checks.append(Check(name or self._record.stage, not failed, detail))

    def _count_devices(self) -> None:
        operation, card = self._run.operation, card_in_use(self._run.operation)
        self._record.card = card.name if card else None
        found = f"{jax.device_count()} x {jax.local_devices()[0].device_kind} on {plural(self._ctx.world_size, 'node')}"
        if operation.resources.gpu and jax.device_count() != operation.devices:
            raise MarinError(f"The run asks for {operation.devices} devices, and got {found}. Check --backend.")
        if card and card.name != operation.card:
            found = f"Warning: the plan assumes {operation.card}, and got {found}. Give --card"
        elif operation.resources.gpu and card is None:
            found = f"Warning: the plan assumes {operation.card}, and got {found}. Unset JAX_PLATFORMS to use the cards"
        self._note(True, f"{found}.")

    def _try_clients(self) -> None:
        """Check both storage clients: fsspec for records, and tensorstore, which finds its own credentials."""
        folder = self._ctx.output / f"rank-{self._ctx.rank}"
        storage = storage_for(str(folder))
        storage.write(str(folder / "from-fsspec"), b"fsspec")
        try:
            files = ts.KvStore.open(kvstore_of(folder)).result(_CLIENT_SECONDS)
            read = files.read("from-fsspec").result(_CLIENT_SECONDS)
            files.write("from-tensorstore", read.value).result(_CLIENT_SECONDS)
        except (ValueError, TimeoutError) as error:
            reason = str(error).partition(" [")[0][:300] or "no answer"  # its source lines follow in brackets
            raise MarinError(
                f"tensorstore cannot use the store, although fsspec can: {reason}. "
                "It takes a user's login, a service account's key or the machine's own account, and not the file of "
                "workload identity federation."
            ) from error
        if storage.read(str(folder / "from-tensorstore")) != b"fsspec":
            raise MarinError("fsspec and tensorstore do not see each other's files. Point both at the same endpoint.")
        self._note(True, "On every rank, fsspec and tensorstore read what the other has written.")

    def _check_kernels(self, mesh: Mesh) -> None:
        """Check the kernels. The later stages then use the quickest settings that fit, without any wrong kernel."""
        checks = checked_once(self._run.model, fitted(self._run, real_usable_bytes()).operation.kernels, mesh)
        for check in checks:
            self._note(check.ok, check.detail, name=f"kernel {check.name}")
        if not checks:
            self._note(True, "The run uses only the plain kernels.")
        self._run = ready_to_train(self._run, self._ctx)

    def _time_updates(self) -> TrainState:
        run, ctx = self._run, self._ctx
        seeds, state = itertools.count(), new_state(run)
        own_batches = run.method.trial_batches(run) if isinstance(run, TuneSpec) else None
        objective = objective_of(run, lambda: jax.tree.map(jnp.copy, state.model))
        results = timed(updates(run, state, own_batches or (lambda state: _random_batch(run, next(seeds))), objective))
        if run.operation.profile and ctx.rank == 0:
            results = profiled(results, ctx.logs / PROFILE)
        untimed, durations = WARM_UP_UPDATES + PROFILED_UPDATES * run.operation.profile, []
        with contextlib.closing(results):
            for count, ((state, figures), seconds) in enumerate(results):  # noqa: B007
                durations += [seconds] if count >= untimed else []
                is_enough = sum(durations) >= _ENOUGH_SECONDS or len(durations) >= _MOST_UPDATES
                if on_any_rank(is_enough and len(durations) >= _FEWEST_UPDATES)[0]:
                    break
        speed = self._record.tokens_per_second = run.batch * run.row_tokens / statistics.fmean(durations)
        self._record.utilisation = utilisation_of(run, speed)
        self._note(
            math.isfinite(figures["loss"]) and math.isfinite(figures["grad_norm"]),
            f"{len(durations)} updates took {quantity(min(durations))} to {quantity(max(durations))} s each. "
            f"The last had a loss of {figures['loss']:.3f} and a gradient norm of {quantity(figures['grad_norm'])}.",
        )
        return state

    def _evaluate(self, state: TrainState) -> None:
        """Score one batch. That is a program of its own, with its own need for memory."""
        model = self._run.model
        shape = rows_per_call(model.context), model.context + 1
        tokens = np.random.default_rng(0).integers(model.vocab_size, size=shape, dtype=np.int32)
        windows = Windows(tokens, np.zeros_like(tokens)).sample(self._run.eval_tokens)
        if isinstance(self._run, TuneSpec):
            trained = np.ones(windows.tokens.shape, np.float32)
            loss = -scored(state.model, {**vars(windows), "trained": trained}).mean()
        else:
            loss = total_nats(state.model, windows, self._run.eval_tokens) / windows.targets
        self._note(math.isfinite(loss), f"The loss is {loss:.3f}, where chance is {math.log(model.vocab_size):.3f}.")

    def _save_and_load(self, state: TrainState, mesh: Mesh) -> None:
        ctx, writes, began = self._ctx, Backlog(), time.perf_counter()

        def write(share: Share) -> None:
            with ctx.part(_PART) as folder:
                write_arrays(share, folder, ctx.rank, ctx.world_size, writes.given_up)
                if ctx.rank == 0:
                    write_metadata(folder, 0)

        share = copy_to_host(state)
        copied = time.perf_counter()
        writes.add(functools.partial(write, share))
        wait_on_all_ranks(lambda: writes.unfinished() > 0, ctx)
        saved = time.perf_counter()
        self._record.checkpoint_bytes, self._record.checkpoint_seconds = share.checkpoint_bytes, saved - began

        checksums = _checksums(share)
        share.pieces.clear()
        jax.tree.map(lambda array: array.delete(), state)  # a run that resumes holds one state too
        loading = time.perf_counter()
        state = jax.block_until_ready(load_state(self._run, ctx.parts[_PART], mesh))
        loaded = time.perf_counter()
        same = _checksums(copy_to_host(state)) == checksums
        self._note(
            same,
            f"{byte_size(share.checkpoint_bytes)} took {quantity(saved - began)} s to save, of which training would "
            f"wait {quantity(copied - began)} s. It loaded in {quantity(loaded - loading)} s, "
            f"{'the same to the bit' if same else 'with other values'}.",
        )
        if ctx.rank == 0:  # so that it goes with the step, even if the driver does not live to clear it away
            ctx.prune(_PART)

    def _read_peak(self) -> None:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        stats = [device.memory_stats() or {} for device in jax.local_devices()]
        device = max(each.get("peak_bytes_in_use", 0) for each in stats)
        host, device = _most_on_any_rank(host, device)
        self._record.peak_bytes = device or host
        detail = f"The fullest process held {byte_size(host)} of its host's memory."
        if device:
            limit = f", of the {byte_size(limit)} that JAX may take" if (limit := stats[0].get("bytes_limit")) else ""
            detail = f"The fullest card held {byte_size(device)}{limit}. {detail}"
        self._note(True, detail)


def _random_batch(run: RunSpec, seed: int) -> Batch:
    """A batch of random tokens.

    Each row is one document and every token is trained, which is the most work. A rank draws only its own rows.
    """
    by_row = NamedSharding(jax.sharding.get_mesh(), PartitionSpec(BATCH))

    def filled(name: str, blank: jax.ShapeDtypeStruct) -> jax.Array:
        def draw(index: tuple[slice, ...] | None) -> np.ndarray:
            own, first_row = by_row.shard_shape(blank.shape), (index[0].start or 0) if index else 0
            if name != "tokens":
                return np.full(own, name == "trained", blank.dtype)
            return np.random.default_rng([seed, first_row]).integers(run.model.vocab_size, size=own, dtype=np.int32)

        return jax.make_array_from_callback(blank.shape, by_row, draw)

    return {name: filled(name, blank) for name, blank in batch_layout(run).items()}


def _checksums(share: Share) -> dict[str, list[int]]:
    return {path: [zlib.crc32(values.tobytes()) for _, values in pieces] for path, pieces in share.pieces.items()}


def _most_on_any_rank(*byte_counts: int) -> list[int]:
    kibibytes = multihost_utils.process_allgather(np.array(byte_counts) // 1024)  # JAX's integers have 32 bits
    return [1024 * int(most) for most in kibibytes.reshape(-1, len(byte_counts)).max(axis=0)]
