"""A network cut into the stages that the sampler runs one by one: the embedding, each layer, and the head.

Each layer is given weights of its own. In a loop over stacked weights XLA would copy every matrix at every token, and
unrolled layers would each be compiled.
"""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from marin.model.cache import LayerCache
from marin.model.config import ModelConfig, feed_forward_part
from marin.model.kernels import Kernels
from marin.model.levanter.declared import AnyModel, LevanterModel
from marin.model.levanter.stages import LevanterStages
from marin.model.part_layers import RunningLayer, offers_decode
from marin.model.sharding import EXPERT, cast_matrices, device_count, gather_matrices, parameter_specs
from marin.model.transformer import Block, Transformer

type Layer = tuple[Block, Array | None, Array]  # a block, its balancing bias and its number


class Stages(Protocol):
    """`ends` are the weights outside the layers. The last three methods run on one device, with shards of weights."""

    @property
    def shape(self) -> AnyModel: ...

    @property
    def kernels(self) -> Kernels: ...

    @property
    def kinds(self) -> list[Hashable]:
        """A value for each layer. Layers of one kind share a compiled program."""

    def ends_of(self, network: Any) -> Any: ...

    def layer_of(self, network: Any, number: int) -> Any:
        """One layer's weights, with its matrices in the compute type."""

    def end_specs(self, ends: Any) -> Any: ...

    def layer_specs(self, kind: Any, layer: Any) -> Any: ...

    def embed(self, ends: Any, specs: Any, tokens: Array, positions: Array) -> Array:
        """From [row, position] to [row, position, width]."""

    def layer(self, kind: Any, layer: Any, specs: Any, x: Array, cache: LayerCache) -> Array: ...

    def logits(self, ends: Any, specs: Any, x: Array) -> Array: ...


def stages_of(shape: AnyModel, kernels: Kernels) -> Stages | None:
    """None if one of the model's own parts has no `decode`."""
    if isinstance(shape, LevanterModel):
        return LevanterStages(shape, kernels)
    parts = shape.attention, feed_forward_part(shape), shape.router
    return RecipeStages(shape, kernels) if all(part is None or offers_decode(part) for part in parts) else None


@dataclass(frozen=True)
class RecipeStages:
    shape: ModelConfig
    kernels: Kernels

    @property
    def kinds(self) -> list[Hashable]:
        return [self.shape.is_global(index) for index in range(self.shape.layers)]

    def ends_of(self, network: Any) -> Transformer:
        return dataclasses.replace(network, blocks=None, bias=None, objective=None)

    def layer_of(self, network: Transformer, number: int) -> Layer:
        return _cast_layer(network.blocks, network.bias, np.int32(number), self.kernels.compute_dtype)

    def end_specs(self, ends: Transformer) -> Transformer:
        return parameter_specs(ends)

    def layer_specs(self, kind: bool, layer: Layer) -> Any:
        return parameter_specs(layer[0]), None if layer[1] is None else PartitionSpec(), PartitionSpec()

    def embed(self, ends: Transformer, specs: Transformer, tokens: Array, positions: Array) -> Array:
        ends = gather_matrices(ends, specs, self.kernels.compute_dtype)
        return ends.embedding_norm(ends.embedding[tokens].astype(self.kernels.compute_dtype))

    def layer(self, kind: bool, layer: Layer, specs: Any, x: Array, cache: LayerCache) -> Array:
        shards, bias, index = layer
        # With room for every assignment at every device, none is dropped. Gathering the experts instead, as a full
        # pass does, would move all of their weights for each token.
        kernels = dataclasses.replace(self.kernels, exchange="fixed", capacity_factor=device_count(EXPERT))
        running = RunningLayer(self.shape, kernels, index, kind, jnp.zeros_like(cache.positions), cache)
        block = gather_matrices(shards, specs[0], kernels.compute_dtype)
        return block(x.reshape(-1, self.shape.width), running, bias)[0].reshape(x.shape)

    def logits(self, ends: Transformer, specs: Transformer, x: Array) -> Array:
        ends = gather_matrices(ends, specs, self.kernels.compute_dtype)
        return ends.project(ends.final_norm(x))


@jax.jit(static_argnames="dtype")
def _cast_layer(blocks: Block, biases: Array | None, index: Array, dtype: str) -> Layer:
    block, bias = jax.tree.map(lambda stack: stack[index], (blocks, biases))
    return cast_matrices(block, dtype), bias, index
