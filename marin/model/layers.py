"""The small layers that attention, the feed-forward block and the model share."""

import functools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from marin.model.cache import LayerCache
from marin.model.config import FILTER_TAPS, ModelConfig
from marin.model.parameters import Group, SizeClass, parameter, random

_NORM_EPS = 1e-5
_DELAYS = range(1, FILTER_TAPS)


def rotary_angles(pairs: int, theta: float, length: int, cache: LayerCache | None) -> tuple[Any, Any]:
    """The cosines and sines [batch or 1, position, pair] for rows of `length` tokens, or for the cache's new ones."""
    angles = np.arange(length if cache is None else cache.room.length)[:, None] * theta ** (-np.arange(pairs) / pairs)
    cos, sin = (wave(angles).astype(np.float32) for wave in (np.cos, np.sin))
    if cache is None:
        return cos[None], sin[None]
    return jnp.asarray(cos)[cache.positions], jnp.asarray(sin)[cache.positions]


def rms_normalize(x: Array, gain: Array | float = 1.0) -> Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + _NORM_EPS)
    return (wide * scale * gain).astype(x.dtype)


class GatedNorm(eqx.Module):
    """RMSNorm, then a low-rank gate on each channel."""

    gain: Array = parameter(Group.ADAM, SizeClass.SMALL)  # [width]
    down: Array = parameter(Group.MUONH)  # [width, rank]
    up: Array = parameter(Group.MUONH)  # [rank, width]

    @classmethod
    def create(cls, config: ModelConfig) -> Self:
        width, rank = config.width, config.gate_rank
        return cls(gain=jnp.ones(width), down=random(width, rank), up=random(rank, width))

    @jax.named_scope("norm")
    def __call__(self, x: Array) -> Array:
        y = rms_normalize(x, self.gain)
        return y * jax.nn.sigmoid(jax.nn.silu(y @ self.down) @ self.up)


class CausalFilter(eqx.Module):
    """A short filter along the sequence for each channel, which stops at the start of a document."""

    taps: Array = parameter(Group.ADAM, SizeClass.SMALL)  # [delay, channels]

    @classmethod
    def create(cls, channels: int) -> Self:
        return cls(taps=jnp.broadcast_to(jnp.eye(FILTER_TAPS, 1), (FILTER_TAPS, channels)))

    @jax.named_scope("filter")
    def __call__(self, x: Array, segments: Array, cache: LayerCache | None = None) -> Array:
        """x: [token, channels]. segments: [batch, position]."""
        if cache is not None:
            return _weighted_sum([x, *cache.earlier(x, len(_DELAYS))], self.taps)
        positions = jnp.arange(segments.shape[1])
        same_document = [(jnp.roll(segments, delay, 1) == segments) & (positions >= delay) for delay in _DELAYS]
        return _filter(x, self.taps, [mask.reshape(-1, 1).astype(x.dtype) for mask in same_document])


@jax.custom_vjp
def _filter(x: Array, taps: Array, masks: list[Array]) -> Array:
    earlier = [_delayed(x, delay) * mask for delay, mask in zip(_DELAYS, masks, strict=True)]
    return _weighted_sum([x, *earlier], taps)


def _filter_backward(inputs: tuple[Array, Array, list[Array]], gradient: Array) -> tuple[Array, Array, None]:
    """The same filter run backwards. Autodiff would keep, and later pad, a copy of the input for each tap."""
    x, taps, masks = inputs
    later = [gradient, *(_delayed(gradient * mask, -delay) for delay, mask in zip(_DELAYS, masks, strict=True))]
    of_taps = jnp.stack([jnp.sum(shifted * x, axis=0, dtype=taps.dtype) for shifted in later])
    return _weighted_sum(later, taps), of_taps, None


_filter.defvjp(lambda *inputs: (_filter(*inputs), inputs), _filter_backward)


def _weighted_sum(shifted: list[Array], taps: Array) -> Array:
    terms = [x * tap for x, tap in zip(shifted, taps, strict=True)]
    return functools.reduce(jnp.add, terms).astype(shifted[0].dtype)


def _delayed(x: Array, delay: int) -> Array:
    """Move every row `delay` places later, and fill in with zeros."""
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(delay, -delay, 0), (0, 0, 0)])
