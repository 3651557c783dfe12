"""What Marin overrides in JAX, to compile Triton kernels for any card, and for a card that is not there."""

from types import SimpleNamespace
from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.pallas.triton import gpu_info


def has_started() -> bool:
    """Whether JAX has read its settings and opened its devices. Every public way to ask would start it."""
    return xla_bridge.backends_are_initialized()


def introduce_to_triton(device: Any) -> None:
    """Add a card to Pallas's short list. It refuses any other, such as an L40S or an RTX 5090."""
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
