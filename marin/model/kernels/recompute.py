"""Trading memory for time: what the backward pass computes again, and what the forward pass keeps for it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx

from marin.model.kernels import Kernels, recomputes_blocks

# The primitives whose results are worth their memory: matmuls, Triton kernels, transfers of tokens, routing, and
# what the model marks with `checkpoint_name`.
_COSTLY = {"dot_general", "pallas_call", "all_to_all", "ragged_all_to_all", "top_k", "scatter", "name"}


def recomputed[F: Callable[..., Any]](block: F, kernels: Kernels, in_loop: bool = True) -> F:
    """`block`, keeping for the backward pass what `kernels.recompute` says."""
    if not kernels.recompute:
        return block
    policy = None if recomputes_blocks(kernels) else _is_costly
    # Outside a loop the compiler would notice the repeated work, and keep the results after all.
    return eqx.filter_checkpoint(block, policy=policy, prevent_cse=not in_loop)  # type: ignore[return-value]


def _is_costly(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name in _COSTLY
