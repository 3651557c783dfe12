"""From stored weights, or from the mean of several, to safetensors files, with one file in memory at a time."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from upath import UPath

from marin.errors import MarinError
from marin.train.weights.layout import Slice, Tensor
from marin.train.weights.stored import StoredArray, Weights

_DTYPES = {"float32": "F32", "bfloat16": "BF16", "int32": "I32"}
_WRITE_BYTES = 1 << 24  # a bucket's client copies what it is given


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


def write_shard(task: tuple[Sequence[Weights], str, Sequence[Tensor]], folder: UPath) -> None:
    """Write one safetensors file. Of several sources it holds the sum, each times its share.

    The `safetensors` library is not used, because it would copy every tensor first and cannot write to a bucket.
    """
    sources, file_name, tensors = task
    is_mean = len(sources) > 1
    values = {tensor.name: np.zeros(tensor.shape, "float64" if is_mean else tensor.dtype) for tensor in tensors}
    targets = defaultdict(list)
    for tensor in tensors:
        whole = values[tensor.name]
        ends = np.cumsum([part.shape[tensor.axis] for part in tensor.slices[:-1]])
        for part, view in zip(tensor.slices, np.split(whole, ends, tensor.axis) if len(ends) else [whole], strict=True):
            targets[part.array].append((part, view))
    for source in sources:
        array_at = source.open()
        for path, wanted in targets.items():
            _fill(array_at(path), wanted, source.share if is_mean else None)

    widest_first = sorted(tensors, key=lambda tensor: -np.dtype(tensor.dtype).itemsize)  # so that each is aligned
    with (folder / file_name).open("wb") as file:
        file.write(_header(widest_first))
        for tensor in widest_first:
            data = values[tensor.name].astype(tensor.dtype, copy=False).reshape(-1).view(np.uint8).data
            for start in range(0, len(data), _WRITE_BYTES):
                file.write(data[start : start + _WRITE_BYTES])


def _fill(array: StoredArray, targets: Sequence[tuple[Slice, np.ndarray]], share: float | None) -> None:
    """Copy slices of an array into their targets, or add a `share` of them.

    Each chunk is read once, and one is held at a time. If it were asked for a whole tensor, tensorstore would hold
    all of its chunks at once.
    """
    sides = zip(array.shape, array.chunk_shape, strict=True)
    spans = ([slice(start, min(start + side, size)) for start in range(0, size, side)] for size, side in sides)
    for box in itertools.product(*spans):
        chunk = None
        for part, target in targets:
            if all(box[axis].start <= index < box[axis].stop for axis, index in part.fixed.items()):
                chunk = array.read(box) if chunk is None else chunk
                offsets = {axis: index - box[axis].start for axis, index in part.fixed.items()}
                # Splitting axes never copies, so this is still a view of the target.
                unmerged = target.reshape([array.shape[axis] for axis in part.order]).transpose(np.argsort(part.order))
                free = tuple(box[axis] for axis in sorted(part.order))
                piece = chunk[tuple(offsets.get(axis, slice(None)) for axis in range(len(box)))]
                if share is None:
                    unmerged[free] = piece
                else:
                    unmerged[free] += piece * np.float64(share)


def _header(tensors: Sequence[Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}  # `transformers` asks for this mark
    offsets = itertools.pairwise(itertools.accumulate((tensor.bytes for tensor in tensors), initial=0))
    for tensor, span in zip(tensors, offsets, strict=True):
        entries[tensor.name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
