"""Filtering, counting and sorting the documents of tables, shard by shard, while their page is being looked at."""

import collections
import functools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import cachetools
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_browser.phrases import Phrase
from data_browser.store import UNREADABLE, why_unreadable
from data_browser.tables.table import Collection, Table
from marin.data.stored.arrays import numbers_in

MOST_HELD = 100_000  # of one search's matches. It counts them all, and a later page starts a search of its own.
_SHARDS_AT_ONCE = 4
# A search rests when nobody has asked for it for this long, and goes on at the next visit.
_PATIENCE_SECONDS, _PATIENCE_OF_LATEST_SECONDS = 5, 600
_RETRY_SECONDS = 30  # after which a search that could not read everything is made again
_HIT = np.dtype([("key", "f8"), ("source", "i4"), ("number", "i8")])

type Place = tuple[str, int]  # a table's name in its collection, and a document's number in it


@dataclass(frozen=True)
class Query:
    """Each of `ranges` is a column with its least and its greatest value."""

    sources: tuple[str, ...]
    text: str = ""
    ranges: tuple[tuple[str, float, float], ...] = ()
    sort: str = ""
    descending: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.text or self.ranges or self.sort)


@dataclass(frozen=True)
class Found:
    """A page of matches, and how far their search has come. Documents that cannot be read are not `searched`."""

    places: list[Place]
    count: int
    searched: int
    total: int
    running: bool = False
    problems: tuple[str, ...] = ()

    @property
    def is_complete(self) -> bool:
        return not self.running and not self.problems


class _Search:
    """Finds the matches in a thread of its own, and holds `MOST_HELD` of them from the `skipped`-th on."""

    def __init__(self, collection: Collection, query: Query, skipped: int) -> None:
        self._collection, self._query, self._skipped = collection, query, skipped
        self._phrase, self._total = Phrase(query.text), sum(map(collection.total, query.sources))
        self._changed = threading.Condition()
        self._hits, self._held = [np.empty(0, _HIT)], 0
        self._count = self._searched = 0
        self._problems: dict[str, None] = {}
        self._waiting = self._shards()
        self._is_working, self._asked, self._ended = False, 0.0, 0.0

    @property
    def is_stale(self) -> bool:
        return bool(self._problems and self._ended) and time.monotonic() > self._ended + _RETRY_SECONDS

    def page(self, start: int, stop: int, seconds: float) -> Found:
        """The matches from `start` to `stop`, once the search is over or after `seconds`."""
        with self._changed:
            self._asked = time.monotonic()
            if not self._is_working and not self._ended:
                self._is_working = True
                threading.Thread(target=self._work, name="search", daemon=True).start()
            self._changed.wait_for(lambda: self._ended, seconds)
            hits = self._compacted()[max(start - self._skipped, 0) : stop - self._skipped].tolist()
            places = [(self._query.sources[source], number) for _, source, number in hits]
            return Found(places, self._count, self._searched, self._total, not self._ended, tuple(self._problems))

    def _work(self) -> None:
        under_way: collections.deque[tuple[int, Future[np.ndarray]]] = collections.deque()
        is_over = False
        try:
            with ThreadPoolExecutor(_SHARDS_AT_ONCE, "search") as pool:
                while self._is_wanted() and not is_over:
                    if task := next(self._waiting, None):
                        under_way.append((task[1].counts[task[2]], pool.submit(self._matches, *task)))
                    is_over = task is None
                    if len(under_way) > _SHARDS_AT_ONCE:
                        self._collect(*under_way.popleft())
                while under_way:
                    self._collect(*under_way.popleft())
        except Exception as error:  # whatever it is, the page must not wait for ever
            self._note(f"The search failed: {type(error).__name__}: {error}")
            is_over = True
        with self._changed:
            self._is_working, self._ended = False, time.monotonic() if is_over else 0.0
            self._changed.notify_all()

    def _is_wanted(self) -> bool:
        patience = _PATIENCE_OF_LATEST_SECONDS if _latest[0] is self else _PATIENCE_SECONDS
        return time.monotonic() < self._asked + patience

    def _shards(self) -> Iterator[tuple[int, Table, int]]:
        for source, name in enumerate(self._query.sources):
            try:
                table = self._collection.open(name)
            except UNREADABLE as error:
                self._note(why_unreadable(error))
            else:
                yield from ((source, table, shard) for shard, count in enumerate(table.counts) if count)

    def _matches(self, source: int, table: Table, shard: int) -> np.ndarray:
        """A shard's columns cost more than its text, so they are read only while some document is left."""
        query, wanted = self._query, np.ones(table.counts[shard], bool)
        if self._phrase:
            has_phrase = functools.partial(pc.match_substring_regex, pattern=self._phrase.pattern, ignore_case=True)
            found = [numbers_in(has_phrase(texts).cast(pa.uint8()), np.uint8) for texts in table.texts(shard)]
            wanted &= np.concatenate(found) > 0
        for name, least, greatest in query.ranges:
            if wanted.any():
                values = table.column(shard, name)
                wanted &= (least <= values) & (values <= greatest)
        rows = np.flatnonzero(wanted)
        hits = np.zeros(len(rows), _HIT)
        hits["source"], hits["number"] = source, table.starts[shard] + rows
        if query.sort and len(rows):
            hits["key"] = table.column(shard, query.sort)[rows] * (-1 if query.descending else 1)
        return hits

    def _collect(self, documents: int, matching: Future[np.ndarray]) -> None:
        try:
            hits = matching.result()
        except (*UNREADABLE, pa.ArrowException) as error:
            self._note(why_unreadable(error))
            return
        with self._changed:
            first = self._skipped - self._count
            kept = hits if self._query.sort else hits[max(first, 0) : max(first + MOST_HELD, 0)]
            self._count, self._searched = self._count + len(hits), self._searched + documents
            if len(kept):
                self._hits.append(kept)
                self._held += len(kept)
            if self._held > 2 * MOST_HELD:
                self._compacted()

    def _compacted(self) -> np.ndarray:
        """The held matches in order. Ties keep the table's order, and those without a value come last."""
        if len(self._hits) > 1:
            hits = np.concatenate(self._hits)
            self._hits = [hits[np.argsort(hits["key"], kind="stable")[:MOST_HELD]]]
            self._held = len(self._hits[0])
        return self._hits[0]

    def _note(self, problem: str) -> None:
        with self._changed:
            if len(self._problems) < 5:
                self._problems[problem] = None


_searches: cachetools.LRUCache = cachetools.LRUCache(8)
_latest: list[_Search | None] = [None]
_starting = threading.Lock()


def find(collection: Collection, query: Query, start: int, stop: int, seconds: float) -> Found:
    """The matches from `start` to `stop`, as far as they are known after `seconds`. Ask again to learn more.

    The range is cut at a multiple of `MOST_HELD`, and in a sorted table nothing lies beyond the first.
    """
    if query.is_plain:
        return _listed(collection, query.sources, start, stop)
    key = (collection, query, 0 if query.sort else start - start % MOST_HELD)
    with _starting:
        if key not in _searches or _searches[key].is_stale:
            _searches[key] = _Search(*key)
        search = _latest[0] = _searches[key]
    return search.page(start, stop, seconds)


def _listed(collection: Collection, sources: tuple[str, ...], start: int, stop: int) -> Found:
    places, first = [], 0
    for name in sources:
        total = collection.total(name)
        places += [(name, number) for number in range(max(start - first, 0), min(stop - first, total))]
        first += total
    return Found(places, first, first, first)
