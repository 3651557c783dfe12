"""The user's own attention and feed-forward block, and the dense baseline that is built like one."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin import ExecutorStep, MarinError, run_steps
from marin.model import Kernels, Part, Weight, recipe_shape
from marin.model.memory import activation_bytes
from marin.model.optimizers.run_optimizer import parameter_groups
from marin.model.part_checks import check_parts
from marin.model.part_layers import RunningLayer
from marin.model.transformer import Transformer
from marin.train import Operation
from marin.train.core.devices import model_mesh
from tests.model.toys import Mixing, Pooling, jit, scrambled, toy_batch, toy_shape

pytestmark = pytest.mark.slow

OWN = toy_shape(attention=Pooling(), feed_forward=Mixing())


@dataclass(frozen=True)
class Given(Part):
    forward: Callable = lambda x, layer: x
    weight: object = Weight((16, 16))
    name: str = "matrix"
    flops: object = 512

    def weights(self, shape):
        return {self.name: self.weight}

    def forward_flops(self, shape, index):
        return self.flops

    def __call__(self, weights, x, layer):
        return self.forward(x @ weights[self.name], layer)


@dataclass(frozen=True)
class Loose(Given):
    scale: float = dataclasses.field(default=1.0, compare=False)


@pytest.mark.parametrize(
    "config", [OWN, toy_shape(attention=Pooling()), toy_shape(feed_forward=Mixing()), toy_shape(attention=Mixing())]
)
def test_the_stated_parameters_are_the_ones_that_are_built(config):
    model = jax.eval_shape(lambda: Transformer.create(config, jax.random.key(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == config.total_params
    assert (model.bias is not None) == config.routed == (config.feed_forward is None)


def test_counts_and_groups_are_as_stated():
    assert OWN.active_params == 2 * (16 * 32 + 16 * 2 + 16 * 19 + 19 * 16)
    assert OWN.flops_per_token_without_head == 3 * (2 * (1024 + 320) + 2 * 1280 + 1)
    groups = parameter_groups(scrambled(OWN))
    stated = {"router": "adam", "experts": "muonh", "down": "adamh", "offset": "adam"}
    assert {name: groups[f"blocks.feed_forward.weights.{name}"] for name in stated} == stated


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (Pooling, r"Pass an instance: Pooling\(\)"),
        ("flash", "subclass of marin.model.Part"),
        (Part(), "no method weights"),
        (Given(weight=(16, 16)), "Make it a marin.model.Weight"),
        (Given(weight=Weight((16, 16 / 2))), "whole numbers"),
        (Given(weight=Weight((16, 16), group="muon")), "group 'muon'. Choose from muonh, adamh, adam"),
        (Given(weight=Weight((16,))), "not a matrix"),
        (Given(weight=Weight((16, 16), fill=0)), "would stay zero"),
        (Given(weight=Weight((16, 16), fill="ones")), "fill 'ones'"),
        (Given(weight=Weight((16, 16), active=2)), "share from 0 to 1"),
        (Given(name="../up"), "needs another name"),
        (Given(flops=256), "matrices alone cost 512"),
        (Given(flops=None), "returned None"),
        (Loose(), "holds scale, which `==` ignores"),
        (Given(flops=[512]), r"Given.flops is \[512\]"),
    ],
)
def test_a_wrong_statement_is_refused_when_the_shape_is_declared(part, message):
    with pytest.raises(MarinError, match=message):
        toy_shape(attention=part)


def test_dense_and_a_feed_forward_block_exclude_each_other():
    with pytest.raises(MarinError, match="Leave one out"):
        toy_shape(dense=True, feed_forward=Mixing())


def one_head(x):
    return x[:, :, None]


def earlier(x):
    return np.tri(x.shape[1], dtype=np.float32) @ x


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, layer: x[..., :8], r"Given returned float32\[2, 12, 8\]"),
        (lambda x, layer: (x, x), "Given returned a tuple"),
        (lambda x, layer: layer.attend(x, x, x), "layer.attend got queries"),
        (lambda x, layer: layer.mask(window=layer.index), "use jax.lax.cond"),
        (lambda x, layer: jnp.log(x), "NaN or infinity"),
        (lambda x, layer: x - x.mean(axis=0), "sees another sequence"),
        (lambda x, layer: layer.mask().mT @ x, "sees later tokens"),
        (lambda x, layer: jnp.repeat(x[:, 1::2], 2, axis=1), "sees later tokens"),
        (lambda x, layer: x + 0.01 * layer.index * jnp.roll(x, -1, axis=1), "later tokens: in layer 1"),
        (lambda x, layer: x * (x >= x.max(axis=1, keepdims=True)), "sees later tokens"),
        (lambda x, layer: x * layer.mask().sum(axis=1)[..., None], "where its document will end"),
        (lambda x, layer: earlier(x), "sees another document"),
    ],
)
def test_a_part_that_cheats_or_is_broken_is_caught(forward, message):
    with pytest.raises(MarinError, match=message):
        check_parts(toy_shape(feed_forward=Given(forward)), Kernels())


def test_honest_parts_pass_and_a_gate_that_starts_shut_hides_no_leak():
    check_parts(OWN, Kernels())
    gate = Weight((16, 16), group="adam", fill=0)
    with pytest.raises(MarinError, match="sees another document"):
        check_parts(toy_shape(attention=Given(lambda x, layer: earlier(x), gate)), Kernels())


def test_a_helper_that_is_redefined_between_launches_is_traced_again(tmp_path, monkeypatch):
    helpers, traces = [jnp.cosh], []
    config = toy_shape(layers=1, feed_forward=Given(lambda x, layer: helpers[-1](x)))

    @functools.partial(jax.jit, static_argnums=0)
    def forward(part):
        return part({"matrix": jnp.eye(16)}, jnp.ones(16), None)

    def trace(*_):
        with model_mesh(config, Operation()):
            traces.append(str(forward.trace(config.feed_forward).jaxpr))

    monkeypatch.setattr(jax, "clear_caches", forward.clear_cache)  # the other tests' compiled code is costly
    for version in "12":
        run_steps([ExecutorStep("trace", trace, Operation(), version=version)], prefix=tmp_path, backend="inline")
        helpers.append(jnp.sinh)
    assert ["sinh" in text for text in traces] == [False, True]


@pytest.mark.parametrize(("kernel", "window"), [("plain", None), ("plain", 3), ("xla_flash", 3)])
def test_the_layers_helpers_match_a_plain_reading(kernel, window):
    segments, rng = toy_batch(OWN)[1], np.random.default_rng(0)
    queries, keys, values = (np.float32(size * rng.normal(size=(2, 12, n, 4))) for size, n in [(50, 4), (1, 2), (1, 2)])

    def helpers(segments):
        layer = RunningLayer(OWN, Kernels(attention=kernel), 0, True, segments)
        return layer.mask(window=window), layer.attend(layer.rotate(queries), layer.rotate(keys), values, window=window)

    mask, attended = jit(helpers)(segments)
    turn = np.exp(1j * np.arange(12)[:, None, None] * np.array([1, 0.01]))
    q, k = ((heads[..., :2] + 1j * heads[..., 2:]) * turn for heads in (queries, keys))
    for row, position, head in np.ndindex(2, 12, 4):
        seen = [key for key in range(position + 1)[-(window or 12) :] if segments[row, key] == segments[row, position]]
        assert np.flatnonzero(mask[row, position]).tolist() == seen
        shares = np.exp((k[row, seen, head // 2].conj() @ q[row, position, head]).real / 2)
        expected = shares @ values[row, seen, head // 2] / shares.sum()
        np.testing.assert_allclose(attended[row, position, head], expected, atol=1e-4)


def test_the_dense_block_is_a_swiglu():
    dense = scrambled(toy_shape(layers=1, dense=True))
    layer = RunningLayer(dense.shape, Kernels(), 0, True, np.zeros((1, 12)))
    block = jax.tree.map(lambda leaf: leaf[0], dense.blocks.feed_forward)
    x = np.float32(np.random.default_rng(0).normal(size=(12, 16)))
    gate, up = x @ block.weights["gate"], x @ block.weights["up"]
    expected = (gate / (1 + np.exp(-gate)) * up) @ block.weights["down"]
    np.testing.assert_allclose(jit(lambda block: block(x, layer)[0])(block), expected, atol=1e-4)


def test_preflights_estimate_sees_a_part_that_keeps_every_score():
    def every_score(x, layer):
        return jax.nn.softmax(jnp.where(layer.mask(), x @ x.mT, -jnp.inf)) @ x

    def flash(x, layer):
        return layer.attend(*[one_head(x)] * 3)[:, :, 0]

    shape, kernels = recipe_shape(16, head_size=16, context=32_768, vocab_size=64, dense=True), Kernels.for_gpu()
    naive, careful = (
        activation_bytes(dataclasses.replace(shape, attention=Given(forward)), kernels, 1, 1)
        for forward in (every_score, flash)
    )
    assert careful < 32_768**2 / 2 and naive > 2 * 32_768**2
