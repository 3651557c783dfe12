"""What became of each document of a source, worked out from what curation stored.

A `screen` step stores only which rows go. Their reasons follow from its inputs, in the order in which it judged them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from upath import UPath

from marin.data.curation.contamination import NGRAM_WORDS
from marin.data.curation.hash_sets import among
from marin.data.curation.minhash import read_losers
from marin.data.curation.phrases import candidate_phrases, item_phrases, openings_in
from marin.data.curation.spans import ROW_BITS, Span
from marin.data.curation.step import REASONS, ROWS
from marin.data.curation.words import Words, split_words
from marin.data.stored.arrays import read_array
from marin.data.stored.documents import Batch
from marin.data.tasks.items import Item

FATES = ("kept", *REASONS)
KEPT, HELD_OUT, EXACT_DUPLICATE, NEAR_DUPLICATE, CONTAMINATED = range(len(FATES))


def read_fates(screened: UPath, hashes: np.ndarray, evaluation: np.ndarray, losers: Span) -> np.ndarray:
    """Each document's place in `FATES`, for one shard.

    `screened` is the shard's part of the `screen` step, `hashes` are its documents', and `evaluation` has the sorted
    hashes of the evaluation sets' documents.
    """
    fates = np.full(len(hashes), KEPT, np.uint8)
    fates[read_array(screened / ROWS)] = CONTAMINATED
    for row, (near, _) in read_losers(losers).items():
        fates[row] = NEAR_DUPLICATE if near else EXACT_DUPLICATE
    fates[among(hashes, evaluation)] = HELD_OUT
    return fates


def earlier_copy(losers: Span, row: int) -> tuple[int, int]:
    """The shard and the row of the document that a duplicate repeats. That one may have been removed too."""
    return divmod(read_losers(losers)[row][1], 1 << ROW_BITS)


@dataclass(frozen=True)
class EvaluationSet:
    """A set that was kept out of the training text. A task has an item for each of its documents."""

    batches: Callable[[], Iterable[Batch]]
    items: Callable[[], Sequence[Item]] = tuple


def find_quoted(texts: list[bytes], sets: Sequence[EvaluationSet], *, unicode: bool) -> list[tuple[int, int] | None]:
    """For each text, the set and the row of the evaluation document with which it shares the most.

    A phrase of a task's item counts for more than any number of 13-grams, since it alone removes a document.
    """
    words = split_words(texts, unicode=unicode)
    ngrams, first = words.ngrams(NGRAM_WORDS)
    own = [np.unique(some) for some in np.split(ngrams, np.searchsorted(first, words.offsets[1:-1]))]
    wanted = np.unique(ngrams)
    best: list[tuple[float, tuple[int, int] | None]] = [(0, None)] * len(texts)
    for number, evaluation in enumerate(sets):
        first_row = 0
        for batch in evaluation.batches():
            theirs = split_words(batch.texts, unicode=unicode)
            hashes, starts = theirs.ngrams(NGRAM_WORDS)
            shared = among(hashes, wanted)
            hashes, rows = hashes[shared], theirs.documents[starts[shared]]
            for index, known in enumerate(own):
                counts = np.bincount(rows[among(hashes, known)], minlength=1)
                if counts.max() > best[index][0]:
                    best[index] = int(counts.max()), (number, first_row + int(counts.argmax()))
            first_row += len(batch)
        for index, row in _quoted_items(words, evaluation.items(), unicode):
            best[index] = np.inf, (number, row)
    return [place for _, place in best]


def _quoted_items(words: Words, items: Sequence[Item], unicode: bool) -> list[tuple[int, int]]:
    """Pairs of a document of `words` and an item whose phrase it has."""
    if not items:
        return []
    phrases = item_phrases(items, unicode=unicode)
    openings, first = openings_in(words)
    hashes, documents = candidate_phrases(words, first[np.isin(openings, phrases.openings)])
    item_of = dict(zip(phrases.hashes.tolist(), phrases.items.tolist(), strict=True))
    found = zip(documents.tolist(), hashes.tolist(), strict=True)
    return [(document, item_of[value]) for document, value in found if value in item_of]
