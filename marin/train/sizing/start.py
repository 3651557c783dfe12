"""Settling a step's kernels as it starts, on the cards that it really got."""

from __future__ import annotations

import functools

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from marin import Context
from marin.basics.formatting import byte_size
from marin.errors import MarinError
from marin.model import Kernels
from marin.model.kernels.checks import KernelCheck, check_kernels, with_plain
from marin.model.levanter.declared import AnyModel
from marin.train.config import RunSpec
from marin.train.core.devices import memory_limit, on_any_rank
from marin.train.sizing.formula import changed, fitted, footprint


def ready_to_train[R: RunSpec](run: R, ctx: Context) -> R:
    """The run as it fits the real cards, with a plain kernel for each fast one that is wrong there.

    Every rank calls this, under the run's mesh. It raises if the plain kernels do not fit.
    """
    room = real_usable_bytes()
    quickest = fitted(run, room)
    failed = _failures(run.model, quickest.operation.kernels)
    if not failed:
        return quickest
    plain = with_plain(run.operation.kernels, [check.name for check in failed])
    safer = changed(run, **{check.name: getattr(plain, check.name) for check in failed})
    fallback = fitted(safer, room)
    room, need = min(room, run.operation.usable_bytes), footprint(fallback).peak(fallback)
    if run.operation.resources.gpu and need > room:
        raise MarinError(
            f"{_describe(failed)} The plain kernel needs about {byte_size(need)} on each card, which has "
            f"{byte_size(room)}, so the run stops here. Update the driver, or choose another kernel in the "
            "operation's kernels, such as attention='xla_flash'."
        )
    ctx.warn(_falling_back(failed))
    # With less memory to spare, the run may have taken a kernel for its loss that has not been checked yet.
    is_checked = fallback.operation.kernels.loss in (quickest.operation.kernels.loss, "plain")
    return fallback if is_checked else ready_to_train(safer, ctx)


def sound_kernels(model: AnyModel, kernels: Kernels, ctx: Context) -> Kernels:
    """The kernels for scoring and sampling, with a plain one for each fast one that is wrong on these cards."""
    if failed := _failures(model, kernels):
        ctx.warn(_falling_back(failed))
    return with_plain(kernels, [check.name for check in failed])


def real_usable_bytes() -> float:
    """What JAX may take on the smallest card of any rank."""
    megabytes = np.float32(min(map(memory_limit, jax.local_devices())) / 1e6)
    return float(np.min(multihost_utils.process_allgather(megabytes) if jax.process_count() > 1 else megabytes)) * 1e6


def _failures(model: AnyModel, kernels: Kernels) -> list[KernelCheck]:
    """The checks that failed on any rank, since all ranks must run the same program."""
    checks = checked_once(model, kernels, jax.sharding.get_mesh())
    anywhere = on_any_rank(*(not check.ok for check in checks)) if checks else []
    return [check for check, failed in zip(checks, anywhere, strict=True) if failed]


@functools.lru_cache(maxsize=16)
def checked_once(model: AnyModel, kernels: Kernels, mesh: Mesh) -> list[KernelCheck]:
    return check_kernels(model, kernels)


def _describe(failed: list[KernelCheck]) -> str:
    found = (f"{check.name}: {'wrong on another rank' if check.ok else check.detail}" for check in failed)
    return f"A FAST KERNEL IS WRONG ON THIS MACHINE ({'; '.join(found)})."


def _falling_back(failed: list[KernelCheck]) -> str:
    return f"{_describe(failed)} This step uses the plain kernel instead, which may be several times slower."
