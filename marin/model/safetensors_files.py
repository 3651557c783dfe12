"""Reading a folder of safetensors one tensor at a time, from a disk or a bucket."""

from __future__ import annotations

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from marin.errors import MarinError

if TYPE_CHECKING:
    import numpy as np
    from upath import UPath

CONFIG_FILE = "config.json"
OWN_LAYOUT = "marin"  # its `model_type`, if the tensors are not in Hugging Face's layout
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"

_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_FLOATS = {"F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}


@dataclass(frozen=True)
class _Entry:
    file: UPath
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def shard_names(index: Path | UPath) -> list[str]:
    """The files that an index lists."""
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        plain = all(name.endswith(".safetensors") and not set(name) & set("/\\") for name in names)
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        names, plain = [], False
    if not names or not plain:
        raise MarinError(f"{INDEX_FILE} is damaged, or lists more than its folder's safetensors. Copy it again.")
    return names


def _read(file: UPath, start: int, end: int) -> bytes:
    return file.fs.cat_file(file.path, start=start, end=end)


class TensorFiles:
    def __init__(self, folder: UPath) -> None:
        def entries_of(name: str) -> dict[str, _Entry]:
            try:
                return read_header(folder / name)
            except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise MarinError(
                    f"{name} is missing, cut short or no safetensors file ({error}). Download it again; "
                    "in a git clone, run `git lfs pull`."
                ) from None

        index = folder / INDEX_FILE
        with ThreadPoolExecutor(32) as pool:  # a large model has a thousand files
            headers = list(pool.map(entries_of, shard_names(index) if index.exists() else [SINGLE_FILE]))
        self._entries = {name: entry for header in headers for name, entry in header.items()}
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}

    def dtype(self, name: str) -> np.dtype:
        import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
        import numpy as np

        if (stored := self._entries[name].dtype) not in _FLOATS:
            raise MarinError(f"The tensor {name} is of type {stored}. Use the model as it was before quantizing.")
        return np.dtype(_FLOATS[stored][0])

    def read(self, name: str) -> np.ndarray:
        import numpy as np

        entry = self._entries[name]
        data = _read(entry.file, entry.start, entry.end)
        return np.frombuffer(data, self.dtype(name)).reshape(self.shapes[name])


def read_header(file: UPath) -> dict[str, _Entry]:
    """Where each array of a safetensors file lies, with its type and shape."""
    entries = {}
    size, length = file.fs.size(file.path), int.from_bytes(_read(file, 0, 8), "little")
    if length > min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("it has no header")
    for name, entry in json.loads(_read(file, 8, 8 + length)).items():
        if name != "__metadata__":
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            _, width = _FLOATS.get(entry["dtype"], (None, None))
            if not 8 + length <= start <= end <= size or (width and end - start != width * math.prod(entry["shape"])):
                raise ValueError(f"{name} is not whole")
            entries[name] = _Entry(file, entry["dtype"], tuple(entry["shape"]), start, end)
    return entries
