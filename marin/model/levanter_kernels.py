"""Levanter's accelerator kernels, called on one device's arrays."""

import jax
import jax.numpy as jnp
from jax import Array

import marin.overrides.levanter  # noqa: F401
from marin.model.kernels import Kernels

# isort: split
import haliax as hax
from haliax.nn.ragged_dot import ragged_dot

# The public `moe_mlp` opens a `shard_map` of its own around these two, and the forward pass is already inside one.
from levanter.grug._moe.ep_fixed_all_to_all import _moe_mlp_ep_fixed_a2a_local
from levanter.grug._moe.ep_ragged_all_to_all import RAGGED_REQUIRED_XLA_FLAGS, _moe_mlp_ep_ragged_a2a_local
from levanter.grug.attention import AttentionMask, gpu_fa4_cute_attention
from levanter.kernels.pallas.fused_cross_entropy_loss import BlockSizes
from levanter.kernels.pallas.fused_cross_entropy_loss.xla import linear_softmax_cross_entropy_loss_xla
from levanter.layers.attention import AttentionMask as NamedMask
from levanter.layers.flash_attention import flash_attention as blockwise_attention

RAGGED_XLA_FLAGS = RAGGED_REQUIRED_XLA_FLAGS
FLASH_BLOCK = 512
LOSS_BLOCK = 4096
_ALL_TO_ALLS = {"fixed": _moe_mlp_ep_fixed_a2a_local, "ragged": _moe_mlp_ep_ragged_a2a_local}


def flash_attention(q: Array, k: Array, v: Array, segments: Array, name: str, window: int | None) -> Array:
    """q: [batch, position, kv head, group, head_size]. k and v have a group of one."""
    return (_xla_flash if name == "xla_flash" else _fa4)(q, k[:, :, :, 0], v[:, :, :, 0], segments, window)


def _xla_flash(q: Array, k: Array, v: Array, segments: Array, window: int | None) -> Array:
    # The kernel keeps the softmax's statistics in its inputs' type, and in bfloat16 they are off by percents.
    query = hax.named(q.astype(jnp.float32), ("batch", "position", "kv_head", "group", "head_size"))
    key, value = (
        hax.named(heads.astype(jnp.float32), ("batch", "key_position", "kv_head", "head_size")) for heads in (k, v)
    )
    mask = NamedMask.causal(sliding_window=window).with_segment_ids(
        hax.named(segments, ("batch", "position")), hax.named(segments, ("batch", "key_position"))
    )
    length = q.shape[1]
    block = max(size for size in range(1, min(length, FLASH_BLOCK) + 1) if length % size == 0)
    axes = (query.resolve_axis("position"), key.resolve_axis("key_position"), query.resolve_axis("head_size"))
    with hax.axis_mapping({}):  # the arrays are one device's already
        y = blockwise_attention(*axes, query, key, value, mask, inference=True, block_size=block)
    return y.rearrange(query.axes).array.astype(v.dtype)


def _fa4(q: Array, k: Array, v: Array, segments: Array, window: int | None) -> Array:
    mask = AttentionMask.causal(sliding_window=window).with_segment_ids(segments)
    return gpu_fa4_cute_attention(q.reshape(*q.shape[:2], -1, q.shape[-1]), k, v, mask).reshape(q.shape)


def grouped_matmul(rows: Array, matrices: Array, rows_per_matrix: Array) -> Array:
    return ragged_dot(rows, matrices, rows_per_matrix)


def experts_by_all_to_all(
    x: Array, chosen: Array, weights: Array, matrices: tuple[Array, Array, Array], experts: int, kernels: Kernels
) -> tuple[Array, Array]:
    """Send tokens to their experts' devices and back. Also returns how many of this device's assignments were lost."""
    gate, up, down = matrices
    mixed, drops = _ALL_TO_ALLS[kernels.exchange](
        x,
        chosen,
        weights,
        jnp.ones(len(x), bool),
        jnp.concatenate([gate, up], axis=-1),
        down,
        activation_fn=jax.nn.silu,
        num_experts=experts,
        capacity_factor=kernels.capacity_factor,
        token_sharding_axes=(),
    )
    return mixed.astype(x.dtype), drops.sender_dropped + drops.receiver_dropped


def fused_loss(hidden: Array, head: Array, targets: Array) -> tuple[Array, Array]:
    """Each token's cross-entropy and log-sum-exp, from a block of the vocabulary at a time.

    Levanter's front end to this kernel would time candidates on a GPU while tracing, which preflight cannot repeat.
    """
    rows, vocab_size = len(hidden), head.shape[1]
    # With only one block, the kernel would fall back to other code, and small tests would miss what large runs use.
    blocks = BlockSizes(b_block_size=min(rows, 2 * LOSS_BLOCK), v_block_size=min(-(-vocab_size // 2), LOSS_BLOCK))
    return linear_softmax_cross_entropy_loss_xla(hidden, targets, head, block_sizes=blocks, fast_backward=True)[:2]
