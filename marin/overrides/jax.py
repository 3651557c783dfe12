"""What Marin overrides in JAX: CPU devices with their own threads, and Triton kernels for any card, present or not."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import jax
from jax._src import compiler, xla_bridge
from jaxlib import xla_client

_own_options: dict[Any, dict[str, Any]] = {}  # by the client of each device that `new_cpu_device` has made
_usual_options: Callable[..., Any] = compiler.get_compile_options


def new_cpu_device(threads: int, options: dict[str, Any], *, asynchronous: bool = True) -> jax.Device:
    """A CPU device with a thread pool of its own. Its programs are compiled with `options`, unless XLA_FLAGS names one.

    JAX's own CPU devices share one pool, whose size is fixed for the life of the process.
    """
    with _variable("PJRT_NPROC", str(threads)), ThreadPoolExecutor(1) as starter:
        starter.submit(_wake_gently)  # the pool's threads inherit this from the one that starts them
        client = starter.submit(xla_client.make_cpu_client, asynchronous, num_devices=1).result()
    flags = os.environ.get("XLA_FLAGS", "")
    _own_options[client] = {name: value for name, value in options.items() if name not in flags}
    compiler.get_compile_options = _compile_options
    return client.devices()[0]


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Set one variable for a while. `mock.patch.dict` would empty the whole environment under the other threads."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _wake_gently() -> None:
    """On Linux, keep this thread from taking the core of one that wakes it, which may have other devices to start."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _compile_options(*arguments: Any, env_options_overrides: Any = None, backend: Any = None, **others: Any) -> Any:
    named = _own_options.get(backend, {}) | (env_options_overrides or {})
    extras = named.pop("xla_backend_extra_options", ())
    options = _usual_options(*arguments, env_options_overrides=named or None, backend=backend, **others)
    if not extras:
        return options
    # Python cannot reach this field, a map at executable_build_options.debug_options. Joined messages are merged.
    entries = (_field(b"\xa2\x1f", _field(b"\x0a", name.encode()) + _field(b"\x12", b"1")) for name in extras)
    added = b"".join(_field(b"\x1a", _field(b"\x1a", entry)) for entry in entries)
    return xla_client.CompileOptions.ParseFromString(options.SerializeAsString() + added)


def _field(tag: bytes, content: bytes) -> bytes:
    """A field of a protocol buffer, of under 128 bytes."""
    return tag + bytes([len(content)]) + content


def has_started() -> bool:
    """Whether JAX has read its settings and opened its devices. Every public way to ask would start it."""
    return xla_bridge.backends_are_initialized()


def introduce_to_triton(device: Any) -> None:
    """Add a card to Pallas's short list. It refuses any other, such as an L40S or an RTX 5090."""
    from jax._src.pallas.triton import gpu_info

    version = device.compute_capability
    known = gpu_info.GpuInfo(gpu_version=None, arch_name=version, compute_capability=int(version.replace(".", "")))
    gpu_info.registry[device.device_kind] = lambda: known


def pretend_to_run_on(device_kind: str, compute_capability: str) -> None:
    """For the rest of this process, tell whoever asks JAX that it runs on that card.

    Marin, Haliax and Levanter choose their kernels and tiles by asking, while they are traced. Without this, a program
    that is compiled for a GPU on another machine is not the one that the GPU would run.
    """
    device = SimpleNamespace(platform="gpu", device_kind=device_kind, compute_capability=compute_capability)
    jax.default_backend = lambda: "gpu"
    jax.devices = lambda *_: [device]
