"""What Marin overrides in Haliax, the array library under Levanter's models."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_axis_mapping() -> Iterator[None]:
    """Keep Levanter's models from placing their arrays. Haliax has no public way: an empty mapping replicates them."""
    from haliax import partitioning

    with partitioning.axis_mapping({}):  # it restores the mapping that it found
        partitioning._mapping_holder.thread_data.resource_mapping = None
        yield
