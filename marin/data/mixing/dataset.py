"""Training data as a dataset for Levanter's loader."""

import marin.overrides.levanter  # noqa: F401

# isort: split
from collections.abc import Callable, Sequence

import numpy as np
from levanter.data.dataset import AsyncDataset

from marin.data.mixing.sequences import Phase, Sequences

type Arrays = dict[str, np.ndarray]


class EndlessRows(AsyncDataset[Arrays]):
    """`read` gives arrays with a row for each index. The loader reads ahead, and on each rank only its own rows."""

    def __init__(self, read: Callable[[Sequence[int]], Arrays]) -> None:
        super().__init__()
        self._read = read

    async def async_len(self) -> int:
        raise ValueError("Training data has no end.")

    def is_finite(self) -> bool:
        return False

    async def get_batch(self, indices: Sequence[int]) -> Sequence[Arrays]:
        arrays = self._read([int(index) for index in indices]) if len(indices) else {}
        return [{name: rows[row] for name, rows in arrays.items()} for row in range(len(indices))]


def open_training_data(phases: Sequence[Phase], *, seed: int, share: float = 1.0) -> EndlessRows:
    """Rows of `tokens` and `segments`, each int32[context + 1]. See `Sequences`."""
    sequences = Sequences(phases, seed=seed, share=share)
    return EndlessRows(lambda indices: dict(zip(("tokens", "segments"), sequences.read(indices), strict=True)))
