"""From logits to tokens and log-probabilities. It runs on the devices, so that only a few numbers leave them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from marin.generate.requests import MOST_TOP_LOGPROBS
from marin.model.sharding import BATCH, place, rows_over

_COLDEST = 1e-20  # any temperature below this takes the likeliest token


class Dice(NamedTuple):
    """How each row's token is drawn. All are [row]."""

    temperature: Any
    top_p: Any
    top_k: Any  # 0 keeps all
    uniform: Any  # a random number from 0 to 1, from the row's own seed


class Rated(NamedTuple):
    """Tokens and what the model thought of them, [row]. The alternatives are [row, MOST_TOP_LOGPROBS]."""

    token: Any
    logprob: Any
    is_likeliest: Any
    top_ids: Any
    top_logprobs: Any


class Drawn(NamedTuple):
    rated: Rated
    tempered_logprob: Any
    entropy: Any


@jax.jit
def draw(logits: Array, allowed: Array, dice: Dice, alternatives: Array) -> Drawn:
    """A token for each row of logits [row, vocabulary], among those `allowed` [vocabulary]. Every rank gets them."""

    def on_device(logits: Array, dice: Dice, allowed: Array, alternatives: Array) -> Drawn:
        tokens = choose(jnp.where(allowed, logits, -jnp.inf), dice)
        temperature = jnp.where(dice.temperature < _COLDEST, 1, dice.temperature)[:, None]
        tempered = jax.nn.log_softmax((logits - logits.max(axis=-1, keepdims=True)) / temperature)
        entropy = -jnp.sum(jnp.exp(tempered) * tempered, axis=-1, where=tempered > -jnp.inf)
        return Drawn(_rated(logits, tokens, alternatives), _at(tempered, tokens), entropy)

    return _by_rows(on_device, (logits, dice), (allowed, alternatives))


@jax.jit
def rate(logits: Array, tokens: Array, alternatives: Array) -> Rated:
    """What logits [row, position, vocabulary] say of the given tokens [row, position]. Every rank gets it all."""
    return _by_rows(jax.vmap(_rated, (0, 0, None)), (logits, tokens), (alternatives,))


def _by_rows[T](function: Callable[..., T], split: tuple[Any, ...], whole: tuple[Any, ...]) -> T:
    rows, everywhere = rows_over(*BATCH), PartitionSpec()
    specs = (rows,) * len(split) + (everywhere,) * len(whole)
    mapped = jax.shard_map(function, in_specs=specs, out_specs=rows, check_vma=False)
    return place(mapped(*place(split, rows), *whole), everywhere)


def _rated(logits: Array, tokens: Array, alternatives: Array) -> Rated:
    """It lists only so many alternatives, since each costs a pass over the vocabulary."""
    logprobs, ids = jax.nn.log_softmax(logits), jnp.arange(logits.shape[-1])

    def list_next(rank: Array, listed: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        remaining, top_ids, top_logprobs = listed
        best = remaining.argmax(axis=-1)
        top_ids, top_logprobs = top_ids.at[:, rank].set(best), top_logprobs.at[:, rank].set(_at(remaining, best))
        return jnp.where(ids == best[:, None], -jnp.inf, remaining), top_ids, top_logprobs

    blank = jnp.zeros((len(logits), MOST_TOP_LOGPROBS))
    _, *top = jax.lax.fori_loop(0, alternatives, list_next, (logprobs, blank.astype(jnp.int32), blank))
    return Rated(tokens, _at(logprobs, tokens), _at(logits, tokens) == logits.max(axis=-1), *top)


def _at(values: Array, tokens: Array) -> Array:
    return jnp.take_along_axis(values, tokens[:, None], axis=-1)[:, 0]


def choose(logits: Array, dice: Dice) -> Array:
    """Each row's token.

    The tokens are lined up from the likeliest down, and the line is cut by `top_k` and then by `top_p`. The random
    number picks a place along the probability that is left. A stage that no row needs is skipped.
    """
    is_greedy = dice.temperature < _COLDEST

    def at_random() -> Array:
        below_best = logits - logits.max(axis=-1, keepdims=True)
        weights = jnp.exp(below_best / jnp.where(is_greedy, 1, dice.temperature)[:, None])
        # The bits of a positive float rise with its value, so a token's place in the line is a whole number.
        places = jax.lax.bitcast_convert_type(jnp.abs(below_best), jnp.int32)

        def cut(weights: Array, is_asked: Array, measure: Array, amount: Array) -> Array:
            def kept() -> Array:
                return jnp.where(_up_to(places, _reaching(places, measure, amount)) | ~is_asked[:, None], weights, 0)

            return jax.lax.cond(is_asked.any(), kept, lambda: weights)

        weights = cut(weights, dice.top_k > 0, (weights > 0).astype(jnp.float32), dice.top_k.astype(jnp.float32))
        weights = cut(weights, dice.top_p < 1, weights, dice.top_p * weights.sum(axis=-1))
        return _reaching(places, weights, dice.uniform * weights.sum(axis=-1))

    likeliest = logits.argmax(axis=-1)
    return jnp.where(is_greedy, likeliest, jax.lax.cond(is_greedy.all(), lambda: likeliest, at_random))


def _up_to(places: Array, last: Array) -> Array:
    """Whether each token is `last` or stands before it. Tokens that tie stand in the order of their ids."""
    own = _at(places, last)[:, None]
    return (places < own) | ((places == own) & (jnp.arange(places.shape[-1]) <= last[:, None]))


def _reaching(places: Array, weights: Array, amount: Array) -> Array:
    """The token at which the running sum of the weights reaches `amount`.

    It is found by bisection, because XLA takes longer to sort a vocabulary on a CPU than to run a small model.
    """
    place = _lowest_reaching(places, weights, amount, bits=31)[:, None]
    rest = amount - jnp.sum(jnp.where(places < place, weights, 0), axis=-1)
    tied, ids = jnp.where(places == place, weights, 0), jnp.broadcast_to(jnp.arange(places.shape[-1]), places.shape)
    among_tied = functools.partial(_lowest_reaching, ids, tied, rest, bits=places.shape[-1].bit_length())
    return jax.lax.cond(((tied > 0).sum(axis=-1) > 1).any(), among_tied, lambda: tied.argmax(axis=-1))


def _lowest_reaching(keys: Array, weights: Array, amount: Array, *, bits: int) -> Array:
    """The lowest key such that the weights up to it sum to `amount`. Despite rounding, that key has a weight."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        # A CPU is twice as fast if it first adds a few long rows to each other.
        up_to = jnp.where(keys <= middle[:, None], weights, 0).reshape(len(keys), math.gcd(16, keys.shape[-1]), -1)
        is_enough = up_to.sum(axis=1).sum(axis=-1) >= amount
        return jnp.where(is_enough, low, jnp.minimum(middle + 1, high)), jnp.where(is_enough, middle, high)

    low = keys.min(axis=-1, where=weights > 0, initial=jnp.iinfo(jnp.int32).max)
    return jax.lax.fori_loop(0, bits, halve, (low, keys.max(axis=-1, where=weights > 0, initial=0)))[1]
