"""A source's documents as they were read, each with what the later steps made of it."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cachetools
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from data_browser.store import ConfinedStore
from data_browser.tables.table import Address, Document, Table, Tokens, Turn
from marin import Input, MarinError
from marin.data.curation.contamination import HASHES
from marin.data.curation.duplicates import Duplicates
from marin.data.curation.fates import KEPT, earlier_copy, read_fates
from marin.data.curation.spans import Span
from marin.data.selection import QUALITY_LEVELS
from marin.data.stored.arrays import numbers_in, read_array
from marin.data.stored.documents import read_column, read_hashes, read_rows
from marin.data.stored.shards import Json, Shard, read_stats, shard_path
from marin.data.tokens.tokenizer import TOKENIZER
from marin.executor import Attempt
from marin.executor.config.encoding import child_path

if TYPE_CHECKING:
    from marin.data.stored.token_cache import CacheReader

type Stages = Mapping[str, Attempt]  # the finished ones of "screen", "tokenize" and "sort"

_columns: cachetools.LRUCache = cachetools.LRUCache(48_000_000, getsizeof=lambda array: min(array.nbytes + 500, 10**7))
_column_read = threading.Condition()


def _once_for_each_shard(method: Callable[[Any, int], np.ndarray]) -> Callable[[Any, int], np.ndarray]:
    def key(table: Table, shard: int) -> tuple:
        return table.identity, method.__name__, shard

    return cachetools.cached(_columns, key, condition=_column_read)(method)


def _once[T](read: Callable[..., T]) -> Callable[..., T]:
    return cachetools.cached({}, condition=threading.Condition())(read)


def confined(store: ConfinedStore, path: UPath) -> UPath:
    """The file or folder, unless it or something in it leads out of the store. A stage's reader would follow links."""
    store.check_folder(str(path).rstrip("/"), deep=True)
    return path


def attempt_of(store: ConfinedStore, ref: Mapping) -> Attempt:
    """The result that an input names. If that was collected, another result of the step with the same content."""
    named = store.entry(ref["step"], ref["key"]).attempt(ref["attempt"])
    if not named.gone:
        return named
    results = (entry.result for entry in store.entries(ref["step"]))
    return next((each for each in results if each and not each.gone and each.content.digest == ref["digest"]), named)


def output_of(store: ConfinedStore, attempt: Attempt, subpath: str = "") -> Input:
    """Like the store's, without listing the entry again: on a bucket, listings take most of a first page's time."""
    if attempt.gone:
        return store.output_of(attempt)  # which says so
    result = attempt.entry.resolve({"step": attempt.entry.name, "attempt": attempt.number, "subpath": subpath})
    confined(store, result.path)
    return result


def input_of(store: ConfinedStore, ref: Mapping) -> Input:
    return output_of(store, attempt_of(store, ref), ref.get("subpath", ""))


@dataclass(frozen=True)
class _Sharded:
    result: Input
    listed: list[Json]


class ShardTable(Table):
    """The shards that a step lists in its `stats.json`."""

    def __init__(self, store: ConfinedStore, address: Address, result: Input) -> None:
        self.store, self.result = store, result
        confined(store, result.path)
        self._listed = read_stats(result)["shards"]
        super().__init__(address, [listed["documents"] for listed in self._listed])

    def shard(self, shard: int) -> Shard:
        listed = self._listed[shard]
        return Shard(confined(self.store, shard_path(self.result, listed)), listed["documents"], listed["bytes"])

    def documents(self, shard: int, rows: Sequence[int]) -> Iterator[Document]:
        return (Document([Turn("", text.decode())]) for _, text in read_rows(self.shard(shard), rows))

    def text(self, number: int) -> str:
        shard, row = self.locate(number)
        return dict(read_rows(self.shard(shard), [row]))[row].decode()

    def texts(self, shard: int) -> Iterable[pa.ChunkedArray]:
        return read_column(self.shard(shard), "text")

    def column(self, shard: int, name: str) -> np.ndarray:
        return self._lengths(shard).astype(float)

    @_once_for_each_shard
    def _lengths(self, shard: int) -> np.ndarray:
        return np.concatenate([numbers_in(pc.binary_length(texts), np.int32) for texts in self.texts(shard)])


