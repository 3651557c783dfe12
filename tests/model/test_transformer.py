import jax
import numpy as np
import pytest

from marin.model import recipe_shape
from marin.model.parameters import list_parameters
from marin.model.transformer import Transformer
from tests.model import reference
from tests.model.toys import by_name, jit, loss_and_gradients, scrambled, toy_batch, toy_shape

pytestmark = pytest.mark.slow

# Layers 4 and 6 are global, and they use two of the four stored KV heads.
DEEP = toy_shape(layers=6, heads=8, local_kv_heads=4, global_kv_heads=2)
DENSE = (toy_shape(dense=True), recipe_shape(1024, dense=True))
logits = jit(Transformer.logits)


@pytest.mark.parametrize(
    "config",
    [*map(recipe_shape, (768, 1024, 1536, 2048, 6144)), DEEP, toy_shape(shared_experts=0, latent_width=5), *DENSE],
    ids=lambda config: f"{config.width}x{config.layers}",
)
def test_the_formulas_count_the_model_that_is_built(config):
    model = jax.eval_shape(lambda: Transformer.create(config, jax.random.key(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == config.total_params

    active = 0
    for parameter, leaf in list_parameters(model.blocks).items():
        if parameter.name.endswith(("routed.gate", "routed.up", "routed.down")):
            active += leaf.size // config.experts * config.experts_per_token
        elif not any(word in parameter.name for word in ("norm", "filter", "gain", "head_gate")):
            active += leaf.size
    assert active == config.active_params


def test_initial_weights():
    weights = by_name(jit(lambda key: Transformer.create(toy_shape(), key))(jax.random.key(0)))
    drawn = []
    for name, array in weights.items():
        if name.endswith("gain"):
            assert (array == 1).all()
        elif name.endswith("taps"):
            assert (array[:, 0] == 1).all() and not array[:, 1:].any()
        elif name.endswith(("head_gate", "bias")):
            assert not array.any()
        else:
            drawn.append(array.ravel() / (0.5 / 16**0.5))
    assert len({array[0] for array in drawn}) == len(drawn)
    normal = np.concatenate(drawn)
    assert normal.std() == pytest.approx(0.9866, rel=0.02)  # that of a normal cut at three sigma
    assert 2.9 < abs(normal).max() <= 3


def test_logits_match_a_plain_reading_of_the_recipe():
    model, (tokens, segments, _, _) = scrambled(DEEP), toy_batch(DEEP)
    expected = reference.logits(by_name(model), DEEP, tokens, segments)
    np.testing.assert_allclose(logits(model, tokens, segments), expected, atol=2e-4)


def test_no_position_sees_the_future_or_another_document():
    model, (tokens, segments, _, _) = scrambled(DEEP), toy_batch(DEEP)
    before = logits(model, tokens, segments)
    for row, position in np.ndindex(tokens.shape):
        edited = tokens.copy()
        edited[row, position] = (edited[row, position] + 1) % DEEP.vocab_size
        changed = np.any(logits(model, edited, segments) != before, axis=-1)
        may_see = np.zeros_like(changed)
        may_see[row, position:] = segments[row, position:] == segments[row, position]
        np.testing.assert_array_equal(changed, may_see)


def test_the_loss_and_every_gradient_match_the_plain_reading():
    config = toy_shape()
    model, batch = scrambled(config), toy_batch(config)
    loss, totals, gradients = jit(loss_and_gradients)(model, batch)

    def plain_losses(weights):
        return [np.average(part, weights=batch[3]) for part in reference.token_losses(weights, config, *batch[:3])]

    weights = by_name(model)
    cross_entropy, z_loss = plain_losses(weights)
    assert totals.cross_entropy == pytest.approx(cross_entropy, abs=1e-5)
    assert loss == pytest.approx(cross_entropy + z_loss, abs=1e-5)
    assert (totals.routing.load.sum(axis=1) == batch[0].size * config.experts_per_token).all()

    rng = np.random.default_rng(2)
    for name, gradient in by_name(gradients).items():
        nudge = 1e-7 * rng.normal(size=gradient.shape)
        rise = sum(plain_losses(weights | {name: weights[name] + nudge})) - cross_entropy - z_loss
        assert np.sum(gradient * nudge) * 1e7 == pytest.approx(rise * 1e7, rel=1e-3, abs=1e-5), name
        assert gradient.any() == (name != "bias")


def test_huge_attention_scores_do_not_overflow():
    config = toy_shape(layers=1, query_scale=200.0)
    assert np.isfinite(logits(scrambled(config), *toy_batch(config)[:2])).all()
