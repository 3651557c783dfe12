"""One of Levanter's own models, with the interface and the sharding of the recipe's `Transformer`.

Each large weight is split over a domain. The forward pass runs in one `shard_map`, where Levanter's code sees one
device's sequences, and a layer's weights are gathered just before it runs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from marin.errors import MarinError
from marin.model.balancing import Totals
from marin.model.kernels import Kernels
from marin.model.kernels.attention import document_starts, xla_flash_block
from marin.model.kernels.loss import head_losses, where_trained
from marin.model.kernels.recompute import recomputed
from marin.model.levanter.attention import attention_by
from marin.model.levanter.declared import LevanterModel, uses_flash_attention
from marin.model.levanter.families import levanter_config, modules_of, skeleton, weights_of, with_weights
from marin.model.losses import Rows, mean_loss, target_losses
from marin.model.part_layers import PartModule, Terms
from marin.model.sharding import (
    BATCH,
    DOMAIN,
    device_count,
    gather_matrices,
    parameter_specs,
    place,
    rows_over,
    split_axes,
)
from marin.overrides.haliax import without_axis_mapping
from marin.overrides.levanter import trace_rotary_frequencies

# isort: split
import haliax as hax
from haliax.nn import BlockSeq, Stacked
from levanter.layers.attention import AttentionBackend, AttentionMask
from levanter.models.lm_model import LmHeadModel, split_activations
from levanter.tracker import NoopTracker, current_tracker, defer_tracker_for_jit

trace_rotary_frequencies()

_CONSTANTS = (".act_fn.beta", ".act_fn.eps")  # Apertus stores these among its weights


class LevanterNetwork(eqx.Module):
    """Tokens, segments, targets and weights are all [batch, position]. Methods use the current mesh."""

    weights: dict[str, Array]  # by their paths in Levanter's model
    shape: LevanterModel = eqx.field(static=True)
    kernels: Kernels = eqx.field(static=True)
    objective: PartModule | None = None  # only while it trains under one

    @classmethod
    def create(cls, shape: LevanterModel, key: Array, kernels: Kernels | None = None) -> Self:
        """Levanter's initial weights, which do not depend on the mesh."""

        def draw(key: Array) -> dict[str, Array]:
            with without_axis_mapping():
                model = skeleton_of(shape).config.build(hax.Axis("vocab", shape.vocab_size), key=key)
            return {name: array.astype(jnp.float32) for name, array in weights_of(model).items()}

        if jax.sharding.get_abstract_mesh().are_all_axes_explicit:
            draw = jax.sharding.auto_axes(draw, out_sharding=weight_specs(shape))  # each device draws its own part
        return cls(draw(key), shape, kernels or Kernels())

    def loss(self, tokens: Array, segments: Array, targets: Array, weights: Array) -> tuple[Array, Totals]:
        """The weighted mean of cross-entropy plus the model's own router losses, and the totals for logging."""

        def finish(hidden: Array, head: Array, own: Any, rows: Rows) -> tuple[Array, Array, dict[str, Terms]]:
            def score(states: Array, targets: Array) -> tuple[Array, Array]:
                cross_entropy = self._cross_entropy(states, head, targets)
                return cross_entropy, cross_entropy

            return target_losses(own, hidden, rows, self.shape, score, functools.partial(self._logits, head=head))

        (losses, cross_entropy, terms), auxiliary = self._run(finish, tokens, segments, targets, weights)
        weights = place(weights.astype(jnp.float32), rows_over(*BATCH))
        loss, totals = mean_loss(losses, cross_entropy, terms, weights, None)
        return loss + auxiliary.mean(), totals

    def rebalanced(self, totals: Totals) -> Self:
        return self

    def token_losses(self, tokens: Array, segments: Array, targets: Array) -> Array:
        """Each target's cross-entropy."""
        batch = tokens, segments, targets
        return self._run(lambda hidden, head, _, rows: self._cross_entropy(hidden, head, rows[2]), *batch)[0]

    def trained_losses(self, tokens: Array, segments: Array, targets: Array, trained: Array) -> tuple[Array, None]:
        """For post-training: `token_losses` where `trained` is set and 0 elsewhere. No router loss is added."""

        def finish(hidden: Array, head: Array, own: Any, rows: Rows) -> Array:
            return where_trained(lambda *arrays: self._cross_entropy(*arrays), hidden, head, *rows[2:])

        return self._run(finish, tokens, segments, targets, trained)[0], None

    def logits(self, tokens: Array, segments: Array) -> Array:
        """[batch, position, vocabulary], in float32."""
        return self._run(lambda hidden, head, *_: self._logits(hidden, head), tokens, segments)[0]

    def _logits(self, hidden: Array, head: Array) -> Array:
        return capped(self.shape, jnp.matmul(hidden, head, preferred_element_type=jnp.float32))

    def _cross_entropy(self, hidden: Array, head: Array, targets: Array) -> Array:
        if not self.shape.fields.get("final_logit_softcapping"):
            return head_losses(hidden, head, targets, 0.0, self.kernels)[1]
        return -jnp.take_along_axis(jax.nn.log_softmax(self._logits(hidden, head)), targets[..., None], -1)[..., 0]

    def _run[T](self, finish: Callable[..., T], *batch: Array) -> tuple[T, Array]:
        """`finish(hidden, head, objective, rows)` on each device's rows of `batch`, and each row's router loss."""
        (sequences, length), devices = batch[0].shape, device_count(*BATCH)
        if sequences % devices or length > self.shape.context:
            raise MarinError(
                f"A batch of {sequences} sequences of {length} tokens does not suit {devices} devices and a context "
                f"of {self.shape.context}. Make it a multiple of {devices} sequences, and none longer."
            )
        specs, own_specs, rows = weight_specs(self.shape), parameter_specs(self.objective), rows_over(*BATCH)

        def on_device(shards: dict[str, Array], own_shards: PartModule | None, batch: Rows) -> tuple[T, Array]:
            tokens, segments = batch[:2]
            model = _assembled(skeleton_of(self.shape, self.kernels, length), shards, specs, self.kernels)
            with attention_by(self.kernels):
                hidden, head, auxiliary = forward(model, tokens, _mask(segments), _positions(segments))
            objective = gather_matrices(own_shards, own_specs, self.kernels.compute_dtype)
            return finish(hidden, head, objective, batch), jnp.full(len(tokens), auxiliary, jnp.float32)

        if not jax.sharding.get_abstract_mesh().empty:
            on_device = jax.shard_map(on_device, in_specs=(specs, own_specs, rows), out_specs=rows, check_vma=False)
        weights = {
            name: jax.lax.stop_gradient(array) if name.endswith(_CONSTANTS) else array
            for name, array in self.weights.items()
        }
        return on_device(place(weights, specs), self.objective, place(batch, rows))


