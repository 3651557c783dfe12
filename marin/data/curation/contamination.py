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
HASHES, _PHRASES = "hashes.npy", "phrases.npy"
_LARGE_NGRAMS = 10_000_000
_IDLE_SECONDS = 60  # after which a worker lets go of a large index


@dataclass(frozen=True)
class EvalIndex:
    """Sorted hashes of whole documents, of their 13-grams, and of tasks' phrases and those phrases' first words.

    `unicode` is the rule that its words were split by, and so the one that any text is searched by.
    """

    hashes: np.ndarray
    ngrams: np.ndarray
    phrases: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    unicode: bool = True

    @classmethod
    def of(cls, batches: Iterable[Batch], items: Iterable[Item] = (), *, unicode: bool = True) -> "EvalIndex":
        none = np.empty(0, np.uint64)
        documents = (cls(b.hashes, split_words(b.texts, unicode=unicode).ngrams(NGRAM_WORDS)[0]) for b in batches)
        found = (item_phrases(some, unicode=unicode) for some in itertools.batched(items, 4096))
        phrases = (cls(none, none, np.concatenate([some.hashes, some.openings])) for some in found)
        return cls.union(itertools.chain(documents, phrases), unicode)

    @classmethod
    def union(cls, indexes: Iterable["EvalIndex"], unicode: bool) -> "EvalIndex":
        """One index of all that is in any of these. Their arrays need not be sorted."""
        sets = GrowingSet(), GrowingSet(), GrowingSet()
        for index in indexes:
            for each, values in zip(sets, (index.hashes, index.ngrams, index.phrases), strict=True):
                each.add(values)
        hashes, ngrams, phrases = (each.sorted() for each in sets)
        return cls(hashes, ngrams, phrases, unicode)

    @classmethod
    def read(cls, folder: UPath, unicode: bool = True) -> "EvalIndex":
        phrases = read_array(folder / _PHRASES) if (folder / _PHRASES).exists() else np.empty(0, np.uint64)
        return cls(read_array(folder / HASHES), read_array(folder / "ngrams.npy"), phrases, unicode)

    def write(self, folder: UPath) -> None:
        write_array(folder / HASHES, self.hashes)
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
        words = split_words(batch.texts, unicode=self.unicode)
        contaminated[self._find_phrases(words)[1]] = True
        _, first, found = self._find(words)
        if len(hits := first[found]):
            quoting = np.concatenate([_in_quoted_paragraphs(words, first, hits), _starts_of_long_runs(words, hits)])
            contaminated[words.documents[quoting]] = True
        return contaminated

    def found_in(self, batches: Iterable[Batch]) -> "EvalIndex":
        """The part of the index that occurs in these documents."""
        return EvalIndex.union(map(self._found_in, batches), self.unicode)

    def _found_in(self, batch: Batch) -> "EvalIndex":
        words = split_words(batch.texts, unicode=self.unicode)
        ngrams, _, found = self._find(words)
        return EvalIndex(batch.hashes[self.holds(batch)], ngrams[found], self._find_phrases(words)[0])

    def covers(self, batch: Batch) -> np.ndarray:
        """Which evaluation documents count as seen in training, on the index that `found_in` gave for that text."""
        return self.holds(batch) | self.contaminates(batch) | (self.shares(batch) > LARGEST_OVERLAP)

    def quotes(self, items: Sequence[Item]) -> np.ndarray:
        """Which items have a phrase in the index."""
        phrases = item_phrases(items, unicode=self.unicode)
        return np.bincount(phrases.items[among(phrases.hashes, self.phrases)], minlength=len(items)) > 0

    def shares(self, batch: Batch) -> np.ndarray:
        """The share of each document's 13-grams that are in the index."""
        words = split_words(batch.texts, unicode=self.unicode)
        _, first, found = self._find(words)
        known, every = (np.diff(np.searchsorted(some, words.offsets)) for some in (first[found], first))
        return known / np.maximum(every, 1)

    def _find(self, words: Words) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All the 13-grams of `words`, the first word of each, and which of them are in the index."""
        ngrams, first = words.ngrams(NGRAM_WORDS)
        return ngrams, first, self._where(ngrams, self.ngrams)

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


_shared: dict[tuple[str, bool], EvalIndex] = {}
_release: list[threading.Timer] = []


@contextlib.contextmanager
def shared_index(folder: UPath | None, unicode: bool) -> Iterator[EvalIndex]:
    """The index in a committed folder, which a worker reads once and keeps for its next tasks.

    Every shard is searched for the held-out text of all sources, and at the real size that index is ten times a shard.
    """
    while _release:
        _release.pop().cancel()
    index = _shared.get((str(folder), unicode))
    if index is None:
        _shared.clear()
        index = _shared[str(folder), unicode] = EvalIndex.read(folder, unicode) if folder else EvalIndex.of([])
    try:
        yield index
    finally:
        if len(index.ngrams) > _LARGE_NGRAMS:
            _release.append(timer := threading.Timer(_IDLE_SECONDS, _shared.clear))
            timer.daemon = True
            timer.start()


def _in_quoted_paragraphs(words: Words, first: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The hits that lie in a paragraph with at least half its 13-grams among them. All 13-grams start at `first`."""
    paragraph = _paragraphs(words)
    hits, first = (some[paragraph[some] == paragraph[words.end_of(some, NGRAM_WORDS) - 1]] for some in (hits, first))
    found, every = (np.bincount(paragraph[some], minlength=paragraph[-1] + 1) for some in (hits, first))
    return hits[(2 * found >= every)[paragraph[hits]]]


def _starts_of_long_runs(words: Words, hits: np.ndarray) -> np.ndarray:
    """Where hits at consecutive words begin to cover `RUN_WORDS` or more."""
    breaks = np.flatnonzero(np.diff(hits) != 1)
    first, last = hits[np.append(0, breaks + 1)], hits[np.append(breaks, -1)]
    return first[words.length(first, words.end_of(last, NGRAM_WORDS)) >= RUN_WORDS]


def _paragraphs(words: Words) -> np.ndarray:
    """Each word's paragraph. One starts with a document, and where two line ends lie between two words."""
    line_ends = np.flatnonzero(np.frombuffer(words.text, np.uint8) == ord("\n"))
    starts = np.diff(np.searchsorted(line_ends, words.starts), prepend=0) >= 2
    starts[words.offsets[:-1][words.counts > 0]] = True
    return np.cumsum(starts)
