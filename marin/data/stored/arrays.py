"""NumPy arrays as .npy files, on any file system."""

import io

import numpy as np
from upath import UPath


def write_array(path: UPath, array: np.ndarray) -> None:
    buffer = io.BytesIO()
    np.save(buffer, array)
    path.write_bytes(buffer.getvalue())


def read_array(path: UPath) -> np.ndarray:
    return np.load(io.BytesIO(path.read_bytes()))
