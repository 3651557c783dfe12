import jax
import numpy as np
import pytest

from marin.model import Kernels, levanter_model, recipe_shape
from marin.model.network import create_network, frozen
from marin.model.sharding import build_mesh

SHAPES = {
    "recipe": recipe_shape(32, vocab_size=50, layers=1, head_size=8, experts=4, experts_per_token=2, context=16),
    "gpt2": levanter_model("gpt2", vocab_size=50, context=16, hidden_dim=16, num_layers=1, num_heads=4),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_frozen_network_takes_less_memory_and_gives_the_same_losses(shape):
    tokens = np.random.default_rng(0).integers(50, size=(2, 16), dtype=np.int32)
    losses = jax.jit(lambda network: network.trained_losses(tokens, 0 * tokens, tokens[::-1], tokens > 5)[0])
    with jax.set_mesh(build_mesh(shape)):
        network = jax.jit(lambda key: create_network(shape, key, Kernels(compute_dtype="bfloat16")))(jax.random.key(0))
        light = frozen(network)
        assert losses(network).any() and np.array_equal(losses(light), losses(network))
    before, after = (sum(leaf.nbytes for leaf in jax.tree.leaves(each)) for each in (network, light))
    assert after < 0.7 * before
