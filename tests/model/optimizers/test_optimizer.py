import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import optax
import pytest

from marin import MarinError
from marin.model import AdamW, Optimizer, OptimizerConfig
from marin.model.optimizers.run_optimizer import RunOptimizer, parameter_groups
from tests.model.toys import by_name, jit, scrambled, toy_shape

# isort: split
from levanter.optim.util import zeropower_via_newtonschulz5

pytestmark = pytest.mark.slow

CONFIG = OptimizerConfig(lr=0.04, adam_lr=0.01, beta2=0.97, eps=1e-9, warmup=0.02)
OPTIMIZER = RunOptimizer.of(CONFIG, 100)
MODEL = scrambled(toy_shape())


@jit
def step(model, state, gradients, optimizer):
    changes, state = optimizer.update(gradients, state, model)
    return optax.apply_updates(model, changes), state, optimizer.gradient_norm(gradients)


def first_state(optimizer, model):
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(lambda: optimizer.init(model)))


def norms(matrices):
    return np.linalg.norm(matrices, axis=(-2, -1), keepdims=True)


def test_each_parameter_is_in_the_recipes_group():
    gated_norms = ["embedding_norm", "blocks.attention_norm", "blocks.feed_forward_norm", "final_norm"]
    routed, shared = "blocks.feed_forward.routed", "blocks.feed_forward.shared"
    muonh = [
        *(f"blocks.attention.{name}" for name in ("query", "key", "value", "output")),
        *(f"{experts}.{name}" for experts in (routed, shared) for name in ("gate", "up", "down")),
        *(f"{routed}.{name}" for name in ("to_latent", "from_latent")),
        *(f"{norm}.{name}" for norm in gated_norms for name in ("down", "up")),
    ]
    adam = [
        *("embedding", f"{routed}.router", "blocks.attention.head_gate", f"{routed}.latent_gain"),
        *(f"{norm}.gain" for norm in gated_norms),
        *(f"blocks.{name}_filter.taps" for name in ("attention", "attention.key", "feed_forward")),
    ]
    expected = dict.fromkeys(muonh, "muonh") | dict.fromkeys(adam, "adam") | {"head": "adamh", "bias": "balancing"}
    assert parameter_groups(MODEL) == expected


def newton_schulz(stack):
    """Levanter's, which takes one matrix."""
    return np.vectorize(zeropower_via_newtonschulz5, signature="(m,n)->(m,n)")(stack)


def test_updates_match_the_recipe_parameter_by_parameter():
    model, state, groups = MODEL, first_state(OPTIMIZER, MODEL), parameter_groups(MODEL)
    weights = by_name(MODEL)
    first, second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    # The first gradient is small enough to escape clipping, and the others are not.
    for count, (size, share) in enumerate([(0.01, 0.5), (1, 1), (3, 1 - 0.95 / 98)], start=1):
        gradients = jax.tree.map(lambda leaf, size=size: size * leaf, scrambled(MODEL.shape, seed=count))
        model, state, reported_norm = step(model, state, gradients, OPTIMIZER)

        trained = {name: gradient for name, gradient in by_name(gradients).items() if name != "bias"}
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in trained.values()))
        assert reported_norm == pytest.approx(norm, rel=1e-5) and (norm > 1) == (count > 1)
        for name, gradient in trained.items():
            clipped = gradient / max(norm, 1)
            if groups[name] == "muonh":
                first[name] = 0.95 * first[name] + clipped
                direction = newton_schulz(clipped + 0.95 * first[name])
            else:
                first[name] = 0.9 * first[name] + 0.1 * clipped
                second[name] = 0.97 * second[name] + 0.03 * clipped**2
                direction = first[name] / (1 - 0.9**count) / (np.sqrt(second[name] / (1 - 0.97**count)) + 1e-9)
            if groups[name] == "adam":
                weights[name] = weights[name] - share * 0.01 * direction
            else:
                moved = weights[name] - share * 0.04 * norms(weights[name]) * direction / norms(direction)
                weights[name] = moved * norms(weights[name]) / norms(moved)

    for name, got in by_name(model).items():
        np.testing.assert_allclose(got, weights[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-20, 1e-12, 1, 1e12])
def test_the_h_step_keeps_each_matrixs_norm_whatever_the_gradient(size):
    model, state = MODEL, first_state(OPTIMIZER, MODEL)
    gradients = jax.tree.map(lambda leaf: np.float32(size) * leaf, scrambled(MODEL.shape, seed=1))
    for _ in range(20):
        model, state, _ = step(model, state, gradients, OPTIMIZER)
    before, after = by_name(MODEL), by_name(model)
    for name, group in parameter_groups(MODEL).items():
        if group in ("muonh", "adamh"):
            np.testing.assert_allclose(norms(after[name]), norms(before[name]), rtol=1e-5, err_msg=name)


