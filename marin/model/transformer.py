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
from marin.model.feed_forward import Choice, FeedForward
from marin.model.kernels import Kernels, block_pieces
from marin.model.kernels.loss import head_losses, where_trained
from marin.model.kernels.recompute import recomputed
from marin.model.kernels.router import router_scores
from marin.model.layers import CausalFilter, GatedNorm
from marin.model.losses import Rows, mean_loss, target_losses
from marin.model.parameters import Group, SizeClass, draw_weights, parameter, random, stacked
from marin.model.part_layers import LOSS, PartModule, RunningLayer, Terms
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

type Report = tuple[Routing | None, dict[str, Terms]]  # what the router did, and the terms of the user's parts by role


class Block(eqx.Module):
    attention_norm: GatedNorm
    attention: Attention | PartModule
    attention_filter: CausalFilter
    feed_forward_norm: GatedNorm
    feed_forward: FeedForward | PartModule
    feed_forward_filter: CausalFilter
    router: PartModule | None  # the user's own

    @classmethod
    def create(cls, config: ModelConfig) -> Self:
        norm, identity = GatedNorm.create(config), CausalFilter.create(config.width)
        first, second = config.attention, feed_forward_part(config)
        attention = Attention.create(config) if first is None else PartModule.create(first, config)
        feed_forward = FeedForward.create(config) if second is None else PartModule.create(second, config)
        router = None if config.router is None else PartModule.create(config.router, config)
        return cls(norm, attention, identity, norm, feed_forward, identity, router)

    def __call__(self, x: Array, layer: RunningLayer, bias: Array | None) -> tuple[Array, Report]:
        terms, routing, normed = {}, None, self.attention_norm(x)
        if isinstance(self.attention, PartModule):
            attended, terms["attention"] = self.attention(normed, layer)
        else:
            attended = self.attention(normed, layer.segments, layer.is_global, layer.shape, layer.kernels, layer.cache)
        x += self.attention_filter(attended, layer.segments, layer.cache)

        normed = self.feed_forward_norm(x)
        if isinstance(self.feed_forward, PartModule):
            fed, terms["feed_forward"] = self.feed_forward(normed, layer)
        else:
            by: Array | Choice | None = bias
            if self.router is not None:
                with jax.named_scope("router"):
                    scores = router_scores(normed, self.feed_forward.routed.router, layer.kernels)
                    by, terms["router"] = self.router.route(normed, scores, layer)
            assert by is not None
            fed, routing = self.feed_forward(normed, by, layer.shape, layer.kernels, layer.segments.ravel() < 0)
        return x + self.feed_forward_filter(fed, layer.segments, layer.cache), (routing, terms)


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
    bias: Array | None = parameter(
        Group.BALANCING, SizeClass.SMALL
    )  # [layer, expert]; None without the recipe's router
    shape: ModelConfig = eqx.field(static=True)  # type: ignore[misc]
    kernels: Kernels = eqx.field(static=True)  # type: ignore[misc]
    objective: PartModule | None = None  # only while it trains under one

    @classmethod
    def create(cls, config: ModelConfig, key: Array, kernels: Kernels | None = None) -> Self:
        """Initial weights, which do not depend on the mesh. Under `jit`, each device makes only its own."""
        model = cls(
            embedding=random(config.vocab_size, config.width),
            embedding_norm=GatedNorm.create(config),
            blocks=stacked(Block.create(config), config.layers),
            final_norm=GatedNorm.create(config),
            head=random(config.width, config.vocab_size),
            bias=jnp.zeros((config.layers, config.experts)) if config.routed and config.router is None else None,
            shape=config,
            kernels=kernels or Kernels(),
        )
        specs = parameter_specs(model)
        return place(draw_weights(model, specs, config, key), specs)

    def loss(self, tokens: Array, segments: Array, targets: Array, weights: Array) -> tuple[Array, Totals]:
        """The weighted mean of cross-entropy plus z-loss, and the totals that logging and `rebalanced` need.

        An objective takes the place of that loss, and the terms of the user's parts are added to it.
        """

        def finish(hidden: Array, ends: Transformer, rows: Rows) -> tuple[Array, Array, dict[str, Terms]]:
            def score(states: Array, targets: Array) -> tuple[Array, Array]:
                return head_losses(states, ends.head, targets, self.shape.z_loss, self.kernels)

            return target_losses(ends.objective, hidden, rows, self.shape, score, ends.project)

        (losses, cross_entropy, own), (routing, terms) = self._run(
            finish, self.kernels, tokens, segments, targets, weights
        )
        weights = place(weights.astype(jnp.float32), rows_over(*BATCH))
        return mean_loss(losses, cross_entropy, terms | own, weights, routing)

    def rebalanced(self, totals: Totals) -> Self:
        """The model with its next bias, from the totals of a whole batch under the present one."""
        if self.bias is None or totals.routing is None or totals.routing.margins is None:
            return self
        return dataclasses.replace(self, bias=next_bias(self.bias, totals.routing.margins, self.shape))

    def token_losses(self, tokens: Array, segments: Array, targets: Array) -> Array:
        """Each target's cross-entropy. No assignment is dropped, whatever the kernels."""
        kernels = self._dropless_kernels

        def finish(hidden: Array, ends: Transformer, rows: Rows) -> Array:
            return head_losses(hidden, ends.head, rows[2], 0.0, kernels)[0]

        return self._run(finish, kernels, tokens, segments, targets)[0]

    def trained_losses(
        self, tokens: Array, segments: Array, targets: Array, trained: Array
    ) -> tuple[Array, Routing | None]:
        """For post-training: `token_losses` where `trained` is set and 0 elsewhere, and the experts' load.

        The load leaves out padding, whose segment is negative. It has no margins, so `rebalanced` changes nothing.
        """
        kernels = self._dropless_kernels

        def score(states: Array, head: Array, targets: Array) -> Array:
            return head_losses(states, head, targets, 0.0, kernels)[0]

        def finish(hidden: Array, ends: Transformer, rows: Rows) -> Array:
            return where_trained(score, hidden, ends.head, *rows[2:])

        losses, (routing, _) = self._run(finish, kernels, tokens, segments, targets, trained)
        return losses, routing and dataclasses.replace(routing, margins=None)

    def logits(self, tokens: Array, segments: Array) -> Array:
        """[batch, position, vocabulary], in float32. No assignment is dropped."""
        return self._run(lambda hidden, ends, rows: ends.project(hidden), self._dropless_kernels, tokens, segments)[0]

    @property
    def _dropless_kernels(self) -> Kernels:
        return dataclasses.replace(self.kernels, exchange="gather")

    def project(self, states: Array) -> Array:
        """The logits, from a network whose head is whole."""
        return jnp.matmul(states, self.head, preferred_element_type=jnp.float32)

    def _run[T](self, finish: Callable[..., T], kernels: Kernels, *batch: Array) -> tuple[T, Report]:
        """`finish(hidden, ends, rows)` on each device's rows of `batch`, which begins with tokens and segments.

        `ends` is the network without its blocks, with whole matrices.
        """
        devices = device_count(*BATCH)
        if len(batch[0]) % devices:
            raise MarinError(
                f"A batch of {len(batch[0])} sequences cannot be split over {devices} devices. "
                f"Make it a multiple of {devices}."
            )
        specs, rows, axes = parameter_specs(self), rows_over(*BATCH), split_axes(*BATCH)

        def on_device(shards: Transformer, sinks: Block, batch: Rows) -> tuple[T, Report]:
            hidden, ends, (routing, terms) = _forward(shards, sinks, specs, batch[0], batch[1], kernels)
            return finish(hidden, ends, batch), (jax.lax.psum(routing, axes), terms)

        if not jax.sharding.get_abstract_mesh().empty:
            # Levanter's kernels do not declare which axes their results vary over.
            given, returned = (specs, specs.blocks, rows), (rows, (PartitionSpec(), rows))
            on_device = jax.shard_map(on_device, in_specs=given, out_specs=returned, check_vma=False)
        model = place(self, specs)
        blocks, sinks = with_gradient_sinks(model.blocks, kernels.compute_dtype)
        return on_device(dataclasses.replace(model, blocks=blocks), sinks, place(batch, rows))


