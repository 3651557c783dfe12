"""A `Part` or a `Router` inside the network: its arrays, the `Layer` that it is given, and what it returns."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from marin.errors import MarinError
from marin.model.cache import LayerCache
from marin.model.config import ModelConfig
from marin.model.kernels import Kernels
from marin.model.kernels.attention import attend, document_starts
from marin.model.kernels.router import best_experts
from marin.model.layers import rms_normalize, rotary_angles
from marin.model.parameters import Group, SizeClass, random
from marin.model.parts import Output, OwnCode, Router

type Terms = dict[str, Array]  # an `Output`'s figures, and its term under the name LOSS. Each is [batch, position]

LOSS = "loss"


@dataclass(frozen=True)
class RunningLayer:
    """`marin.model.Layer` describes each member."""

    shape: ModelConfig
    kernels: Kernels
    index: Array
    is_global: Any
    segments: Array
    cache: LayerCache | None = None  # while the sampler runs the layer

    @property
    def positions(self) -> Array:
        if self.cache is not None:
            return self.cache.positions
        return jnp.arange(self.segments.shape[1]) - document_starts(self.segments)

    def mask(self, *, window: int | None = None) -> Array:
        if self.cache is not None:
            raise MarinError("layer.mask is of no use in `decode`, which gets only new tokens. Use layer.attend.")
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
        if self.cache is not None:
            return self.cache.attend(q, k[:, :, :, 0], v[:, :, :, 0], window, q.shape[-1] ** -0.5).reshape(
                queries.shape
            )
        return attend(q, k, v, self.segments, self.kernels, reach).reshape(queries.shape)

    def rotate(self, heads: Array) -> Array:
        if heads.ndim != 4 or heads.shape[-1] % 2:
            raise MarinError(f"layer.rotate got {heads.shape}. Give it [batch, position, head, size], of an even size.")
        waves = rotary_angles(heads.shape[-1] // 2, self.shape.rope_theta, heads.shape[1], self.cache)
        cos, sin = (wave[:, :, None] for wave in waves)
        first, second = jnp.split(heads, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(heads.dtype)

    def normalize(self, x: Array) -> Array:
        return rms_normalize(x)

    def best_experts(self, scores: Array) -> Array:
        by_token = jax.lax.stop_gradient(scores).reshape(-1, scores.shape[-1])
        return best_experts(by_token, self.shape.experts_per_token, self.kernels)[0].reshape(*scores.shape[:-1], -1)

    def _reach(self, window: int | None) -> int:
        if window is not None and not (isinstance(window, int) and window > 0):
            raise MarinError(
                f"A layer's window is {window!r}. Make it a whole number above 0, or None. "
                "To choose between two by layer, use jax.lax.cond."
            )
        return window or self.segments.shape[1]


def offers_decode(part: OwnCode) -> bool:
    """Whether it has a `decode` with the arguments of `__call__` and a state. Another may be a helper of that name."""
    decode, arguments = getattr(part, "decode", None), 5 if isinstance(part, Router) else 4
    return callable(decode) and len(inspect.signature(decode).parameters) == arguments


class PartModule(eqx.Module):
    """The weights of a part, a router or an objective."""

    weights: dict[str, Array]
    part: Any = eqx.field(static=True)
    declared: tuple[tuple[str, Group, SizeClass], ...] = eqx.field(static=True)

    @classmethod
    def create(cls, part: OwnCode, config: Any) -> Self:
        stated = part.weights(config).items()
        weights = {
            name: random(*weight.shape) if weight.fill is None else jnp.full(weight.shape, weight.fill, jnp.float32)
            for name, weight in stated
        }
        declared = (
            (name, Group(each.group), SizeClass.LARGE if each.shape[1:] else SizeClass.SMALL) for name, each in stated
        )
        return cls(weights, part, tuple(declared))

    @jax.named_scope("part")
    def __call__(self, x: Array, layer: RunningLayer) -> tuple[Array, Terms]:
        """x: [token, width], as between the recipe's layers."""
        sequences = x.reshape(*layer.segments.shape, -1)
        y, terms = self.run(layer.segments.shape, sequences, layer)
        self.require(y, jnp.floating, sequences.shape, "floats in the shape of its input: batch, position and width")
        return y.astype(x.dtype).reshape(x.shape), terms

    def route(self, x: Array, scores: Array, layer: RunningLayer) -> tuple[tuple[Array, Array], Terms]:
        """From x [token, width] and scores [token, expert]: the chosen experts and their gates [token, choice]."""
        rows, choices = layer.segments.shape, layer.shape.experts_per_token
        pair, terms = self.run(rows, x.reshape(*rows, -1), scores.reshape(*rows, -1), layer)
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise MarinError(f"{self._name} returned {_described(pair)}. Return a pair: the experts and their gates.")
        for array, kind, what in zip(pair, (jnp.integer, jnp.floating), ("experts' numbers", "gates"), strict=True):
            self.require(array, kind, (*rows, choices), f"the {what} by batch, position and experts_per_token")
        return (pair[0].astype(jnp.int32).reshape(-1, choices), pair[1].astype(jnp.float32).reshape(-1, choices)), terms

    def alone(self, x: Array, layer: RunningLayer) -> tuple[Array, Terms]:
        """A part or a router without its network. A router gives every expert's gate, or NaN for a wrong choice."""
        if not isinstance(self.part, Router):
            return self(x, layer)
        experts, width = layer.shape.experts, layer.shape.width
        scores = x @ jax.random.normal(jax.random.key(0), (width, experts)) / width**0.5
        (chosen, gates), terms = self.route(x, scores, layer)
        gates = jnp.where((chosen >= 0) & (chosen < experts), gates, jnp.nan)
        return jnp.zeros_like(scores).at[jnp.arange(len(x))[:, None], chosen % experts].add(gates), terms

    def run(self, rows: tuple[int, ...], *arguments: Any) -> tuple[Any, Terms]:
        """Call the user's code. Its terms are spread over `rows`, which is (batch, position)."""
        if isinstance(layer := arguments[-1], RunningLayer) and layer.cache is not None:
            return self._decoded(arguments[:-1], layer, layer.cache), {}
        output = self.part(dict(self.weights), *arguments)
        if not isinstance(output, Output):
            return output, {}
        figures = output.figures
        if not isinstance(figures, Mapping) or any(name == LOSS or not isinstance(name, str) for name in figures):
            raise MarinError(f"{self._name}'s figures must be a dictionary by names, of which none is {LOSS!r}.")
        terms = {**figures} if output.loss is None else {**figures, LOSS: output.loss}
        for name, term in terms.items():
            if not isinstance(term, int | float) and getattr(term, "shape", None) not in (rows, rows[:1], ()):
                raise MarinError(
                    f"{self._name} gives {_described(term)} as its {name}. "
                    f"Give a number for each token, {list(rows)}, or for each sequence, [{rows[0]}]."
                )
            values = jnp.asarray(term, jnp.float32)
            terms[name] = jnp.broadcast_to(values[:, None] if values.ndim == 1 else values, rows)
        return output.value, terms

    def _decoded(self, inputs: tuple[Array, ...], layer: RunningLayer, cache: LayerCache) -> Any:
        def decode(cache: LayerCache, state: Any, *inputs: Array) -> tuple[Any, Any]:
            here = dataclasses.replace(layer, segments=jnp.zeros_like(cache.positions), cache=cache)
            pair = self.part.decode(dict(self.weights), *inputs, state, here)
            if not (isinstance(pair, tuple) and len(pair) == 2 and _shapes(pair[1]) == _shapes(state)):
                raise MarinError(
                    f"{self._name}.decode returned {_shapes(pair)}. Return a pair: what `__call__` would, and the next "
                    f"state, which is like the one that it was given: {_shapes(state)}."
                )
            return pair[0].value if isinstance(pair[0], Output) else pair[0], pair[1]

        if not hasattr(self.part, "decode_state"):
            return decode(cache, None, *inputs)[0]
        return cache.with_state(self.part.decode_state(layer.shape), decode, *inputs)

    def require(self, value: Any, kind: Any, shape: tuple[int, ...], wanted: str) -> None:
        if getattr(value, "shape", None) != shape or not jnp.issubdtype(value.dtype, kind):
            raise MarinError(f"{self._name} returned {_described(value)}. Return {wanted}, {list(shape)}.")

    @property
    def _name(self) -> str:
        return type(self.part).__name__


def _shapes(arrays: Any) -> Any:
    return jax.tree.map(lambda array: list(getattr(array, "shape", ())), arrays)


def _described(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