def test_the_schedule_warms_up_for_one_percent_and_falls_straight_to_five():
    shares = np.asarray(RunOptimizer.of(OptimizerConfig(lr=1, adam_lr=1), 1000).rate(np.arange(1000)))
    np.testing.assert_allclose(shares[:10], np.linspace(0.1, 1, 10), rtol=1e-6)
    np.testing.assert_allclose(shares[9:], np.linspace(1, 0.05, 991), atol=1e-6)


def test_a_run_too_short_to_warm_up_starts_at_the_peak():
    share = RunOptimizer.of(OptimizerConfig(lr=1, adam_lr=1), 20).rate
    assert (share(0), share(19)) == (1, pytest.approx(0.05))


@pytest.mark.parametrize("settings", [CONFIG, AdamW(lr=0.1)])
def test_runs_that_differ_in_rate_or_length_share_a_compiled_step(settings):
    other = dataclasses.replace(settings, lr=0.5, eps=1e-3, warmup=0.3, final_ratio=0.5)
    assert jax.tree.structure(RunOptimizer.of(settings, 100)) == jax.tree.structure(RunOptimizer.of(other, 999))


def foreign_weights(seed):
    """As Levanter's families have them: stacked by layer, with no stated group."""
    rng = np.random.default_rng(seed)
    layers = {"layers.stacked.up": (2, 3, 4), "layers.stacked.bias": (2, 2, 2), "layers.stacked.ln_1": (2, 3)}
    shapes = {"embeddings": (5, 3), "lm_head": (3, 5), **layers}
    return {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}


def test_adamw_trains_any_tree_and_decays_only_its_matrices():
    optimizer, model = RunOptimizer.of(AdamW(lr=0.1, weight_decay=0.5, warmup=0.02), 100), foreign_weights(0)
    groups = parameter_groups(model)
    assert groups == dict.fromkeys(groups, "adam") | {"layers.stacked.up": "muonh", "lm_head": "adamh"}

    state, weights = first_state(optimizer, model), jax.tree.leaves(model)
    first, second = [0] * len(weights), [0] * len(weights)
    for count, rate in enumerate([0.05, 0.1], start=1):
        model, state, _ = step(model, state, foreign_weights(count), optimizer)
        gradients = jax.tree.leaves(foreign_weights(count))
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
        for index, (gradient, group) in enumerate(zip(gradients, groups.values(), strict=True)):
            first[index] = 0.9 * first[index] + 0.1 * gradient / norm
            second[index] = 0.95 * second[index] + 0.05 * (gradient / norm) ** 2
            direction = first[index] / (1 - 0.9**count) / (np.sqrt(second[index] / (1 - 0.95**count)) + 1e-8)
            weights[index] = weights[index] - rate * (direction + 0.5 * weights[index] * (group != "adam"))
    for got, expected in zip(jax.tree.leaves(model), weights, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class Given(Optimizer):
    transformation: Callable

    def build(self, schedule, groups):
        return self.transformation(schedule)


def test_your_own_optimizer_gets_clipped_gradients_and_the_schedule():
    optimizer = RunOptimizer.of(Given(optax.sgd, lr=0.5, warmup=0.02, max_grad_norm=2.0), 100)
    before, slopes = foreign_weights(0), foreign_weights(1)
    after, _, norm = step(before, first_state(optimizer, before), slopes, optimizer)
    assert norm == pytest.approx(np.sqrt(sum(np.sum(slope**2) for slope in slopes.values())), rel=1e-5)
    for name, got in after.items():
        np.testing.assert_allclose(got, before[name] - 0.25 * slopes[name] * 2 / norm, atol=1e-6, err_msg=name)


def test_your_own_optimizer_is_never_given_the_balancing_bias():
    assert set(first_state(RunOptimizer.of(AdamW(lr=0.1), 100), MODEL)[0].mu) == set(by_name(MODEL)) - {"bias"}


@pytest.mark.parametrize(
    ("transformation", "message"),
    [
        (lambda _: "sgd", "Given.build returned a str"),
        (
            lambda _: optax.stateless(lambda slopes, _: {**slopes, "head": slopes["head"][0]}),
            r"\[40\] for head in its up",
        ),
        (
            lambda _: optax.GradientTransformation(lambda _: {}, lambda slopes, *_: (slopes, {"n": 1})),
            "for n in its ne",
        ),
    ],
)
def test_a_broken_optimizer_is_named(transformation, message):
    optimizer = RunOptimizer.of(Given(transformation, lr=0.5), 100)
    with pytest.raises(MarinError, match=message):
        jax.eval_shape(lambda model: optimizer.update(model, optimizer.init(model), model), MODEL)
