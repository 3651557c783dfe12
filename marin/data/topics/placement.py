"""Which cell each document was sorted into, worked out from the token caches before and after the sort."""

import collections
import functools

import numpy as np
import xxhash
from upath import UPath

from marin.data.stored.arrays import offsets_of
from marin.data.stored.shards import read_summary
from marin.data.stored.token_cache import CacheReader

UNKNOWN = -1


def read_cells(hashes: np.ndarray, tokenized: CacheReader, sorted_shard: UPath) -> np.ndarray:
    """The cell of each document of a curated shard, given their hashes and the shard's part of the `sort` step.

    That part has the cells one after another, each in the order of the hashes. So, taken in that order, every document
    is the next one of some cell. Its length in bytes and in tokens nearly always tells which, and else its tokens do.
    """
    ordered = CacheReader(sorted_shard)
    bounds = offsets_of(read_summary(sorted_shard)["documents"]).tolist()
    own_sizes, sorted_sizes = _sizes(tokenized), _sizes(ordered)
    sorted_digest = functools.cache(functools.partial(_digest, ordered))
    next_rows = bounds[:-1]
    waiting = collections.defaultdict(list)  # the cells, by the size of their next document

    def offer(cell: int) -> None:
        if next_rows[cell] < bounds[cell + 1]:
            waiting[sorted_sizes[next_rows[cell]]].append(cell)

    for cell in range(len(next_rows)):
        offer(cell)
    cells = np.full(len(hashes), UNKNOWN, np.int16)
    for row in np.argsort(hashes, kind="stable").tolist():
        fitting = candidates = waiting[own_sizes[row]]
        if len(candidates) > 1:
            digest = _digest(tokenized, row)
            fitting = [cell for cell in candidates if sorted_digest(next_rows[cell]) == digest]
        if fitting:
            cells[row] = cell = fitting[0]
            candidates.remove(cell)
            next_rows[cell] += 1
            offer(cell)
    return cells


def _sizes(cache: CacheReader) -> list[int]:
    """One number for each document, which holds both of its lengths."""
    return (cache.bytes.astype(np.int64) << 32 | np.diff(cache.offsets)).tolist()


def _digest(cache: CacheReader, row: int) -> int:
    return xxhash.xxh3_64_intdigest(cache.ids(row).tobytes())
