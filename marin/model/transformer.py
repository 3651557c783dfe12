"""The recipe's whole network: an embedding, a stack of blocks and an output head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from marin.errors import MarinError
from marin.model.attention import Attention
from marin.model.balancing import Routing, Totals, next_bias
from marin.model.config import ModelConfig, feed_forward_part
from marin.model.feed_forward import FeedForward
from marin.model.kernels import Kernels, block_pieces
from marin.model.kernels.loss import head_losses
from marin.model.kernels.recompute import recomputed
from marin.model.layers import CausalFilter, GatedNorm
from marin.model.parameters import Group, Size, draw_weights, parameter, random, stacked
from marin.model.part_layers import PartModule, RunningLayer
from marin.model.sharding import (
    BATCH,
    device_count,
    gather_matrices,
    parameter_specs,
    place,
    rows_over,
    split_axes,
    with_gradient_sinks,
)

_MOST_UNROLLED_LAYERS = 4


class Block(eqx.Module):
    attention_norm: GatedNorm
    attention: Attention | PartModule
    attention_filter: CausalFilter
    feed_forward_norm: GatedNorm
    feed_forward: FeedForward | PartModule
    feed_forward_filter: CausalFilter

    @classmethod
    def create(cls, config: ModelConfig) -> Self:
        norm, identity = GatedNorm.create(config), CausalFilter.create(config.width)
        first, second = config.attention, feed_forward_part(config)
        attention = Attention.create(config) if first is None else PartModule.create(first, config)
        feed_forward = FeedForward.create(config) if second is None else PartModule.create(second, config)
        return cls(norm, attention, identity, norm, feed_forward, identity)

    def __call__(self, x: Array, layer: RunningLayer, bias: Array | None) -> tuple[Array, Routing | None]:
        if isinstance(self.attention, PartModule):
            attended = self.attention(self.attention_norm(x), layer)
        else:
            attended = self.attention(
                self.attention_norm(x), layer.segments, layer.is_global, layer.shape, layer.kernels
            )
        x += self.attention_filter(attended, layer.segments)
        if isinstance(self.feed_forward, PartModule):
            fed, routing = self.feed_forward(self.feed_forward_norm(x), layer), None
        else:
            assert bias is not None
            fed, routing = self.feed_forward(self.feed_forward_norm(x), bias, layer.shape, layer.kernels)
        return x + self.feed_forward_filter(fed, layer.segments), routing


class Transformer(eqx.Module):
    """The recipe's network. Tokens, segments, targets and weights are all [batch, position].

    A segment is a run of equal ids, one for each packed document. Methods use the current mesh, if there is one.
    """

    # mypy takes `parameter` for a default, and then misses one in the other fields.
    embedding: Array = parameter(Group.ADAM)  # [vocabulary, width]
    embedding_norm: GatedNorm  # type: ignore[misc]
    blocks: Block  # type: ignore[misc]  # every array has a leading axis of layers
    final_norm: GatedNorm  # type: ignore[misc]
    head: Array = parameter(Group.ADAMH)  # [width, vocabulary]
    bias: Array | None = parameter(Group.BALANCING, Size.SMALL)  # [layer, expert]; None without a router
    shape: ModelConfig = eqx.field(static=True)  # type: ignore[misc]
    kernels: Kernels = eqx.field(static=True)  # type: ignore[misc]

    @classmethod
    def create(cls, config: ModelConfig, key: Array, kernels: Kernels | None = None) -> Self:
        """Initial weights, which do not depend on the mesh. Under `jit`, each device makes only its own."""
        model = cls(
            embedding=random(config.vocab_size, config.width),
            embedding_norm=GatedNorm.create(config),
            blocks=stacked(Block.create(config), config.layers),
            final_norm=GatedNorm.create(config),
            head=random(config.width, config.vocab_size),
            bias=jnp.zeros((config.layers, config.experts)) if config.routed else None,
            shape=config,
            kernels=kernels or Kernels(),
        )
        specs = parameter_specs(model)
        return place(draw_weights(model, specs, config, key), specs)

    def loss(self, tokens: Array, segments: Array, targets: Array, weights: Array) -> tuple[Array, Totals]:
        """The weighted mean of cross-entropy plus z-loss, and the totals that logging and `rebalanced` need."""
        (losses, cross_entropy), routing = self._losses(tokens, segments, targets, self.shape.z_loss, self.kernels)
        weights = place(weights.astype(jnp.float32), rows_over(*BATCH))
        totals = Totals(weights.sum(), jnp.sum(weights * cross_entropy), routing)
        return jnp.sum(weights * losses) / jnp.where(totals.weight > 0, totals.weight, 1), totals

    def rebalanced(self, totals: Totals) -> Self:
        """The model with its next bias, from the totals of a whole batch under the present one."""
        if self.bias is None or totals.routing is None:
            return self
        return dataclasses.replace(self, bias=next_bias(self.bias, totals.routing.margins, self.shape))

    def token_losses(self, tokens: Array, segments: Array, targets: Array) -> Array:
        """Each target's cross-entropy. No assignment is dropped, whatever the kernels."""
        (losses, _), _ = self._losses(tokens, segments, targets, 0.0, self._dropless_kernels)
        return losses

    def logits(self, tokens: Array, segments: Array) -> Array:
        """[batch, position, vocabulary], in float32. No assignment is dropped."""

        def project(hidden: Array, head: Array) -> Array:
            return jnp.matmul(hidden, head, preferred_element_type=jnp.float32)

        return self._run(project, self._dropless_kernels, tokens, segments)[0]

    @property
    def _dropless_kernels(self) -> Kernels:
        return dataclasses.replace(self.kernels, exchange="gather")

    def _losses(
        self, tokens: Array, segments: Array, targets: Array, z_loss: float, kernels: Kernels
    ) -> tuple[tuple[Array, Array], Routing | None]:
        def score(hidden: Array, head: Array, targets: Array) -> tuple[Array, Array]:
            return head_losses(hidden, head, targets, z_loss, kernels)

        return self._run(score, kernels, tokens, segments, targets)

    def _run[T](self, finish: Callable[..., T], kernels: Kernels, *batch: Array) -> tuple[T, Routing | None]:
        """`finish(hidden, head, *rest)` on each device's share of `batch`, which is (tokens, segments, *rest)."""
        devices = device_count(*BATCH)
        if len(batch[0]) % devices:
            raise MarinError(
                f"A batch of {len(batch[0])} sequences cannot be split over {devices} devices. "
                f"Make it a multiple of {devices}."
            )
        specs, rows, axes = parameter_specs(self), rows_over(*BATCH), split_axes(*BATCH)

        def on_device(shards: Transformer, sinks: Block, batch: tuple[Array, ...]) -> tuple[T, Routing | None]:
            tokens, segments, *rest = batch
            hidden, head, routing = _forward(shards, sinks, specs, tokens, segments, kernels)
            return finish(hidden, head, *rest), jax.lax.psum(routing, axes)

        if not jax.sharding.get_abstract_mesh().empty:
            # Levanter's kernels do not declare which axes their results vary over.
            on_device = jax.shard_map(
                on_device, in_specs=(specs, specs.blocks, rows), out_specs=(rows, PartitionSpec()), check_vma=False
            )
        model = place(self, specs)
        blocks, sinks = with_gradient_sinks(model.blocks, kernels.compute_dtype)
        return on_device(dataclasses.replace(model, blocks=blocks), sinks, place(batch, rows))


