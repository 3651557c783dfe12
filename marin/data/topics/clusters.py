"""Finding topics: k-means on unit vectors, where a document belongs to the centroid with the largest dot product."""

import warnings

import numpy as np

_ROUNDS = 20
_ADJUSTMENTS = 30  # of the centroids' lengths, in each round of a balanced fit


def nearest(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return (vectors @ centroids.T).argmax(axis=1)


def cluster(vectors: np.ndarray, topics: int, seed: int) -> np.ndarray:
    """Fit k-means. The centroids are kept at length 1, or one short centroid would take every unusual document."""
    from scipy.cluster.vq import kmeans2

    centroids = _first_centroids(vectors, topics, np.ones(len(vectors)), seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster keeps its centroid
        for _ in range(_ROUNDS):
            centroids = _unit(kmeans2(vectors, centroids, iter=1, minit="matrix", check_finite=False)[0])
    # Rounded, so that the last bits of a platform's arithmetic do not reach the store.
    return centroids.round(4)


def is_lopsided(assigned: np.ndarray, sizes: np.ndarray, topics: int) -> bool:
    """Whether one topic has most of the text. Of two topics one always has, so there it takes 70%."""
    return bool(np.bincount(assigned, sizes).max() > max(0.5, 1.4 / topics) * sizes.sum())


def cluster_evenly(vectors: np.ndarray, sizes: np.ndarray, topics: int, seed: int) -> np.ndarray:
    """As `cluster`, but long documents count for more, and no topic may have much more than its share of the text.

    A topic that has too much gets a shorter centroid, and so loses the documents that fit another almost as well.
    """
    weights, shares = np.sqrt(sizes), sizes / sizes.sum()
    centroids = _first_centroids(vectors, topics, weights, seed)
    most = max(1.2 / topics, min(0.35, 2 / topics))
    lengths, best, least_excess = np.ones(len(centroids)), centroids, np.inf
    for _ in range(_ROUNDS):
        likeness = vectors @ centroids.T
        for step in np.geomspace(0.1, 0.005, _ADJUSTMENTS):
            assigned = (likeness * lengths).argmax(axis=1)
            held = np.bincount(assigned, shares, len(centroids))
            if (excess := max(held.max() - most, 0)) <= least_excess + 0.01:  # among equals, a later round is better
                best, least_excess = centroids * lengths[:, None], min(excess, least_excess)
            lengths = np.minimum(lengths * np.exp(step * np.clip(1 - held / most, -1, 1)), 1)
        sums = ((assigned == np.arange(len(centroids))[:, None]) * weights).astype(vectors.dtype) @ vectors
        centroids = np.where(sums.any(axis=1, keepdims=True), _unit(sums), centroids)
    return best.round(4).astype(vectors.dtype)


def _first_centroids(vectors: np.ndarray, topics: int, weights: np.ndarray, seed: int) -> np.ndarray:
    """k-means++, written out because SciPy's recomputes every distance for each new centroid."""
    count = min(topics, len({vector.tobytes() for vector in vectors}))
    rng = np.random.default_rng(seed)
    chosen, distances = [], np.ones(len(vectors))
    for _ in range(count):
        chosen.append(rng.choice(len(vectors), p=distances * weights / (distances * weights).sum()))
        distances = np.minimum(distances, (1 - vectors @ vectors[chosen[-1]]).round(4).clip(1e-9))
    return vectors[chosen]


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
