import jax.numpy as jnp
import numpy as np
import pytest

from marin.model import Kernels
from marin.model.balancing import Routing, Totals, choose_experts, next_bias
from tests.model.toys import jit, toy_shape

CONFIG = toy_shape(experts=16)
choose = jit(lambda scores, bias: choose_experts(scores, bias, CONFIG, Kernels()))
rebalance = jit(lambda bias, margins: next_bias(bias, margins, CONFIG))


def lopsided_scores(seed, scale=1.0):
    favour = np.linspace(-2, 2, CONFIG.experts)
    return np.float32(scale * np.random.default_rng(seed).normal(favour, 1, (4096, CONFIG.experts)))


@pytest.mark.parametrize("scale", [0.01, 1, 8])
def test_the_histogram_gives_the_recipes_quantile(scale):
    scores, bias = lopsided_scores(0, scale), np.float32(scale * np.linspace(1, -1, 16))
    cut_off = np.sort(scores + bias)[:, -3:-2]
    beta = np.quantile(scores - cut_off, 1 - 2 / 16, axis=0)
    np.testing.assert_allclose(rebalance(bias, choose(scores, bias)[2]), beta.mean() - beta, atol=0.01 * scale)


def test_balancing_evens_out_the_load():
    bias, imbalances = np.zeros(16, np.float32), []
    for step in range(12):
        chosen, _, margins = choose(lopsided_scores(step), bias)
        load = np.bincount(chosen.ravel(), minlength=16)
        imbalances.append(load.max() / load.mean())
        bias = rebalance(bias, margins)
    assert imbalances[0] > 4
    assert imbalances[-1] < 1.15 and load.min() > 0.85 * load.mean()


def test_the_bias_picks_experts_but_does_not_weigh_them():
    scores, bias = lopsided_scores(0), np.float32([99, 98] + [0] * 14)
    chosen, weights, _ = choose(scores, bias)
    assert (np.sort(chosen) == [0, 1]).all()
    sigmoids = 1 / (1 + np.exp(-np.take_along_axis(scores, np.asarray(chosen), axis=1)))
    np.testing.assert_allclose(weights, 2.5 * sigmoids / sigmoids.sum(axis=1, keepdims=True), rtol=1e-5)


def test_scores_far_below_zero_still_give_weights():
    _, weights, _ = choose(lopsided_scores(0) - 500, np.zeros(16, np.float32))
    np.testing.assert_allclose(weights.sum(axis=1), 2.5, rtol=1e-5)


def test_the_histograms_of_microbatches_add_up_to_the_batchs():
    scores, bias = lopsided_scores(0), np.zeros(16, np.float32)
    halves = [choose(half, bias)[2] for half in np.split(scores, 2)]
    np.testing.assert_array_equal(sum(halves), choose(scores, bias)[2])


def test_totals_add_up_and_report_means():
    def totals(weight, loss, load, dropped):
        routing = Routing(jnp.array([load]), jnp.zeros(1), jnp.array([dropped]))
        return Totals(jnp.float32(weight), jnp.float32(weight * loss), routing)

    both = totals(1, 4.0, [5, 0], 1) + totals(3, 2.0, [1, 2], 1)
    assert (both.cross_entropy, both.expert_imbalance, both.dropped_share) == (2.5, 1.5, 0.25)
    assert totals(0, 4.0, [1, 1], 0).cross_entropy == 0
