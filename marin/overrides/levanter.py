"""What Marin overrides in Levanter. Every module that uses Levanter imports this."""

import functools
import importlib
import os
import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

from rigging.filesystem import cluster_config

# On any gs:// access Levanter's file layer asks the GCE metadata service for this machine's region, and no setting
# turns that off. The region only feeds a guard against cross-region reads, which Marin does not use.
cluster_config._region_from_metadata = lambda: None

# Its models import transformers, which would announce that there is no PyTorch.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def trace_rotary_frequencies() -> None:
    """Have Levanter trace its rotary frequencies.

    It computes them eagerly, which JAX cannot do inside a `shard_map`.
    """
    from levanter.layers import rotary

    rotary.jax = SimpleNamespace(ensure_compile_time_eval=nullcontext)  # all that the module wants of it


def close_loader(batches: Any) -> None:
    """Close the iterator of a `DataLoader`. Left waiting for room in its queue, it would take a second to notice."""
    batches._batches.stop(wait=False)
    with suppress(queue.Empty):
        batches._batches.q.get_nowait()
    batches.close()


def shards_to_write(tree: Any) -> list[tuple[str, Any, tuple[int, ...], list[tuple[Any, Any]]]]:
    """For each array of a tree: its path in a checkpoint, itself, its chunks' shape, and this process's pieces of it.

    A piece is an index into the array and a host copy of those values. This is the first half of Levanter's save,
    which it does not offer without the second.
    """
    import asyncio

    from levanter import tensorstore_serialization as saving

    copied = []

    async def copy_each() -> None:
        # One array at a time, because a replica first cuts its piece out on the device.
        for path, array in zip(*saving._flatten_serializable_leaves(tree), strict=True):
            plan = saving.plan_array_write(path, array, saving.TensorStoreWriteConfig())
            regions = [(shard, saving._shard_write_region(shard, plan)) for shard in array.addressable_shards]
            own = [(shard, region) for shard, region in regions if region]
            copies = (saving._transfer_shard_to_pageable_host(shard, region.local_slice) for shard, region in own)
            pieces = zip((region.index for _, region in own), await asyncio.gather(*copies), strict=True)
            copied.append((path, array, plan.chunk_shape, list(pieces)))

    asyncio.run(copy_each())
    return copied


@contextmanager
def flash_attention_replaced(kernel: Callable[..., Any]) -> Iterator[None]:
    """Have Levanter's models call `kernel(original, ...)` for their `JAX_FLASH` back end. They take no other one."""
    module: Any = importlib.import_module("levanter.layers.flash_attention")
    original = module.flash_attention
    module.flash_attention = functools.partial(kernel, original)
    try:
        yield
    finally:
        module.flash_attention = original
