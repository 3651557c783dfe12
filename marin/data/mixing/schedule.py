"""Which pool each sequence of a run comes from, and which of the pool's sequences it is: pure functions of the index.

A pool is one source's tokens in one cell. Nothing here keeps state, so a run can start or resume anywhere.
"""

import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from marin.data.stored.arrays import scramble

MAX_SEQUENCES = 2**48
_FEISTEL_ROUNDS = 6


class Interleaving:
    """Deals an endless row of sequences to pools, so that any stretch has each pool's share to within a few.

    The weights form a binary tree. Of the first n sequences that reach a node, round(n * share) go to its lighter
    child and the rest to the other, so no remainder is lost or handed to a favourite. With a share of at most a half,
    that count rises by 0 or 1 at each n even in floating point: no sequence is dealt twice or skipped.
    """

    def __init__(self, groups: Sequence[Sequence[float]]) -> None:
        """Pools are numbered through the groups. A group is one subtree, so its total is as exact as one pool's."""
        self.pools = sum(map(len, groups))
        self._nodes: list[tuple[int, int, float]] = []  # nodes are numbered after the pools, children first
        numbers = itertools.count()
        _, self._root = self._join([self._join([(weight, next(numbers)) for weight in group]) for group in groups])
        self._light, self._heavy = (np.array([node[i] for node in self._nodes], np.int64) for i in (0, 1))
        self._share = np.array([node[2] for node in self._nodes])

    def _join(self, trees: list[tuple[float, int]]) -> tuple[float, int]:
        heapq.heapify(trees)
        while len(trees) > 1:
            (small, light), (large, heavy) = heapq.heappop(trees), heapq.heappop(trees)
            heapq.heappush(trees, (small + large, self.pools + len(self._nodes)))
            self._nodes.append((light, heavy, small / (small + large)))
        return trees[0]

    def counts(self, start: int, end: int) -> np.ndarray:
        """How many of the sequences from `start` up to `end` each pool gets."""
        reached = np.zeros((self.pools + len(self._nodes), 2), np.int64)
        reached[self._root] = start, end
        for number, (light, heavy, share) in reversed(list(enumerate(self._nodes, self.pools))):
            reached[light] = _to_light(reached[number], share)
            reached[heavy] = reached[number] - reached[light]
        return reached[: self.pools, 1] - reached[: self.pools, 0]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sequence's pool, and how many sequences that pool got before it."""
        nodes, ordinals = np.full(len(indices), self._root), indices.astype(np.int64)
        while len(moving := np.flatnonzero(nodes >= self.pools)):
            node, ordinal = nodes[moving] - self.pools, ordinals[moving]
            before = _to_light(ordinal, self._share[node])
            is_light = _to_light(ordinal + 1, self._share[node]) > before
            nodes[moving] = np.where(is_light, self._light[node], self._heavy[node])
            ordinals[moving] = np.where(is_light, before, ordinal - before)
        return nodes, ordinals


def _to_light(reached: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    return np.floor(reached * share + 0.5).astype(np.int64)


def permute(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each position goes in the shuffle of `range(size)` that its key stands for, without building the shuffle.

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    values, limits = positions.astype(np.uint64), sizes.astype(np.uint64)
    half_bits = ((np.frexp(np.maximum(sizes - 1, 1))[1] + 1) // 2).astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        bits, key = half_bits[pending], keys[pending]
        mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = values[pending] >> bits, values[pending] & mask
        for number in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (scramble(key ^ (right << np.uint64(3)) ^ np.uint64(number)) & mask)
        values[pending] = (left << bits) | right
        pending = pending[values[pending] >= limits[pending]]
    return values.astype(np.int64)


def shuffled_windows(ordinals: np.ndarray, windows: np.ndarray, keys: np.ndarray, share: float) -> np.ndarray:
    """The window that a pool gives at each of its turns: `share` of its windows, in a new order every epoch."""
    kept = np.ceil(windows * share).astype(np.int64)
    epochs, places = np.divmod(ordinals, kept)
    return permute(permute(places, kept, scramble(keys + np.uint64(1) + epochs.astype(np.uint64))), windows, keys)