def _forward(
    shards: Transformer, sinks: Block, specs: Transformer, tokens: Array, segments: Array, kernels: Kernels
) -> tuple[Array, Transformer, Report]:
    """On one device: the last hidden states, the whole weights outside the blocks, and the layers' report."""
    config, dtype = shards.shape, kernels.compute_dtype
    pieces = block_pieces(kernels, *tokens.shape)

    def layer(x: Array, inputs: tuple[Block, Block, Array, Array, Array | None]) -> tuple[Array, Report]:
        block_shards, block_sinks, index, is_global, bias = inputs
        block = gather_matrices(block_shards, specs.blocks, dtype, block_sinks)

        def run(piece: tuple[Array, Array]) -> tuple[Array, Report]:
            return block(piece[0], RunningLayer(config, kernels, index, is_global, piece[1]), bias)

        if pieces == 1:
            return run((x, segments))
        # Pieces bound a block's working memory as microbatches would, without a second copy of every gradient.
        # Although both the layer and each piece are marked for recomputing, a piece is computed again only once.
        split = x.reshape(pieces, -1, config.width), segments.reshape(pieces, -1, tokens.shape[1])
        outputs, (routings, terms) = jax.lax.map(recomputed(run, kernels), split)
        outputs, routing = outputs.reshape(x.shape), jax.tree.map(lambda counts: counts.sum(axis=0), routings)
        return outputs, (routing, jax.tree.map(lambda term: term.reshape(tokens.shape), terms))

    # Blocks are gathered one at a time, inside the loop.
    without_blocks: Callable[..., Transformer] = functools.partial(dataclasses.replace, blocks=None)
    ends = gather_matrices(without_blocks(shards), without_blocks(specs), dtype)
    with jax.named_scope("embedding"):
        x = ends.embedding_norm(ends.embedding[tokens.ravel()].astype(dtype))
    is_global = jnp.array([config.is_global(index) for index in range(config.layers)])
    # Unrolled, a few layers compile as fast as a loop does and need not copy their activations into stacks.
    unroll = config.layers <= _MOST_UNROLLED_LAYERS and not kernels.recompute
    each_layers = (shards.blocks, sinks, jnp.arange(config.layers), is_global, shards.bias)
    x, reports = jax.lax.scan(recomputed(layer, kernels), x, each_layers, unroll=unroll)
    routing, by_layer = reports
    terms = {
        role: {name: term.sum(axis=0) if name == LOSS else term.mean(axis=0) for name, term in each.items()}
        for role, each in by_layer.items()
    }
    return ends.final_norm(x).reshape(*tokens.shape, -1), ends, (routing, terms)
