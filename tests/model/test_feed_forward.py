import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin.model import Kernels
from marin.model.kernels.exchange import mix_experts
from tests.model.toys import jit, scrambled, toy_shape

pytestmark = pytest.mark.slow

CONFIG = toy_shape(layers=1)


def every_expert_on_every_token(layer, x, bias):
    routed, shared = layer.routed, layer.shared
    scores = x @ routed.router
    is_chosen = jnp.argsort(jnp.argsort(-(scores + bias))) < CONFIG.experts_per_token
    shares = jax.nn.sigmoid(scores) * is_chosen
    latent = x @ routed.to_latent
    latent = latent / jnp.sqrt(jnp.mean(latent**2, axis=-1, keepdims=True) + 1e-5) * routed.latent_gain
    outputs = (jax.nn.silu(latent @ routed.gate) * (latent @ routed.up)) @ routed.down
    mixed = jnp.einsum("te,etl->tl", 2.5 * shares / shares.sum(axis=-1, keepdims=True), outputs)
    return mixed @ routed.from_latent + ((jax.nn.silu(x @ shared.gate) * (x @ shared.up)) @ shared.down).sum(axis=0)


def with_gradients(forward):
    def run(layer, x, bias, cotangent):
        output, pull_back = jax.vjp(lambda layer, x: forward(layer, x, bias), layer, x)
        return output, pull_back(cotangent)

    return jit(run)


dense = with_gradients(every_expert_on_every_token)


@pytest.mark.parametrize("experts", ["blocks", "grouped"])
def test_the_layer_and_its_gradients_match_a_dense_computation_at_any_load(experts):
    sparse = with_gradients(lambda layer, x, bias: layer(x, bias, CONFIG, Kernels(experts=experts))[0])
    layer = jax.tree.map(lambda leaf: leaf[0], scrambled(CONFIG).blocks.feed_forward)
    rng = np.random.default_rng(0)
    x, cotangent = np.float32(rng.normal(size=(2, 101, CONFIG.width)))
    lopsided = [[99, 99, 0, 0, 0, 0], [0, 0, 0, 0, 99, 99], [0, -99, 0, 99, 0, 0]]
    for bias in np.float32([np.zeros(6), *lopsided, *rng.normal(size=(20, 6))]):
        results = (jax.tree.leaves(run(layer, x, bias, cotangent)) for run in (sparse, dense))
        for got, expected in zip(*results, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5 * (1 + abs(expected).max()))


def test_work_does_not_grow_with_the_number_of_experts():
    def rows_multiplied(experts):
        x, matrix = jnp.zeros((4096, 8)), jnp.zeros((experts, 8, 8))
        chosen = jnp.zeros((4096, 2), int)
        program = jax.make_jaxpr(lambda: mix_experts(x, chosen, chosen * 1.0, (matrix,) * 3, Kernels()))()
        return max(step.outvars[0].aval.size // 8 for step in program.eqns if step.primitive.name == "dot_general")

    assert all(8192 <= rows_multiplied(experts) <= 1.25 * 8192 for experts in (4, 16, 64, 256))