class SourceTable(ShardTable):
    """`other_source(name, read)` opens another source of the corpus, given the `read` step that deduplication used."""

    def __init__(
        self,
        store: ConfinedStore,
        address: Address,
        result: Input,
        stages: Stages,
        other_source: Callable[[str, Mapping], "SourceTable"],
    ) -> None:
        super().__init__(store, address, result)
        self.stages, self._other_source = stages, other_source
        # Many shards are read at once, and these take too long for each thread to read them for itself.
        self._stage, self._duplicates = _once(self._read_stage), _once(self._read_duplicates)

    def column(self, shard: int, name: str) -> np.ndarray:
        if name == "fate":
            return self.fates(shard).astype(float)
        if name not in ("topic", "quality"):
            return super().column(shard, name)
        cells = self._cells(shard)
        return np.where(cells < 0, np.nan, 1 + (cells // QUALITY_LEVELS if name == "topic" else cells % QUALITY_LEVELS))

    @_once_for_each_shard
    def fates(self, shard: int) -> np.ndarray:
        if "screen" not in self.stages or not self._stage("screen").listed[shard]["removed"]:
            return np.full(self.counts[shard], KEPT, np.uint8)
        screen = self._stage("screen")
        part = confined(self.store, shard_path(screen.result, screen.listed[shard] | {"file": ""}))
        return read_fates(part, self._hashes(shard), self._evaluation_hashes, self._losers(shard))

    def earlier_copy(self, number: int) -> tuple["SourceTable", int]:
        """The table and the number of the document that a duplicate repeats."""
        shard, row = self.locate(number)
        shard, row = earlier_copy(self._losers(shard), row)
        numbering = self._duplicates().numbering
        name = numbering.source_of(shard)
        table = self if name == self.source_name else self._other_source(name, self._read_step_of(name))
        return table, int(table.starts[shard - numbering.first_shards[numbering.sources.index(name)]]) + row

    def tokens(self, number: int) -> list[Tokens]:
        """The stored tokens. A document that was removed has none."""
        shard, row = self.locate(number)
        if "tokenize" not in self.stages or self.fates(shard)[row] != KEPT:
            return []
        cache, row = self._cache(shard), int(np.count_nonzero(self.fates(shard)[:row] == KEPT))
        count = int(cache.offsets[row + 1] - cache.offsets[row])
        return [Tokens("", self.tokenizer, count, lambda start, stop: cache.ids(row, start, stop).tolist())]

    @functools.cached_property
    def tokenizer(self) -> str:
        return str(input_of(self.store, self.stages["tokenize"].start.inputs["tokenizer"]).path / TOKENIZER)

    @_once_for_each_shard
    def _hashes(self, shard: int) -> np.ndarray:
        return read_hashes(self.shard(shard))

    @_once_for_each_shard
    def _cells(self, shard: int) -> np.ndarray:
        from marin.data.topics.placement import UNKNOWN, read_cells

        cells, kept = np.full(self.counts[shard], UNKNOWN, np.int16), self.fates(shard) == KEPT
        if kept.any():
            cells[kept] = read_cells(self._hashes(shard)[kept], self._cache(shard), self._curated_part("sort", shard))
        return cells

    def _cache(self, shard: int) -> "CacheReader":
        from marin.data.stored.token_cache import CacheReader  # tensorstore is large, and most visits do without it

        return CacheReader(self._curated_part("tokenize", shard))

    def _curated_part(self, stage: str, shard: int) -> UPath:
        """A later step's part for a shard. Those steps have none for a shard that lost all its documents."""
        later = self._stage(stage)
        return confined(self.store, shard_path(later.result, later.listed[self._curated_before[shard]]))

    @functools.cached_property
    def _curated_before(self) -> Sequence[int]:
        if "screen" not in self.stages:
            return range(len(self.counts))
        removed = np.array([listed["removed"] for listed in self._stage("screen").listed])
        return np.cumsum([0, *(removed < self.counts)]).tolist()

    def _read_stage(self, stage: str) -> _Sharded:
        result = output_of(self.store, self.stages[stage])
        return _Sharded(result, read_stats(result)["shards"])

    @property
    def source_name(self) -> str:
        return self.stages["screen"].start.identity["config"]["source"]

    @functools.cached_property
    def _evaluation_hashes(self) -> np.ndarray:
        ref = self.stages["screen"].start.inputs.get("evaluation")
        return read_array(input_of(self.store, ref).path / HASHES) if ref else np.empty(0, np.uint64)

    def _read_duplicates(self) -> Duplicates:
        return Duplicates(input_of(self.store, self.stages["screen"].start.inputs["duplicates"]))

    def _losers(self, shard: int) -> Span:
        if "duplicates" not in self.stages["screen"].start.inputs:
            return Span(0, 0, [])
        numbering = self._duplicates().numbering
        losers = self._duplicates().losers_of(numbering.first_shards[numbering.sources.index(self.source_name)] + shard)
        for file in losers.files:
            confined(self.store, file.path)
        return losers

    def _read_step_of(self, source: str) -> Mapping:
        ref = self.stages["screen"].start.inputs.get("duplicates")
        while ref:
            inputs = attempt_of(self.store, ref).start.inputs
            if read := inputs.get(child_path("sources", source)):
                return read
            ref = inputs.get("earlier")
        raise MarinError(f"The records of deduplication do not name the source {source!r}.")
