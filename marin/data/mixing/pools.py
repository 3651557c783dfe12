"""Reading ranges of a pool: one source's tokens in one cell, as a ring that runs through the source's shards."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from upath import UPath

from marin import Input
from marin.data.mixing.apportion import Pool
from marin.data.stored.arrays import offsets_of, read_array
from marin.data.stored.shards import fetch_all, read_stats, shard_path
from marin.data.stored.token_cache import open_tokens
from marin.data.topics.cells import TOKEN_TABLE

IN_MEMORY_TOKENS = 64_000_000
_OPEN_CACHES = 4096


class _Layout:
    """Where one source's cells lie: `before[s, c]` is the tokens of cell c in the shards before s."""

    def __init__(self, result: Input) -> None:
        # A path is made only when it is needed: making those of a whole corpus takes 20 seconds.
        self._result, self._shards = result, read_stats(result)["shards"]
        table = read_array(result.path / TOKEN_TABLE)
        self.before = np.zeros((len(table) + 1, table.shape[1]), np.int64, order="F")
        np.cumsum(table, axis=0, out=self.before[1:])

    def ranges(self, cell: int, start: int, length: int) -> Iterator[tuple[UPath, int, int]]:
        before = self.before[:, cell]
        while length:
            start %= int(before[-1])
            shard = int(np.searchsorted(before, start, "right")) - 1
            count = min(length, int(before[shard + 1]) - start)
            first = int((self.before[shard + 1, :cell] - self.before[shard, :cell]).sum() + start - before[shard])
            yield shard_path(self._result, self._shards[shard]), first, first + count
            start, length = start + count, length - count


class PoolReader:
    """Reads tokens from pools.

    A small corpus is kept in memory, and of a large one only the wanted ranges are fetched.
    """

    def __init__(self, sources: Mapping[str, Input], pools: Sequence[Pool]) -> None:
        layouts = dict(zip(sources, fetch_all(_Layout, list(sources.values())), strict=True))
        self._pools = [(layouts[source], cell) for source, cell in pools]
        self._open = functools.lru_cache(_OPEN_CACHES)(open_tokens)
        self.sizes = np.array([layout.before[-1, cell] for layout, cell in self._pools])
        self._starts = offsets_of(self.sizes)

    def ranges(self, pool: int, start: int, length: int) -> list[tuple[UPath, int, int]]:
        """The token caches, and the ranges in them, that hold these tokens of a pool."""
        layout, cell = self._pools[pool]
        return list(layout.ranges(cell, start, length))

    def read(self, pools: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        if self._starts[-1] <= IN_MEMORY_TOKENS:
            places = (starts[:, None] + np.arange(length)) % self.sizes[pools, None]
            return self._everything[self._starts[pools, None] + places]
        ranges = [self.ranges(pool, start, length) for pool, start in zip(pools.tolist(), starts.tolist(), strict=True)]
        return self._fetch(ranges).reshape(-1, length)

    @functools.cached_property
    def _everything(self) -> np.ndarray:
        return self._fetch([self.ranges(pool, 0, size) for pool, size in enumerate(self.sizes.tolist())])

    def _fetch(self, ranges: list[list[tuple[UPath, int, int]]]) -> np.ndarray:
        """Start every open, then every read, before waiting for any."""
        opening = [(self._open(cache), first, end) for some in ranges for cache, first, end in some]
        reading = [tokens.result()[first:end].read() for tokens, first, end in opening]
        return np.concatenate([future.result() for future in reading])
