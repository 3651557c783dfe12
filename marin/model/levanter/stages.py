"""Levanter's models as the sampler's stages. `marin.model.stages.Stages` describes each method.

Levanter's own engine needs a `decode`, which few of its families have. So the cache takes the place of the attention
kernel instead, and all else is the code that a full pass runs.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from marin.model.cache import LayerCache
from marin.model.kernels import Kernels
from marin.model.levanter.attention import attention_from
from marin.model.levanter.declared import LevanterModel
from marin.model.levanter.families import modules_of, weights_of, with_weights
from marin.model.levanter.network import LevanterNetwork, capped, forward, gathered, skeleton_of, weight_specs

# isort: split
import haliax as hax
from haliax.nn import BlockSeq, Linear, Stacked
from levanter.layers.attention import AttentionMask
from levanter.layers.rotary import RotaryEmbeddings

type Weights = dict[str, Array]
type Layer = tuple[Weights, Array]  # by their names within the layer, and the layer's number

_AXES = ("batch", "position", "embed")


@dataclass(frozen=True)
class LevanterStages:
    """A layer's kind is the number of the first layer that is built like it."""

    shape: LevanterModel
    kernels: Kernels

    @property
    def kinds(self) -> list[Hashable]:
        if isinstance(stack := self._stack, Stacked):
            return [0] * self.shape.layers
        structures = [jax.tree.structure(block) for block in stack.blocks]
        return [structures.index(structure) for structure in structures]

    def ends_of(self, network: LevanterNetwork) -> Weights:
        return {name: array for name, array in network.weights.items() if not name.startswith(f"{self._path}.")}

    def layer_of(self, network: LevanterNetwork, number: int) -> Layer:
        start, is_stacked = self._start(number), isinstance(self._stack, Stacked)
        own = {name.removeprefix(start): array for name, array in network.weights.items() if name.startswith(start)}
        return _cast_layer(own, np.int32(number), is_stacked, self.kernels.compute_dtype)

    def end_specs(self, ends: Weights) -> dict[str, PartitionSpec]:
        return {name: spec for name, spec in weight_specs(self.shape).items() if name in ends}

    def layer_specs(self, kind: int, layer: Layer) -> Any:
        specs, start, skipped = weight_specs(self.shape), self._start(kind), int(isinstance(self._stack, Stacked))
        return {name: PartitionSpec(*tuple(specs[start + name])[skipped:]) for name in layer[0]}, PartitionSpec()

    def embed(self, ends: Weights, specs: Any, tokens: Array, positions: Array) -> Array:
        return self._around(self._whole(ends, specs), tokens, positions, lambda x, *_, **__: x).entering

    def layer(self, kind: int, layer: Layer, specs: Any, x: Array, cache: LayerCache) -> Array:
        (shards, index), positions = layer, hax.named(cache.positions, _AXES[:2])
        block = with_weights(self._block(kind), self._whole(shards, specs[0]))

        def replaced(node: Any) -> Any:
            if isinstance(node, RotaryEmbeddings):  # Mixtral does not hand the positions on to its layers
                return lambda heads, _: node(heads, positions)
            return functools.partial(_linear, node) if isinstance(node, Linear) else node

        def own(argument: Any) -> Any:  # GPT-2 tells each layer its number
            name = self._stack.Block.name
            return hax.named(argument.array[index], ()) if _is_named(argument) and argument.has_axis(name) else argument

        def run(_: Any, *arguments: Any, **options: Any) -> Any:
            placed = jax.tree.map(replaced, block, is_leaf=lambda node: isinstance(node, RotaryEmbeddings | Linear))
            with attention_from(cache):
                return placed(hax.named(x, _AXES), *map(own, arguments), **options)

        return self._around({}, jnp.zeros_like(cache.positions), cache.positions, run).leaving

    def logits(self, ends: Weights, specs: Any, x: Array) -> Array:
        zeros = jnp.zeros(x.shape[:2], jnp.int32)
        seen = self._around(self._whole(ends, specs), zeros, zeros, lambda *_, **__: hax.named(x, _AXES))
        return capped(self.shape, _product(seen.hidden, seen.head.T, jnp.float32))

    def _whole(self, shards: Weights, specs: dict[str, PartitionSpec]) -> Weights:
        return {name: gathered(shard, specs[name], self.kernels) for name, shard in shards.items()}

    def _around(self, ends: Weights, tokens: Array, positions: Array, layers: Callable[..., Any]) -> "_StandIn":
        """Run the model with a function in place of its layers. XLA drops what the caller does not take from it."""
        weights = weights_of(self._model).items()
        unused = {name: jax.ShapeDtypeStruct(array.shape, self.kernels.compute_dtype) for name, array in weights}
        stand_in, path = _StandIn(layers, self._model.config), self._path
        zeros = {name: jnp.zeros_like(array) for name, array in unused.items() if not name.startswith(f"{path}.")}
        model = with_weights(self._model, unused | zeros | ends)
        model = eqx.tree_at(lambda model: modules_of(model, Stacked, BlockSeq)[path], model, stand_in)
        stand_in.hidden, stand_in.head, _ = forward(model, tokens, AttentionMask.causal(), positions)
        return stand_in

    def _start(self, number: int) -> str:
        """How the names of a layer's weights begin."""
        return f"{self._path}.stacked." if isinstance(self._stack, Stacked) else f"{self._path}.blocks.{number}."

    def _block(self, kind: int) -> Any:
        return eqx.filter_eval_shape(type(self._stack).get_layer, self._stack, kind)

    @functools.cached_property
    def _model(self) -> Any:
        return skeleton_of(self.shape, is_cached=True)

    @functools.cached_property
    def _path(self) -> str:
        (path,) = modules_of(self._model, Stacked, BlockSeq)
        return path

    @functools.cached_property
    def _stack(self) -> Any:
        return modules_of(self._model, Stacked, BlockSeq)[self._path]


