"""The training sequences as a dataset for Levanter's loader."""

import marin.overrides.levanter  # noqa: F401

# isort: split
from collections.abc import Sequence

import numpy as np
from levanter.data.dataset import AsyncDataset

from marin.data.mixing.sequences import Phase, Sequences

type Example = dict[str, np.ndarray]


class _TrainingData(AsyncDataset[Example]):
    def __init__(self, sequences: Sequences) -> None:
        super().__init__()
        self._sequences = sequences

    async def async_len(self) -> int:
        raise ValueError("Training data has no end.")

    def is_finite(self) -> bool:
        return False

    async def get_batch(self, indices: Sequence[int]) -> Sequence[Example]:
        if not len(indices):
            return []
        tokens, segments = self._sequences.read(indices)
        return [{"tokens": row, "segments": numbers} for row, numbers in zip(tokens, segments, strict=True)]


def open_training_data(
    phases: Sequence[Phase], *, context: int | None = None, seed: int, share: float = 1.0
) -> AsyncDataset[Example]:
    """An endless dataset of `tokens` and `segments`, each int32[context + 1]. See `Sequences`."""
    return _TrainingData(Sequences(phases, context=context, seed=seed, share=share))