def skeleton_of(
    shape: LevanterModel, kernels: Kernels | None = None, length: int = 1, *, is_cached: bool = False
) -> Any:
    """Levanter's model without its arrays, set to compute rows of `length` tokens with `kernels`, or with a cache."""
    kernels = kernels or Kernels()
    flash = is_cached or uses_flash_attention(shape, kernels)  # a cache takes the place of that kernel
    config = levanter_config(
        shape.family,
        shape.fields,
        shape.context,
        gradient_checkpointing=False,  # `_Gathering` does that: Levanter would not for layers that differ
        upcast_attn=True,  # in bfloat16, its softmax is off by percents
        use_flash_attention=None,
        attn_backend=AttentionBackend.JAX_FLASH if flash else AttentionBackend.VANILLA,
        flash_attention_block_size=xla_flash_block(length) if flash else None,
    )
    return skeleton(config, shape.vocab_size)


def weight_specs(shape: LevanterModel) -> dict[str, PartitionSpec]:
    """The longest side of each matrix that divides over a domain of the current mesh."""
    model, axes = skeleton_of(shape), split_axes(*DOMAIN)
    stacks = tuple(f"{name}." for name in modules_of(model, Stacked))
    specs = {}
    for name, array in weights_of(model).items():
        sides = range(name.startswith(stacks), array.ndim)
        fitting = [side for side in sides if array.shape[side] % device_count(*DOMAIN) == 0 and len(sides) > 1]
        split = max(fitting, key=array.shape.__getitem__, default=None)
        specs[name] = PartitionSpec(*(axes or None if side == split else None for side in range(array.ndim)))
    return specs


