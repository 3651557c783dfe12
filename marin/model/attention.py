"""Attention: local layers with a window and rotary positions, global layers with neither."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from marin.model.cache import LayerCache
from marin.model.config import ModelConfig
from marin.model.kernels import Kernels
from marin.model.kernels.attention import attend
from marin.model.layers import CausalFilter, rms_normalize, rotary_angles
from marin.model.parameters import Group, SizeClass, parameter, random

_LARGEST_SAFE_SCORE = 30


class Attention(eqx.Module):
    query: Array = parameter(Group.MUONH)  # [width, heads * head_size]
    key: Array = parameter(Group.MUONH)  # [width, kv_heads * head_size]
    value: Array = parameter(Group.MUONH)  # [width, kv_heads * head_size]
    output: Array = parameter(Group.MUONH)  # [heads * head_size, width]
    head_gate: Array = parameter(Group.ADAM, SizeClass.SMALL)  # [width, heads]
    key_filter: CausalFilter  # type: ignore[misc]  # mypy takes `parameter` for a default

    @classmethod
    def create(cls, config: ModelConfig) -> Self:
        query_width, kv_width = config.heads * config.head_size, config.local_kv_heads * config.head_size
        return cls(
            query=random(config.width, query_width),
            key=random(config.width, kv_width),
            value=random(config.width, kv_width),
            output=random(query_width, config.width),
            head_gate=jnp.zeros((config.width, config.heads)),
            key_filter=CausalFilter.create(kv_width),
        )

    @jax.named_scope("attention")
    def __call__(
        self,
        x: Array,
        segments: Array,
        is_global: Any,
        config: ModelConfig,
        kernels: Kernels,
        cache: LayerCache | None = None,
    ) -> Array:
        """x: [token, width]. segments: [batch, position].

        In a full pass `is_global` is traced, so that one block serves every layer. With a cache it is a plain bool.
        """
        # Heads are [batch, position, kv head, query of that kv head, head_size] throughout.
        by_head = (*segments.shape, config.local_kv_heads, -1, config.head_size)
        q = (x @ self.query).reshape(by_head)
        k = self.key_filter(x @ self.key, segments, cache).reshape(by_head)
        v = (x @ self.value).reshape(by_head)
        k, v = (_heads_in_use(heads, is_global, config) for heads in (k, v))
        q = _rotate(rms_normalize(q, config.query_scale), is_global, config, cache)
        k = _rotate(rms_normalize(k), is_global, config, cache)

        if cache is None:
            # Queries and keys are normalised, which bounds the scores. The recipe's cannot overflow.
            may_overflow = config.query_scale * math.sqrt(config.head_size) > _LARGEST_SAFE_SCORE
            y = attend(q, k, v, segments, kernels, config.window, is_global, may_overflow)
        else:
            y = _from_cache(q, k, v, is_global, config, cache)

        gate = 2 * jax.nn.sigmoid(x @ self.head_gate.astype(x.dtype))
        y = _without_own_value(y, v) * gate.reshape(*q.shape[:-1], 1)
        return y.reshape(len(x), -1) @ self.output


def _from_cache(q: Array, k: Array, v: Array, is_global: bool, config: ModelConfig, cache: LayerCache) -> Array:
    """A global layer remembers each of its KV heads once, and a local one remembers only its window."""
    copies = config.local_kv_heads // config.global_kv_heads if is_global else 1
    k, v = k[:, :, ::copies, 0], v[:, :, ::copies, 0]
    queries, window = q.reshape(*k.shape[:3], -1, config.head_size), None if is_global else config.window
    return cache.attend(queries, k, v, window, config.head_size**-0.5).reshape(q.shape)


def _heads_in_use(heads: Array, is_global: Array, config: ModelConfig) -> Array:
    """In a global layer, the first KV heads stand in for the others."""
    copies = config.local_kv_heads // config.global_kv_heads
    if copies == 1:
        return heads
    return jnp.where(is_global, jnp.repeat(heads[:, :, : config.global_kv_heads], copies, axis=2), heads)


def _rotate(heads: Array, is_global: Array, config: ModelConfig, cache: LayerCache | None) -> Array:
    """Turn channel i of the first quarter with channel i of the second, unless the layer is global."""
    pairs = config.head_size // 4
    cos, sin = (wave[:, :, None, None] for wave in rotary_angles(pairs, config.rope_theta, heads.shape[1], cache))
    cos, sin = jnp.where(is_global, 1, cos), jnp.where(is_global, 0, sin)
    first, second, rest = jnp.split(heads, [pairs, 2 * pairs], axis=-1)
    turned = [first * cos - second * sin, first * sin + second * cos, rest]
    return jnp.concatenate([part.astype(heads.dtype) for part in turned], axis=-1)


def _without_own_value(y: Array, v: Array) -> Array:
    """Remove from each head's output its component along the token's own value."""
    wide = v.astype(jnp.float32)
    along = jnp.sum(y * wide, axis=-1, keepdims=True) / (jnp.sum(wide * wide, axis=-1, keepdims=True) + 1e-6)
    return (y - along * wide).astype(y.dtype)
