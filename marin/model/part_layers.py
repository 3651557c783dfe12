"""A `Part` inside the network: its arrays, and the `Layer` that it is given."""

from dataclasses import dataclass
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from marin.errors import MarinError
from marin.model.config import ModelConfig
from marin.model.kernels import Kernels
from marin.model.kernels.attention import attend
from marin.model.layers import rms_normalize
from marin.model.parameters import Group, Size, random
from marin.model.parts import Part


@dataclass(frozen=True)
class RunningLayer:
    """`marin.model.Layer` describes each member."""

    shape: ModelConfig
    kernels: Kernels
    index: Array
    is_global: Array
    segments: Array

    def mask(self, *, window: int | None = None) -> Array:
        positions = jnp.arange(self.segments.shape[1])
        distance = positions[:, None] - positions
        same_document = self.segments[:, :, None] == self.segments[:, None, :]
        return (distance >= 0) & (distance < self._reach(window)) & same_document

    def attend(self, queries: Array, keys: Array, values: Array, *, window: int | None = None) -> Array:
        fit = queries.ndim == keys.ndim == 4 and keys.shape == values.shape and keys.shape[-1] == queries.shape[-1]
        if not (fit and queries.shape[:2] == keys.shape[:2] == self.segments.shape) or queries.shape[2] % keys.shape[2]:
            raise MarinError(
                f"layer.attend got queries {queries.shape}, keys {keys.shape} and values {values.shape}. Make each "
                "[batch, position, head, size] with one size, and with keys and values whose heads divide the queries'."
            )
        reach, dtype = self._reach(window), self.kernels.compute_dtype
        q, k, v = (heads.astype(dtype).reshape(*keys.shape[:3], -1, keys.shape[3]) for heads in (queries, keys, values))
        return attend(q, k, v, self.segments, self.kernels, reach).reshape(queries.shape)

    def rotate(self, heads: Array) -> Array:
        if heads.ndim != 4 or heads.shape[-1] % 2:
            raise MarinError(f"layer.rotate got {heads.shape}. Give it [batch, position, head, size], of an even size.")
        pairs = heads.shape[-1] // 2
        angles = np.arange(heads.shape[1])[:, None, None] * self.shape.rope_theta ** (-np.arange(pairs) / pairs)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        first, second = jnp.split(heads, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(heads.dtype)

    def normalize(self, x: Array) -> Array:
        return rms_normalize(x)

    def _reach(self, window: int | None) -> int:
        if window is not None and not (isinstance(window, int) and window > 0):
            raise MarinError(
                f"A layer's window is {window!r}. Make it a whole number above 0, or None. "
                "To choose between two by layer, use jax.lax.cond."
            )
        return window or self.segments.shape[1]


class PartModule(eqx.Module):
    weights: dict[str, Array]
    part: Part = eqx.field(static=True)
    declared: tuple[tuple[str, Group, Size], ...] = eqx.field(static=True)

    @classmethod
    def create(cls, part: Part, config: ModelConfig) -> Self:
        stated = part.weights(config).items()
        weights = {
            name: random(*weight.shape) if weight.fill is None else jnp.full(weight.shape, weight.fill, jnp.float32)
            for name, weight in stated
        }
        declared = ((name, Group(each.group), Size.LARGE if each.shape[1:] else Size.SMALL) for name, each in stated)
        return cls(weights, part, tuple(declared))

    @jax.named_scope("part")
    def __call__(self, x: Array, layer: RunningLayer) -> Array:
        """x: [token, width], as between the recipe's layers."""
        sequences = x.reshape(*layer.segments.shape, -1)
        y = self.part(dict(self.weights), sequences, layer)
        if getattr(y, "shape", None) != sequences.shape or not jnp.issubdtype(y.dtype, jnp.floating):
            found = f"{y.dtype}{list(y.shape)}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise MarinError(
                f"{type(self.part).__name__} returned {found}. "
                f"Return floats in the shape of its input, {list(sequences.shape)}: batch, position and width."
            )
        return y.astype(x.dtype).reshape(x.shape)
