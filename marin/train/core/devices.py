"""Starting JAX for a step: its compilation cache, its ranks and its mesh."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from gcsfs.retry import is_retriable
from jax.experimental import multihost_utils
from jax.experimental.array_serialization.serialization import BarrierTimeoutError
from jax.sharding import Mesh

from marin import Context, Lost
from marin.basics.user_cache import cache_folder
from marin.errors import MarinError
from marin.model import ModelConfig
from marin.model.kernels.exchange import RAGGED_XLA_FLAGS
from marin.model.levanter.declared import AnyModel
from marin.model.sharding import build_mesh
from marin.overrides.jax import has_started
from marin.overrides.tensorstore import follow_emulator
from marin.train.config import SLOW_SECONDS, Operation
from marin.train.core.lanes import devices_for
from marin.train.core.own_code import admit_parts

# How XLA's and tensorstore's errors begin when a card, a link, another rank or the bucket has failed.
_PASSING_FAULTS = ("UNKNOWN:", "INTERNAL:", "UNAVAILABLE:", "ABORTED:", "CANCELLED:", "DEADLINE_EXCEEDED:")
_XLA_FLAGS = (
    # XLA's other ways to sort and to multiply ask a real card for sizes and timings as they are compiled. Without
    # them, preflight can compile the very program that a run does.
    "--xla_gpu_enable_cub_radix_sort=false",
    "--xla_gpu_enable_triton_gemm=false",
    # Joining the operands of neighbouring matmuls costs more in copies than it saves in launches.
    "--xla_gpu_dot_merger_threshold_mb=0",
)


@contextmanager
def join_ranks(operation: Operation, ctx: Context) -> Iterator[None]:
    """Start JAX, together with the step's other ranks."""
    if operation.resources.gpu:
        _configure_for_gpus(operation, ctx)
    if ctx.world_size == 1:  # only rank 0 would fill it, and a gang must compile together or not at all
        cache_compilations()
    follow_emulator()  # checkpoints go through tensorstore
    if ctx.world_size > 1:
        _start_distributed(ctx)
    if operation.resources.gpu and jax.default_backend() == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise MarinError("This step has GPUs, but JAX finds none. Install jax[cuda13] on the workers.")
    try:
        yield
    except Exception as error:
        if operation.resources.gpu and is_passing_fault(error):
            raise Lost(f"its machines failed: {error}") from error
        raise
    if ctx.world_size > 1:
        jax.distributed.shutdown()


def gpu_environment(operation: Operation) -> dict[str, str]:
    """What XLA must be told before it starts. The user's own settings win."""
    flags = list(_XLA_FLAGS)
    if operation.devices > 1 and operation.kernels.exchange == "ragged":
        # The Marin team runs this all-to-all without CUDA graphs, and without overlapping collectives with compute.
        without = ["--xla_gpu_enable_command_buffer=", "--xla_gpu_enable_latency_hiding_scheduler=false"]
        flags += [*RAGGED_XLA_FLAGS, *without]
    settings = {}
    if not os.environ.get("XLA_CLIENT_MEM_FRACTION"):  # the same setting, and JAX does not start under both names
        settings["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(operation.memory_share)  # as preflight assumes
    if operation.resources.nodes > 1 or operation.card == "GB200":
        # For the Marin team, XLA's default allocator deadlocked and fragmented across a rack.
        settings["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
    settings = {name: os.environ.get(name, value) for name, value in settings.items()}
    return settings | {"XLA_FLAGS": " ".join([*flags, *os.environ.get("XLA_FLAGS", "").split()])}


def memory_limit(device: jax.Device) -> float:
    """The bytes that JAX may take. A CPU states no limit, and `cuda_async` states 0 if it is not to preallocate."""
    return (device.memory_stats() or {}).get("bytes_limit") or math.inf


def is_passing_fault(error: Exception) -> bool:
    """Whether a card, a link, another rank or the bucket failed, so that a restart may well succeed."""
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):  # a failed collective may be either
        return str(error).startswith(_PASSING_FAULTS)
    return isinstance(error, BarrierTimeoutError | TimeoutError) or is_retriable(error)


@contextmanager
def model_mesh(model: AnyModel, operation: Operation) -> Iterator[Mesh]:
    """Make the mesh of all the ranks' devices the ambient one."""
    if isinstance(model, ModelConfig):
        admit_parts(model, operation.kernels)
    mesh = build_mesh(model, operation.domains if jax.process_count() > 1 else 1, devices_for(model, operation))
    with jax.set_mesh(mesh):
        yield mesh


def on_any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether some rank has it set. Every rank must call this, and so it is also a barrier."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def cache_compilations() -> None:
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _configure_for_gpus(operation: Operation, ctx: Context) -> None:
    is_configured = _XLA_FLAGS[0] in os.environ.get("XLA_FLAGS", "")  # by an earlier step of this process
    if has_started() and not is_configured and jax.default_backend() == "gpu":
        ctx.warn(
            "JAX started before this step could set XLA's flags and its share of the card, so a run that passed "
            "preflight may not fit. If your script makes a JAX array as it is imported, the driver holds most of the "
            "card too: make the array inside a function, or with NumPy."
        )
    os.environ.update(gpu_environment(operation))
    # Batches and checkpoints pass through JAX's CPU back end, which JAX_PLATFORMS=cuda would leave out.
    if (platforms := jax.config.jax_platforms) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def _start_distributed(ctx: Context) -> None:
    # JAX would otherwise take SIGTERM for itself, and the executor needs it as the notice of preemption.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        ctx.coordinator,
        num_processes=ctx.world_size,
        process_id=ctx.rank,
        coordinator_bind_address=ctx.coordinator,
        initialization_timeout=SLOW_SECONDS,
        cluster_detection_method="deactivate",  # detection asks cloud metadata services
    )
