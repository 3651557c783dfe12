"""The card that a Triton kernel is being traced for."""

import jax

from marin.overrides.jax import introduce_to_triton


def triton_target() -> str | None:
    """The card's compute capability, as "9.0". Without a card it is None, and the kernel runs in an interpreter."""
    if jax.default_backend() != "gpu":
        return None
    device = jax.devices()[0]
    introduce_to_triton(device)
    return device.compute_capability
