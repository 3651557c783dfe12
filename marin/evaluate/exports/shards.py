"""From a checkpoint's arrays to safetensors files, one file in memory at a time and without JAX."""

from __future__ import annotations

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import tensorstore as ts
from upath import UPath

from marin.errors import MarinError
from marin.overrides.tensorstore import kvstore_of

MODEL = "model/"  # a checkpoint's other arrays are the optimizer's
_OBJECTIVE = f"{MODEL}objective/"  # these serve only training

_DTYPES = {"float32": "F32", "bfloat16": "BF16", "int32": "I32"}
_WRITE_BYTES = 1 << 24  # a bucket's client copies what it is given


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


def model_arrays(checkpoint: UPath) -> Arrays:
    """The shape and dtype of each of the model's arrays, by its path in the checkpoint."""
    arrays = json.loads((checkpoint / "manifest.json").read_bytes())["arrays"]
    kept = (row for row in arrays if row["path"].startswith(MODEL) and not row["path"].startswith(_OBJECTIVE))
    return {row["path"]: (tuple(row["shape"]), row["dtype"]) for row in kept}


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


def into_shards(tensors: Iterable[Tensor], shard_bytes: float) -> dict[str, list[Tensor]]:
    """Divide the tensors among files, by file name. A tensor larger than `shard_bytes` has a file to itself."""
    shards: list[list[Tensor]] = []
    room = -1.0
    for tensor in sorted(tensors, key=_place_in_chunks):
        if tensor.dtype not in _DTYPES:
            raise MarinError(f"{tensor.name} is {tensor.dtype}, and an export holds only {', '.join(_DTYPES)}.")
        if tensor.bytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(tensor)
        room -= tensor.bytes
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _place_in_chunks(tensor: Tensor) -> tuple[str, list[tuple[int, int]]]:
    """A sort key that puts all the layers of one expert together.

    A checkpoint's chunk holds a few experts of many layers and must be read whole, so this order reads the fewest.
    """
    return tensor.slices[0].array, sorted(tensor.slices[0].fixed.items(), reverse=True)


def write_shard(task: tuple[UPath, str, Sequence[Tensor]], folder: UPath) -> None:
    """Write one safetensors file.

    The `safetensors` library is not used, because it would copy every tensor first and cannot write to a bucket.
    """
    checkpoint, file_name, tensors = task
    values = {tensor.name: np.empty(tensor.shape, tensor.dtype) for tensor in tensors}
    targets = defaultdict(list)
    for tensor in tensors:
        whole = values[tensor.name]
        ends = np.cumsum([part.shape[tensor.axis] for part in tensor.slices[:-1]])
        for part, view in zip(tensor.slices, np.split(whole, ends, tensor.axis) if len(ends) else [whole], strict=True):
            targets[part.array].append((part, view))
    for path, wanted in targets.items():
        _fill(_open_array(checkpoint, path), wanted)

    widest_first = sorted(tensors, key=lambda tensor: -values[tensor.name].itemsize)  # so that each is aligned
    with (folder / file_name).open("wb") as file:
        file.write(_header(widest_first))
        for tensor in widest_first:
            data = values[tensor.name].reshape(-1).view(np.uint8).data
            for start in range(0, len(data), _WRITE_BYTES):
                file.write(data[start : start + _WRITE_BYTES])


def _open_array(checkpoint: UPath, path: str) -> ts.TensorStore:
    kvstore = {"driver": "ocdbt", "base": kvstore_of(checkpoint), "path": f"{path}/"}
    return ts.open({"driver": "zarr3", "kvstore": kvstore}, read=True).result()


def _fill(array: ts.TensorStore, targets: Sequence[tuple[Slice, np.ndarray]]) -> None:
    """Copy slices of an array into their targets, reading each chunk once and holding one at a time.

    If it were asked for a whole tensor, tensorstore would hold all of its chunks at once.
    """
    chunk_shape: Any = array.chunk_layout.read_chunk.shape
    sides = zip(array.shape, chunk_shape, strict=True)
    spans = ([slice(start, min(start + side, size)) for start in range(0, size, side)] for size, side in sides)
    for box in itertools.product(*spans):
        chunk = None
        for part, target in targets:
            if all(box[axis].start <= index < box[axis].stop for axis, index in part.fixed.items()):
                chunk = array[box].read().result() if chunk is None else chunk
                offsets = {axis: index - box[axis].start for axis, index in part.fixed.items()}
                # Splitting axes never copies, so this is still a view of the target.
                unmerged = target.reshape([array.shape[axis] for axis in part.order]).transpose(np.argsort(part.order))
                free = tuple(box[axis] for axis in sorted(part.order))
                unmerged[free] = chunk[tuple(offsets.get(axis, slice(None)) for axis in range(len(box)))]


def _header(tensors: Sequence[Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}  # `transformers` asks for this mark
    offsets = itertools.pairwise(itertools.accumulate((tensor.bytes for tensor in tensors), initial=0))
    for tensor, span in zip(tensors, offsets, strict=True):
        entries[tensor.name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
