"""NumPy arrays in the data steps: as .npy files on any file system, and to and from Arrow's columns.

The conversions are written out because pyarrow's own import pandas, which costs each worker half a second.
"""

import contextlib
import io
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike
from upath import UPath

_BLOCK_BYTES = 1 << 25
_SMALL_FILE_BYTES = 1 << 18

type Wanted = Literal["whole", "stream", "parts"]


def write_array(path: UPath, array: np.ndarray) -> None:
    """Write an array as a .npy file, piece by piece, since it may fill most of a worker's memory."""
    with path.open("wb") as file:
        # Given a real file, NumPy would bypass `write`, and report a full disk without its cause.
        np.lib.format.write_array(SimpleNamespace(write=file.write), array)


def read_array(path: UPath) -> np.ndarray:
    with path.open("rb", block_size=_BLOCK_BYTES) as file:
        return np.lib.format.read_array(file)


@contextlib.contextmanager
def open_parquet(path: UPath, wanted: Wanted) -> Iterator[pq.ParquetFile]:
    """Open a file so that a bucket sends little more than is wanted of it.

    "whole" is for a small file, which the search for its footer would download a second time. A "stream" is read from
    start to end, in the client's large blocks. For "parts" the client must not read ahead, and a file that turns out
    to be small is read whole.
    """
    if wanted == "whole":
        yield pq.ParquetFile(io.BytesIO(path.read_bytes()))
        return
    with path.open("rb", cache_type="none") if wanted == "parts" else path.open("rb") as file:
        is_small = wanted == "parts" and file.seek(0, io.SEEK_END) <= _SMALL_FILE_BYTES
        file.seek(0)
        yield pq.ParquetFile(io.BytesIO(file.read()) if is_small else file, pre_buffer=wanted == "parts")


def scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: a one-to-one map of uint64 in which every bit depends on every other."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def offsets_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """Where each of these lengths starts when they are laid end to end, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def number_column(values: np.ndarray) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def text_column(texts: list[bytes]) -> pa.Array:
    offsets = offsets_of([len(text) for text in texts]).astype(np.int32)
    return pa.Array.from_buffers(pa.string(), len(texts), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))])


def numbers_in(column: pa.ChunkedArray, dtype: DTypeLike) -> np.ndarray:
    chunks = [np.frombuffer(c.buffers()[1], dtype)[c.offset : c.offset + len(c)] for c in column.chunks if len(c)]
    return np.concatenate(chunks) if chunks else np.empty(0, dtype)


def texts_in(column: pa.ChunkedArray) -> list[bytes]:
    return [text for chunk in column.chunks for text in chunk.view(pa.binary()).to_pylist()]
