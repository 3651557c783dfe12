"""Stored weights, read as those of a model with a larger vocabulary."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marin.errors import MarinError
from marin.train.weights.layout import Arrays
from marin.train.weights.stored import Box, StoredArray, StoredWeights


@dataclass(frozen=True)
class GrownWeights:
    """Every array with a side for the vocabulary gets more rows there: the embedding, the head, a head's bias.

    The first `known` rows, which are the old tokenizer's, stay as they are. A new row is their mean, so its logit is
    the mean logit and it takes almost no probability. One that is `like` some tokens lies halfway to those.
    """

    base: StoredWeights
    arrays: Arrays  # of the larger model
    known: int
    like: Mapping[int, Sequence[int]]
    share: float = 1.0

    def open(self) -> Callable[[str], StoredArray]:
        array_at = self.base.open()
        return lambda path: self._grown(path, array_at(path))

    def _grown(self, path: str, old: StoredArray) -> StoredArray:
        shape, _ = self.arrays[path]
        if tuple(old.shape) == shape:
            return old
        axis, *others = (axis for axis, side in enumerate(shape) if old.shape[axis] != side)
        if others or not self.known <= old.shape[axis] < shape[axis]:
            raise MarinError(f"{path} has the shape {old.shape}, which new tokens cannot make {shape}.")

        def read(box: Box) -> np.ndarray:
            rows = np.moveaxis(old.read((*box[:axis], slice(0, self.known), *box[axis + 1 :])), axis, 0)
            mean = rows.mean(axis=0, dtype=np.float64)
            grown = np.empty((shape[axis], *mean.shape), np.float32)
            grown[: self.known], grown[self.known :] = rows, mean
            for row, tokens in self.like.items():
                if tokens:
                    grown[row] = (mean + rows[list(tokens)].mean(axis=0, dtype=np.float64)) / 2
            return np.moveaxis(grown[box[axis]], 0, axis)

        return StoredArray(shape, (*old.chunk_shape[:axis], shape[axis], *old.chunk_shape[axis + 1 :]), read)