class _StandIn:
    """Takes the place of a model's stack of layers, and keeps what passes it. States are [row, position, width]."""

    entering: Array
    leaving: Array
    hidden: Array  # after the model's last norm
    head: Array

    def __init__(self, run: Callable[..., Any], config: Any) -> None:
        self._run, self._config = run, config

    def fold(self, x: Any, *arguments: Any, **options: Any) -> Any:
        result = self._run(x, *arguments, **options)
        y = result[0] if isinstance(result, tuple) else result
        self.entering, self.leaving = x.rearrange(_AXES).array, y.rearrange(_AXES).array
        return y

    def scan(self, x: Any, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        """The models with experts also collect their routers' figures, which nothing here reads."""
        figures = hax.zeros((self._config.Layers, self._config.Experts))
        return self.fold(x, *arguments, **options), defaultdict(lambda: figures)


@jax.jit(static_argnames=("is_stacked", "dtype"))
def _cast_layer(weights: Weights, index: Array, is_stacked: bool, dtype: str) -> Layer:
    return {name: (array[index] if is_stacked else array).astype(dtype) for name, array in weights.items()}, index


def _linear(layer: Linear, x: Any, *, key: None = None) -> Any:
    """What the layer computes. Left to it, XLA would copy each matrix that has an axis of heads at every token."""
    inwards, outwards = (hax.axis.axis_spec_to_tuple(axes) for axes in (layer.In, layer.Out))
    if layer.weight.axes != (*outwards, *inwards):
        return layer(x)
    x = x.rearrange((..., *inwards))
    rows, size = x.axes[: -len(inwards)], hax.axis_size(inwards)
    y = _product(x.array.reshape(-1, size), layer.weight.array.reshape(-1, size), x.dtype)
    y = hax.named(y.reshape([axis.size for axis in (*rows, *outwards)]), (*rows, *outwards))
    return y if layer.bias is None else y + layer.bias


def _product(x: Array, matrix: Array, dtype: Any) -> Array:
    """x [..., input] times a matrix [output, input].

    A CPU repacks the second operand of a matmul, so that must be the few tokens. The barriers keep XLA to this order.
    """
    tokens = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]))
    product = jnp.einsum("oi,ti->ot", matrix, tokens, preferred_element_type=dtype)
    return jax.lax.optimization_barrier(product).T.reshape(*x.shape[:-1], -1)


def _is_named(node: Any) -> bool:
    return isinstance(node, hax.NamedArray)
