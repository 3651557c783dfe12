"""Which examples each row of an `sft` or `dpo` run holds, and the rows as arrays. Nothing here needs JAX."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from marin.posttrain.examples import Split

BLOCK = 4096  # conversations that are packed together. More would fill the rows no better

type Tokens = tuple[np.ndarray, np.ndarray]  # a sequence's ids, and whether each is trained on


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The indices of `lengths` in rows of at most `room` tokens. Each goes, longest first, where it fits best."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # each row's free room and its number, in order
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        best = bisect.bisect_left(gaps, (lengths[index], 0))
        if best == len(gaps):
            gaps.append((room, len(rows)))
            rows.append([])
        free, row = gaps.pop(best)
        rows[row].append(index)
        bisect.insort(gaps, (free - lengths[index], row))
    return rows


def laid_out(rows: Sequence[Sequence[Tokens]], context: int) -> dict[str, np.ndarray]:
    """Rows of sequences as the arrays of a batch, which `marin.train.tuning.objective` describes."""
    shape = len(rows), context + 1
    tokens, segments, trained = np.zeros(shape, np.int32), np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
    for row, sequences in enumerate(rows):
        end = 0
        for number, (ids, is_trained) in enumerate(sequences):
            start, end = end, end + len(ids)
            tokens[row, start:end], segments[row, start:end] = ids, number
            trained[row, start + 1 : end] = is_trained[1:]  # a first token could only be predicted from a neighbour
    return {"tokens": tokens, "segments": segments, "trained": trained}


class PackedChats:
    """The endless rows of an `sft` run. They follow from the lengths and the seed, so a run can resume anywhere.

    The conversations are taken in the split's order, a block at a time. A block is packed, and its rows are shuffled.
    """

    def __init__(self, split: Split, context: int, seed: int) -> None:
        self._split, self._context, self._seed = split, context, seed
        self._size = min(BLOCK, len(split))
        self._first_rows = [0]  # of each block so far, and of the next
        self._block = functools.lru_cache(maxsize=4)(self._packed)

    def examples_in(self, rows: Sequence[int]) -> list[list[int]]:
        while self._first_rows[-1] <= max(rows):
            self._first_rows.append(self._first_rows[-1] + len(self._block(len(self._first_rows) - 1)))
        blocks = [bisect.bisect(self._first_rows, row) - 1 for row in rows]
        return [self._block(block)[row - self._first_rows[block]] for block, row in zip(blocks, rows, strict=True)]

    def _packed(self, block: int) -> list[list[int]]:
        examples = self._split.order(self._seed, block * self._size, (block + 1) * self._size)
        rows = pack(self._split.lengths[examples, 0].tolist(), self._context)
        # Unlike the methods of NumPy's generators, the bits that they draw are the same in every release.
        order = np.argsort(np.random.PCG64([self._seed, block]).random_raw(len(rows)))
        return [examples[rows[row]].tolist() for row in order]


class Pairs:
    """The endless rows of a `dpo` run, each of which has one pair."""

    def __init__(self, split: Split, seed: int) -> None:
        self._split, self._seed = split, seed

    def examples_in(self, rows: Sequence[int]) -> list[list[int]]:
        first = min(rows)
        examples = self._split.order(self._seed, first, max(rows) + 1)
        return [[int(examples[row - first])] for row in rows]


def rows_of(kind: str, split: Split, context: int, seed: int) -> PackedChats | Pairs:
    return PackedChats(split, context, seed) if kind == "sft" else Pairs(split, seed)
