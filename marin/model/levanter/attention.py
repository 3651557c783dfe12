"""Marin's Triton attention inside Levanter's models, whose arrays have named axes."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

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

    batch, length = mask.segment_ids[0].array.shape
    kv_axes = [axis.name for axis in k.axes if axis.name not in ("batch", "key_position", "head_size")]
    group_axes = [axis.name for axis in q.axes if axis.name not in ("batch", "position", "head_size", *kv_axes)]
    queries = q.rearrange(("batch", "position", *kv_axes, *group_axes, "head_size"))
    keys, values = (
        heads.rearrange(("batch", "key_position", *kv_axes, "head_size")).array.reshape(batch, length, -1, 1, size)
        for heads in (k, v)
    )
    # The kernel divides the scores by the root of the size, and a model may ask for another scale.
    scaled = queries.array.reshape(*keys.shape[:3], -1, size) * (options["scaling_factor"] * math.sqrt(size))
    heads = (array.astype(kernels.compute_dtype) for array in (scaled, keys, values))
    attended = attend(*heads, mask.segment_ids[0].array, kernels, mask.sliding_window)  # type: ignore[call-arg]
    return hax.named(attended.reshape(queries.array.shape), queries.axes).rearrange(q.axes)


def _is_causal_by_document(mask: Any) -> bool:
    if not (isinstance(mask, AttentionMask) and mask.is_causal and mask.segment_ids is not None):
        return False
    return mask.causal_offset is None and mask.explicit_mask is None and mask.bidirectional_window is None
