"""Causal softmax attention within each document and a window.

Queries are [batch, position, kv head, group, head_size]: a group of them shares each key and value, whose own group
axis has length one. Segments are [batch, position], with a run of equal numbers for each document.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import marin.overrides.levanter  # noqa: F401
from marin.model.kernels import Kernels
from marin.model.kernels.card import triton_target

# isort: split
import haliax as hax
from levanter.grug.attention import AttentionMask, gpu_fa4_cute_attention

# Levanter's public function needs the window at compile time. Here it is traced, since one block serves every layer.
from levanter.grug.attention._amd_pallas_triton_flash import TritonFlashBlockSizes, _flash
from levanter.layers.attention import AttentionMask as NamedMask
from levanter.layers.flash_attention import flash_attention as blockwise_attention

XLA_FLASH_BLOCK = 512
_SMALLEST_TILE = 16  # Triton multiplies nothing smaller
_ROOMY_CARDS = ("8.0", "9.0", "10.0", "10.3")  # with 163 KiB or more of shared memory. The others have 99 KiB

# Tiles that were timed on an H200, by compute capability and the bytes of one head: see benchmarks/gpu_attention.py.
# Each gives the queries, keys, warps and stages of the three kernels: forward, queries' gradient and keys' gradient.
_TIMED_TILES = {
    ("9.0", 128): TritonFlashBlockSizes(64, 64, 4, 2, 64, 64, 4, 2, 32, 128, 4, 3),
    ("9.0", 256): TritonFlashBlockSizes(128, 64, 8, 3, 128, 64, 8, 3, 64, 128, 8, 2),
}


@jax.named_scope("attention_kernel")
def attend(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    kernels: Kernels,
    window: int | None = None,
    is_global: Array | None = None,
    may_overflow: bool = True,
) -> Array:
    """A query sees `window` positions, its own included. Where the traced flag `is_global` is set, it sees all."""
    length = segments.shape[1]
    reach = (window or length) if is_global is None else jnp.where(is_global, length, window or length)
    if kernels.attention == "plain":
        return _plain(q, k, v, segments, reach, may_overflow)
    k, v = k[:, :, :, 0], v[:, :, :, 0]
    if kernels.attention == "triton":
        return _triton(q, k, v, segments, reach)
    kernel = _xla_flash if kernels.attention == "xla_flash" else _fa4  # these need the window at compile time
    if is_global is None:
        return kernel(q, k, v, segments, window)
    return jax.lax.cond(is_global, lambda: kernel(q, k, v, segments, None), lambda: kernel(q, k, v, segments, window))


def document_starts(segments: Array) -> Array:
    """For each position, the position at which its document begins."""
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), jnp.arange(segments.shape[1]), 0)
    return jax.lax.cummax(starts, axis=1)


def _plain(q: Array, k: Array, v: Array, segments: Array, reach: Array | int, may_overflow: bool) -> Array:
    """Attention with all scores in memory, which is the fastest way on a CPU with a short context."""
    batch, length, kv_heads, group, size = q.shape
    # Scores are [batch, kv head, key, query], and every matmul's result has the long axis last, for the vector units.
    places = np.repeat(np.arange(length), group)
    distance = jnp.asarray(places) - jnp.arange(length)[:, None]
    visible = (distance >= 0) & (distance < reach) & (segments[:, :, None] == segments[:, None, places])
    # Worked out inside the loop over the scores, the mask would keep a CPU from vectorising it.
    mask = jax.lax.optimization_barrier(jnp.where(visible[:, None], 0, -jnp.inf))
    queries = (q / math.sqrt(size)).transpose(0, 2, 4, 1, 3).reshape(batch, kv_heads, size, -1)
    k, v = (heads[:, :, :, 0].swapaxes(1, 2) for heads in (k, v))
    scores = jnp.matmul(k, queries, preferred_element_type=jnp.float32) + mask
    if may_overflow:
        scores -= jax.lax.stop_gradient(scores.max(axis=2, keepdims=True))
    weights = jnp.exp(scores)
    y = (v.mT @ weights.astype(v.dtype)) * (1 / weights.sum(axis=2, keepdims=True))
    return y.astype(v.dtype).reshape(batch, kv_heads, size, length, group).transpose(0, 3, 1, 4, 2)


def _triton(q: Array, k: Array, v: Array, segments: Array, reach: Array | int) -> Array:
    """Levanter's Triton flash attention. It visits only the tiles between a query's first visible key and itself."""
    batch, length, kv_heads, group, size = q.shape
    # The kernel wants powers of two. For a group of 6, three copies of each key head serve two queries each.
    copies = group // (group & -group)
    k, v = (jnp.repeat(heads, copies, axis=2) for heads in (k, v))
    queries = q.reshape(batch, length, kv_heads * group, size)
    padded_size = _power_of_two(size)
    if padded_size != size:  # the kernel divides by the root of the size that it sees
        queries = queries * math.sqrt(padded_size / size)

    target = triton_target()
    tiles = tiles_for(target, length, row_bytes=padded_size * q.dtype.itemsize)
    extra = -length % max(tiles.block_q, tiles.block_k_dkv)
    padded = (jnp.pad(heads, [(0, 0), (0, extra), (0, 0), (0, padded_size - size)]) for heads in (queries, k, v))
    starts = document_starts(jnp.pad(segments, [(0, 0), (0, extra)], mode="edge"))
    first_key = jnp.maximum(starts, jnp.arange(length + extra) - reach + 1)
    return _flash(*padded, first_key, tiles, target is None)[:, :length, :, :size].reshape(q.shape)


def tiles_for(target: str | None, length: int, row_bytes: int) -> TritonFlashBlockSizes:
    """The kernel's tile sizes.

    Each program holds one long tile and walks over short ones, and both must fit in shared memory.
    """
    if target and length >= 128 and (target, row_bytes) in _TIMED_TILES:
        return _TIMED_TILES[target, row_bytes]
    budget = 2**15 if target in _ROOMY_CARDS else 2**14  # for one long tile, of which a program needs about five
    long = min(128, max(_SMALLEST_TILE, budget // row_bytes), _power_of_two(length))
    short, shorter = (max(_SMALLEST_TILE, long // part) for part in (2, 4))
    warps = 8 if long == 128 else 4
    stages = 3 if target in _ROOMY_CARDS else 2
    return TritonFlashBlockSizes(
        block_q=long,
        block_k=short,
        num_warps=warps,
        num_stages=stages,
        block_q_dq=long,
        block_k_dq=short,
        num_warps_dq=warps,
        num_stages_dq=2,
        block_q_dkv=shorter,  # this kernel keeps two sums in registers
        block_k_dkv=long,
        num_warps_dkv=warps,
        num_stages_dkv=stages,
    )


def _power_of_two(at_least: int) -> int:
    return max(_SMALLEST_TILE, 1 << (at_least - 1).bit_length())


def xla_flash_block(length: int) -> int:
    return max(size for size in range(1, min(length, XLA_FLASH_BLOCK) + 1) if length % size == 0)


def _xla_flash(q: Array, k: Array, v: Array, segments: Array, window: int | None) -> Array:
    """Levanter's flash attention in plain JAX. It is slow, but needs neither Triton nor room for all scores."""
    # The kernel keeps the softmax's statistics in its inputs' type, and in bfloat16 they are off by percents.
    query = hax.named(q.astype(jnp.float32), ("batch", "position", "kv_head", "group", "head_size"))
    key, value = (
        hax.named(heads.astype(jnp.float32), ("batch", "key_position", "kv_head", "head_size")) for heads in (k, v)
    )
    mask = NamedMask.causal(sliding_window=window).with_segment_ids(
        hax.named(segments, ("batch", "position")), hax.named(segments, ("batch", "key_position"))
    )
    axes = (query.resolve_axis("position"), key.resolve_axis("key_position"), query.resolve_axis("head_size"))
    with hax.axis_mapping({}):  # the arrays are one device's already
        y = blockwise_attention(*axes, query, key, value, mask, inference=True, block_size=xla_flash_block(q.shape[1]))
    return y.rearrange(query.axes).array.astype(v.dtype)


def _fa4(q: Array, k: Array, v: Array, segments: Array, window: int | None) -> Array:
    mask = AttentionMask.causal(sliding_window=window).with_segment_ids(segments)
    return gpu_fa4_cute_attention(q.reshape(*q.shape[:2], -1, q.shape[-1]), k, v, mask).reshape(q.shape)
