"""Recognising evaluation text: by a document's hash, by its word 13-grams, or by a whole phrase of a task's item."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from upath import UPath

from marin.data.curation.hash_sets import BloomFilter, GrowingSet, among
from marin.data.curation.phrases import candidate_phrases, item_phrases, openings_in
from marin.data.curation.words import Words, split_words
from marin.data.stored.arrays import read_array, write_array
from marin.data.stored.documents import Batch
from marin.data.tasks.items import Item

NGRAM_WORDS = 13
RUN_WORDS = 30  # so long a quotation counts wherever it stands, even within a much longer paragraph
LARGEST_OVERLAP = 0.1  # of a document's 13-grams. A copy with a tenth of its words replaced still has a quarter
_PHRASES = "phrases.npy"
_LARGE_NGRAMS = 10_000_000
_IDLE_SECONDS = 60  # after which a worker lets go of a large index


@dataclass(frozen=True)
class EvalIndex:
    """The arrays are sorted. `phrases` also holds the opening of each, which is what a search looks for first."""

    hashes: np.ndarray
    ngrams: np.ndarray
    phrases: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def of(cls, batches: Iterable[Batch], items: Iterable[Item] = ()) -> "EvalIndex":
        none = np.empty(0, np.uint64)
        documents = (cls(batch.hashes, split_words(batch.texts).ngrams(NGRAM_WORDS)[0]) for batch in batches)
        found = (item_phrases(some) for some in itertools.batched(items, 4096))
        phrases = (cls(none, none, np.concatenate([some.hashes, some.openings])) for some in found)
        return cls.union(itertools.chain(documents, phrases))

    @classmethod
    def union(cls, indexes: Iterable["EvalIndex"]) -> "EvalIndex":
        """All that is in any of these, whose arrays need not be sorted."""
        sets = GrowingSet(), GrowingSet(), GrowingSet()
        for index in indexes:
            for each, values in zip(sets, (index.hashes, index.ngrams, index.phrases), strict=True):
                each.add(values)
        return cls(*(each.sorted() for each in sets))

    @classmethod
    def read(cls, folder: UPath) -> "EvalIndex":
        names = ["hashes.npy", "ngrams.npy", *([_PHRASES] if (folder / _PHRASES).exists() else [])]
        return cls(*(read_array(folder / name) for name in names))

    def write(self, folder: UPath) -> None:
        write_array(folder / "hashes.npy", self.hashes)
        write_array(folder / "ngrams.npy", self.ngrams)
        if len(self.phrases):
            write_array(folder / _PHRASES, self.phrases)

    def holds(self, batch: Batch) -> np.ndarray:
        """Which documents are evaluation documents."""
        return among(batch.hashes, self.hashes)

    def contaminates(self, batch: Batch) -> np.ndarray:
        """Which documents have a paragraph with half its 13-grams in the index, a long run of them, or a phrase."""
        contaminated = np.zeros(len(batch), bool)
        if not len(self.ngrams) and not len(self.phrases):
            return contaminated
        words = split_words(batch.texts)
        contaminated[self._find_phrases(words)[1]] = True
        _, hits = self._find(words)
        if not len(hits):
            return contaminated

        paragraph = _paragraphs(words)
        sizes = np.bincount(paragraph) - NGRAM_WORDS + 1
        inside = hits[paragraph[hits] == paragraph[hits + NGRAM_WORDS - 1]]
        found = np.bincount(paragraph[inside], minlength=len(sizes))
        contaminated[words.documents[inside[(2 * found >= sizes)[paragraph[inside]]]]] = True

        span = RUN_WORDS - NGRAM_WORDS
        contaminated[words.documents[hits[:-span][hits[span:] - hits[:-span] == span]]] = True
        return contaminated

    def found_in(self, batches: Iterable[Batch]) -> "EvalIndex":
        """The part of the index that occurs in these documents."""
        return EvalIndex.union(map(self._found_in, batches))

    def _found_in(self, batch: Batch) -> "EvalIndex":
        words = split_words(batch.texts)
        return EvalIndex(batch.hashes[self.holds(batch)], self._find(words)[0], self._find_phrases(words)[0])

    def covers(self, batch: Batch) -> np.ndarray:
        """Which documents count as seen, if this is what was found of them in the training text."""
        return self.holds(batch) | self.contaminates(batch) | (self.shares(batch) > LARGEST_OVERLAP)

    def quotes(self, items: Sequence[Item]) -> np.ndarray:
        """Which items have a phrase in the index."""
        phrases = item_phrases(items)
        return np.bincount(phrases.items[among(phrases.hashes, self.phrases)], minlength=len(items)) > 0

    def shares(self, batch: Batch) -> np.ndarray:
        """The share of each document's 13-grams that are in the index."""
        words = split_words(batch.texts)
        found = np.bincount(words.documents[self._find(words)[1]], minlength=len(batch))
        return found / np.maximum(words.counts - NGRAM_WORDS + 1, 1)

    def _find(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        """The 13-grams of `words` that are in the index, and the first word of each."""
        ngrams, first = words.ngrams(NGRAM_WORDS)
        found = self._where(ngrams, self.ngrams)
        return ngrams[found], first[found]

    def _find_phrases(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        """The phrases of the index that stand in `words`, and the document of each."""
        if not len(self.phrases):
            return self.phrases, np.empty(0, np.int64)
        openings, first = openings_in(words)
        hashes, documents = candidate_phrases(words, first[self._where(openings, self.phrases)])
        found = self._where(hashes, self.phrases)
        return hashes[found], documents[found]

    def _where(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        possible = self._filter.possible(values)
        return possible[among(values[possible], known)]

    @functools.cached_property
    def _filter(self) -> BloomFilter:
        return BloomFilter(self.ngrams, self.phrases)


_shared: dict[str, EvalIndex] = {}
_release: list[threading.Timer] = []


@contextlib.contextmanager
def shared_index(folder: UPath | None) -> Iterator[EvalIndex]:
    """The index in a committed folder, which a worker reads once and keeps for its next tasks.

    Every shard is searched for the held-out text of all sources, and at the real size that index is ten times a shard.
    """
    while _release:
        _release.pop().cancel()
    index = _shared.get(str(folder))
    if index is None:
        _shared.clear()
        index = _shared[str(folder)] = EvalIndex.read(folder) if folder else EvalIndex.of([])
    try:
        yield index
    finally:
        if len(index.ngrams) > _LARGE_NGRAMS:
            _release.append(timer := threading.Timer(_IDLE_SECONDS, _shared.clear))
            timer.daemon = True
            timer.start()


def _paragraphs(words: Words) -> np.ndarray:
    """Each word's paragraph. One starts with a document, and where two line ends lie between two words."""
    line_ends = np.flatnonzero(np.frombuffer(words.text, np.uint8) == ord("\n"))
    starts = np.diff(np.searchsorted(line_ends, words.starts), prepend=0) >= 2
    starts[words.offsets[:-1][words.counts > 0]] = True
    return np.cumsum(starts)
