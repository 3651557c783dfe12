"""Each fast kernel, in Pallas's interpreter where it is a Triton kernel, against its plain twin."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin.model import Kernels
from marin.model.kernels import attention, checks
from marin.model.kernels.attention import attend
from marin.model.kernels.experts import run_experts
from marin.model.kernels.loss import head_losses
from marin.model.kernels.router import best_experts, router_scores
from tests.model.toys import jit, toy_shape

pytestmark = pytest.mark.slow

FAST = dataclasses.replace(Kernels.for_gpu(), compute_dtype="float32")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_twins(function, fast, *inputs):
    def with_gradients(kernels, *inputs):
        output, pull_back = jax.vjp(lambda *inputs: function(kernels, *inputs), *inputs)
        return output, *pull_back(normal(9, *output.shape))

    results = jit(lambda *inputs: [with_gradients(kernels, *inputs) for kernels in (fast, Kernels())])(*inputs)
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())


# The ladders' groups are 2, 3, 4, 5 and 6. A length of 300 takes three tiles, the last of them padded.
@pytest.mark.parametrize(
    ("group", "size", "length", "is_global"), [(3, 16, 300, False), (5, 8, 40, True), (6, 24, 33, False)]
)
def test_triton_attention(group, size, length, is_global):
    segments = np.stack([np.digitize(np.arange(length), [5, 6, length // 2]), np.zeros(length, int)])
    heads = [normal(seed, 2, length, 2, queries, size) for seed, queries in enumerate((group, 1, 1))]
    assert_twins(lambda kernels, *heads: attend(*heads, segments, kernels, length // 3, is_global), FAST, *heads)


@pytest.mark.parametrize("timed_for", attention._TIMED_TILES)
def test_triton_attention_with_the_tiles_of_a_timed_card(timed_for, monkeypatch):
    tiles = attention.tiles_for(timed_for[0], 300, timed_for[1])
    monkeypatch.setattr(attention, "tiles_for", lambda *_, **__: tiles)
    test_triton_attention(group=2, size=16, length=300, is_global=False)


def test_triton_attention_never_reads_tiles_outside_the_window_or_the_document():
    q, k, v = (normal(seed, 2, 384, 1, 1, 16) for seed in range(3))
    v[0, :128] = v[1, :256] = np.nan  # a masked weight of zero would still spread these
    segments = np.stack([np.zeros(384, int), np.arange(384) >= 256])
    assert np.isfinite(jit(lambda: attend(q, k, v, segments, FAST, window=129))()[:, 256:]).all()


def test_the_grouped_matmul_leaves_padding_out():
    chosen = np.random.default_rng(0).choice([0, 2, 3], size=(150, 1))  # expert 1 is idle, and 3 marks padding
    real = chosen < 3

    def function(kernels, x, weights, *matrices):
        return run_experts(x, chosen, weights * real, matrices, kernels)

    matrices = normal(1, 3, 20, 12), normal(2, 3, 20, 12), normal(3, 3, 12, 20)
    assert_twins(function, FAST, normal(4, 150, 20), normal(5, 150, 1), *matrices)


@pytest.mark.parametrize("loss", ["fused", "whole"])
def test_the_losses(loss):
    targets = np.random.default_rng(0).integers(50, size=(2, 9))

    def function(kernels, hidden, head):
        return jnp.stack(head_losses(hidden, head, targets, 0.1, kernels))

    assert_twins(function, Kernels(loss=loss), normal(1, 2, 9, 8), normal(2, 8, 50))


def test_the_router_keeps_twice_the_bits_of_bfloat16_and_chooses_alike():
    x, router = jnp.asarray(normal(0, 64, 256), jnp.bfloat16), normal(1, 256, 24)

    def scored(kernels):
        scores, pull_back = jax.vjp(lambda x, router: router_scores(x, router, kernels), x, router)
        return scores, *best_experts(scores, 4, kernels), *pull_back(normal(2, 64, 24))

    got, expected = jit(lambda: [scored(kernels) for kernels in (Kernels.for_gpu(), Kernels())])()
    for fast, plain, tolerance in zip(got, expected, [2e-5, 0, 2e-5, 1e-2, 1e-2], strict=True):
        np.testing.assert_allclose(np.float32(fast), np.float32(plain), atol=tolerance * float(abs(plain).max()))


def forgets_the_window(q, k, v, segments, window):
    return attention._plain(q, k[:, :, :, None], v[:, :, :, None], segments, segments.shape[1], True)


def halves_a_gradient(q, k, v, segments, window):
    v = (v + jax.lax.stop_gradient(v)) / 2
    return attention._plain(q, k[:, :, :, None], v[:, :, :, None], segments, window, True)


def does_not_compile(*arguments):
    raise RuntimeError("Shared memory size limit exceeded")


@pytest.mark.parametrize(
    ("fault", "detail"),
    [(forgets_the_window, "differs from plain"), (halves_a_gradient, "differs"), (does_not_compile, "Shared memory")],
)
def test_the_check_on_the_users_machine_finds_a_faulty_kernel(monkeypatch, fault, detail):
    monkeypatch.setattr(attention, "_triton", fault)
    kernels = Kernels(compute_dtype="bfloat16", attention="triton", loss="whole")
    faulty, sound = checks.check_kernels(toy_shape(), kernels)
    assert (faulty.name, faulty.ok, sound.name, sound.ok) == ("attention", False, "loss", True)
    assert detail in faulty.detail
