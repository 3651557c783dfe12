"""What Marin overrides in Levanter. Every module that uses Levanter imports this."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

from rigging.filesystem import cluster_config

# On any gs:// access Levanter's file layer asks the GCE metadata service for this machine's region, and no setting
# turns that off. The region only feeds a guard against cross-region reads, which Marin does not use.
cluster_config._region_from_metadata = lambda: None

# Its models import transformers, which would announce that there is no PyTorch.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


@contextmanager
def without_axis_mapping() -> Iterator[None]:
    """Keep Levanter's models from placing their arrays. Haliax has no public way: an empty mapping replicates them."""
    from haliax import partitioning

    with partitioning.axis_mapping({}):  # it restores the mapping that it found
        partitioning._mapping_holder.thread_data.resource_mapping = None
        yield


def trace_rotary_frequencies() -> None:
    """Levanter computes them eagerly while it is traced, which JAX cannot do inside a `shard_map`."""
    from levanter.layers import rotary

    rotary.jax = SimpleNamespace(ensure_compile_time_eval=nullcontext)  # all that the module wants of it
