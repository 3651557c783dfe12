"""Sets of 64-bit hashes as sorted arrays: building one in little more memory than it takes, and searching it."""

import math

import numpy as np

from marin.data.stored.arrays import scramble

_BLOCK = 1 << 18  # values that are worked on at once, so that no step copies an index of gigabytes


class BloomFilter:
    """A quick test that rules out nearly every n-gram before the binary search.

    A value sets four bits of one word, so a test costs one memory access.
    """

    _PATTERNS = np.bitwise_or.reduce(
        np.uint64(1) << (scramble(np.arange(4 * 4096, dtype=np.uint64)) % np.uint64(64)).reshape(4, -1)
    )

    def __init__(self, *arrays: np.ndarray) -> None:
        # With 12 values in a word, 8% of absent values pass the test.
        bits = max(16, math.ceil(math.log2(sum(map(len, arrays)) / 12 + 1)))
        self._shift = np.uint64(64 - bits)
        self._words = np.zeros(1 << bits, np.uint64)
        for values in arrays:
            for start in range(0, len(values), _BLOCK):
                np.bitwise_or.at(self._words, *self._bits_of(values[start : start + _BLOCK]))

    def possible(self, values: np.ndarray) -> np.ndarray:
        """The places of the values that may be in the arrays."""
        words, patterns = self._bits_of(values)
        return np.flatnonzero(self._words.take(words) & patterns == patterns)

    def _bits_of(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (values >> self._shift).view(np.int64), self._PATTERNS.take(values.view(np.int64) & 4095)


class GrowingSet:
    """Distinct 64-bit values in one buffer, which grows and is sorted in place."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._limit = 8 * _BLOCK

    def add(self, values: np.ndarray) -> None:
        self._buffer += np.ascontiguousarray(values).data
        if len(self._buffer) > self._limit:  # so that repeats do not pile up
            self._compact()
            self._limit = max(self._limit, 2 * len(self._buffer))

    def sorted(self) -> np.ndarray:
        self._compact()
        return np.frombuffer(self._buffer, np.uint64)

    def _compact(self) -> None:
        count = _move_distinct_to_front(np.frombuffer(self._buffer, np.uint64))
        del self._buffer[8 * count :]


def _move_distinct_to_front(values: np.ndarray) -> int:
    values.sort()  # several times faster than np.unique's hash table
    count = min(len(values), 1)
    for start in range(1, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        distinct = block[block != np.concatenate([values[count - 1 : count], block[:-1]])]
        values[count : count + len(distinct)] = distinct
        count += len(distinct)
    return count


def among(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    if not len(known):
        return np.zeros(len(values), bool)
    return known.take(np.searchsorted(known, values), mode="clip") == values
