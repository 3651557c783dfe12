"""Making the user's parts and optimizers safe to run.

JAX reuses what it traced for an equal object. In a notebook, or a worker that outlives its launch, a helper of that
object's class may have been redefined since, and the old code would then train under the new code's key.
"""

import functools

import jax

from marin.executor.worker.shipping import installed_snapshot
from marin.model import Kernels, ModelConfig
from marin.model.part_checks import check_parts

_launch_of: dict[type, str | None] = {}  # in which each class was last used. Code cannot change within one


def admit_parts(model: ModelConfig, kernels: Kernels) -> None:
    """Raise if one of the model's parts leaks or is broken. Call this outside any mesh, before tracing the model."""
    forget_old_code(*model.own_parts.values())
    _check_once(model, kernels, installed_snapshot())


@functools.lru_cache(maxsize=64)
def _check_once(model: ModelConfig, kernels: Kernels, launch: str | None) -> None:
    check_parts(model, kernels)


def forget_old_code(*settings: object) -> None:
    """Call this before tracing anything that uses one of `settings`."""
    launch = installed_snapshot()
    for kind in (type(each) for each in settings if each is not None):
        if not kind.__module__.startswith("marin.") and _launch_of.setdefault(kind, launch) != launch:
            jax.clear_caches()
            _launch_of[kind] = launch
