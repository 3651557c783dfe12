"""A run's metrics as arrays, for readers that draw or search a whole run. They load several times faster than rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.json

from marin.train.records.history import METRICS_FILE, Metric, Run, read_history, read_speeds

if TYPE_CHECKING:
    from upath import UPath

_COUNTS = ("step", "tokens")
_USUAL = tuple(field.name for field in dataclasses.fields(Metric) if field.name != "figures")


class MetricColumns(Sequence[Metric]):
    """Stands in for `Run.metrics`. `arrays` has each figure by name, with NaN for an update that lacks it."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays

    @classmethod
    def of(cls, rows: Iterable[Metric]) -> MetricColumns:
        if isinstance(rows, MetricColumns):
            return rows
        rows = list(rows)
        usual = {name: [getattr(row, name) for row in rows] for name in _USUAL}
        own = dict.fromkeys(name for row in rows for name in row.figures)
        values = usual | {name: [row.figures.get(name) for row in rows] for name in own}
        return cls({name: np.array(column, float) for name, column in values.items()})

    def __len__(self) -> int:
        return len(self.arrays["step"])

    @overload
    def __getitem__(self, index: int) -> Metric: ...
    @overload
    def __getitem__(self, index: slice) -> MetricColumns: ...
    def __getitem__(self, index: int | slice) -> Metric | MetricColumns:
        if isinstance(index, slice):
            return MetricColumns({name: array[index] for name, array in self.arrays.items()})
        row = {name: array.item(index) for name, array in self.arrays.items()}
        return Metric.of(int(row.pop("step")), int(row.pop("tokens")), row)

    def __add__(self, rows: Iterable[Metric]) -> MetricColumns:
        halves = self, MetricColumns.of(rows)
        names = self.arrays | halves[1].arrays
        return MetricColumns({name: np.concatenate([half._array(name) for half in halves]) for name in names})

    def column(self, name: str) -> list[Any]:
        array = self.arrays[name]
        if name in _COUNTS:
            return array.astype(np.int64).tolist()
        if name == "loss":  # which is never None
            return array.tolist()
        return np.where(np.isfinite(array), array, None).tolist()  # type: ignore[call-overload]

    def medians(self) -> dict[str, float]:
        """Of each figure that any of these updates has."""
        known = {name: array[np.isfinite(array)] for name, array in self.arrays.items()}
        return {name: float(np.median(array)) for name, array in known.items() if len(array)}

    def _array(self, name: str) -> np.ndarray:
        return self.arrays[name] if name in self.arrays else np.full(len(self), math.nan)


def read_columns(folder: UPath) -> Run:
    """What `read_history` gives, with `MetricColumns` as its metrics, to which nothing can be appended."""
    try:
        table = pyarrow.json.read_json(pa.BufferReader((folder / METRICS_FILE).read_bytes())).flatten()
    except pa.ArrowInvalid:  # Arrow takes neither an empty file nor the NaN that Python's JSON writes
        run = read_history(folder)
        metrics = MetricColumns.of(run.metrics)
    else:
        run = dataclasses.replace(read_history(folder, metrics=False), speeds=read_speeds(folder))
        arrays = {
            name.removeprefix("figures."): table[name].cast(pa.float64(), safe=False).to_numpy()
            for name in table.column_names
        }
        metrics = MetricColumns({name: arrays[name] for name in _USUAL} | arrays)
    return dataclasses.replace(run, metrics=metrics)  # type: ignore[arg-type]
