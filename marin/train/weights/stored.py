"""Reading a model's arrays piece by piece, from any of the three layouts in which weights are stored.

A checkpoint is a tensorstore database. An average or an export is safetensors in Marin's own layout. An open model, or
the export of one of Levanter's families, is safetensors in Hugging Face's. A checkpoint is read without JAX.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import tensorstore as ts
from upath import UPath

from marin.errors import MarinError
from marin.model import LevanterModel
from marin.model.levanter.declared import AnyModel
from marin.model.safetensors_files import CONFIG_FILE, OWN_LAYOUT, TensorFiles
from marin.overrides.tensorstore import kvstore_of
from marin.train.weights.layout import MODEL, Arrays, own_tensors

type Box = tuple[slice, ...]

_OBJECTIVE = f"{MODEL}objective/"  # these serve only training
_REMEDY = "Export the model again. If it has parts of your own, give their classes as they were when it trained."


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]  # of the pieces that can only be read whole
    read: Callable[[Box], np.ndarray]


class Weights(Protocol):
    """What the files of an export or an average are written from."""

    @property
    def share(self) -> float: ...

    def open(self) -> Callable[[str], StoredArray]: ...


@dataclass(frozen=True)
class StoredWeights:
    """Where a model's weights are. It is small enough to hand to a task, which then opens it."""

    folder: UPath
    own_arrays: Arrays | None = None  # if they are in Marin's own layout, whose files do not say how tensors stack
    hf_shape: LevanterModel | None = None  # if they are in Hugging Face's
    share: float = 1.0  # in a mean

    @classmethod
    def at(cls, folder: UPath, shape: AnyModel, share: float = 1.0) -> StoredWeights:
        if not (config := folder / CONFIG_FILE).exists():
            return cls(folder, share=share)
        if isinstance(shape, LevanterModel) and json.loads(config.read_bytes()).get("model_type") != OWN_LAYOUT:
            return cls(folder, hf_shape=shape, share=share)
        return cls(folder, own_arrays=arrays_of(shape), share=share)

    def open(self) -> Callable[[str], StoredArray]:
        """A function from a path in a checkpoint to that array."""
        if self.own_arrays:
            return functools.partial(_own_array, _checked_files(self.folder, self.own_arrays), self.own_arrays)
        if self.hf_shape:
            return _converted_arrays(self.hf_shape, TensorFiles(self.folder))
        return functools.partial(_checkpoint_array, self.folder)


def model_arrays(checkpoint: UPath) -> Arrays:
    """The shape and dtype of each of the model's arrays, by its path in the checkpoint."""
    arrays = json.loads((checkpoint / "manifest.json").read_bytes())["arrays"]
    kept = (row for row in arrays if row["path"].startswith(MODEL) and not row["path"].startswith(_OBJECTIVE))
    return {row["path"]: (tuple(row["shape"]), row["dtype"]) for row in kept}


def arrays_of(shape: AnyModel) -> Arrays:
    """Like `model_arrays`, for a model of this shape."""
    import jax

    from marin.model.network import create_network

    blanks = jax.eval_shape(lambda: create_network(shape, jax.random.PRNGKey(0)))
    return {path_of(keys): (blank.shape, blank.dtype.name) for keys, blank in jax.tree.leaves_with_path(blanks)}


def path_of(keys: tuple[Any, ...]) -> str:
    """Where a checkpoint keeps the array that has this key path in a network."""
    import jax

    return MODEL + jax.tree_util.keystr(keys, simple=True, separator="/").replace(".", "/")


def _checkpoint_array(checkpoint: UPath, path: str) -> StoredArray:
    kvstore = {"driver": "ocdbt", "base": kvstore_of(checkpoint), "path": f"{path}/"}
    array: Any = ts.open({"driver": "zarr3", "kvstore": kvstore}, read=True).result()
    return StoredArray(array.shape, array.chunk_layout.read_chunk.shape, lambda box: array[box].read().result())


def _checked_files(folder: UPath, arrays: Arrays) -> TensorFiles:
    """Raises unless the tensors are the model's weights, all of them and nothing else."""
    files, wanted = TensorFiles(folder), {tensor.name: tensor.shape for tensor in own_tensors(arrays, "float32")}
    for name, shape in wanted.items():
        if (found := files.shapes.get(name)) != shape:
            problem = "is missing" if found is None else f"has the shape {found}, not {shape}"
            raise MarinError(f"In {folder}, the tensor {name} {problem}. {_REMEDY}")
    if unused := files.shapes.keys() - wanted.keys():
        raise MarinError(f"{folder} has the tensor {min(unused)}, for which its model has no place. {_REMEDY}")
    return files


def _own_array(files: TensorFiles, arrays: Arrays, path: str) -> StoredArray:
    shape, dtype = arrays[path]
    names = {tuple(each.slices[0].fixed.values()): each.name for each in own_tensors({path: arrays[path]}, dtype)}
    stacked = len(next(iter(names)))  # how many leading axes count the tensors

    def read(box: Box) -> np.ndarray:
        spans = [range(*span.indices(side)) for span, side in zip(box, shape, strict=True)]
        values = np.empty([*map(len, spans)], dtype)
        for place, index in zip(np.ndindex(values.shape[:stacked]), itertools.product(*spans[:stacked]), strict=True):
            values[place] = files.read(names[index])[box[stacked:]]
        return values

    return StoredArray(shape, (1,) * stacked + shape[stacked:], read)


def _converted_arrays(shape: LevanterModel, files: TensorFiles) -> Callable[[str], StoredArray]:
    """Arrays from Hugging Face's layout. Levanter's conversion makes one kind of matrix for all layers at once."""
    from marin.model.levanter.hf_weights import checked_conversion

    conversion = checked_conversion(shape, files)
    names = {f"{MODEL}weights/{name.replace('.', '/')}": name for name in conversion.results}

    def array_at(path: str) -> StoredArray:
        sides = conversion.results[names[path]].shape
        return StoredArray(sides, sides, lambda box: conversion.run(names[path], files.read)[box])

    return array_at
