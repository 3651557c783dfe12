"""How the arrays of a checkpoint are cut into the tensors of a safetensors file."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np

MODEL = "model/"  # a checkpoint's other arrays are the optimizer's

type Arrays = Mapping[str, tuple[tuple[int, ...], str]]  # shape and dtype, by path in the checkpoint


@dataclass(frozen=True)
class Slice:
    """A piece of a checkpoint's array, taken at the `fixed` index of some axes.

    The other axes are put in `order`, and then merged into `shape`.
    """

    array: str
    fixed: dict[int, int]
    order: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """A tensor of the export: its `slices`, joined along `axis`. Most tensors have only one."""

    name: str
    dtype: str
    slices: tuple[Slice, ...]
    axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        sides = zip(*(each.shape for each in self.slices), strict=True)
        return tuple(sum(side) if axis == self.axis else side[0] for axis, side in enumerate(sides))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def own_tensors(arrays: Arrays, dtype: str) -> list[Tensor]:
    """Marin's own layout: a tensor for each layer of a stacked array, and for each expert of a layer."""
    tensors = []
    for path, (shape, stored) in arrays.items():
        by_layer = path.startswith(f"{MODEL}blocks/") or ".stacked." in path.replace("/", ".")
        split = 0 if not by_layer else 2 if len(shape) > 3 else 1
        # Vectors keep their dtype: they take almost no room, and rounding the balancing bias would change which experts
        # are chosen.
        exact = stored != "float32" or len(shape) - split < 2 or path == f"{MODEL}bias"
        first, *rest = path.removeprefix(MODEL).split("/")
        for index in np.ndindex(shape[:split]):
            name = ".".join(map(str, (first, *index[:1], *rest, *index[1:])))
            part = Slice(path, dict(enumerate(index)), tuple(range(split, len(shape))), shape[split:])
            tensors.append(Tensor(name, stored if exact else dtype, (part,)))
    return tensors
