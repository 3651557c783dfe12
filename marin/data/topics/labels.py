"""Each document's topic and quality level, and the fit on a sample that decides them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from upath import UPath

from marin.data.curation.words import Words, split_words
from marin.data.selection import QUALITY_LEVELS
from marin.data.spec import Classifier, Embedder
from marin.data.stored.arrays import read_array, write_array
from marin.data.stored.documents import Batch
from marin.data.topics.clusters import cluster, cluster_evenly, is_lopsided, nearest
from marin.data.topics.embeddings import BUCKETS, embed, word_counts
from marin.data.topics.names import name_topics
from marin.errors import MarinError

_ARRAYS = ("idf", "centroids", "cutoffs")


@dataclass(frozen=True)
class Labeller:
    """Gives each document its cell, whose number is topic * 5 + quality level, both counted from 0."""

    idf: np.ndarray
    centroids: np.ndarray
    cutoffs: np.ndarray
    embedding: str | Embedder | None
    classifier: Classifier | None
    unicode: bool = True  # the rule for words that it was fitted with: see word_rule.py

    @classmethod
    def read(cls, folder: UPath, embedding: str | Embedder | None, classifier: Classifier | None) -> "Labeller":
        idf, centroids, cutoffs = (read_array(folder / f"{name}.npy") for name in _ARRAYS)
        return cls(idf, centroids, cutoffs, embedding, classifier)

    def write(self, folder: UPath) -> None:
        for name in _ARRAYS:
            write_array(folder / f"{name}.npy", getattr(self, name))

    def cells(self, batch: Batch, own_cutoffs: np.ndarray | None) -> np.ndarray:
        """Each document's cell. With `own_cutoffs`, its level comes from the score that its source gave it."""
        words = split_words(batch.texts, unicode=self.unicode)
        topics = nearest(embed(batch.texts, words, self.embedding, self.idf), self.centroids)
        if own_cutoffs is None:
            levels = np.searchsorted(self.cutoffs, _quality(batch, words, self.classifier))
        else:
            levels = np.searchsorted(own_cutoffs, batch.scores)
        return topics * QUALITY_LEVELS + levels


def fit_labeller(
    batches: Sequence[Batch],
    topics: int,
    seed: int,
    embedding: str | Embedder | None,
    classifier: Classifier | None,
    wider: Sequence[Batch] = (),
    unicode: bool = True,
) -> tuple[Labeller, list[str]]:
    """A labeller whose topics are numbered from the largest down, and their names.

    `wider` is a larger sample, for when `batches` have too few documents to tell how the text falls into the topics.
    """
    words = [split_words(batch.texts, unicode=unicode) for batch in batches]
    texts = [text for batch in batches for text in batch.texts]
    used_by = sum((np.count_nonzero(word_counts(some), axis=0) for some in words), np.zeros(BUCKETS))
    # Rounded, so that the last bits of a platform's arithmetic do not reach the store.
    idf = np.log((2 + len(texts)) / (1 + used_by)).round(3).astype(np.float32)
    vectors = np.concatenate([embed(b.texts, w, embedding, idf) for b, w in zip(batches, words, strict=True)])
    centroids = cluster(vectors, topics, seed)
    counts: np.ndarray = np.bincount(nearest(vectors, centroids), minlength=len(centroids))

    if wider:
        texts = [text for batch in wider for text in batch.texts]
        vectors = np.concatenate([embed(b.texts, split_words(b.texts, unicode=unicode), embedding, idf) for b in wider])
    sizes = np.array([len(text) for text in texts])
    if is_lopsided(nearest(vectors, centroids), sizes, topics):
        centroids = cluster_evenly(vectors, sizes, topics, seed)
        counts = np.bincount(nearest(vectors, centroids), sizes, len(centroids))
    centroids = centroids[np.argsort(-counts, stable=True)]

    scores = np.concatenate([_quality(b, w, classifier) for b, w in zip(batches, words, strict=True)])
    cutoffs = level_cutoffs(scores, np.concatenate([batch.sizes for batch in batches]))
    names = name_topics(texts, nearest(vectors, centroids), topics)
    return Labeller(idf, centroids, cutoffs, embedding, classifier, unicode), names


def level_cutoffs(scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The highest score of each level but the best, such that each level holds a fifth of the text."""
    if len(distinct := np.unique(scores)) == QUALITY_LEVELS:
        return distinct[:-1]  # the scores are levels already
    fifths = np.arange(1, QUALITY_LEVELS) / QUALITY_LEVELS
    return np.quantile(scores, fifths, weights=sizes, method="inverted_cdf")


def _quality(batch: Batch, words: Words, classifier: Classifier | None) -> np.ndarray:
    if classifier is None:
        return _well_formedness(batch, words)
    scores = np.asarray(classifier([text.decode() for text in batch.texts]), np.float64)
    if scores.shape != (len(batch),) or not np.isfinite(scores).all():
        raise MarinError(
            f"`classifier` must give one finite number for each text, but for {len(batch)} texts "
            f"it gave the shape {scores.shape}, or a NaN."
        )
    return scores


def _well_formedness(batch: Batch, words: Words) -> np.ndarray:
    """A heuristic, not a judgement of content: high for text that is mostly words, not repetitive and not a scrap."""
    documents, count = words.documents, len(batch)
    spelled = np.frombuffer(words.text, np.uint8)[words.starts] > ord("9")
    letters = np.bincount(documents, (words.ends - words.starts) * spelled, count)
    pairs, first = words.ngrams(2)
    # With the document in the top bits, one sort brings each document's repeated pairs together.
    tagged = np.sort((documents[first].astype(np.uint64) << np.uint64(48)) | (pairs >> np.uint64(16)))
    repeats = np.bincount((tagged[1:][tagged[1:] == tagged[:-1]] >> np.uint64(48)).astype(np.int64), minlength=count)
    variety = 1 - repeats / np.maximum(words.counts, 1)
    return (letters / np.maximum(words.sizes, 1) * variety * np.minimum(words.counts / 100, 1)).round(6)
