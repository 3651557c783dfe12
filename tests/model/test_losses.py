"""The user's own loss terms, routers and objectives. test_sharding.py spreads them over devices."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin import MarinError
from marin.model import AdamW, Kernels, Objective, Output, Router, levanter_model
from marin.model.losses import RunningHead
from marin.model.optimizers.run_optimizer import parameter_groups
from marin.model.part_checks import check_parts
from marin.model.sharding import abstract_mesh
from marin.train import RunSpec
from marin.train.sizing.formula import fitted, footprint
from marin.train.sizing.programs import lower, state_shapes
from tests.model.toys import Mixing, SecondToken, Tilted, by_name, jit, scrambled, toy_batch, toy_shape

pytestmark = pytest.mark.slow

ROUTED = toy_shape(router=Tilted())


@dataclass(frozen=True)
class Choosing(Router):
    choose: Callable

    def __call__(self, weights, x, scores, layer):
        return self.choose(scores, layer.best_experts(scores), scores[..., :2])


@dataclass(frozen=True)
class Minimising(Objective):
    loss: Callable

    def forward_flops(self, shape):
        return 0

    def __call__(self, weights, states, head):
        return self.loss(states, head)


def run_of(model, objective=None):
    return RunSpec(model=model, optimizer=AdamW(lr=0.01), batch=4, steps=20, objective=objective)


def test_the_loss_is_the_objective_plus_every_layers_term_and_the_recorded_one_is_the_next_tokens():
    def shifted(states, head):
        second = jnp.take_along_axis(jax.nn.log_softmax(head.logits(states)), head.ahead(2)[0][..., None], -1)[..., 0]
        return Output(-second, loss=5.0, figures={"usual": head.next_token_loss - head.loss(states, head.targets)})

    def choose(scores, best, gates):
        return Output((best, gates), loss=jnp.array([1.0, 3.0]), figures={"one": 1})

    model = scrambled(toy_shape(router=Choosing(choose)), objective=Minimising(shifted))
    tokens, segments, targets, weights = batch = toy_batch(model.shape)
    (loss, totals), logits = jit(lambda model: (model.loss(*batch), model.logits(tokens, segments)))(model)

    def mean_loss(wanted):
        return -np.average(np.take_along_axis(jax.nn.log_softmax(logits), wanted[..., None], -1)[..., 0], None, weights)

    objective = mean_loss(np.pad(targets[:, 1:], [(0, 0), (0, 1)])) + 5
    terms = 2 * np.average([1, 3], weights=weights.sum(axis=1))  # two layers
    assert totals.cross_entropy == pytest.approx(mean_loss(targets), rel=1e-5)
    assert loss == pytest.approx(objective + terms, rel=1e-5)
    expected = {"objective/loss": objective, "objective/usual": 0, "router/loss": terms, "router/one": 1}
    assert jax.tree.map(float, totals.own_figures) == pytest.approx(expected, rel=1e-5)


def test_a_token_ahead_counts_only_inside_its_document_and_its_sequence():
    text, documents = np.arange(10, 18)[None], np.array([[0, 0, 0, 1, 2, 2, 2, 2]])
    weights = np.float32(documents[:, 1:] == documents[:, :-1])
    head = RunningHead(ROUTED, text[:, :-1], documents[:, :-1], text[:, 1:], weights, None, None, None)
    counted = {distance: np.asarray(jnp.multiply(*head.ahead(distance)))[0].tolist() for distance in (1, 2, 3, 9)}
    assert counted == {
        1: [11, 12, 0, 0, 15, 16, 17],
        2: [12, 0, 0, 0, 16, 17, 0],
        3: [0, 0, 0, 0, 17, 0, 0],
        9: [0] * 7,
    }


def test_a_routers_weights_count_in_the_model_and_an_objectives_only_in_the_runs_flops():
    recipe, run = toy_shape(), run_of(ROUTED, SecondToken())
    model = scrambled(ROUTED)
    assert model.bias is None
    assert sum(array.size for array in by_name(model).values()) == ROUTED.total_params
    assert ROUTED.active_params - recipe.active_params == 2 * 16 * 6
    assert run.total_flops / run.total_tokens - recipe.flops_per_token == 6 * (2 * 16 * 6 + 16 * (16 + 40))


def test_an_objective_trains_with_one_of_levanters_models_on_a_mesh():
    sizes = dict(hidden_dim=16, intermediate_dim=16, num_layers=1, num_heads=2, num_kv_heads=2)
    run = run_of(levanter_model("llama", vocab_size=40, context=8, **sizes), SecondToken())
    mesh = abstract_mesh(run.model, 1, 4)
    model = state_shapes(run, mesh).model
    assert parameter_groups(model)["objective.weights.further"] == "muonh"
    assert model.objective.weights["further"].sharding.shard_shape((16, 16)) == (4, 16)
    assert "objective/loss" in lower("update", run, mesh).out_info[1]


def test_preflights_estimate_sees_an_objective_that_keeps_every_logit():
    shape = toy_shape(layers=1, dense=True, vocab_size=10_000)
    usual = fitted(dataclasses.replace(run_of(shape), batch=400))
    hungry = dataclasses.replace(usual, objective=Minimising(lambda states, head: head.logits(states).var(axis=-1)))
    sizes = footprint(usual)
    assert sizes.peak(hungry) - sizes.peak(usual) >= 4 * usual.tokens_at(1) * shape.vocab_size


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: toy_shape(router=Mixing()), "subclass of marin.model.Router"),
        (lambda: toy_shape(attention=Tilted()), "subclass of marin.model.Part"),
        (lambda: toy_shape(router=Router()), "no method __call__"),
        (lambda: toy_shape(router=Tilted(), dense=True), "replaces its experts"),
        (lambda: run_of(ROUTED, SecondToken), r"The run's objective is the class SecondToken\. Pass an instance"),
        (lambda: run_of(ROUTED, lambda logits: 0), "subclass of marin.model.Objective"),
        (lambda: run_of(ROUTED, Objective()), "no method forward_flops"),
    ],
)
def test_a_wrong_statement_is_refused_when_it_is_declared(declare, message):
    with pytest.raises(MarinError, match=message):
        declare()


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda scores, best, gates: best, "Return a pair"),
        (lambda scores, best, gates: (gates, best), r"returned float32\[2, 12, 2\]. Return the experts' numbers"),
        (lambda scores, best, gates: (best + 1, gates), "an expert that is not from 0 to 5"),
        (lambda scores, best, gates: (best, jax.nn.softmax(gates, axis=1)), "sees later tokens"),
        (lambda scores, best, gates: Output((best, gates), loss=scores), r"gives float32\[2, 12, 6\] as its loss"),
        (lambda scores, best, gates: Output((best, gates), figures={"loss": 1}), "of which none is 'loss'"),
        (lambda scores, best, gates: Output((best, gates), loss=scores.var()), "term depends on another sequence"),
    ],
)
def test_a_router_that_cheats_or_is_broken_is_caught(choose, message):
    with pytest.raises(MarinError, match=message):
        check_parts(toy_shape(router=Choosing(choose)), Kernels())


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda states, head: head.next_token_loss.mean(), r"Return a loss for each position, \[2, 12\]"),
        (lambda states, head: head.loss(states[:, 1:], head.targets), "one state of width 16 for each target"),
        (lambda states, head: head.ahead(0), "1 is the next token"),
    ],
)
def test_a_broken_objective_is_refused_as_it_is_traced(loss, message):
    model = scrambled(toy_shape(layers=1, dense=True), objective=Minimising(loss))
    with pytest.raises(MarinError, match=message):
        jax.eval_shape(lambda model: model.loss(*toy_batch(model.shape)), model)
