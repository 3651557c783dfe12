"""NumPy arrays to and from Arrow's. pyarrow's own conversions import pandas, which costs each worker half a second."""

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike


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