def _forward(
    shards: Transformer, sinks: Block, specs: Transformer, tokens: Array, segments: Array, kernels: Kernels
) -> tuple[Array, Array, Routing | None]:
    """On one device: the last hidden states, the whole output head, and each layer's routing."""
    config, dtype = shards.shape, kernels.compute_dtype
    pieces = block_pieces(kernels, *tokens.shape)

    def layer(x: Array, inputs: tuple[Block, Block, Array, Array, Array | None]) -> tuple[Array, Routing | None]:
        block_shards, block_sinks, index, is_global, bias = inputs
        block = gather_matrices(block_shards, specs.blocks, dtype, block_sinks)

        def run(piece: tuple[Array, Array]) -> tuple[Array, Routing | None]:
            return block(piece[0], RunningLayer(config, kernels, index, is_global, piece[1]), bias)

        if pieces == 1:
            return run((x, segments))
        # Pieces bound a block's working memory as microbatches would, without a second copy of every gradient.
        # Although both the layer and each piece are marked for recomputing, a piece is computed again only once.
        split = x.reshape(pieces, -1, config.width), segments.reshape(pieces, -1, tokens.shape[1])
        outputs, routings = jax.lax.map(recomputed(run, kernels), split)
        return outputs.reshape(x.shape), jax.tree.map(lambda counts: counts.sum(axis=0), routings)

    # Blocks are gathered one at a time, inside the loop.
    without_blocks: Callable[..., Transformer] = functools.partial(dataclasses.replace, blocks=None)
    ends = gather_matrices(without_blocks(shards), without_blocks(specs), dtype)
    with jax.named_scope("embedding"):
        x = ends.embedding_norm(ends.embedding[tokens.ravel()].astype(dtype))
    is_global = jnp.array([config.is_global(index) for index in range(config.layers)])
    # Unrolled, a few layers compile as fast as a loop does and need not copy their activations into stacks.
    unroll = config.layers <= _MOST_UNROLLED_LAYERS and not kernels.recompute
    each_layers = (shards.blocks, sinks, jnp.arange(config.layers), is_global, shards.bias)
    x, routing = jax.lax.scan(recomputed(layer, kernels), x, each_layers, unroll=unroll)
    return ends.final_norm(x).reshape(*tokens.shape, -1), ends.head, routing
