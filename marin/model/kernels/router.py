"""The router's scores, in float32, and each token's best experts."""

import jax
import jax.numpy as jnp
from jax import Array

from marin.model.kernels import Kernels


def router_scores(x: Array, router: Array, kernels: Kernels) -> Array:
    """The scores [token, expert], from x [token, width] and the float32 router [width, expert]."""
    if kernels.router == "plain" or x.dtype == jnp.float32:
        return jnp.matmul(x.astype(jnp.float32), router, precision="highest")
    return _on_tensor_cores(x, router)


def best_experts(scores: Array, count: int, kernels: Kernels) -> tuple[Array, Array]:
    """The experts with the `count` largest scores, best first, and the next best score: [token, count], [token, 1]."""
    if kernels.router != "plain":
        best, experts = jax.lax.top_k(scores, count + 1)
        return experts[:, :count], best[:, count:]
    # One at a time: on a CPU, `top_k` becomes a sort that takes thirty times as long.
    remaining, choices = scores, []
    for _ in range(count):
        choices.append(jnp.argmax(remaining, axis=-1, keepdims=True))
        remaining = jnp.where(choices[-1] == jnp.arange(scores.shape[-1]), -jnp.inf, remaining)
    return jnp.concatenate(choices, axis=-1), remaining.max(axis=-1, keepdims=True)


@jax.custom_vjp
def _on_tensor_cores(x: Array, router: Array) -> Array:
    """The router as the sum of two bfloat16 matrices, which keeps 16 of its bits. x has no more than bfloat16's."""
    # The compiler may skip a cast to bfloat16 and back, but never `reduce_precision`.
    leading = jax.lax.reduce_precision(router, exponent_bits=8, mantissa_bits=7)
    halves = jnp.concatenate([leading, router - leading], axis=1).astype(x.dtype)
    coarse, fine = jnp.split(jnp.matmul(x, halves, preferred_element_type=jnp.float32), 2, axis=1)
    return coarse + fine


def _backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """The router's gradient, in bfloat16 like every other. Only the choice of experts needs the finer scores."""
    x, router = inputs
    gradient = gradient.astype(x.dtype)
    return gradient @ router.astype(x.dtype).T, jnp.matmul(x.T, gradient, preferred_element_type=router.dtype)


_on_tensor_cores.defvjp(lambda *inputs: (_on_tensor_cores(*inputs), inputs), _backward)