class _Gathering(eqx.Module):
    """Stands in for a layer that holds only shards."""

    layer: Any
    specs: tuple[tuple[str, PartitionSpec], ...] = eqx.field(static=True)
    kernels: Kernels = eqx.field(static=True)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        def run(layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
            shards = weights_of(layer)
            whole = {name: gathered(shards[name], spec, self.kernels) for name, spec in self.specs}
            return with_weights(layer, whole)(*arguments, **options)

        return recomputed(run, self.kernels, in_loop=False)(self.layer, arguments, options)


def gathered(shard: Array, spec: PartitionSpec, kernels: Kernels) -> Array:
    """A whole weight from its shard. Axes are counted from the last, since one layer of a stack lacks the first."""
    shard = shard.astype(kernels.compute_dtype)
    for from_last, axes in enumerate(reversed(tuple(spec)), start=1):
        if axes:
            shard = jax.lax.all_gather(shard, axes, axis=shard.ndim - from_last, tiled=True)
    return shard


def _assembled(model: Any, shards: dict[str, Array], specs: dict[str, PartitionSpec], kernels: Kernels) -> Any:
    """On one device: Levanter's model, with whole weights outside its layers."""
    (path,) = modules_of(model, Stacked, BlockSeq)
    outside = {name: gathered(shards[name], specs[name], kernels) for name in shards if not name.startswith(path)}
    model = with_weights(model, shards | outside)
    layers = modules_of(model, Stacked, BlockSeq)[path]

    def gathering(layer: Any, name: str) -> _Gathering:
        return _Gathering(layer, tuple((part, specs[f"{path}.{name}.{part}"]) for part in weights_of(layer)), kernels)

    if isinstance(layers, Stacked):
        layers = dataclasses.replace(layers, stacked=gathering(layers.stacked, "stacked"))
    else:
        blocks = [gathering(block, f"blocks.{index}") for index, block in enumerate(layers.blocks)]
        layers = dataclasses.replace(layers, blocks=blocks)
    return eqx.tree_at(lambda model: modules_of(model, Stacked, BlockSeq)[path], model, layers)


def capped(shape: LevanterModel, logits: Array) -> Array:
    cap = shape.fields.get("final_logit_softcapping")  # Levanter leaves it to its caller
    return cap * jnp.tanh(logits / cap) if cap else logits


def forward(model: LmHeadModel, tokens: Array, mask: AttentionMask, positions: Array) -> tuple[Array, Array, Any]:
    """On one device: the last hidden states, the output head as [width, vocabulary], and the router's losses."""
    rows = ("batch", "position")
    # What Mixtral logs would call back to the host at every update.
    with without_axis_mapping(), current_tracker(NoopTracker()), defer_tracker_for_jit():
        activations = model.activations(hax.named(tokens, rows), mask, pos_ids=hax.named(positions, rows))
        hidden, auxiliary = split_activations(activations)
        head = model.get_lm_head().rearrange(("embed", "vocab"))
    return hidden.rearrange((*rows, "embed")).array, head.array, getattr(auxiliary, "array", auxiliary)


def _mask(segments: Array) -> AttentionMask:
    by_query, by_key = (hax.named(segments, ("batch", axis)) for axis in ("position", "key_position"))
    return AttentionMask.causal().with_segment_ids(by_query, by_key)


def _positions(segments: Array) -> Array:
    """Each token's position, from 0 in its document.

    That matters to a model that learns an embedding for each position.
    """
    return jnp.arange(segments.shape[1]) - document_starts(segments)
