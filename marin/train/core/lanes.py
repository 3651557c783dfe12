"""Using a CPU's cores well for a small model.

XLA spreads each kernel over all the cores. A small model's kernels are so short that the threads mostly wait for each
other, and they spin on cores that other steps could use. A lane is a device with threads of its own. Each lane takes a
piece of the batch through the whole network, so the lanes meet only once in an update.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from marin.basics.machine import usable_cores
from marin.model import ModelConfig
from marin.model.levanter.declared import AnyModel
from marin.model.sharding import build_mesh
from marin.overrides.jax import new_cpu_device
from marin.train.config import Operation, RunSpec

_TINY_PARAMS = 1_000_000  # below this, compiling is a large part of a step, and XLA's threads add little
_MOST_PARAMS = 8_000_000  # each lane has a copy of the weights and of their gradients
_MOST_LANES = 8
_FEWEST_TOKENS = 512  # in a lane's piece of a batch
_XLA_OPTIONS = {
    # These halve the time that a small model's update takes to compile, and it runs as fast.
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_backend_extra_options": ("xla_cpu_disable_new_fusion_emitters", "xla_cpu_disable_loop_unrolling"),
    # YNNPACK multiplies matrices faster than XLA does, but is slower at the sums around them, which it would also take.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}

_threads_of: dict[jax.Device, int] = {}
_compilers = ThreadPoolExecutor(2)


def devices_for(model: AnyModel, operation: Operation) -> Sequence[jax.Device]:
    """The devices of a step's mesh. A tiny model gets one of its own, with a single thread if it asked for one core."""
    if not _may_use_lanes(model, jax.devices(), _TINY_PARAMS):
        return jax.devices()
    return [_device(None, threads=1 if operation.resources.cpu <= 1 else usable_cores())]


def training_lanes(run: RunSpec) -> list[Mesh]:
    """The lanes that share each of the run's batches evenly, or none if the ambient mesh should take it whole."""
    # The user's terms may be statistics of the whole batch, which must not depend on the machine's cores.
    if not isinstance(run.model, ModelConfig) or run.model.own_parts or run.objective:
        return []
    most = min(_cores(run.model), _MOST_LANES, run.batch * run.row_tokens // _FEWEST_TOKENS)
    return _lanes(run.model, max((count for count in range(1, most + 1) if run.batch % count == 0), default=1))


def scoring_lanes(model: AnyModel) -> list[Mesh]:
    """The lanes that take whole batches in turn, or none if the ambient mesh should take them all."""
    return _lanes(model, min(_cores(model), _MOST_LANES))


def on_lanes(lanes: Sequence[Mesh], function: Callable[..., Any], shared: Any, pieces: Iterable[Any]) -> Iterator[Any]:
    """The compiled `function(shared, *piece)` of each piece in order, as NumPy arrays. The lanes work side by side."""
    shared, started = on_host(shared), deque[Any]()
    for number, piece in enumerate(pieces):
        with jax.set_mesh(lanes[number % len(lanes)]):
            started.append(function(shared, *piece))
        if len(started) == 2 * len(lanes):  # so that a lane has its next piece before it needs it
            yield jax.tree.map(np.asarray, started.popleft())
    while started:
        yield jax.tree.map(np.asarray, started.popleft())


def on_host[T](tree: T) -> T:
    """A copy that any lane can read, and that the next update cannot touch."""
    return jax.tree.map(np.array, tree)


def meanwhile(function: Callable[..., object], *arguments: Any) -> None:
    """Call a function on a thread, under the ambient mesh, only to compile it. The real call reports errors."""
    mesh = jax.sharding.get_mesh()

    def call() -> None:
        with jax.set_mesh(mesh):
            function(*arguments)

    _compilers.submit(call)


def _may_use_lanes(model: AnyModel, devices: Sequence[jax.Device], most_params: int) -> bool:
    is_one_cpu = len(devices) == 1 and devices[0].platform == "cpu"
    return is_one_cpu and isinstance(model, ModelConfig) and model.total_params < most_params


def _cores(model: AnyModel) -> int:
    """How many cores the lanes may share: those that the ambient mesh would use."""
    devices = list(jax.sharding.get_mesh().devices.flat)
    if not _may_use_lanes(model, devices, _MOST_PARAMS):
        return 1
    return _threads_of.get(devices[0]) or usable_cores()


def _lanes(model: AnyModel, count: int) -> list[Mesh]:
    cores = _cores(model)
    devices = [_device(number, cores // count) for number in range(count)] if cores > 1 else []
    return [build_mesh(model, devices=[device]) for device in devices]


@functools.cache
def _device(lane: int | None, threads: int) -> jax.Device:
    """The device of a lane, or with None that of a step's own mesh."""
    device = new_cpu_device(threads, _XLA_OPTIONS, asynchronous=lane is not None)
    _threads_of[device] = threads
    return device
