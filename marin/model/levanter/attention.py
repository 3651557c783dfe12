"""Marin's Triton attention, and its cached attention, inside Levanter's models, whose arrays have named axes."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from jax import Array

from marin.model.cache import LayerCache
from marin.model.kernels import Kernels
from marin.model.kernels.attention import attend
from marin.overrides.levanter import flash_attention_replaced

# isort: split
import haliax as hax
from levanter.layers.attention import AttentionMask


def attention_by(kernels: Kernels) -> AbstractContextManager[None]:
    """Trace a Levanter model inside this, and its flash attention is the one that `kernels` names."""
    if kernels.attention != "triton":
        return nullcontext()
    return flash_attention_replaced(functools.partial(_named_attention, kernels))


def _named_attention(kernels: Kernels, levanters_own: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    *_, q, k, v = arguments
    mask, size = options["mask"], q.axis_size("head_size")
    has_extras = options["dropout"] or any(options[name] is not None for name in ("bias", "attn_sink"))
    if has_extras or not _is_causal_by_document(mask) or v.axes != k.axes:
        return levanters_own(*arguments, **options)

    def by_triton(queries: Array, keys: Array, values: Array) -> Array:
        # The kernel divides the scores by the root of the size, and a model may ask for another scale.
        scaled = queries * (options["scaling_factor"] * math.sqrt(size))
        heads = (scaled, keys[:, :, :, None], values[:, :, :, None])
        queries, keys, values = (array.astype(kernels.compute_dtype) for array in heads)
        return attend(queries, keys, values, mask.segment_ids[0].array, kernels, mask.sliding_window)

    return _without_names(by_triton, q, k, v)


def attention_from(cache: LayerCache) -> AbstractContextManager[None]:
    """Trace a layer inside this, and its flash attention also sees what the cache remembers."""

    def cached(_: Callable[..., Any], *arguments: Any, mask: AttentionMask, **options: Any) -> Any:
        settings = {
            "window": mask.sliding_window,
            "scale": options["scaling_factor"],
            "cap": options["logits_soft_cap"],
        }
        return _without_names(functools.partial(cache.attend, **settings), *arguments[-3:])

    return flash_attention_replaced(cached)


def _without_names(kernel: Callable[[Array, Array, Array], Array], q: Any, k: Any, v: Any) -> Any:
    """Call a kernel with queries [batch, position, kv head, group, size], and keys and values that have no group."""
    rows, size = (q.axis_size("batch"), q.axis_size("position")), q.axis_size("head_size")
    kv_axes = [axis.name for axis in k.axes if axis.name not in ("batch", "key_position", "head_size")]
    group_axes = [axis.name for axis in q.axes if axis.name not in ("batch", "position", "head_size", *kv_axes)]
    queries = q.rearrange(("batch", "position", *kv_axes, *group_axes, "head_size"))
    keys, values = (
        heads.rearrange(("batch", "key_position", *kv_axes, "head_size")).array.reshape(*rows, -1, size)
        for heads in (k, v)
    )
    attended = kernel(queries.array.reshape(*keys.shape[:3], -1, size), keys, values)
    return hax.named(attended.reshape(queries.array.shape), queries.axes).rearrange(q.axes)


def _is_causal_by_document(mask: Any) -> bool:
    if not (isinstance(mask, AttentionMask) and mask.is_causal and mask.segment_ids is not None):
        return False
    return mask.causal_offset is None and mask.explicit_mask is None and mask.bidirectional_window is None
