"""Own parts in the sampler: with a `decode`, without one, and with a wrong one."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from marin import MarinError
from marin.generate.requests import Request
from marin.model import Part
from tests.generate.toys import VOCABULARY, gap_to_a_full_pass, random_ids, text_model
from tests.model.toys import Pooling, Tilted, toy_shape

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Averaging(Part):
    """The mean of the document so far."""

    def weights(self, shape):
        return {}

    def forward_flops(self, shape, index):
        return shape.width

    def __call__(self, weights, x, layer):
        return layer.mask() @ x / (layer.positions[..., None] + 1)


class WithState(Averaging):
    """Attention too, whose keys Marin keeps beside the part's own sum."""

    def __call__(self, weights, x, layer):
        return super().__call__(weights, x, layer) + self.attended(x, layer)

    def decode_state(self, shape):
        return {"sum": jnp.zeros(shape.width)}

    def decode(self, weights, x, state, layer):
        total = state["sum"] + x[:, 0]
        return total[:, None] / (layer.positions[..., None] + 1) + self.attended(x, layer), {"sum": total}

    def attended(self, x, layer):
        heads = layer.rotate(x[:, :, None])
        return layer.attend(heads, heads, heads, window=5)[:, :, 0]


class DecodingRouter(Tilted):
    def decode(self, weights, x, scores, state, layer):
        return self(weights, x, scores, layer), state


class WithAHelper(Pooling):
    def decode(self, latent):
        return latent


def with_parts(**parts):
    return text_model(toy_shape(vocab_size=VOCABULARY, context=32, layers=1, **parts))


@pytest.mark.parametrize(
    ("parts", "has_cache"),
    [
        (dict(attention=WithState(), router=DecodingRouter()), True),
        (dict(attention=WithAHelper(), dense=True), False),
        (dict(dense=True), True),
    ],
)
def test_the_logits_are_a_full_passs_with_or_without_a_decode(parts, has_cache):
    model = with_parts(**parts)
    sampler, asked = model.sampler(slots=2), dict(max_tokens=4, top_logprobs=20, end_ids=(), prompt_logprobs=True)
    assert sampler.has_cache == has_cache
    for completion in sampler.run([Request(random_ids(length), **asked) for length in (3, 25, 20)]):
        assert gap_to_a_full_pass(model, completion) < 1e-4


def forgetful(self, weights, x, state, layer):
    return x, state


def masking(self, weights, x, state, layer):
    return self(weights, x, layer), state


def stateless(self, weights, x, state, layer):
    return x


def conditional(self, weights, x, state, layer):
    return jax.lax.cond(layer.index > 0, lambda: layer.attend(*[x[:, :, None]] * 3)[:, :, 0], lambda: x), state


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        (forgetful, "Wrong.decode differs from its `__call__`, at position 1"),
        (masking, "layer.mask is of no use in `decode`"),
        (stateless, "Return a pair"),
        (conditional, "inside a JAX loop or condition"),
    ],
)
def test_a_wrong_decode_is_refused(decode, message):
    model = with_parts(attention=type("Wrong", (Averaging,), {"decode": decode})(), dense=True)
    with pytest.raises(MarinError, match=message):
        model.sampler()
